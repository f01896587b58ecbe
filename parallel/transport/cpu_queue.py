"""Orders a communicator's calls on the CPU, where a worker thread runs the async ones."""

import contextlib
import contextvars
import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import CommError
from .threads import EXIT_GRACE_S, before_exit
from .work import Action, Work


class CpuQueue:
    def __init__(self, abort: Action, raise_if_failed: Action, report_failure: Action) -> None:
        """`report_failure` also notes that the caller knows. After `run`, the call's own guard does that."""
        self._abort, self._raise_if_failed, self._report_failure = abort, raise_if_failed, report_failure
        self._worker: ThreadPoolExecutor | None = None
        self._last: Future[None] | None = None

    def run(self, action: Callable[..., None], tensors: Sequence[torch.Tensor] = ()) -> None:
        if self._last:
            self.synchronize()
        action(*tensors)
        self._raise_if_failed()

    def submit(self, action: Action, result: Any, tensors: Sequence[torch.Tensor]) -> Work:
        self._worker = self._worker or ThreadPoolExecutor(1, "thinreduce-async")
        _with_workers.add(self)
        # The context says whether launches are checked or emulated.
        self._last = self._worker.submit(contextvars.copy_context().run, action)
        return _CpuWork(self._last, result, self._abort, self._report_failure)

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
