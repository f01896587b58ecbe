"""The threads that let a rank keep its deadlines, and see Ctrl-C, during calls that would block it."""

import atexit
import ctypes
import multiprocessing
import os
import platform
import queue
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")
EXIT_GRACE_S = 5.0  # How long the interpreter's exit waits for work that is still running.
LINGER_S = 0.25  # How long a rank that leaves waits for its peers, before it puts off the rest.
_BACKGROUND = "thinreduce-background"
_HEARTBEAT_S = 0.02
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # The C library has no wrapper for it.
_SHORTEST_SLICE_NS = 100_000


def in_background(action: Callable[[], Result]) -> Future[Result]:
    """For a call that cannot be interrupted. Its thread can be abandoned, whereas an executor's is joined at exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_BACKGROUND, daemon=True).start()
    return future


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """For work on a GPU, where a blocking wait would see neither Ctrl-C nor a deadline."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0)
    return True


def _join_background() -> None:
    """A thread that returns from C++ while the interpreter is being torn down aborts the process."""
    deadline = time.monotonic() + EXIT_GRACE_S
    for thread in threading.enumerate():
        if thread.name == _BACKGROUND and thread.is_alive():
            thread.join(max(0.0, deadline - time.monotonic()))


@contextmanager
def heartbeat(beat: Callable[[], object]) -> Iterator[None]:
    done = threading.Event()

    def keep_beating() -> None:
        while not done.wait(_HEARTBEAT_S):
            beat()

    heart = threading.Thread(target=keep_beating, name="thinreduce-heartbeat", daemon=True)
    try:
        heart.start()
        yield
    finally:
        done.set()
    heart.join()


def before_exit(hook: Callable[[], None]) -> None:
    """Unlike an `atexit` hook, it runs before executors are joined, and in the children of multiprocessing too."""
    threading._register_atexit(hook)  # type: ignore[attr-defined]


def last_at_exit(hook: Callable[[], None]) -> None:
    """It runs after this package's other hooks, and in the children of multiprocessing too."""
    _last_hooks.append(hook)


def _run_last_hooks() -> None:
    for hook in _last_hooks:
        hook()


def _run_last_hooks_in_child() -> None:
    if multiprocessing.parent_process():  # It may skip `atexit`.
        _run_last_hooks()


_last_hooks: list[Callable[[], None]] = []
atexit.register(_run_last_hooks)
before_exit(_run_last_hooks_in_child)
before_exit(_join_background)


def urgent_worker(name: str) -> ThreadPoolExecutor:
    """One thread. Those that it starts are urgent too."""
    return ThreadPoolExecutor(1, name, initializer=_ask_for_short_slices)


def become_patient() -> None:
    """On waking, this thread and those that it starts wait for a free core, or for the scheduler's next tick."""
    _ask_for_short_slices(os.SCHED_BATCH)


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


class JobQueue:
    """One patient thread. An executor's futures would cost a small exchange more than its transfers do."""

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
    become_patient()
    for job in iter(jobs.get, None):
        job.run()


def _ask_for_short_slices(policy: int = os.SCHED_OTHER) -> None:
    """From Linux 6.12 on, these preempt longer ones. It needs no privilege, and gives no larger share of the core."""
    number = _SCHED_SETATTR.get(platform.machine())
    if number and os.sched_getscheduler(0) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        # The fields are size, policy, flags, nice, priority, runtime, deadline and period. A refusal costs only speed.
        attributes = struct.pack("IIQiIQQQ", 48, policy, 0, nice, 0, _SHORTEST_SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(0), attributes, ctypes.c_long(0))
