"""The thread that waits for Gloo's transfers, because such a wait cannot be interrupted.

A `ThreadPoolExecutor` would be joined at exit, even while it waits for a dead peer, and takes no work once the exit has
begun. It also made an all-reduce of 16 KiB 20% to 50% slower (measured on 2 CPU cores).
"""

import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable


def never_preempt() -> None:
    """On waking, this thread and those that it starts wait for a free core, or for the scheduler's next tick."""
    with contextlib.suppress(OSError):  # A refusal costs only speed.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Job:
    def __init__(self, action: Callable[[], None]) -> None:
        self._actions, self._is_done, self._until_done = [action], False, threading.Lock()
        self._error: BaseException | None = None
        self._until_done.acquire()

    def run(self) -> None:
        try:
            self._actions.pop()()  # So that an idle worker keeps nothing alive.
        except BaseException as error:
            self._error = error
        self._is_done = True
        self._until_done.release()

    def is_done_within(self, seconds: float) -> bool:
        return self._is_done or self._until_done.acquire(timeout=seconds) or self._is_done

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error


class Waiter:
    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_run_jobs, args=(self._jobs,), name=name, daemon=True)
        self._thread.start()
        # At exit an idle thread can be left, whereas one that wakes would race with the interpreter's end.
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, action: Callable[[], None]) -> Job:
        self._jobs.put(job := Job(action))
        return job

    def shutdown(self) -> None:
        """Waits for the jobs that are left."""
        self._jobs.put(None)
        self._thread.join()


def _run_jobs(jobs: "queue.SimpleQueue[Job | None]") -> None:
    never_preempt()
    for job in iter(jobs.get, None):
        job.run()
