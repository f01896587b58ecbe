"""Happens-before, as vector clocks over programs, with a GPU's rules for the threads inside a program.

Which of a program's threads makes an access is the compiler's choice. So a release covers only what came before the
program's last barrier, and an acquire counts only from its next one.

A clock has a row for those real rules, and more rows in which one rule is waived. If two accesses are unordered, the
first row that would order them names what the kernel lacks.
"""

import copy

import numpy as np
from numpy.typing import NDArray

Clock = NDArray[np.int64]  # [rules, programs]

REAL, IF_RELAXED_ORDERED = 0, 3
FAULTS = {1: "barrier_before_release", 2: "barrier_after_acquire", 3: "relaxed", 4: "synchronization"}
_NO_BARRIER_BEFORE, _NO_BARRIER_AFTER, _ANY_ORDER = [1, 4], [2, 4], [3, 4]


def empty_clock() -> Clock:
    return np.zeros((1 + len(FAULTS), 0), np.int64)


def widened(clock: Clock, programs: int) -> Clock:
    missing = programs - clock.shape[1]
    return np.concatenate([clock, np.zeros((len(clock), missing), np.int64)], axis=1) if missing > 0 else clock


def joined(first: Clock, second: Clock) -> Clock:
    return np.maximum(widened(first, second.shape[1]), widened(second, first.shape[1]))


def _only(clock: Clock, rows: list[int]) -> Clock:
    kept = np.zeros_like(clock)
    kept[rows] = clock[rows]
    return kept


class Timeline:
    """One program's place in happens-before. Its accesses are stamped with `time`."""

    def __init__(self, column: int, start: Clock) -> None:
        self.column = column
        self._start = start  # What came before its launch.
        self.visible = widened(start, column + 1).copy()  # What all of its threads come after.
        self.time = int(self.visible[REAL, column]) + 1
        self._acquired = empty_clock()  # What only some of them do.

    def barrier(self) -> None:
        self.visible, self._acquired = self._everything(), empty_clock()
        self.time += 1

    def fence(self) -> Clock:
        """What a release at this point passes on."""
        clock = joined(self.visible, _only(self._everything(), _NO_BARRIER_BEFORE))
        self.time += 1
        return clock

    def publish(self, releases: bool) -> Clock:
        """What an atomic write passes on to whoever acquires it. The start of a launch is a fence."""
        clock = self.fence()
        return clock if releases else joined(self._start, _only(clock, _ANY_ORDER))

    def observe(self, published: Clock, acquires: bool) -> None:
        clock = published if acquires else _only(published, _ANY_ORDER)
        self._acquired = joined(self._acquired, clock)
        self.visible = joined(self.visible, _only(clock, _NO_BARRIER_AFTER))

    def after(self, acquired: Clock) -> "Timeline":
        """The place of threads that are known to have acquired this, and so need not wait for a barrier."""
        timeline = copy.copy(self)
        timeline.visible = joined(self.visible, acquired)
        return timeline

    def _everything(self) -> Clock:
        clock = joined(self.visible, self._acquired)
        clock[:, self.column] = self.time
        return clock
