"""Runs the launches of all ranks one step at a time, in an order that depends only on a seed.

It steps only while every rank is inside a launch or has finished, so the speed of the ranks' own Python has no say.

Programs have random priorities, and the highest runs until it has to wait. With an odd seed that is all, so a rank gets
as far ahead as the protocol allows, and waits meet counts that have moved on. With an even seed every signal is also
held back while any program can do something else. A wait then learns no more than it asked for, so no lucky ordering
hides a missing one.
"""

import itertools
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from ..launcher import Executable, Grid, compile_lock
from ..specialization import Specialization
from .clocks import Clock, Timeline, empty_clock, joined
from .detector import Actor, Detector
from .errors import DeadlockError, RaceError
from .program import Program
from .shadow import Call, Region

_RESHUFFLE_CHANCE = 0.02
# A step is idle if it touches no addresses that its program has not touched before. These count them, in a row.
_FAIR_AFTER = 64  # Then every program gets a turn, since the busy one may be spinning in a way that is not recognized.
_PATIENCE = 1000  # Then programs that all wait are deadlocked. A loop may give up by itself before.
_ENDLESS = 50_000  # Then so are programs that keep changing memory.
_ROUNDS = 30  # Each of those limits also grows with the number of programs. Patience allows this many polls each.
_ROUND_NS = 100_000  # The virtual time that each of those rounds takes.
_HOST_GRACE_S = 2.0  # A rank that stays in Python for longer may be waiting there for a peer's kernel.


class Kernel(Protocol):
    """A build of a kernel whose programs can be stepped."""

    threads: int | None  # Of a program, as in `Actor`.
    resident: int  # How many programs run at once.
    plain_waits: Sequence[str]

    @property
    def pack(self) -> Callable[[Sequence[Any]], Any]: ...

    def start(
        self, actor: Actor, place: Grid, grid: Grid, arguments: Any, detector: Detector, clock_ns: Callable[[], int]
    ) -> Program: ...


class Description(NamedTuple):
    """What a launch's arguments mean."""

    name: str
    regions: Sequence[Region]  # The memory that it may touch.
    call: Call | None


@dataclass(eq=False)
class Launch:
    rank: int
    description: Description
    kernel: Kernel
    grid: Grid
    args: Sequence[Any]  # Kept alive, since reused addresses would look like races.
    packed: Any
    name: str = ""
    unstarted: list[Grid] | None = None  # Set when the scheduler admits it.
    running: list[Program] = field(default_factory=list)
    finished: list[Program] = field(default_factory=list)
    bytes_written: Counter[Region] = field(default_factory=Counter)
    start: Clock = field(default_factory=empty_clock)
    end: Clock = field(default_factory=empty_clock)
    columns: list[int] = field(default_factory=list)
    done: threading.Event = field(default_factory=threading.Event)


class Scheduler:
    def __init__(
        self,
        ranks: int,
        seed: int,
        host_timeout_s: float,
        build: Callable[[Specialization], Kernel],
        describe: Callable[[Specialization, Sequence[Any]], Description],
    ) -> None:
        self._seed, self._host_timeout_s, self._build, self._describe = seed, host_timeout_s, build, describe
        self._random = random.Random(seed)
        self._detector = Detector(seed)
        self.finished: list[Launch] = []
        self._now_ns = 0  # Time passes only while every program waits.
        self._away_s = self._uncounted_s = 0.0  # How long ranks have been away, and how much of that the clock lacks.
        self._changed = threading.Condition()
        self._live, self._away = set(range(ranks)), set[int]()
        self._launches: list[Launch] = []
        self._launch_counts: Counter[int] = Counter()
        self._rank_clocks: dict[int, Clock] = defaultdict(empty_clock)
        # A finished program hands its column of the clocks to a program of a later launch of its rank.
        self._spare_columns: dict[int, list[int]] = defaultdict(list)
        self._columns = itertools.count()
        self._priorities: dict[Program, float] = {}
        self._error: BaseException | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._main, name="thinreduce-scheduler", daemon=True)
        self._thread.start()

    def loader(self, rank: int) -> Callable[[Specialization], Executable]:
        def load(specialization: Specialization) -> Executable:
            with compile_lock:
                kernel = self._build(specialization)

            def run(grid: Grid, args: Sequence[Any]) -> None:
                self._run(Launch(rank, self._describe(specialization, args), kernel, grid, args, kernel.pack(args)))

            return SimpleNamespace(
                prepare=lambda grid, arguments, *_, **__: lambda *given: run(grid, arguments(*given))
            )

        return load

    def retire(self, rank: int) -> None:
        """The rank will launch nothing more."""
        with self._changed:
            self._live.discard(rank)
            self._changed.notify_all()

    def close(self) -> BaseException | None:
        """Stops whatever still runs, and returns the fault that was found."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()
        return self._error or self._detector.undefined_read

    def _run(self, launch: Launch) -> None:
        with self._changed:
            if self._closed:
                launch.done.set()
            self._launches.append(launch)
            self._away.discard(launch.rank)
            self._changed.notify_all()
        launch.done.wait()
        if launch.running or launch.unstarted != []:
            raise CheckStopped

    def _main(self) -> None:
        try:
            self._schedule()
        except BaseException as error:
            self._error = error
        with self._changed:
            self._closed = True
        for launch in self._launches:
            for program in launch.running:
                program.stop()
            launch.done.set()

    def _schedule(self) -> None:
        idle = turn = rounds = 0  # Idle steps, those since every program had a turn, and rounds in which all waited.
        holds_signals = self._seed % 2 == 0
        while launches := self._when_all_are_launching():
            for launch in launches:
                self._start_programs(launch)
            programs = [(launch, program) for launch in launches for program in launch.running]
            if self._random.random() < _RESHUFFLE_CHANCE:
                self._priorities = {program: self._random.random() for _, program in programs}
            programs.sort(key=lambda pair: (holds_signals and pair[1].is_signalling, self._priorities[pair[1]]))
            ready = next((pair for pair in programs if not pair[1].is_waiting), None)

            is_endless = idle > _ENDLESS + 10 * _ROUNDS * len(programs)
            if ready is None or is_endless:
                rounds += 1
                self._now_ns += _ROUND_NS * (rounds <= _ROUNDS)
                if self._waits_for_a_rank():
                    idle = min(idle, _ENDLESS) if is_endless else 0
                elif rounds > _ROUNDS and idle > _PATIENCE:
                    raise self._deadlock(launches, all_wait=ready is None)
            if ready and turn < _FAIR_AFTER + 8 * len(programs):
                chosen, turn = [ready], turn + 1
            else:
                chosen, turn = programs, 0
            idle += len(chosen)
            if sum(self._step(*pair) for pair in chosen):
                idle = turn = rounds = 0

    def _when_all_are_launching(self) -> list[Launch]:
        grace_s = min(_HOST_GRACE_S, self._host_timeout_s)
        with self._changed:
            while not self._closed:
                absent = self._live - self._away - {launch.rank for launch in self._launches}
                if self._launches and not absent:
                    return sorted(self._launches, key=lambda launch: launch.rank)
                if not self._changed.wait(grace_s) and self._launches and not compile_lock.locked():
                    self._away |= absent
                    self._away_s, self._uncounted_s = 0.0, grace_s
            return []

    def _waits_for_a_rank(self) -> bool:
        """Spends real time on the ranks that are away in Python, since the others may wait for their next launch."""
        with self._changed:
            if not self._away & self._live or self._away_s > self._host_timeout_s + _HOST_GRACE_S:
                return False
            started = time.monotonic()
            self._changed.wait(0.05)
            waited_s = 0.0 if compile_lock.locked() else time.monotonic() - started
            self._now_ns += int(1e9 * (waited_s + self._uncounted_s))
            self._away_s, self._uncounted_s = self._away_s + waited_s, 0.0
            return True

    def _start_programs(self, launch: Launch) -> None:
        rank = launch.rank
        if launch.unstarted is None:
            for source in launch.kernel.plain_waits:
                advice = "it orders nothing, and a compiler may load once or drop the loop; use an acquire"
                raise RaceError(f"Wait on a plain load: {advice}.\n{source}", "plain_wait", self._seed)
            self._launch_counts[rank] += 1
            launch.name = f"launch {self._launch_counts[rank]} ({launch.description.name})"
            launch.start = self._rank_clocks[rank]
            # A GPU promises no order in which programs start.
            launch.unstarted = [(x, y, z) for x, y, z in itertools.product(*map(range, launch.grid))]
            self._random.shuffle(launch.unstarted)
            launch.columns, self._spare_columns[rank] = self._spare_columns[rank], []
        while launch.unstarted and len(launch.running) < launch.kernel.resident:
            place, kernel = launch.unstarted.pop(), launch.kernel
            timeline = Timeline(launch.columns.pop() if launch.columns else next(self._columns), launch.start)
            who = f"rank {rank}, program {place[0] if launch.grid[1:] == (1, 1) else place} of {launch.name}"
            _, regions, call = launch.description
            actor = Actor(rank, who, kernel.threads, regions, timeline, call)
            program = kernel.start(actor, place, launch.grid, launch.packed, self._detector, lambda: self._now_ns)
            launch.running.append(program)
            self._priorities[program] = self._random.random()

    def _step(self, launch: Launch, program: Program) -> bool:
        """Returns whether the program made progress."""
        before = program.progress
        program.step()
        if program.finished:
            launch.end = joined(launch.end, program.actor.timeline.visible)
            launch.running.remove(program)
            launch.finished.append(program)
            launch.bytes_written += program.actor.bytes_written
            if not launch.running and not launch.unstarted:
                self._finish(launch)
        return program.progress != before

    def _finish(self, launch: Launch) -> None:
        self._rank_clocks[launch.rank] = joined(self._rank_clocks[launch.rank], launch.end)
        self._spare_columns[launch.rank] += launch.columns + [each.actor.timeline.column for each in launch.finished]
        self.finished.append(launch)
        with self._changed:
            self._launches.remove(launch)
        launch.done.set()

    def _deadlock(self, launches: list[Launch], all_wait: bool) -> DeadlockError:
        lines = [
            "Deadlock: every running program waits for words that nobody is left to change."
            if all_wait
            else f"Deadlock: the programs have taken {_ENDLESS} steps round their loops, and touched no new address."
        ]
        for launch in launches:
            lines += [program.describe_wait() for program in sorted(launch.running, key=lambda each: each.actor.who)]
            if launch.unstarted:
                waiting = ", ".join(str(place[0]) for place in sorted(launch.unstarted))
                fit = launch.kernel.resident
                lines.append(f"  rank {launch.rank} cannot start program(s) {waiting}: {fit} fit at once")
        lines += [f"  rank {rank} stays in Python" for rank in sorted(self._away & self._live)]
        if all_wait:
            lines.append(f"A loop that would end by itself after more than {_PATIENCE} such polls is reported too.")
        return DeadlockError("\n".join(lines), "deadlock", self._seed)


class CheckStopped(Exception):
    """Unwinds a rank once the check has its verdict."""
