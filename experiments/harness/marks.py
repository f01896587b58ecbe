"""Runs calls with tracing on, and reads back when each program passed its marks."""

from collections.abc import Callable
from typing import Any

import torch

from ...kernels.trace import END, MARK_WORDS, Log
from ...kernels.workspace_layout import MAX_PROGRAMS
from ...parallel.communicator import Communicator, dispatcher_of, gather_values, set_trace
from ...parallel.transport.rendezvous import ProcessRendezvous
from ...toolchain.specialization import Int32

Marks = list[list[tuple[str, int]]]  # For each program, each mark's name and time in nanoseconds.
MOST_MARKS = 250_000  # Of a rank.
_SAMPLES = 9


def measure_marks(comm: Communicator, run: Callable[[], Any]) -> list[Marks]:
    """Collective. Every rank's marks on one clock, in the run whose length is the median."""

    def sample(log: torch.Tensor) -> None:
        log[:, 0] = 0
        comm.barrier()  # So that the ranks start together.
        run()
        comm.synchronize()

    # A first run without any room only counts the marks.
    sample(counts := _start_log(comm, 0))
    needs = [len(counts[counts > 0]), int(counts.max()), int(counts.sum())]
    programs, capacity, total = map(max, zip(*gather_values(comm, needs), strict=True))
    if total > MOST_MARKS:
        raise ValueError(
            f"a rank would make {total} marks, and the limit is {MOST_MARKS}: trace less, or use larger chunks"
        )
    sample(log := _start_log(comm, capacity))
    logs = []
    for _ in range(_SAMPLES):
        sample(log)
        logs.append(log[:programs].to("cpu", copy=True))
    samples = [_read(each, has_own_clock=_has_own_clock(comm)) for each in logs]
    lengths = [max(own[-1][1] for own in each if own) - min(own[0][1] for own in each if own) for each in samples]
    slowest = list(map(max, zip(*gather_values(comm, lengths), strict=True)))
    return gather_values(comm, samples[slowest.index(sorted(slowest)[_SAMPLES // 2])])


def _start_log(comm: Communicator, capacity: int) -> torch.Tensor:
    log = torch.empty(MAX_PROGRAMS.value, 1 + MARK_WORDS.value * capacity, dtype=torch.int64, device=comm.device)
    set_trace(comm, Log(log, Int32(capacity)))
    return log


def _has_own_clock(comm: Communicator) -> bool:
    dispatcher = dispatcher_of(comm)
    return comm.device.type == "cuda" and isinstance(dispatcher.rendezvous, ProcessRendezvous)


def _read(log: torch.Tensor, has_own_clock: bool) -> Marks:
    """Without the barrier's marks. Clocks that differ count from its end, which all ranks reach within a hop."""
    marks = []
    for row in log.numpy():
        if row[0] * MARK_WORDS.value >= len(row):
            raise ValueError("the traced function must make the same calls each time that it runs")
        records = row[1:].reshape(-1, MARK_WORDS.value)[: row[0]]
        marks.append([(each[1:].tobytes().rstrip(b"\0").decode(), int(each[0])) for each in records])
    barrier = 1 + [name for name, _ in marks[0]].index(END.value)
    origin, marks[0] = marks[0][barrier - 1][1] if has_own_clock else 0, marks[0][barrier:]
    if not marks[0]:
        raise ValueError("the traced function made no call of its communicator")
    return [[(name, time - origin) for name, time in own] for own in marks]
