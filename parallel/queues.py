"""Runs a communicator's calls one after another, in the order they were issued, whichever thread or stream asks.

The communicator's lock is held around `run` and `submit`.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .urgent_threads import urgent_worker


class Work(Protocol):
    """A collective that was started with `async_op=True`."""

    def wait(self) -> Any:
        """Returns the result. On a GPU it orders the current stream after the call, and does not block the host."""
        ...

    def is_completed(self) -> bool: ...


class CpuQueue:
    def __init__(self, abort: Callable[[], None], raise_if_failed: Callable[[], None]) -> None:
        self._abort, self._raise_if_failed = abort, raise_if_failed
        self._worker: ThreadPoolExecutor | None = None
        self._last: Future[None] | None = None

    def run(self, action: Callable[[], None]) -> None:
        if self._last:
            self.synchronize()
        action()
        self._raise_if_failed()

    def submit(self, action: Callable[[], None], result: Any, tensors: Sequence[torch.Tensor]) -> Work:
        self._worker = self._worker or urgent_worker("thinreduce-async")
        # Inference mode is per thread, and only inside it may a tensor that was made there be written.
        self._last = self._worker.submit(torch.inference_mode(torch.is_inference_mode_enabled())(action))
        return _CpuWork(self._last, result, self._abort, self._raise_if_failed)

    def synchronize(self) -> None:
        if self._last:
            _finish(self._last, self._abort)
            self._last = None

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown()


def _finish(future: Future[None], abort: Callable[[], None]) -> None:
    try:
        wait([future])
    except BaseException:
        # Ctrl-C reaches only this thread, and the worker would keep spinning.
        abort()
        raise


@dataclass(repr=False)
class _CpuWork:
    _future: Future[None]
    _result: Any
    _abort: Callable[[], None]
    _raise_if_failed: Callable[[], None]

    def wait(self) -> Any:
        _finish(self._future, self._abort)
        self._raise_if_failed()
        self._future.result()
        return self._result

    def is_completed(self) -> bool:
        return self._future.done()

    def _then(self, finish: Callable[[], Any]) -> torch.futures.Future[Any]:
        """The future of what `finish` returns once the call has ended."""

        def after_call(_: object) -> Any:
            self.wait()
            return finish()

        # Only an exception that a callback raises reaches a waiter in C++ as an error.
        ended: torch.futures.Future[None] = torch.futures.Future()
        result = ended.then(after_call)
        self._future.add_done_callback(lambda _: ended.set_result(None))
        return result


class CudaQueue:
    def __init__(self, device: torch.device, abort: Callable[[], None]) -> None:
        self._device, self._abort = device, abort
        self._side = torch.cuda.Stream(device, priority=-1)
        self._last: torch.cuda.Stream | None = None

    def run(self, action: Callable[[], None]) -> None:
        # Making a stream's object costs more than the rest of a call, and the stream seldom changes.
        if self._last is None or self._last.cuda_stream != torch._C._cuda_getCurrentRawStream(self._device.index):
            self._follow(torch.cuda.current_stream(self._device))
        action()

    def _follow(self, stream: torch.cuda.Stream) -> None:
        # A capture may not depend on work outside it, nor the reverse. Ordering a replay is the caller's job.
        if self._last is not None and _is_capturing(self._last) == _is_capturing(stream):
            stream.wait_stream(self._last)
        self._last = stream

    def submit(self, action: Callable[[], None], result: Any, tensors: Sequence[torch.Tensor]) -> Work:
        self._side.wait_stream(torch.cuda.current_stream(self._device))
        with on_stream(self._side):
            self.run(action)
        for tensor in tensors:
            tensor.record_stream(self._side)
        return _CudaWork(self._side, result)

    def synchronize(self) -> None:
        """Waits for the last call, and for the current stream, on which a graph may have replayed calls."""
        streams = [torch.cuda.current_stream(self._device), *([] if self._last is None else [self._last])]
        try:
            # A blocking synchronize would not see Ctrl-C until the kernel's deadline.
            while not all(stream.query() for stream in streams):
                time.sleep(0)
        except BaseException:
            self._abort()
            raise

    def close(self) -> None:
        pass


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with on_stream(stream):
        return torch.cuda.is_current_stream_capturing()


class _CudaWork:
    def __init__(self, stream: torch.cuda.Stream, result: Any) -> None:
        self._stream, self._done, self._device, self._result = stream, stream.record_event(), stream.device, result

    def wait(self) -> Any:
        torch.cuda.current_stream(self._device).wait_event(self._done)
        return self._result

    def is_completed(self) -> bool:
        return self._done.query()

    def _then(self, finish: Callable[[], Any]) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[self._device])
        with on_stream(self._stream):
            future.set_result(finish())  # It records an event there, which its waiters' streams follow.
        return future


@contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Like `torch.cuda.stream`, which in a new thread would return to GPU 0 afterwards, and make a context there."""
    if stream is None:
        yield
        return
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
