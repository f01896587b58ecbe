"""Finds threads of one block that touch the same bytes between two barriers."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..ptx import Instruction
from .opcodes import Array
from .views import View


class Access(NamedTuple):
    instruction: Instruction
    threads: Array
    addresses: Array  # Each a multiple of `size`.
    size: int
    span: tuple[int, int]  # From the first byte to past the last.
    written: Array | None  # [thread, byte], or None for a load.
    is_atomic: bool
    time: int  # These two are those of `Views` when it was made.
    view_of: Array


class Race(NamedTuple):
    address: int
    size: int
    accesses: tuple[Access, Access]
    threads: tuple[int, int]


def find_races(accesses: Sequence[Access], views: Sequence[View]) -> Iterator[Race]:
    """The accesses are in program order. Threads may store equal values to one address, as Triton often has them do."""
    accesses = _near_writes(accesses)
    if all(each.is_atomic for each in accesses):
        return

    # The accesses are cut into cells of the narrowest one's size, and each cell's history is put in order.
    size = min(each.size for each in accesses)
    cells = np.concatenate([_cells(each, size) for each in accesses])
    order = np.argsort(cells, kind="stable")
    cells = cells[order]
    if (cells[1:] != cells[:-1]).all():
        return
    numbers = np.arange(len(accesses)).repeat([each.threads.size * each.size // size for each in accesses])[order]
    threads = np.concatenate([each.threads.repeat(each.size // size) for each in accesses])[order]
    writes, atomic, times = (
        np.array(column)[numbers]
        for column in zip(*[(a.written is not None, a.is_atomic, a.time) for a in accesses], strict=True)
    )
    values = np.concatenate([_values(each, size) for each in accesses])[order]

    # Each access is compared with the nearest writes of other threads before and after it.
    positions, write_positions = np.arange(len(cells)), np.flatnonzero(writes)
    earlier_writes, writers = np.cumsum(writes) - writes, threads[writes]
    starts_run = np.append(True, writers[1:] != writers[:-1])  # Of writes by one thread.
    run, edges = starts_run.cumsum(), np.append(np.flatnonzero(starts_run), len(writers))
    for nearest, past_run in ((earlier_writes - 1, edges[run - 1] - 1), (earlier_writes + writes, edges[run])):
        is_own = writers.take(nearest, mode="clip") == threads
        other = write_positions.take(np.where(is_own, past_run.take(nearest, mode="clip"), nearest), mode="clip")
        unordered = (cells == cells[other]) & (threads != threads[other]) & ~(atomic & atomic[other])
        unordered &= ~writes | (values != values[other])
        if not unordered.any():
            continue
        earlier, later = np.sort([positions[unordered], other[unordered]], axis=0)
        if len(views) > 1:
            view_of = np.concatenate([each.view_of[each.threads].repeat(each.size // size) for each in accesses])[order]
            races = np.array([view.threads for view in views])[view_of[later], threads[earlier]] < times[earlier]
            earlier, later = earlier[races], later[races]
        for first, second in zip(earlier, later, strict=True):
            pair = accesses[numbers[first]], accesses[numbers[second]]
            yield Race(int(cells[first]) * size, size, pair, (int(threads[first]), int(threads[second])))


def _near_writes(accesses: Sequence[Access]) -> list[Access]:
    """Those whose spans overlap that of a write."""
    spans = sorted(each.span for each in accesses if each.written is not None)
    starts, reaches = [start for start, _ in spans], [0, *itertools.accumulate((end for _, end in spans), max)]
    return [each for each in accesses if reaches[bisect.bisect_left(starts, each.span[1])] > each.span[0]]


def _cells(access: Access, size: int) -> Array:
    first = access.addresses // size
    return first if access.size == size else (first[:, None] + np.arange(access.size // size)).ravel()


def _values(access: Access, size: int) -> Array:
    data = np.zeros(access.threads.size * access.size, np.uint8) if access.written is None else access.written
    return data.ravel().view(f"u{size}" if size <= 8 else f"V{size}")
