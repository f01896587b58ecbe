"""The current CUDA stream: choosing it, asking what it captures, and allocating outside a graph's memory."""

import ctypes
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import torch

from .threads import Result, in_background


@contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Like `torch.cuda.stream`, which in a new thread would return to GPU 0 afterwards, and make a context there."""
    if stream is None:
        yield
        return
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def current_capture(index: int) -> int:
    """CUDA's number for the capture that this GPU's current stream is in, or 0."""
    # Every call asks, and the public forms of these two take longer than the driver does.
    if torch._C._cuda_getDevice() != index:
        with torch.cuda.device(index):
            return current_capture(index)
    if not torch._C._cuda_isCurrentStreamCapturing():
        return 0
    # PyTorch does not pass the number on.
    stream, status, number = torch.cuda.current_stream().cuda_stream, ctypes.c_int(), ctypes.c_uint64()
    ask = ctypes.CDLL("libcuda.so.1").cuStreamGetCaptureInfo_v2
    if error := ask(ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(number), None, None, None):
        raise RuntimeError(f"the CUDA driver could not identify the capture (error {error})")
    return number.value


def hold_for_stream(tensors: Collection[torch.Tensor], in_graphs: dict[int, torch.Tensor], streams: set[int]) -> None:
    """For tensors on one device that work on its current stream will use, and that may be dropped before it has run.

    A graph may run at any time, so those that one captures stay in `in_graphs`. The allocator remembers a stream until
    a tensor is freed, so `streams` collects those that it has been told of for these very tensors.
    """
    if not (first := next(iter(tensors))).is_cuda:
        return
    if torch._C._cuda_isCurrentStreamCapturing():
        in_graphs.update({tensor.data_ptr(): tensor for tensor in tensors})
    elif (stream := torch._C._cuda_getCurrentRawStream(first.get_device())) not in streams:
        for tensor in tensors:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        streams.add(stream)


def allocate_lasting(device: torch.device, allocate: Callable[[], Result]) -> Result:
    """For tensors that outlive the call that makes them.

    `torch.compile(mode="reduce-overhead")` sends all of a thread's allocations to its graphs' pool, where only a
    graph's outputs may stay. So another thread allocates.
    """
    return start_allocating(device, allocate).result()


def start_allocating(device: torch.device, allocate: Callable[[], Result]) -> Future[Result]:
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    return in_background(on_stream(stream)(allocate))
