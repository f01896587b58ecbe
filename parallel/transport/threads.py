"""The threads that let a rank keep its deadlines, and see Ctrl-C, during calls that would block it."""

import atexit
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")
EXIT_GRACE_S = 5.0  # How long the interpreter's exit waits for work that is still running.
LINGER_S = 0.25  # How long a rank that leaves waits for its peers, before it puts off the rest.
_BACKGROUND = "thinreduce-background"
_HEARTBEAT_S = 0.02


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


def join_all(threads: Iterable[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in filter(threading.Thread.is_alive, threads):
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
    poll(lambda: not _is_gloo_working(), EXIT_GRACE_S)


def _is_gloo_working() -> bool:
    """Gloo's threads take the GIL to free a call's tensors, after its caller has gone on.

    PyTorch joins them only with the last reference to their group, and a communicator holds one. Reading a file lets go
    of the GIL, so a thread that was waiting for it shows as running.
    """
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # The thread has ended.
            if b"(pt_gloo_runloop) R" in (task / "stat").read_bytes():
                return True
    return False


_last_hooks: list[Callable[[], None]] = []
at_exit(_run_last_hooks)
# A thread that asks for the GIL from C++ while the interpreter is being torn down aborts the process.
before_exit(lambda: join_all([each for each in threading.enumerate() if each.name == _BACKGROUND], EXIT_GRACE_S))
