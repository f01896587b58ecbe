"""The threads that let a rank keep its deadlines, and see Ctrl-C, during calls that would block it."""

import ctypes
import os
import platform
import struct
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")
EXIT_GRACE_S = 5.0  # How long the interpreter's exit waits for work that is still running.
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


before_exit(_join_background)


def urgent_worker(name: str) -> ThreadPoolExecutor:
    """One thread. Those that it starts are urgent too."""
    return ThreadPoolExecutor(1, name, initializer=_ask_for_short_slices)


def _ask_for_short_slices() -> None:
    """From Linux 6.12 on, these preempt longer ones. It needs no privilege, and gives no larger share of the core."""
    number = _SCHED_SETATTR.get(platform.machine())
    if number and os.sched_getscheduler(0) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        # The fields are size, policy, flags, nice, priority, runtime, deadline and period. A refusal costs only speed.
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, _SHORTEST_SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(0), attributes, ctypes.c_long(0))
