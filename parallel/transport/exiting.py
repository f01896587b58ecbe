"""The interpreter's exit, where a thread that asks for the GIL from C++ during the teardown aborts the process."""

import atexit
import contextlib
import multiprocessing
import re
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

EXIT_GRACE_S = 5.0  # How long the exit waits for work that is still running.
_QUIET_S = 0.02  # A thread that waits for the GIL wakes every 5 ms.
_ACTIVITY = re.compile(rb"\n(?:State|voluntary_ctxt_switches):\t(\w+)")


class Daemon(threading.Thread):
    """The exit leaves it alone while it idles, and waits for it once it is ending, when it frees what it has held."""

    def __init__(self, name: str, run: Callable[[], None], is_ending: bool = False) -> None:
        super().__init__(target=run, name=name, daemon=True)
        self.is_ending = is_ending


def join_all(threads: Iterable[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0.0, deadline - time.monotonic()))


def before_exit(hook: Callable[[], None]) -> None:
    """It runs when the main thread ends, which is before the others do, and in the children of multiprocessing too."""
    threading._register_atexit(hook)  # type: ignore[attr-defined]


def at_exit(hook: Callable[[], None]) -> None:
    """Like `atexit.register`, which the children of multiprocessing may skip."""
    atexit.register(hook)
    before_exit(lambda: hook() if multiprocessing.parent_process() else None)


def last_at_exit(hook: Callable[[], None]) -> None:
    """It runs after this package's other hooks."""
    _last_hooks.append(hook)


def _run_last_hooks() -> None:
    for hook in _last_hooks:
        hook()
    _join_ending_threads()
    _wait_for_gloo()


def _join_ending_threads() -> None:
    """What one of them frees may end another."""
    deadline = time.monotonic() + EXIT_GRACE_S
    while ending := [each for each in threading.enumerate() if isinstance(each, Daemon) and each.is_ending]:
        join_all(ending, deadline - time.monotonic())
        for each in ending:
            each.is_ending = False  # One that is stuck gets no second grace.


def _wait_for_gloo() -> None:
    """Gloo's threads take the GIL to free a call's tensors, after its caller has gone on.

    PyTorch joins them only with the last reference to their group, and a communicator holds one.
    """
    deadline, before = time.monotonic() + EXIT_GRACE_S, _gloo_activity()
    while before and time.monotonic() < deadline:
        time.sleep(_QUIET_S)
        if (now := _gloo_activity()) == before and all(state == b"S" for state, *_ in now):
            return
        before = now


def _gloo_activity() -> list[list[bytes]]:
    """Each thread's state, and how often it has gone to sleep."""
    found = []
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # The thread has ended.
            if (status := (task / "status").read_bytes()).startswith(b"Name:\tpt_gloo_runloop"):
                found.append(_ACTIVITY.findall(status))
    return found


_last_hooks: list[Callable[[], None]] = []
at_exit(_run_last_hooks)
before_exit(_join_ending_threads)
