"""Judges each access against happens-before and the buffers of its launch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .clocks import FAULTS, Clock, Timeline, empty_clock, joined, widened
from .errors import RaceError
from .instrumented import Site
from .shadow import Addresses, Event, Region, Runs, Shadow, to_runs

_EXPLANATIONS = {
    "race": "Unordered accesses: no signal and wait lies between them",
    "barrier_before_release": "Missing barrier before a release: it covers only its own thread's accesses",
    "barrier_after_acquire": "Missing barrier after an acquire: the program's other threads have not waited",
    "relaxed": "Relaxed signal or wait: it orders nothing; use release and acquire",
    "synchronization": "The signal and wait between these accesses lack more than one barrier or ordering",
    "barrier_in_program": "Missing barrier inside a program: different threads may make these two accesses",
    "scope": "Scope too narrow: ranks need sys scope to signal each other, and programs need gpu scope",
}


@dataclass(frozen=True)
class Actor:
    """A running program, as the detector sees it."""

    rank: int
    who: str
    threads: int
    regions: Sequence[Region]
    timeline: Timeline


class Detector:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._events: list[Event] = []
        self._shadows: dict[int, Shadow] = {}
        self.bytes_written: Counter[tuple[int, Region]] = Counter()  # By rank, not counting atomics.
        self._published: dict[int, Clock] = {}  # By the address of an atomic word.
        # Kept back, because the write that it missed may still come, and a race says more.
        self.undefined_read: RaceError | None = None

    def access(self, actor: Actor, site: Site, addresses: Addresses) -> None:
        """Raises RaceError if the access, which has not happened yet, is faulty."""
        active = addresses[addresses >= 0]
        if not active.size:
            return
        timeline, pattern = actor.timeline, hash((addresses << 1).tobytes())
        replicated = site.in_place or site.elements < actor.threads
        event = Event(site, actor.rank, actor.who, timeline.column, timeline.time, pattern, replicated)
        self._events.append(event)
        for region, runs in self._by_region(actor, event, to_runs(active, site.element_bytes)):
            if site.writes and site.order is None:
                self.bytes_written[actor.rank, region] += int((runs[1] - runs[0]).sum())
            if region.allocation not in self._shadows:
                self._shadows[region.allocation] = Shadow(self._events)
            shadow = self._shadows[region.allocation]
            for earlier, start, end in shadow.record(len(self._events) - 1, runs, timeline.visible):
                if kind := _fault(earlier, event, timeline.visible):
                    message = f"{_EXPLANATIONS[kind]}.\n{region.describe(start, end)}:\n{earlier}\n{event}"
                    raise RaceError(message, kind, self._seed)
            if (undefined := shadow.first_undefined(region, runs, site)) and not self.undefined_read:
                message = f"Read of memory that nobody wrote in this call.\n{region.describe(*undefined)}:\n{event}"
                self.undefined_read = RaceError(message, "unwritten", self._seed)
        if site.order is not None:
            self._synchronize(timeline, site, active.tolist())

    def _synchronize(self, timeline: Timeline, site: Site, words: list[int]) -> None:
        if site.reads:
            for clock in {id(self._published[w]): self._published[w] for w in words if w in self._published}.values():
                timeline.observe(clock, site.acquires)
        if site.writes:
            clock = timeline.publish(site.releases)
            for word in words:
                # A read-modify-write passes on what earlier writers published. A store starts afresh.
                self._published[word] = joined(clock, self._published.get(word, empty_clock())) if site.reads else clock

    def _by_region(self, actor: Actor, event: Event, runs: Runs) -> Iterator[tuple[Region, Runs]]:
        starts, ends = runs
        for region in actor.regions:
            if region.start < ends[-1] and starts[0] < region.end:
                inside = (starts >= region.start) & (ends <= region.end)
                if inside.any():
                    yield region, (starts[inside], ends[inside])
                    starts, ends = starts[~inside], ends[~inside]
                    if not starts.size:
                        return
        start, end = int(starts[0]), int(ends[0])
        nearest = min(actor.regions, key=lambda region: max(region.start - end, start - region.end), default=None)
        place = f"Addresses {start:#x} to {end:#x}"
        if nearest:
            place = f"{nearest.name} has {nearest.end - nearest.start} bytes, "
            place += f"and this is bytes {start - nearest.start} to {end - nearest.start}"
        raise RaceError(f"Access out of bounds.\n{place}:\n{event}", "out_of_bounds", self._seed)


def _fault(earlier: Event, later: Event, visible: Clock) -> str | None:
    """What is wrong with two overlapping accesses, one of them a write, that the real rules leave unordered."""
    if earlier.site.order and later.site.order:
        scopes = {earlier.site.scope, later.site.scope}
        too_narrow = {"gpu", "cta"} if earlier.rank != later.rank else {"cta"}
        return "scope" if earlier.column != later.column and scopes & too_narrow else None
    if earlier.column == later.column:
        # Element for element, one thread makes both, unless other threads load a copy. Only one thread stores.
        copies_are_loaded = any(
            event.replicated and event.site.reads and not event.site.order for event in (earlier, later)
        )
        return None if earlier.pattern == later.pattern and not copies_are_loaded else "barrier_in_program"
    seen = widened(visible, earlier.column + 1)[:, earlier.column]
    return next((kind for row, kind in FAULTS.items() if seen[row] >= earlier.time), "race")
