"""Runs the launches of all ranks one step at a time, in an order that depends only on a seed.

It steps only while every rank is inside a launch or has finished, so the speed of the ranks' own Python has no say.

Programs have random priorities, and the highest runs until it has to wait. With an odd seed that is all, so a rank gets
as far ahead as the protocol allows, and waits meet counts that have moved on. With an even seed every signal is also
held back while any program can do something else. A wait then learns no more than it asked for, so no lucky ordering
hides a missing one.
"""

import functools
import itertools
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..launcher import Executable, Grid, compile_lock
from ..specialization import Specialization
from .clocks import Clock, Timeline, empty_clock, joined
from .detector import Actor, Detector
from .errors import DeadlockError, RaceError
from .instrumented import InstrumentedKernel, instrument
from .program import Program
from .shadow import Region

# Gives a launch's name, and the memory that it may touch.
Describe = Callable[[Specialization, Sequence[Any]], tuple[str, Sequence[Region]]]

_RESHUFFLE_CHANCE = 0.02
_PATIENCE = 30  # Rounds of fruitless polling before a deadlock is declared, for loops that give up by themselves.
_HOST_GRACE_S = 2.0  # A rank that stays in Python for longer may be waiting there for a peer's kernel.


@dataclass(eq=False)
class _Launch:
    rank: int
    name: str
    kernel: InstrumentedKernel
    grid: Grid
    arguments: bytes
    threads: int
    regions: Sequence[Region]
    unstarted: list[tuple[int, ...]] | None = None  # Set when the scheduler admits it.
    running: list[Program] = field(default_factory=list)
    start: Clock = field(default_factory=empty_clock)
    end: Clock = field(default_factory=empty_clock)
    columns: list[int] = field(default_factory=list)
    used_columns: list[int] = field(default_factory=list)
    done: threading.Event = field(default_factory=threading.Event)


class Scheduler:
    def __init__(self, ranks: int, seed: int, resident: int, host_timeout_s: float, describe: Describe) -> None:
        self._seed, self._resident, self._host_timeout_s, self._describe = seed, resident, host_timeout_s, describe
        self._random = random.Random(seed)
        self.detector = Detector(seed)
        self._changed = threading.Condition()
        self._live, self._away = set(range(ranks)), set[int]()
        self._launches: list[_Launch] = []
        self._launch_counts: Counter[int] = Counter()
        self._rank_clocks: dict[int, Clock] = defaultdict(empty_clock)
        # A finished program hands its column of the clocks to a program of a later launch of its rank.
        self._spare_columns: dict[int, list[int]] = defaultdict(list)
        self._columns = itertools.count()
        self._priorities: dict[Program, float] = {}
        self._kept_alive: list[Sequence[Any]] = []  # Reused addresses would look like races.
        self._error: BaseException | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._main, name="thinreduce-scheduler", daemon=True)
        self._thread.start()

    def loader(self, rank: int) -> Callable[[Specialization], Executable]:
        def load(specialization: Specialization) -> Executable:
            with compile_lock:
                kernel = instrument(specialization)

            def execute(
                grid: Grid, args: Sequence[Any], threads: int = 1, while_waiting: Callable[[], None] | None = None
            ) -> None:
                name, regions = self._describe(specialization, args)
                self._kept_alive.append(args)
                launch = _Launch(rank, name, kernel, grid, kernel.pack(args), 32 * specialization.num_warps, regions)
                self._run(launch)

            return execute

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
        return self._error or self.detector.undefined_read

    def _run(self, launch: _Launch) -> None:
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
        fruitless, holds_signals = 0, self._seed % 2 == 0
        try:
            while launches := self._when_all_are_launching():
                for launch in launches:
                    self._start_programs(launch)
                programs = [(launch, program) for launch in launches for program in launch.running]
                if self._random.random() < _RESHUFFLE_CHANCE:
                    self._priorities = {program: self._random.random() for _, program in programs}
                programs.sort(key=lambda pair: (holds_signals and pair[1].is_signalling, self._priorities[pair[1]]))
                ready = next((pair for pair in programs if not pair[1].is_waiting), None)
                if ready:
                    fruitless = 0 if self._step(*ready) else fruitless
                elif fruitless < _PATIENCE:
                    fruitless = 0 if sum(self._step(*pair) for pair in programs) else fruitless + 1
                elif self._a_rank_returns():
                    fruitless = 0
                elif not self._closed:
                    raise self._deadlock(launches)
        except BaseException as error:
            self._error = error
        with self._changed:
            self._closed = True
        for launch in self._launches:
            for program in launch.running:
                program.stop()
            launch.done.set()

    def _when_all_are_launching(self) -> list[_Launch]:
        with self._changed:
            while not self._closed:
                absent = self._live - self._away - {launch.rank for launch in self._launches}
                if self._launches and not absent:
                    return sorted(self._launches, key=lambda launch: launch.rank)
                if not self._changed.wait(_HOST_GRACE_S) and self._launches and not compile_lock.locked():
                    self._away |= absent
            return []

    def _a_rank_returns(self) -> bool:
        """Waits for the ranks that are away in Python, since their next launch may be what the others wait for."""
        with self._changed:
            away, deadline = self._away & self._live, time.monotonic() + self._host_timeout_s
            while away and away == self._away & self._live and not self._closed:
                if compile_lock.locked():
                    deadline = time.monotonic() + self._host_timeout_s
                if time.monotonic() > deadline:
                    return False
                self._changed.wait(0.1)
            return bool(away)

    def _start_programs(self, launch: _Launch) -> None:
        rank = launch.rank
        if launch.unstarted is None:
            for source in launch.kernel.plain_waits:
                advice = "it orders nothing, and a compiler may load once or drop the loop; use an acquire"
                raise RaceError(f"Wait on a plain load: {advice}.\n{source}", "plain_wait", self._seed)
            self._launch_counts[rank] += 1
            launch.name = f"launch {self._launch_counts[rank]} ({launch.name})"
            launch.start = self._rank_clocks[rank]
            # A GPU promises no order in which programs start.
            launch.unstarted = list(itertools.product(*map(range, launch.grid)))
            self._random.shuffle(launch.unstarted)
            launch.columns, self._spare_columns[rank] = self._spare_columns[rank], []
        while launch.unstarted and len(launch.running) < self._resident:
            place = launch.unstarted.pop()
            column = launch.columns.pop() if launch.columns else next(self._columns)
            who = f"rank {rank}, program {place[0] if launch.grid[1:] == (1, 1) else place} of {launch.name}"
            actor = Actor(rank, who, launch.threads, launch.regions, Timeline(column, launch.start))
            run = functools.partial(launch.kernel.run, place, launch.grid, launch.arguments)
            launch.running.append(Program(actor, launch.kernel, run, self.detector))
            self._priorities[launch.running[-1]] = self._random.random()

    def _step(self, launch: _Launch, program: Program) -> bool:
        """Returns whether the program did anything but poll."""
        before = program.progress
        program.step()
        if program.error:
            raise program.error
        if program.finished:
            program.actor.timeline.barrier()
            launch.end = joined(launch.end, program.actor.timeline.visible)
            launch.used_columns.append(program.actor.timeline.column)
            launch.running.remove(program)
            if not launch.running and not launch.unstarted:
                self._finish(launch)
        return program.progress != before

    def _finish(self, launch: _Launch) -> None:
        self._rank_clocks[launch.rank] = joined(self._rank_clocks[launch.rank], launch.end)
        self._spare_columns[launch.rank] += launch.columns + launch.used_columns
        with self._changed:
            self._launches.remove(launch)
        launch.done.set()

    def _deadlock(self, launches: list[_Launch]) -> DeadlockError:
        lines = ["Deadlock: every running program waits for words that nobody is left to change."]
        for launch in launches:
            lines += [program.describe_wait() for program in sorted(launch.running, key=lambda each: each.actor.who)]
            if launch.unstarted:
                waiting = ", ".join(str(place[0]) for place in sorted(launch.unstarted))
                lines.append(f"  rank {launch.rank} cannot start program(s) {waiting}: {self._resident} fit at once")
        lines += [f"  rank {rank} stays in Python" for rank in sorted(self._away & self._live)]
        return DeadlockError("\n".join(lines), "deadlock", self._seed)


class CheckStopped(Exception):
    """Unwinds a rank once the check has its verdict."""
