"""The threads that let a rank keep its deadlines, and see Ctrl-C, during calls that would block it."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from .exiting import Daemon

Result = TypeVar("Result")
LINGER_S = 0.25  # How long a rank that leaves waits for its peers, before it puts off the rest.
_HEARTBEAT_S = 0.02


def in_background(action: Callable[[], Result]) -> Future[Result]:
    """For a call that cannot be interrupted. Its thread can be abandoned, whereas an executor's is joined at exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    Daemon("thinreduce-background", run, is_ending=True).start()
    return future


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """For work on a GPU, where a blocking wait would see neither Ctrl-C nor a deadline."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0)
    return True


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
