"""Runs a communicator's calls one after another, in the order they were issued, whichever thread or stream asks.

The communicator's lock is held around `run` and `submit`.
"""

import contextlib
import contextvars
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch

from ..errors import CommError
from .threads import EXIT_GRACE_S, before_exit, urgent_worker

Action = Callable[[], None]


class Work(Protocol):
    """A collective that was started with `async_op=True`."""

    def wait(self) -> Any:
        """Returns the result. On a GPU it orders the current stream after the call, and does not block the host."""
        ...

    def is_completed(self) -> bool: ...


def future_of(work: Work, finish: Callable[[], Any]) -> torch.futures.Future[Any]:
    """The future of what `finish` returns once the call has ended."""
    return cast(_CpuWork | _CudaWork, work).then(finish)


class CpuQueue:
    def __init__(self, abort: Action, raise_if_failed: Action) -> None:
        self._abort, self._raise_if_failed = abort, raise_if_failed
        self._worker: ThreadPoolExecutor | None = None
        self._last: Future[None] | None = None

    def run(self, action: Action) -> None:
        if self._last:
            self.synchronize()
        action()
        self._raise_if_failed()

    def submit(self, action: Action, result: Any, tensors: Sequence[torch.Tensor]) -> Work:
        self._worker = self._worker or urgent_worker("thinreduce-async")
        _with_workers.add(self)
        # The context says whether launches are checked or emulated.
        self._last = self._worker.submit(contextvars.copy_context().run, action)
        return _CpuWork(self._last, result, self._abort, self._raise_if_failed)

    def synchronize(self) -> None:
        if self._last:
            _finish(self._last, self._abort)
            self._last = None

    def drain(self) -> None:
        """Waits for the calls that are left, which end soon after an abort, and takes no more async ones."""
        if self._worker:
            with contextlib.suppress(RuntimeError):  # The worker cannot join itself, and has no need to.
                self._worker.shutdown()


_with_workers: weakref.WeakSet[CpuQueue] = weakref.WeakSet()


def _abort_pending_calls() -> None:
    """A worker is joined at exit, so a rank that has crashed would otherwise linger until its call timed out."""
    pending = {queue._last: queue for queue in _with_workers if queue._last}
    try:
        wait(pending, EXIT_GRACE_S)
    finally:
        for call, queue in pending.items():
            if not call.done():
                queue._abort()


before_exit(_abort_pending_calls)
os.register_at_fork(after_in_child=_with_workers.clear)


def _finish(future: Future[None], abort: Action) -> None:
    try:
        wait([future])
    except BaseException:
        # Ctrl-C reaches only this thread, and the worker would keep spinning.
        abort()
        wait([future], EXIT_GRACE_S)  # Until it has ended, it may write the output.
        raise


@dataclass(repr=False)
class _CpuWork:
    _future: Future[None]
    _result: Any
    _abort: Action
    _raise_if_failed: Action

    def wait(self) -> Any:
        _finish(self._future, self._abort)
        try:
            self._raise_if_failed()
        except CommError:
            # The peers are told of an abort, and this rank of its cause.
            if (cause := self._future.exception()) and not isinstance(cause, CommError):
                raise cause from None
            raise
        self._future.result()
        return self._result

    def is_completed(self) -> bool:
        return self._future.done()

    def then(self, finish: Callable[[], Any]) -> torch.futures.Future[Any]:
        def after_call(_: object) -> Any:
            self.wait()
            return finish()

        # Only an exception that a callback raises reaches a waiter in C++ as an error.
        ended: torch.futures.Future[None] = torch.futures.Future()
        result = ended.then(after_call)
        self._future.add_done_callback(lambda _: ended.set_result(None))
        return result


class CudaQueue:
    def __init__(self, device: torch.device, abort: Action) -> None:
        self._device, self._abort = device, abort
        self._side = torch.cuda.Stream(device, priority=-1)
        self._last: torch.cuda.Stream | None = None

    def run(self, action: Action) -> None:
        # Making a stream's object costs more than the rest of a call, and the stream seldom changes.
        if self._last is None or self._last.cuda_stream != torch._C._cuda_getCurrentRawStream(self._device.index):
            self._follow(torch.cuda.current_stream(self._device))
        action()

    def _follow(self, stream: torch.cuda.Stream) -> None:
        # A capture may not depend on work outside it, nor the reverse. Ordering a replay is the caller's job.
        if self._last is not None and _is_capturing(self._last) == _is_capturing(stream):
            stream.wait_stream(self._last)
        self._last = stream

    def submit(self, action: Action, result: Any, tensors: Sequence[torch.Tensor]) -> Work:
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

    def drain(self) -> None:
        """Orders the current stream after the calls that are left."""
        self.run(lambda: None)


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

    def then(self, finish: Callable[[], Any]) -> torch.futures.Future[Any]:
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
