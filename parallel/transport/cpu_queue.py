"""Orders a communicator's calls on the CPU, where a worker thread runs the async ones."""

import contextvars
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import CommError
from .exiting import EXIT_GRACE_S, at_exit, before_exit
from .work import Action, Work
from .worker import Job, Worker


class CpuQueue:
    def __init__(self, abort: Action, raise_if_failed: Action, report_failure: Action) -> None:
        """`report_failure` also notes that the caller knows. After `run`, the call's own guard does that."""
        self._abort, self._raise_if_failed, self._report_failure = abort, raise_if_failed, report_failure
        self._worker: Worker | None = None
        self._last: Job | None = None

    def run(self, action: Callable[..., None], tensors: Sequence[torch.Tensor] = ()) -> None:
        if self._last:
            self.synchronize()
        action(*tensors)
        self._raise_if_failed()

    def submit(self, action: Action, result: Any, tensors: Sequence[torch.Tensor]) -> Work:
        self._worker = self._worker or Worker("thinreduce-async")
        _with_workers.add(self)
        # The context says whether launches are checked or emulated.
        job = self._worker.submit(functools.partial(contextvars.copy_context().run, action))
        if not self._worker.is_open:  # Asked afterwards, because another thread may shut it down meanwhile.
            raise RuntimeError("the communicator takes no more async calls")
        self._last = job
        return _CpuWork(self._last, result, self._abort, self._report_failure)

    def synchronize(self) -> None:
        if self._last:
            _finish(self._last, self._abort)
            self._last = None

    def drain(self) -> None:
        """Waits for the calls that are left, which end soon after an abort, and takes no more async ones."""
        if self._worker:
            self._worker.shutdown()


_with_workers: weakref.WeakSet[CpuQueue] = weakref.WeakSet()


def _finish_pending_calls() -> None:
    """At exit, pending calls get a moment. A rank that has crashed would otherwise linger until they timed out."""
    queues, deadline = list(_with_workers), time.monotonic() + EXIT_GRACE_S
    pending = [(call, queue) for queue in queues if (call := queue._last)]
    try:
        for call, _ in pending:
            call.wait(deadline - time.monotonic())
    finally:
        for call, queue in pending:
            if not call.is_done:
                queue._abort()
    for queue in queues:
        if queue._worker:
            queue._worker.flush()


def _finish_chained_calls() -> None:
    """A callback may issue the next call, and no worker may still be busy when the teardown begins."""
    if any(not each.daemon and each is not threading.current_thread() for each in threading.enumerate()):
        return  # A child of multiprocessing gets here before its other threads end, and their calls are no chain.
    deadline, busy = time.monotonic() + EXIT_GRACE_S, list(_with_workers)
    while busy:
        before = {queue: queue._last for queue in _with_workers}
        _finish_pending_calls()
        busy = [queue for queue in list(_with_workers) if queue._last is not before.get(queue)]
        if time.monotonic() > deadline:
            for queue in busy:
                queue._abort()
                queue.drain()


# The first is for whatever waits for such a call, and the second for the calls of threads that outlive the main one.
before_exit(_finish_pending_calls)
at_exit(_finish_chained_calls)
os.register_at_fork(after_in_child=_with_workers.clear)


def _finish(job: Job, abort: Action) -> None:
    try:
        job.wait()
    except BaseException:
        # Ctrl-C reaches only this thread, and the worker would keep spinning.
        abort()
        job.wait(EXIT_GRACE_S)  # Until it has ended, it may write the output.
        raise


@dataclass(repr=False)
class _CpuWork:
    _job: Job
    _result: Any
    _abort: Action
    _raise_if_failed: Action

    def wait(self) -> Any:
        _finish(self._job, self._abort)
        try:
            self._raise_if_failed()
        except CommError:
            # The peers are told of an abort, and this rank of its cause.
            if (cause := self._job.error) and not isinstance(cause, CommError):
                raise cause from None
            raise
        self._job.raise_if_failed()
        return self._result

    def is_completed(self) -> bool:
        return self._job.is_done

    def then(self, finish: Callable[[], Any]) -> torch.futures.Future[Any]:
        def after_call(_: object) -> Any:
            self.wait()
            return finish()

        # Only an exception that a callback raises reaches a waiter in C++ as an error.
        ended: torch.futures.Future[None] = torch.futures.Future()
        result = ended.then(after_call)
        self._job.when_done(lambda: ended.set_result(None))
        return result
