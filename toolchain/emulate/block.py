"""Runs one block's threads through a kernel.

Threads that stand at the same instruction form a path, and execute it together. A branch may split a path. The path at
the earliest instruction goes first, which lets the others catch up and rejoin. One that spins steps aside, because the
threads that it waits for may be in another.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..check.detector import Actor
from ..check.errors import CheckError, DeadlockError, RaceError
from ..check.program import Program
from ..check.shadow import Region
from ..errors import UnsupportedOpError, format_stack
from ..launcher import Grid
from ..ptx import Instruction
from .decoding import Decoded, decode
from .opcodes import Array, Unsupported, require
from .registers import WARP, Counts, Fault, Mask
from .steps import Flow, State, Step, member_lanes

_BARRIERS = 16  # Of a block.
_LOOPS_PER_TURN = 16  # Even a loop without atomics must let others run, since it may never end.


class Code(dict[int, Decoded]):
    """A kernel's instructions by position, each decoded when a thread first reaches it."""

    def __init__(self, instructions: list[Instruction], entry: int) -> None:
        self.instructions, self.entry = instructions, entry

    def __missing__(self, position: int) -> Decoded:
        return self.setdefault(position, decode(self.instructions[position]))


class Note(NamedTuple):
    """What a kernel passed to `intrinsics.note`, and all that its block had done by then."""

    text: str
    values: list[int]
    counts: Counts
    bytes_written: Counter[Region]


class Block(Program):
    def __init__(self, actor: Actor, place: Grid, code: Code, new_state: Callable[[], State], seed: int) -> None:
        super().__init__(actor)
        self.place, self.counts, self.notes = place, Counts(), list[Note]()
        self._code, self._seed = code, seed
        self._position = code.entry  # Of the running instruction.
        self._paths: dict[int, Array] = {}
        self._spinning: dict[int, Array] = {}
        # The polls since the block last changed global memory, and the counts before each.
        self._polls: dict[Any, Counts] = {}
        self._has_polled = False  # Whether a spinning path stands at a repeated poll, and not just in a long loop.
        self._changes = self._loops = 0
        self._turns = self._run(new_state)

    def step(self) -> None:
        try:
            with np.errstate(all="ignore"):
                self.finished = next(self._turns, True)
        except Unsupported as error:
            raise UnsupportedOpError(self._code.instructions[self._position], str(error)) from None
        except Fault as fault:
            raise self._error(*fault.args) from None

    def stop(self) -> None:
        self.finished = True

    def note(self, text: str, values: list[int]) -> None:
        self.notes.append(Note(text, values, dataclasses.replace(self.counts), self.actor.bytes_written.copy()))

    def _run(self, new_state: Callable[[], State]) -> Iterator[bool]:
        """Yields False wherever another program may take a turn."""
        state = new_state()
        self.counts, self._paths = state.counts, {self._code.entry: np.ones(len(state.registers.threads), bool)}
        while self._paths or self._spinning:
            if ready := self._take_ready_path(state):
                yield from self._follow(state, *ready)
            elif self._spinning:
                state.memory.ordering.flush()
                self.begin_loop(self._code.instructions[min(self._spinning)].stack, self._has_polled)
                yield False
                self.end_loop()
                self._has_polled = False
                while self._spinning:
                    _join(self._paths, *self._spinning.popitem())
            else:
                self._pass_barrier(state, self._paths)
                self._paths = {position + 1: threads for position, threads in self._paths.items()}
        state.memory.barrier()

    def _take_ready_path(self, state: State) -> tuple[int, Array] | None:
        for position in sorted(self._paths):
            self._position, waiting = position, self._paths[position]
            if (ready := self._ready(state, self._code[position], waiting)).any():
                del self._paths[position]
                _join(self._paths, position, waiting & ~ready)
                return position, ready
        return None

    def _ready(self, state: State, decoded: Decoded, waiting: Array) -> Array:
        """Those of a path's threads that need not wait for others."""
        _, step, guard, is_negated = decoded
        if step.flow not in (Flow.WARP, Flow.BARRIER):
            return waiting
        if guard:
            skipping = waiting & (state.registers.read_defined(guard, waiting, "a predicate") == is_negated)
            if skipping.any():
                return skipping
        if step.flow is Flow.BARRIER:
            return waiting & (len(self._paths) == 1 and not self._spinning)
        if step.group is None:
            return waiting.reshape(-1, WARP).all(axis=1).repeat(WARP)
        # Nobody waits for a thread that has exited.
        elsewhere = np.any([*self._paths.values(), *self._spinning.values()], axis=0) & ~waiting
        awaited = member_lanes(state, step.group, waiting) & elsewhere.reshape(-1, WARP).repeat(WARP, axis=0)
        return waiting & ~awaited.any(axis=1)

    def _pass_barrier(self, state: State, paths: dict[int, Array]) -> None:
        """For all threads that have not exited. Raises DeadlockError unless they wait at one barrier."""
        numbers = set()
        for position, threads in paths.items():
            instruction, step, _, _ = self._code[position]
            # An aligned barrier promises that all threads execute the same instruction.
            is_elsewhere = len(paths) > 1 and (instruction.parts[0] == "bar" or "aligned" in instruction.parts)
            if step.flow is not Flow.BARRIER or step.group is None or is_elsewhere:
                raise self._divergence(paths, "instructions")
            if step.group.constant is None:
                numbers.update(state.registers.read_defined(step.group, threads, "a barrier")[threads].tolist())
                state.memory.copies.record(instruction, None, threads, None)
            else:
                numbers.add(step.group.constant)
        if len(numbers) > 1:
            raise self._divergence(paths, f"barriers, numbers {sorted(numbers)}")
        require(max(numbers) < _BARRIERS, f"with the number {max(numbers)}")
        state.counts.barriers += 1
        state.registers.end_stretch()
        state.memory.barrier()

    def _follow(self, state: State, position: int, threads: Array) -> Iterator[bool]:
        """Runs a path until it splits, meets another, or has to wait."""
        code, paths, start, record = self._code, self._paths, position, state.memory.copies.record
        active = None if threads.all() else threads
        while position == start or position not in paths:
            self._position = position
            instruction, step, guard, is_negated = code[position]
            flow, mask = step.flow, active
            if active is not None and position != start and flow in (Flow.WARP, Flow.BARRIER):
                break
            start = -1
            state.counts.instructions += 1
            state.registers.trips_awaited = 0
            if guard:
                chosen = (state.registers.read_defined(guard, active, "a predicate") ^ is_negated) & threads
                record(instruction, None, active, guard)
                if flow is Flow.BRANCH:
                    state.registers.end_stretch()
                if not (count := np.count_nonzero(chosen)):
                    position += 1
                    continue
                mask = None if count == len(chosen) else chosen
                if flow not in (Flow.PLAIN, Flow.ATOMIC) and count < np.count_nonzero(threads):
                    _join(paths, position + 1, threads & ~chosen)
                    threads = chosen
                    break

            if flow is Flow.EXIT:
                return
            if flow is Flow.BARRIER:
                self._pass_barrier(state, {position: threads})
            elif flow is Flow.ATOMIC:
                if self._repeats_a_poll(state, instruction, step, mask):
                    return _join(self._spinning, position, threads)
                self.is_signalling = step.signals
                yield False
                self.is_signalling = False
            record(instruction, step.spread, mask, step.run(state, mask))
            position += 1
            if flow is Flow.BRANCH:
                position, threads = self._jump(state, step, threads)
                state.registers.end_stretch()
                self._loops += position <= self._position
                if self._loops == _LOOPS_PER_TURN:
                    self._loops = 0
                    return _join(self._spinning, position, threads)
                if paths:
                    break
        _join(paths, position, threads)

    def _jump(self, state: State, step: Step, threads: Array) -> tuple[int, Array]:
        """Where the path goes on, and with which threads. Those that a jump table sends elsewhere get new paths."""
        if step.jump_index is None:
            return step.jumps[0], threads
        indices = state.registers.read_defined(step.jump_index, threads, "a branch's index")
        first, *others = np.unique(indices[threads]).tolist()
        if (last := max([first, *others])) >= len(step.jumps):
            raise Fault("out_of_bounds", f"Jump to entry {last} of a table that has {len(step.jumps)}")
        for index in others:
            _join(self._paths, step.jumps[index], threads & (indices == index))
        return step.jumps[first], threads & (indices == first)

    def _repeats_a_poll(self, state: State, instruction: Instruction, step: Step, mask: Mask) -> bool:
        if state.changes != self._changes:
            self._changes = state.changes
            self._polls.clear()
            self.note_write()
        if step.polls is None:
            return False
        address, size = step.polls
        addresses = address.resolve(state, mask)
        if before := self._polls.get(key := (instruction, addresses.tobytes())):
            vars(state.counts).update(vars(before))
            state.registers.end_stretch(forgets_loads=True)
            self._polls.clear()
            self._has_polled, self._loops = True, 0
            return True
        self._polls[key] = dataclasses.replace(state.counts)
        self.note_poll(instruction.stack, addresses.tolist(), size)
        return False

    def _divergence(self, paths: dict[int, Array], places: str) -> CheckError:
        lines = [f"Deadlock: the threads of {self.actor.who} wait for each other at different {places}."]
        for position, threads in sorted(paths.items()):
            instruction = self._code.instructions[position]
            lines.append(f"  {threads.sum()} threads, from thread {threads.argmax()}, wait at {instruction.opcode}")
            lines.append(format_stack(instruction.stack, "    "))
        return DeadlockError("\n".join(lines), "deadlock", self._seed)

    def _error(self, kind: str, message: str) -> CheckError:
        instruction = self._code.instructions[self._position]
        place = f"  {self.actor.who} executes {instruction.opcode}\n{format_stack(instruction.stack, '    ')}"
        return RaceError(f"{message}:\n{place}", kind, self._seed)


def _join(paths: dict[int, Array], position: int, threads: Array) -> None:
    if threads.any():
        paths[position] = paths[position] | threads if position in paths else threads
