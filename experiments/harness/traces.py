"""Times runs, and keeps for each a timeline that shows its median time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...configs.formats.results import Row, Span, rounded, spans_as_text
from ...parallel.communicator import Communicator, gather_values
from ...parallel.tracing import timeline
from .timer import Timed, Timing, time_round_robin


class Traced(NamedTuple):
    timing: Timing
    spans: list[Span]  # Of the slowest rank, in the sample that is closest to the median,
    length_us: float  # which took this long.

    def busy_us(self, *names: str) -> float:
        return sum(span.end_us - span.start_us for span in self.spans if span.name in names)

    def cells(self) -> Row:
        return self.timing.cells() | {"timeline": spans_as_text(self.spans), "timeline_us": rounded(self.length_us)}


def trace_round_robin(
    comm: Communicator, runs: Sequence[Callable[[], object]], iterations: int, warmup: int
) -> list[Traced]:
    """Collective. On a GPU, tracing adds events between the kernels, so the times come from untraced samples."""
    traces: list[list[list[Span]]] = [[] for _ in runs]
    traced = [
        Timed(run, around=functools.partial(_recording, comm, kept)) for run, kept in zip(runs, traces, strict=True)
    ]
    untraced = map(Timed, runs if comm.device.type == "cuda" else [])
    timings, results = time_round_robin(comm, [*traced, *untraced], None, iterations, warmup), []
    for kept, with_tracing, timed in zip(traces, timings, timings[-len(runs) :], strict=False):
        # The median is one of the samples, and not the mean of two, so that a timeline can show it.
        timing, slowest = replace(timed, method="nearest"), with_tracing.samples.max(axis=0)
        sample = np.abs(slowest - timing.median_us).argmin()
        spans = gather_values(comm, kept[warmup + sample])[with_tracing.samples[:, sample].argmax()]
        results.append(Traced(timing, [Span(*span) for span in spans], float(slowest[sample])))
    return results


@contextmanager
def _recording(comm: Communicator, kept: list[list[Span]]) -> Iterator[None]:
    with timeline(comm) as spans:
        yield
    kept.append(spans)
