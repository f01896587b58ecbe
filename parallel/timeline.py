"""Records when a rank's GEMMs and collectives really ran."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .communicator import Communicator
from .observers import Action, IssuedCall, observing


class Span(NamedTuple):
    name: str  # "gemm", or the communicator's call.
    start_us: float
    end_us: float


def spans_as_text(spans: list[Span]) -> str:
    return " | ".join(f"{name} {start:.1f} {end:.1f}" for name, start, end in spans)


def spans_from_text(text: str) -> list[Span]:
    try:
        return [
            Span(name, float(start), float(end)) for name, start, end in map(str.split, text.split("|") if text else [])
        ]
    except ValueError:
        raise ValueError(f"a timeline is 'name start end', repeated with | between, not {text[:60]!r}") from None


@contextmanager
def timeline(comm: Communicator) -> Iterator[list[Span]]:
    """Yields a list that, once the block has ended, holds its spans in the order that they started."""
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
