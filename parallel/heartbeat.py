"""Holds the peers' deadlines off while this rank compiles. Unlike a flag, a heartbeat stops if the process dies."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PERIOD_S = 0.02


@contextmanager
def heartbeat(beat: Callable[[], object]) -> Iterator[None]:
    done = threading.Event()

    def keep_beating() -> None:
        while not done.wait(_PERIOD_S):
            beat()

    heart = threading.Thread(target=keep_beating, name="thinreduce-heartbeat", daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
