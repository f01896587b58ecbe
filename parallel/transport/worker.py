"""A thread that runs jobs in order, and survives a Ctrl-C at any point in the thread that hands them over.

A `ThreadPoolExecutor` does not: its locks are taken in Python code, where an interrupt can leave one held for good. It
is also joined at exit, even while it waits for a dead peer, and takes no work once the exit has begun. Around Gloo's
transfers, it made an all-reduce of 16 KiB 20% to 50% slower (measured on 2 CPU cores).
"""

import collections
import contextlib
import functools
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable

from .exiting import Daemon

_RECHECK_S = 0.1


class Job:
    def __init__(self, action: Callable[[], object]) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self._actions = [action]  # Taken out when it runs, so that a finished job holds no tensors.
        self._callbacks: collections.deque[Callable[[], object]] = collections.deque()
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            self._actions.pop()()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._running.release()
        self._call_back()

    def wait(self, seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        # The lock only wakes the waiters, since one that is interrupted may keep it.
        while not self.is_done and (left_s := deadline - time.monotonic()) > 0:
            if self._running.acquire(timeout=min(left_s, _RECHECK_S)):
                self._running.release()

    def is_done_within(self, seconds: float) -> bool:
        self.wait(seconds)
        return self.is_done

    def raise_if_failed(self) -> None:
        if self.error:
            raise self.error

    def when_done(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.is_done:
            self._call_back()

    def _call_back(self) -> None:
        with contextlib.suppress(IndexError):  # Two threads may be here, and each callback goes to one of them.
            while True:
                self._callbacks.popleft()()


class Worker:
    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = Daemon(name, functools.partial(_serve, self._jobs))
        self._stop = weakref.finalize(self, _stop, self._thread, self._jobs)
        self._stop.atexit = False  # A later exit hook may still need it.
        self._thread.start()

    @property
    def is_open(self) -> bool:
        """A job that is submitted after a shutdown never runs."""
        return self._stop.alive

    def submit(self, action: Callable[[], object]) -> Job:
        self._jobs.put(job := Job(action))
        return job

    def flush(self) -> None:
        """Waits for the jobs so far and their callbacks, unless the worker stops."""
        last = self.submit(lambda: None)
        while self.is_open and not last.is_done:
            last.wait(_RECHECK_S)

    def stop(self) -> None:
        """The thread ends after the jobs that are left, and the interpreter's exit waits for that."""
        self._stop()

    def shutdown(self) -> None:
        """Waits for the jobs that are left, unless one of them calls it."""
        self._stop()
        self._jobs.put(None)  # In case an earlier shutdown was interrupted halfway.
        if self._thread is not threading.current_thread():
            self._thread.join()


def _stop(thread: Daemon, jobs: "queue.SimpleQueue[Job | None]") -> None:
    thread.is_ending = True
    jobs.put(None)


def _serve(jobs: "queue.SimpleQueue[Job | None]") -> None:
    while job := jobs.get():
        job.run()
        del job
