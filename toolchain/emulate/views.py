"""What each thread of a block comes after, besides the block's last barrier. Threads that agree share a view."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..check.clocks import Clock, empty_clock, joined
from .opcodes import Array


class View(NamedTuple):
    threads: Array  # For each thread of the block, the time up to which its accesses come before.
    programs: Clock  # What was acquired from other programs.

    def join(self, other: "View") -> "View":
        """Keeps the very clock that gains nothing, so that threads which share one go on sharing it."""
        programs = self.programs
        if other.programs is not programs and other.programs.size:
            both = joined(programs, other.programs)
            programs = next((each for each in (programs, other.programs) if np.array_equal(each, both)), both)
        return View(np.maximum(self.threads, other.threads), programs)


class Views:
    def __init__(self, threads: int) -> None:
        self.time = 0  # Accesses are stamped with it, and it advances whenever threads pass on what they know.
        self.latest = np.zeros(threads, np.int64)  # The time of each thread's last access.
        self.barrier()

    def barrier(self) -> None:
        self.all = [View(np.full_like(self.latest, self.time), empty_clock())]
        self.of = np.zeros_like(self.latest)  # Each thread's index in `all`. Accesses keep it, so it is never changed.
        self._deferred: list[tuple[Array, Clock]] = []
        self.time += 1

    def warp_barrier(self, groups: Iterable[Array]) -> None:
        """Orders the threads of each group with each other."""
        self.settle()
        self.of = self.of.copy()
        for threads in groups:
            self.all.append(union([self.all[at] for at in set(self.of[threads].tolist())], threads, self.time))
            self.of[threads] = len(self.all) - 1
        self.time += 1

    def defer(self, threads: Array, programs: Clock) -> None:
        """An acquire from other programs. A block barrier usually follows, and then nobody asks who made it."""
        self._deferred.append((threads, programs))

    def settle(self) -> None:
        while self._deferred:
            threads, programs = self._deferred.pop()
            self.acquire(threads, View(self.all[0].threads, programs))

    def acquire(self, threads: Array, view: View) -> None:
        for at in set(self.of[threads].tolist()):
            old, new = self.all[at], self.all[at].join(view)
            if new.programs is not old.programs or (new.threads != old.threads).any():
                self.all.append(new)
                self.of = self.of.copy()
                self.of[threads[self.of[threads] == at]] = len(self.all) - 1


def union(views: Iterable[View], threads: Array | list[int], time: int) -> View:
    """All that the views hold, and these threads' own accesses up to `time`."""
    known, programs = functools.reduce(View.join, views)
    known = known.copy()
    known[threads] = time
    return View(known, programs)
