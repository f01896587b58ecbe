"""Judges each access against happens-before and the buffers of its launch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .clocks import FAULTS, Clock, Timeline, widened
from .errors import RaceError
from .publications import EVERYONE, Publications
from .shadow import Addresses, Call, Event, Region, Runs, Shadow, Site, to_runs
from .tagged_words import TaggedWords

EXPLANATIONS = {
    "race": "Unordered accesses: no signal and wait lies between them",
    "barrier_before_release": "Missing barrier before a release: it covers only its own thread's accesses",
    "barrier_after_acquire": "Missing barrier after an acquire: the program's other threads have not waited",
    "relaxed": "Relaxed signal or wait: it orders nothing; use release and acquire, or fences of a wide enough scope",
    "synchronization": "The signal and wait between these accesses lack more than one barrier or ordering",
    "barrier_in_program": "Missing barrier inside a program: different threads may make these two accesses",
    "collision": "Threads store different values to one address, and either may win",
    "scope": "Scope too narrow: ranks need sys scope to signal each other, and programs need gpu scope",
}


@dataclass(frozen=True)
class Actor:
    """A running program, as the detector sees it."""

    rank: int
    who: str
    threads: int | None  # None if it knows which thread makes which access, and so judges those itself.
    regions: Sequence[Region]
    timeline: Timeline
    call: Call | None
    bytes_written: Counter[Region] = field(default_factory=Counter)  # Not counting signals.
    patterns: set[int] = field(default_factory=set)  # Of its accesses so far.


class Detector:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._events: list[Event] = []
        self._shadows: dict[int, Shadow] = {}
        self._tagged_words = TaggedWords()
        self.publications = Publications()
        # Kept back, because the write that it missed may still come, and a race says more.
        self.undefined_read: RaceError | None = None

    def access(self, actor: Actor, site: Site, addresses: Addresses, values: NDArray[np.uint64] | None = None) -> None:
        """Raises RaceError if the access, which has not happened yet, is faulty. `values` are a store's."""
        active = addresses[addresses >= 0]
        if not active.size:
            return
        timeline, pattern = actor.timeline, hash((addresses << 1).tobytes())
        replicated = site.in_place or site.elements < (actor.threads or 0)
        # Elements that share an address are stored by several threads, each of which uses its own load.
        drops_copies = replicated and site.is_update and np.unique(active).size == active.size
        event = Event(
            site, actor.rank, actor.who, timeline.column, timeline.time, pattern, replicated, drops_copies, actor.call
        )
        actor.patterns.add(pattern)
        self._events.append(event)
        for region, runs in self._by_region(actor, event, to_runs(active, site.element_bytes)):
            if site.writes and (site.order is None or region.sender is not None):
                actor.bytes_written[region] += int((runs[1] - runs[0]).sum())
            if region.sender is not None:
                self._access_tagged(actor, event, region, addresses, values)
                continue
            if region.allocation not in self._shadows:
                self._shadows[region.allocation] = Shadow(self._events)
            shadow = self._shadows[region.allocation]
            for earlier, start, end in shadow.record(len(self._events) - 1, runs, timeline.visible):
                if actor.threads is None and earlier.column == event.column:
                    continue
                if kind := _fault(earlier, event, timeline.visible):
                    message = f"{EXPLANATIONS[kind]}.\n{region.describe(start, end)}:\n{earlier}\n{event}"
                    raise RaceError(message, kind, self.seed)
            if (undefined := shadow.first_undefined(region, runs, site)) and not self.undefined_read:
                message = f"Read of memory that nobody wrote in this call.\n{region.describe(*undefined)}:\n{event}"
                self.undefined_read = RaceError(message, "unwritten", self.seed)
        if values is not None and site.order is None:
            self._require_no_collision(actor, event, active, values[addresses >= 0])
        if site.order is not None:
            self._synchronize(timeline, site, active.tolist())

    def _access_tagged(
        self, actor: Actor, event: Event, region: Region, addresses: Addresses, values: NDArray[np.uint64] | None
    ) -> None:
        site, inside = event.site, (addresses >= region.start) & (addresses < region.end)
        words, fault = addresses[inside].tolist(), None
        if site.element_bytes != 8 or site.scope != "sys" or (site.writes and values is None):
            fault = words[0], "Only send_tagged and receive_tagged may touch it."
        elif site.writes and region.sender != actor.rank:
            fault = words[0], "It is sent to an offset past the end of its own inbox."
        elif values is None:
            self._tagged_words.read(event, words)
        else:
            sent = values[inside].tolist()
            fault = self._tagged_words.write(event, region.generation, words, sent, actor.timeline.visible)
        if fault:
            place = region.describe(fault[0], fault[0] + 8)
            raise RaceError(f"Misuse of a tagged word, in {place}. {fault[1]}\n{event}", "tagged_word", self.seed)

    def _require_no_collision(
        self, actor: Actor, event: Event, addresses: Addresses, values: NDArray[np.uint64]
    ) -> None:
        order = np.argsort(addresses, kind="stable")
        addresses, values = addresses[order], values[order]
        for at in np.flatnonzero((addresses[1:] == addresses[:-1]) & (values[1:] != values[:-1]))[:1]:
            start = int(addresses[at])
            region = next(each for each in actor.regions if each.start <= start < each.end)
            place = region.describe(start, start + event.site.element_bytes)
            raise RaceError(f"{EXPLANATIONS['collision']}.\n{place}:\n{event}", "collision", self.seed)

    def _synchronize(self, timeline: Timeline, site: Site, words: list[int]) -> None:
        for publication, _ in self.publications.read(words) if site.reads else []:
            timeline.observe(publication[EVERYONE], site.acquires)
        if site.writes:
            # A read-modify-write passes on what earlier writers published. A store starts afresh.
            write = self.publications.add if site.reads else self.publications.replace
            write(words, {EVERYONE: timeline.publish(site.releases)})

    def _by_region(self, actor: Actor, event: Event, runs: Runs) -> Iterator[tuple[Region, Runs]]:
        starts, ends = runs
        for edge in {region.start for region in actor.regions if region.is_declared}:
            for at in np.flatnonzero((starts < edge) & (edge < ends)):
                starts, ends = np.insert(starts, at + 1, edge), np.insert(ends, at, edge)
        for region in actor.regions:
            if region.start < ends[-1] and starts[0] < region.end:
                inside = (starts >= region.start) & (ends <= region.end)
                if inside.any():
                    yield region, (starts[inside], ends[inside])
                    starts, ends = starts[~inside], ends[~inside]
                    if not starts.size:
                        return
        place = describe_overrun(actor.regions, int(starts[0]), int(ends[0]))
        raise RaceError(f"Access out of bounds.\n{place}:\n{event}", "out_of_bounds", self.seed)


def describe_overrun(regions: Sequence[Region], start: int, end: int) -> str:
    nearest = min(regions, key=lambda region: max(region.start - end, start - region.end), default=None)
    if nearest is None:
        return f"Addresses {start:#x} to {end:#x}"
    size, first, last = (each - nearest.start for each in (nearest.end, start, end))
    place = f"{nearest.name} has {size} bytes, and this is bytes {first} to {last}"
    is_near = first <= size and last >= 0
    return place if is_near else f"{place} (memory that is found through a table of addresses belongs in buffers=[...])"


def _fault(earlier: Event, later: Event, visible: Clock) -> str | None:
    """What is wrong with two overlapping accesses, one of them a write, that the real rules leave unordered."""
    if earlier.call and later.call and earlier.call.number == later.call.number and earlier.call != later.call:
        return None  # The ranks disagree on the workspace's layout, but will fail before they use its contents.
    if earlier.site.order and later.site.order:
        scopes = {earlier.site.scope, later.site.scope}
        too_narrow = {"gpu", "cta"} if earlier.rank != later.rank else {"cta"}
        return "scope" if earlier.column != later.column and scopes & too_narrow else None
    if earlier.column == later.column:
        # Element for element, one thread makes both, unless other threads use a copy. Only one thread stores.
        copies_are_used = not (earlier.drops_copies and later.drops_copies) and any(
            event.replicated and event.site.reads and not event.site.order for event in (earlier, later)
        )
        return None if earlier.pattern == later.pattern and not copies_are_used else "barrier_in_program"
    seen = widened(visible, earlier.column + 1)[:, earlier.column]
    return next((kind for row, kind in FAULTS.items() if seen[row] >= earlier.time), "race")
