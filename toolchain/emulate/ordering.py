"""Follows releases, acquires and fences thread by thread, and tells the race checker's detector about global memory.

The detector thinks in programs: only a block barrier extends a release or an acquire to a program's accesses. Here the
threads are known, so each also passes on what it has done or learned since, and fences strengthen relaxed atomics.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ..check.clocks import Clock, empty_clock, joined
from ..check.detector import Actor, Detector
from ..check.program import Stack
from ..check.publications import EVERYONE, Publication, Publications
from ..check.shadow import Site
from ..ir import reached
from ..ptx import Instruction
from .opcodes import Array
from .races import Access
from .views import View, Views, union

_SCOPES = ["cta", "gpu", "sys"]


@dataclass
class _Release:
    """The moment of a release or a fence. Its threads' atomic writes publish what they knew then."""

    threads: Array  # A mask.
    level: int  # Of its scope.
    views: list[View]
    view_of: Array
    latest: Array
    time: int
    clock: Clock  # What the whole block knew.
    # The detector has one time for a whole block, so that can be published only with all that was reported up to it.
    reported: Array
    reported_time: int


class Ordering:
    def __init__(self, actor: Actor, detector: Detector, views: Views) -> None:
        self._actor, self._detector, self._views = actor, detector, views
        self._starts = sorted(region.start for region in actor.regions)
        self._publications = {"global": detector.publications, "shared": Publications()}
        # A publication's audience at each scope, and its key for the times of this block's threads.
        self._audiences, self._own_threads = [actor.who, actor.rank, EVERYONE], (actor.who, "threads")
        # For each place in the source, the regions among which its threads chose, as where they fall in `_starts`.
        self._picked: dict[Stack, set[int]] = {}
        self._unreported: list[Access] = []
        self._reported = np.zeros_like(views.latest)  # The time of each thread's last access that the detector has.
        self._fences: list[_Release] = []
        # For each scope, what relaxed reads have seen and no fence has acquired yet, with a mask of the readers.
        self._unacquired: list[dict[int, tuple[Publication, Array]]] = [{} for _ in _SCOPES]

    def note(self, access: Access) -> None:
        """Plain accesses are reported together, since the detector is much quicker with few long ranges."""
        self._unreported.append(access)

    def note_pick(self, instruction: Instruction, values: Array) -> None:
        """An access that runs from one tensor into the next is an overrun, unless its threads chose between the two."""
        picked = set(np.searchsorted(self._starts, values.astype(np.int64), "right").tolist()) - {0}
        for stack in _accesses_through(instruction) if len(picked) > 1 else ():
            self._picked.setdefault(stack, set()).update(picked)

    def flush(self) -> None:
        accesses, self._unreported = self._unreported, []
        self._report(accesses)

    def barrier(self) -> None:
        self.flush()
        self._actor.timeline.barrier()
        self._views.barrier()

    def fence(self, threads: Array, scope: str, acquires: bool, releases: bool) -> None:
        level, fencing = _SCOPES.index(scope), self._mask(threads)
        for each, unacquired in enumerate(self._unacquired[: level + 1] if acquires else []):
            for key, (publication, readers) in list(unacquired.items()):
                self._acquire(np.flatnonzero(readers & fencing), publication, each)
                readers &= ~fencing
                if not readers.any():
                    del unacquired[key]
        if releases:
            for earlier in self._fences:
                earlier.threads &= ~fencing | (earlier.level > level)
            self._fences = [each for each in self._fences if each.threads.any()]
            self._fences.append(self._release(threads, level, [threads.tolist()]))

    def atomic(self, space: str, site: Site, threads: Array, addresses: Array, values: Array | None = None) -> None:
        publications, words, level = self._publications[space], addresses.tolist(), _SCOPES.index(site.scope or "")
        seen = publications.read(words) if site.reads else []
        releases = self._fences if site.writes else []
        if site.releases:
            releases = [*releases, self._release(threads, level, _by_word(threads, addresses).values())]
        if space == "global":
            self.flush()
            self._tell(self._actor, site, addresses, values)
            self._reported[threads] = self._views.latest[threads]
        elif not site.reads:
            publications.replace(words, {})
        for release in releases:
            chosen = release.threads[threads]
            self._publish(publications, release, _by_word(threads[chosen], addresses[chosen]))
        for publication, positions in seen:
            if site.acquires:
                observed = publication[EVERYONE] if space == "global" else None
                self._acquire(threads[positions], publication, level, observed)
            for unacquired in self._unacquired[level + 1 if site.acquires else 0 :]:
                unacquired.setdefault(id(publication), (publication, self._mask([])))[1][threads[positions]] = True

    def _acquire(self, threads: Array, publication: Publication, level: int, observed: Clock | None = None) -> None:
        """`observed` is a clock that the detector has already given the block."""
        clocks = {id(publication[key]): publication[key] for key in self._audiences[: level + 1] if key in publication}
        for clock in clocks.values() if threads.size else ():
            if clock is not observed:
                self._actor.timeline.observe(clock, acquires=True)
            self._views.defer(threads, clock)
        if self._own_threads in publication:
            self._views.acquire(threads, View(publication[self._own_threads][0], empty_clock()))

    def _release(self, threads: Array, level: int, groups: Iterable[list[int]]) -> _Release:
        """First reports the accesses that every group of threads comes after, so that they get a time of their own."""
        views, timeline = self._views, self._actor.timeline
        views.settle()
        accesses, self._unreported = self._unreported, []
        if accesses:
            unions = [
                union([views.all[at] for at in set(views.of[each].tolist())], each, views.time) for each in groups
            ]
            known = np.min([each.threads for each in unions], axis=0)
            self._report(_part(each, known[each.threads] >= each.time) for each in accesses)
            accesses = [_part(each, known[each.threads] < each.time) for each in accesses]
        reported, reported_time = self._reported.copy(), timeline.time
        timeline.time += 1
        self._report(accesses)
        moment = views.all, views.of, views.latest.copy(), views.time, timeline.fence()
        views.time += 1
        return _Release(self._mask(threads), level, *moment, reported, reported_time)

    def _publish(self, publications: Publications, release: _Release, writers: dict[int, list[int]]) -> None:
        """A word gets what its own writers knew, and nothing from the threads that write other words."""
        alike: dict[tuple[frozenset[int], tuple[int, ...]], list[int]] = defaultdict(list)
        view_of, latest = release.view_of.tolist(), release.latest.tolist()
        for word, threads in writers.items():
            with_news = tuple(each for each in threads if latest[each] > release.views[view_of[each]].threads[each])
            alike[frozenset(view_of[each] for each in threads), with_news].append(word)
        for (indices, with_news), words in alike.items():
            view = union([release.views[at] for at in indices], list(with_news), release.time)
            clock, column = joined(release.clock, view.programs), self._actor.timeline.column
            if (view.threads >= release.reported).all():
                clock[:, column] = np.maximum(clock[:, column], release.reported_time)
            audiences = dict.fromkeys(self._audiences[: release.level + 1], clock)
            publications.add(words, {**audiences, self._own_threads: view.threads[None]})

    def _report(self, accesses: Iterable[Access]) -> None:
        by_site: dict[tuple[Site, int, int], list[Array]] = defaultdict(list)
        acquired: dict[int, Clock] = {}
        for access in accesses:
            if not access.threads.size:
                continue
            writes = access.written is not None
            site = Site(access.instruction.stack, element_bytes=access.size, reads=not writes, writes=writes)
            region = bisect.bisect(self._starts, access.span[0])  # Ranges must not run on into the next tensor.
            view_of = access.view_of[access.threads]
            for at in set(view_of.tolist()) if view_of.any() else [0]:
                clock = self._views.all[at].programs
                acquired[id(clock)] = clock
                by_site[site, region, id(clock)].append(access.addresses[view_of == at])
            self._reported[access.threads] = np.maximum(self._reported[access.threads], access.time)
        for (site, _, key), addresses in by_site.items():
            actor, clock = self._actor, acquired[key]
            actor = replace(actor, timeline=actor.timeline.after(clock)) if clock.size else actor
            self._tell(actor, site, np.concatenate(addresses))

    def _tell(self, actor: Actor, site: Site, addresses: Array, values: Array | None = None) -> None:
        if not self._picked or not (picked := self._picked.get(site.stack)):
            return self._detector.access(actor, site, addresses, values)
        starts = sorted(self._starts[at - 1] for at in picked)
        open_edges = [start for start in starts if bisect.bisect_left(self._starts, start) in picked]
        sides = np.searchsorted(open_edges, addresses, "right")
        for side in set(sides.tolist()):
            inside = sides == side
            self._detector.access(actor, site, addresses[inside], None if values is None else values[inside])

    def _mask(self, threads: Array | list[int]) -> Array:
        mask = np.zeros(len(self._reported), bool)
        mask[threads] = True
        return mask


@functools.lru_cache(maxsize=1024)
def _accesses_through(pick: Instruction) -> set[Stack]:
    """The places of the accesses whose operands can be computed from its result."""
    readers = defaultdict(list)
    for each in pick.followers():
        for name in each.read:
            readers[name].append(each)
        if each.written and "shared" in each.opcode:  # A change of layout passes pointers through shared memory.
            readers["shared"].append(each)

    def users(instruction: Instruction) -> list[Instruction]:
        names = ["shared"] if "shared" in instruction.opcode and not instruction.written else instruction.written
        return [] if instruction.is_global else [each for name in names for each in readers[name]]

    return {each.stack for each in reached(users(pick), users) if each.parts[0] in ("ld", "st", "atom", "red", "cp")}


def _by_word(threads: Array, addresses: Array) -> dict[int, list[int]]:
    writers = defaultdict(list)
    for thread, word in zip(threads.tolist(), addresses.tolist(), strict=True):
        writers[word].append(thread)
    return writers


def _part(access: Access, chosen: Array) -> Access:
    return access._replace(threads=access.threads[chosen], addresses=access.addresses[chosen])
