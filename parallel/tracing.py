"""Lets a timeline or a counter see every call that a communicator is given."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..configs.formats.results import Span
from .transport.work import Action


class IssuedCall(NamedTuple):
    comm: Any
    name: str
    tensors: tuple[torch.Tensor, ...]  # For a plain collective, its input and its output.


# Called in the thread that issues a call. It returns the action to run, which may then run in another thread.
Observer = Callable[[IssuedCall, Action], Action]
OBSERVERS: list[Observer] = []


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    OBSERVERS.append(observer)
    try:
        yield
    finally:
        OBSERVERS.remove(observer)


def observed(call: IssuedCall, action: Action) -> Action:
    for observer in OBSERVERS.copy():
        action = observer(call, action)
    return action


@contextmanager
def timeline(comm: Any) -> Iterator[list[Span]]:
    """Yields a list that, once the block has ended, holds when each GEMM and collective ran, in order."""
    marks: list[tuple[str, Any, Any]] = []

    def mark() -> Any:
        if comm.device.type == "cpu":
            return time.perf_counter()
        return torch.cuda.current_stream(comm.device).record_event(torch.cuda.Event(enable_timing=True))

    def timed(call: IssuedCall, action: Action) -> Action:
        def run() -> None:
            start = mark()
            action()
            marks.append((call.name, start, mark()))

        return run if call.comm is comm else action

    def since_origin(moment: Any) -> float:
        return (moment - origin) * 1e6 if comm.device.type == "cpu" else origin.elapsed_time(moment) * 1e3

    spans: list[Span] = []
    origin = mark()
    with observing(timed):
        yield spans
    comm.synchronize()
    spans += [Span(name, since_origin(start), since_origin(end)) for name, start, end in marks]
    spans.sort(key=lambda span: span.start_us)
