"""Ctrl-C during a call that a program takes for Gloo's."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch


@contextmanager
def deferring_ctrl_c(device: torch.device) -> Iterator[None]:
    """As with Gloo, it is raised once the call has ended, so the peers' calls do not fail. A second one is not."""
    is_exposed = device.type == "cpu" and threading.current_thread() is threading.main_thread()
    if not (is_exposed and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    interrupted: list[FrameType | None] = []

    def defer(_: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, handler)
        interrupted.append(frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for frame in interrupted:
            handler(signal.SIGINT, frame)
