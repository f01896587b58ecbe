"""Runs a group's async calls in order, in another thread, when starting them would hold their caller."""

import contextvars
import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import torch

from ...transport.cuda_queue import CudaWork
from ...transport.streams import on_stream
from ...transport.threads import in_background


class Backlog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()  # The first one is running.
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._last_on_gpu: CudaWork | None = None

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, call: Callable[[], Any], device: torch.device, tensors: Sequence[torch.Tensor]) -> Future[Any]:
        """`call` must wait for its own work. On a GPU, the future's value is the `Work` of the stream that did."""
        call = functools.partial(_run_in_modes, call, torch.is_inference_mode_enabled(), torch.is_grad_enabled())
        if device.type == "cuda":
            issuer = torch.cuda.current_stream(device)
            call = functools.partial(self._run_on_gpu, call, issuer, issuer.record_event(), tensors)
        future: Future[Any] = Future()
        with self._lock:
            self._calls.append((functools.partial(contextvars.copy_context().run, call), future))
            if len(self._calls) == 1:
                in_background(self._run)
        return future

    def drain(self) -> None:
        """What the caller does next comes after every call so far, on the host and on its stream."""
        for future in self._futures():
            finish(future)
        if self._last_on_gpu and not torch.cuda.is_current_stream_capturing():
            work, self._last_on_gpu = self._last_on_gpu, None
            work.wait()

    def ends_within(self, seconds: float) -> bool:
        return not wait(self._futures(), seconds).not_done

    def _futures(self) -> list[Future[Any]]:
        with self._lock:
            return [future for _, future in self._calls]

    def _run(self) -> None:
        has_more = True
        while has_more:
            call, future = self._calls[0]
            try:
                settle = functools.partial(future.set_result, call())
            except BaseException as error:
                settle = functools.partial(future.set_exception, error)
            del call  # It holds the tensors, which the caller may free as soon as it has waited.
            with self._lock:
                self._calls.popleft()
                has_more = bool(self._calls)
            settle()

    def _run_on_gpu(
        self, call: Callable[[], None], issuer: torch.cuda.Stream, issued: Any, tensors: Sequence[torch.Tensor]
    ) -> CudaWork:
        torch.cuda.set_device(device := issuer.device)
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        with on_stream(stream := self._streams[device]):
            stream.wait_event(issued)
            call()
        self._last_on_gpu = CudaWork(issuer, stream, None, tensors)
        return self._last_on_gpu


def _run_in_modes(call: Callable[[], Any], is_inference: bool, has_grad: bool) -> Any:
    with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
        return call()


def finish(future: Future[Any]) -> None:
    """As with Gloo, Ctrl-C is raised once the call has ended, so a handler finds whole tensors. A second one is not."""
    try:
        wait([future])
    finally:
        wait([future])
