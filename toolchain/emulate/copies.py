"""Decides whether a load that races matters, by following where its value goes.

If a tile is smaller than the block, several threads load each value, and Triton lets only one of them store. The
others race with that store, but drop what they loaded. Races are found only at the next barrier, so the instructions
are recorded until then, and are gone through only if a copy did race.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ptx import Instruction, Register
from .opcodes import Array, raw
from .races import Race
from .registers import WARP, Mask, Operand

_OVERWRITE_FIRST_OPERAND = {"ld", "ldmatrix", "atom", "redux", "vote", "mma"}
_ALL_BITS = np.uint64(2**64 - 1)


class Dataflow(NamedTuple):
    """Describes a step that only turns registers into registers. Any other one uses all that it reads."""

    targets: Sequence[Operand]
    sources: Sequence[Operand]
    # Gives the result's bits in doubt, from the sources, which the step returns, and theirs. Without it, all are.
    spread: Callable[[Sequence[Array], Sequence[Array]], Array] | None = None
    # Set for a shuffle, whose step returns the thread that each thread reads from. These choose it.
    lane_controls: Sequence[Operand] = ()


class _Doubt(NamedTuple):
    """What a register owes to copies that raced, for each thread."""

    bits: Array  # Those that could have been different.
    races: Array  # The race to report if they are used.


class Copies:
    def __init__(self, threads: int) -> None:
        self.is_recording = False
        self._trace: list[Any] = []  # Flat, since a tuple for each entry would keep the garbage collector busy.
        self._doubts: dict[str, _Doubt] = {}
        self._no_doubt = _Doubt(np.zeros(threads, np.uint64), np.empty(threads, object))

    def note_load(self, addresses: Array) -> int:
        """Starts the recording. The load's step must return the result, by which it is found again."""
        self.is_recording = True
        return hash(addresses.tobytes())

    def record(self, what: Instruction | Operand, dataflow: Dataflow | None, mask: Mask, returned: Any) -> None:
        """`what` is an instruction that has run, or an operand that has steered the threads."""
        if self.is_recording:
            self._trace += what, dataflow, mask, returned

    def first_that_matters(self, races: Iterable[Race]) -> Race | None:
        """Takes the races since the last barrier. The result may be an older one, whose copy was used only now."""
        loads: dict[tuple[Instruction, int], _Doubt] = {}
        for race in races:
            reader = int(race.accesses[0].written is not None)
            load, thread = race.accesses[reader], race.threads[reader]
            if load.written is not None or load.instruction.parts[0] != "ld":
                return race
            if (key := (load.instruction, hash(load.addresses.tobytes()))) not in loads:
                if len(np.unique(load.addresses)) == len(load.addresses):  # No thread loads a copy.
                    return race
                loads[key] = _Doubt(*map(np.copy, self._no_doubt))
            loads[key].bits[thread], loads[key].races[thread] = _ALL_BITS, race
        used = next(self._uses(loads), None) if loads or self._doubts else None
        self._trace, self.is_recording = [], bool(self._doubts)
        return used

    def _uses(self, loads: dict[tuple[Instruction, int], _Doubt]) -> Iterator[Race]:
        items = iter(self._trace)
        for what, dataflow, mask, returned in zip(items, items, items, items, strict=True):
            if dataflow is None:
                targets, sources = _registers(what)
                yield from self._races(sources, mask)
                doubt = loads.get((what, returned), self._no_doubt)
            else:
                targets, doubt = [each.name for each in dataflow.targets], self._result(dataflow, returned)
                if dataflow.lane_controls:
                    yield from self._races([each.name for each in dataflow.lane_controls], mask)
                    # A shuffle counts as a use, unless the store that the copy races with is the warp's own.
                    shuffled = self._races([each.name for each in dataflow.sources], mask)
                    yield from (race for race in shuffled if race.threads[0] // WARP != race.threads[1] // WARP)
                    doubt = _Doubt(doubt.bits[returned], doubt.races[returned])
            for target in targets:
                self._write(target, doubt, mask)

    def _races(self, names: Iterable[str], mask: Mask) -> Iterator[Race]:
        for bits, races in (self._doubts[name] for name in names if name in self._doubts):
            yield from races[bits != 0 if mask is None else (bits != 0) & mask]

    def _result(self, dataflow: Dataflow, values: Any) -> _Doubt:
        doubts = [self._doubts.get(source.name, self._no_doubt) for source in dataflow.sources]
        if all(each is self._no_doubt for each in doubts):
            return self._no_doubt
        in_doubt = [each.bits != 0 for each in doubts]
        races = np.select(in_doubt, [each.races for each in doubts], self._no_doubt.races)
        if dataflow.spread is None:
            return _Doubt(np.any(in_doubt, axis=0) * _ALL_BITS, races)
        bits = [each.bits.astype(raw(value).dtype) for each, value in zip(doubts, values, strict=True)]
        return _Doubt(dataflow.spread(values, bits).astype(np.uint64), races)

    def _write(self, name: str, doubt: _Doubt, mask: Mask) -> None:
        old = self._doubts.pop(name, self._no_doubt)
        if mask is not None and old is not doubt:
            doubt = _Doubt(np.where(mask, doubt.bits, old.bits), np.where(mask, doubt.races, old.races))
        if doubt is not self._no_doubt and doubt.bits.any():
            self._doubts[name] = doubt


@functools.lru_cache(maxsize=4096)
def _registers(what: Instruction | Operand) -> tuple[list[str], list[str]]:
    """The names of those that it overwrites, and of those that it reads."""
    if isinstance(what, Operand):
        return [], [what.name]

    def names_in(texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            for named in (what.scope[word] for word in re.findall(r"[$%\w.]+", text)):
                if isinstance(named, Register):
                    yield named.name
                elif isinstance(named, list):
                    yield from names_in(named)

    first_source = int(what.parts[0] in _OVERWRITE_FIRST_OPERAND)
    return list(names_in(what.operands[:first_source])), list(names_in(what.operands[first_source:]))
