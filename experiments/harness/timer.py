"""The one timer behind every experiment."""

import functools
import random
import resource
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal, Self, TypeVar

import numpy as np
import torch

from ...configs.formats.results import Row, rounded
from ...parallel.communicator import Communicator, gather_values
from ...parallel.transport.streams import on_stream

_Item = TypeVar("_Item")
_FEWEST_KEPT = 3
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
    preempted: np.ndarray  # For each iteration, whether any rank's thread was.
    method: Literal["linear", "nearest"] = "linear"

    @classmethod
    def of_ranks(cls, taken: np.ndarray) -> Self:
        """From pairs of a time and whether the thread was preempted, as [ranks, iterations, 2]."""
        return cls(taken[..., 0], taken[..., 1].sum(axis=0) > 0)

    @property
    def kept(self) -> np.ndarray:
        """Which iterations count. Where nearly all are preempted, as with more ranks than cores, that is the cost."""
        undisturbed = ~self.preempted
        are_enough = undisturbed.sum() >= max(_FEWEST_KEPT, len(undisturbed) / 4)
        return undisturbed if are_enough else np.ones_like(undisturbed)

    @property
    def median_us(self) -> float:
        return self._percentile(50)

    def cells(self) -> Row:
        columns = {"time_us": 50, "time_p10_us": 10, "time_p90_us": 90}
        times = {name: rounded(self._percentile(percent)) for name, percent in columns.items()}
        return times | {"iterations": int(self.kept.sum())}

    def _percentile(self, percent: int) -> float:
        return float(np.percentile(self.samples.max(axis=0)[self.kept], percent, method=self.method))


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
    burst = burst_length(size_bytes, comm.device.type)
    bursts = [
        as_graph(comm, candidate.run, burst) if graph else _repeat(candidate.run, burst) for candidate in candidates
    ]
    samples: list[list[tuple[float, bool]]] = [[] for _ in candidates]
    for index in shuffled_rounds(range(len(candidates)), warmup + iterations):
        candidates[index].reset()
        comm.barrier()
        with candidates[index].around():
            elapsed_us, is_preempted = _sample(comm, bursts[index])
        samples[index].append((elapsed_us / burst, is_preempted))
    of_ranks = np.array(gather_values(comm, [taken[warmup:] for taken in samples]))
    return [Timing.of_ranks(of_ranks[:, index]) for index in range(len(candidates))]


def burst_length(size_bytes: int | None, device_type: str) -> int:
    fitting = 1 if size_bytes is None else _BURST_BYTES[device_type] // max(size_bytes, 1)
    return max(1, min(_LONGEST_BURST, fitting))


def shuffled_rounds(items: Sequence[_Item], rounds: int) -> Iterator[_Item]:
    """Each once per round, so that none always finds the caches as the same other left them. All ranks agree."""
    generator = random.Random(0)
    for _ in range(rounds):
        yield from generator.sample(items, len(items))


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


def _sample(comm: Communicator, run: Callable[[], None]) -> tuple[float, bool]:
    """Its microseconds, and whether this thread was preempted."""
    if comm.device.type == "cpu":
        before, started = _preemptions(), time.perf_counter()
        run()
        return (time.perf_counter() - started) * 1e6, _preemptions() > before
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    before = _preemptions()
    start.record()
    run()
    end.record()
    is_preempted = _preemptions() > before  # From here on, the GPU does not need the host.
    comm.synchronize()
    return start.elapsed_time(end) * 1e3, is_preempted


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw
