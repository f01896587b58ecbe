"""The one timer behind every experiment."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from ...configs.formats.results import Row, rounded
from ...parallel.communicator import Communicator, gather_values
from ...parallel.transport.streams import on_stream

_BURST_BYTES, _LONGEST_BURST = {"cpu": 1 << 18, "cuda": 1 << 28}, 16
_capture_lock = threading.Lock()  # Entering a capture synchronizes the device, which would break another rank's.


@dataclass(frozen=True)
class Timed:
    run: Callable[[], object]
    reset: Callable[[], object] = lambda: None  # Not timed. It restores the input of an operation that works in place.
    around: Callable[[], AbstractContextManager[object]] = nullcontext  # Entering and leaving it is not timed.


@dataclass(frozen=True)
class Timing:
    samples: np.ndarray  # Microseconds, as [ranks, iterations]. The percentiles are those of the slowest rank.
    method: Literal["linear", "nearest"] = "linear"

    @property
    def median_us(self) -> float:
        return self._percentile(50)

    def cells(self) -> Row:
        columns = {"time_us": 50, "time_p10_us": 10, "time_p90_us": 90}
        return {name: rounded(self._percentile(percent)) for name, percent in columns.items()}

    def _percentile(self, percent: int) -> float:
        return float(np.percentile(self.samples.max(axis=0), percent, method=self.method))


def on_one_stream(comm: Communicator) -> AbstractContextManager[None]:
    """A stream for the checks and the captures alike, since PyTorch's symmetric-memory kernels must keep to one."""
    if comm.device.type == "cpu" or torch.cuda.current_stream(comm.device) != torch.cuda.default_stream(comm.device):
        return nullcontext()
    comm.synchronize()
    return on_stream(_stream_that_can_capture(comm.device))


@functools.cache  # Each stream has its own cache of memory.
def _stream_that_can_capture(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def time_round_robin(
    comm: Communicator,
    candidates: Sequence[Timed],
    size_bytes: int | None,
    iterations: int,
    warmup: int,
    graph: bool = False,
) -> list[Timing]:
    """Every rank must call this with the same candidates. `graph` needs `on_one_stream`.

    A sample starts at a barrier, which removes launch skew. It is a burst of calls when `size_bytes` is small, as in
    nccl-tests. The candidates take turns sample by sample, so their ratios hold even if the speed drifts.
    """
    fitting = 1 if size_bytes is None else _BURST_BYTES[comm.device.type] // max(size_bytes, 1)
    burst = max(1, min(_LONGEST_BURST, fitting))
    bursts = [
        as_graph(comm, candidate.run, burst) if graph else _repeat(candidate.run, burst) for candidate in candidates
    ]
    samples: list[list[float]] = [[] for _ in candidates]
    for _ in range(warmup + iterations):
        for candidate, run, taken in zip(candidates, bursts, samples, strict=True):
            candidate.reset()
            comm.barrier()
            with candidate.around():
                taken.append(_elapsed_us(comm, run) / burst)
    of_ranks = np.array(gather_values(comm, [taken[warmup:] for taken in samples]))
    return [Timing(of_ranks[:, index]) for index in range(len(candidates))]


def _repeat(run: Callable[[], object], times: int) -> Callable[[], None]:
    def repeated() -> None:
        for _ in range(times):
            run()

    return repeated


def as_graph(comm: Communicator, run: Callable[[], object], times: int) -> Callable[[], None]:
    comm.synchronize()
    gather_values(comm, None)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(comm.device)
    with _capture_lock, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        _repeat(run, times)()
    gather_values(comm, None)
    return graph.replay


def _elapsed_us(comm: Communicator, run: Callable[[], None]) -> float:
    if comm.device.type == "cpu":
        started = time.perf_counter()
        run()
        return (time.perf_counter() - started) * 1e6
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    run()
    end.record()
    comm.synchronize()
    return start.elapsed_time(end) * 1e3
