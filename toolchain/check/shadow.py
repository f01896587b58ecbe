"""Remembers who accessed which bytes of a buffer, and finds the earlier accesses that a new one is not ordered with."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import format_stack
from ..ir import SourceLine
from .clocks import REAL, Clock, widened

Addresses = NDArray[np.int64]
Runs = tuple[Addresses, Addresses]  # The starts and ends of byte ranges, sorted and apart.

_START, _END, _COLUMN, _TIME, _WRITES, _ATOMIC, _SYSTEM, _EVENT = range(8)


@dataclass(frozen=True)
class Region:
    """Memory that a launch may touch."""

    name: str
    start: int
    end: int
    allocation: int  # Regions that can overlap have the same.
    # If set, the contents are undefined until they are written through a region with the same generation.
    generation: int | None = None
    owner: int | None = None  # The rank whose memory it is, if that is known.
    # Says what the byte at an offset is for and, given the word there, what that means. It may decline.
    label: Callable[[int, int | None], str | None] = field(default=lambda offset, word: None, compare=False)
    is_declared: bool = False  # One of the user's buffers. An access may span neighbouring ones, a peer in each.
    sender: int | None = None  # Set for an inbox of tagged words, whose generation is the call's.

    def describe(self, start: int, end: int) -> str:
        label = self.label(start - self.start, None)
        return f"{self.name}, bytes {start - self.start} to {end - self.start}" + (f" ({label})" if label else "")


class Call(NamedTuple):
    """A launch's part in a collective call."""

    number: int
    signature: Hashable  # What the ranks compare.


@dataclass(frozen=True)
class Site:
    """A place in a kernel that touches memory, or that the checker watches for another reason."""

    stack: tuple[SourceLine, ...]
    elements: int = 0
    element_bytes: int = 0
    reads: bool = False
    writes: bool = False
    acquires: bool = False
    releases: bool = False
    order: str | None = None  # None for a plain access.
    scope: str | None = None
    in_place: bool = False
    is_update: bool = False  # A load that is only stored back, element for element, or the store that does so.
    kind: str = "access"  # Or "barrier", "spin" for a loop that polls, or "loop" for any other that may never end.


@dataclass(frozen=True)
class Event:
    """One access by one program."""

    site: Site
    rank: int
    who: str
    column: int
    time: int
    pattern: int  # Equal for accesses that give each element the same address.
    replicated: bool  # Whether several threads hold each element, as when there are fewer elements than threads.
    drops_copies: bool  # Whether only the thread that stores an element uses what it loaded.
    call: Call | None

    def __str__(self) -> str:
        site = self.site
        verb = "reads" if not site.writes else "updates" if site.reads else "writes"
        manner = f" ({site.order}, {site.scope} scope)" if site.order else ""
        return f"  {self.who} {verb}{manner}\n{format_stack(site.stack, '    ')}"


def to_runs(addresses: Addresses, element_bytes: int) -> Runs:
    ordered = np.sort(addresses)
    gaps = np.flatnonzero(ordered[1:] > ordered[:-1] + element_bytes)
    return ordered[np.append(0, gaps + 1)], ordered[np.append(gaps, -1)] + element_bytes


class Shadow:
    """The history of one allocation, as ranges. A range is forgotten once a later access stands in for it."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._ranges = np.zeros((8, 0), np.int64)
        self._written: dict[int, tuple[int, NDArray[np.bool_]]] = {}  # By a region's start, with its generation.

    def record(self, number: int, runs: Runs, visible: Clock) -> list[tuple[Event, int, int]]:
        """Adds event `number`, and returns the earlier events that may conflict with it, with the bytes they share."""
        event, (starts, ends), ranges = self._events[number], runs, self._ranges
        writes, atomic, system = event.site.writes, event.site.order is not None, event.site.scope == "sys"
        run = np.minimum(np.searchsorted(ends, ranges[_START], "right"), len(ends) - 1)
        touched = np.flatnonzero((starts[run] < ranges[_END]) & (ends[run] > ranges[_START]))
        old, run = ranges[:, touched], run[touched]

        seen = widened(visible, int(old[_COLUMN].max(initial=0)) + 1)[REAL]
        suspect = (old[_TIME] > seen[old[_COLUMN]]) & ((old[_WRITES] | writes) != 0) & ((old[_SYSTEM] & system) == 0)
        suspects = [
            (self._events[old[_EVENT, at]], max(old[_START, at], starts[run[at]]), min(old[_END, at], ends[run[at]]))
            for at in np.flatnonzero(suspect)
        ]

        superseded = (starts[run] <= old[_START]) & (ends[run] >= old[_END])
        if atomic or not writes:
            superseded &= (old[_COLUMN] == event.column) & (old[_WRITES] == writes)
            superseded &= (old[_ATOMIC] == atomic) & (old[_SYSTEM] == system)
            superseded &= not event.drops_copies  # Its store must still be compared with the other loads.
        new = np.empty((8, len(starts)), np.int64)
        new[_START], new[_END] = starts, ends
        new[_COLUMN:] = np.array([[event.column, event.time, writes, atomic, system, number]]).T
        self._ranges = np.concatenate([np.delete(ranges, touched[superseded], axis=1), new], axis=1)
        return suspects

    def first_undefined(self, region: Region, runs: Runs, site: Site) -> tuple[int, int] | None:
        """Notes a write, and returns a range that is read although nobody wrote it."""
        if region.generation is None:
            return None
        if self._written.get(region.start, (-1,))[0] < region.generation:
            self._written[region.start] = region.generation, np.zeros(region.end - region.start, np.bool_)
        for start, end in zip(*runs, strict=True):
            written = self._written[region.start][1][start - region.start : end - region.start]
            if site.reads and not written.all():
                return start + int(written.argmin()), end - int(written[::-1].argmin())
            if site.writes:
                written[:] = True
        return None
