"""Decides whether a load that races matters, by following where its value goes.

If a tile is smaller than the block, several threads load each value, and Triton lets only one of them store. The
others race with that store, which is harmless unless their copy influences something that is visible outside their
warp. Races are found only at the next barrier, so the instructions are recorded until then, and are gone through only
if a copy did race.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ptx import Instruction
from .opcodes import Array, raw
from .races import Race
from .registers import WARP, Mask, Operand

# Gives the result's bits in doubt, from the sources, which the step returns, and theirs. Without one, all bits are.
BitSpread = Callable[[Sequence[Array], Sequence[Array]], Array]

_ALL_BITS = np.uint64(2**64 - 1)
# Besides these, every instruction that writes no register is there for its effect.
_WRITES_REGISTER_AND_MORE = {"atom", "mbarrier", "wgmma", "tcgen05", "acquire", "relaxed", "volatile"}


class _Doubt(NamedTuple):
    """What a register owes to copies that raced, for each thread."""

    bits: Array  # Those that could have been different.
    races: Array  # The race to report if they are used.

    def joined(self, other: "_Doubt") -> "_Doubt":
        return _Doubt(self.bits | other.bits, np.where(self.bits != 0, self.races, other.races))

    def taken_from(self, threads: Array) -> "_Doubt":
        return _Doubt(self.bits[threads], self.races[threads])

    def in_all_bits(self) -> "_Doubt":
        return _Doubt((self.bits != 0) * _ALL_BITS, self.races)

    def in_whole_warps(self) -> "_Doubt":
        first_in_doubt = self.bits.reshape(-1, WARP).argmax(axis=1) + np.arange(0, len(self.bits), WARP)
        return self.taken_from(first_in_doubt.repeat(WARP))


class Copies:
    def __init__(self, threads: int) -> None:
        self.is_recording = False
        self._trace: list[Any] = []  # Flat, since a tuple for each entry would keep the garbage collector busy.
        # For a register's value, and for whether an instruction runs.
        self._doubts: dict[str | Instruction, _Doubt] = {}
        self._no_doubt = _Doubt(np.zeros(threads, np.uint64), np.empty(threads, object))

    def note_load(self, addresses: Array) -> int:
        """Starts the recording. The load's step must return the result, by which it is found again."""
        self.is_recording = True
        return hash(addresses.tobytes())

    def record(self, instruction: Instruction, spread: BitSpread | None, mask: Mask, returned: Any) -> None:
        """`returned` is what its step returned, or its guard if the threads have only tested that."""
        if self.is_recording:
            self._trace += instruction, spread, mask, returned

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
        for instruction, spread, mask, returned in zip(items, items, items, items, strict=True):
            is_guard = isinstance(returned, Operand)
            doubt = self._of(returned.name) if is_guard else self._result(instruction, spread, returned)
            if (doubt := self._only(mask, doubt)) is not self._no_doubt:
                steers = is_guard or instruction.is_branch
                affected = _steered_by(instruction) if steers else [instruction]
                if any(map(_is_visible, affected)):
                    yield doubt.races[doubt.bits.argmax()]
                if steers:
                    self._steer(affected, doubt)
            if not is_guard:
                raced = loads.get((instruction, returned)) if instruction.parts[0] == "ld" else None
                doubt = self._either([doubt, raced, self._of(instruction)])
                for target in instruction.written:
                    self._write(target, doubt, mask)

    def _of(self, key: str | Instruction) -> _Doubt:
        return self._doubts.get(key, self._no_doubt)

    def _result(self, instruction: Instruction, spread: BitSpread | None, returned: Any) -> _Doubt:
        sources = [self._of(name) for name in instruction.read]
        doubt = self._either(sources)
        if doubt is self._no_doubt:
            return doubt
        if spread:
            bits = [each.bits.astype(raw(value).dtype) for each, value in zip(sources, returned, strict=True)]
            return _Doubt(spread(returned, bits).astype(np.uint64), doubt.races)
        if instruction.parts[0] == "shfl":  # Its step returns the thread that each thread reads from.
            value, lane, bounds, members = sources
            doubt = self._either([value.taken_from(returned), lane, bounds, members.in_whole_warps()])
        elif "sync" in instruction.parts:  # A vote, a reduction or a matrix instruction.
            doubt = doubt.in_whole_warps()
        return doubt.in_all_bits()

    def _steer(self, instructions: list[Instruction], doubt: _Doubt) -> None:
        """Puts in doubt all that these instructions write, whether they run or not."""
        doubt = doubt.in_all_bits()
        if any("sync" in each.parts for each in instructions):  # A lane that stays away affects the others.
            doubt = doubt.in_whole_warps()
        keys: set[str | Instruction] = {*instructions, *(name for each in instructions for name in each.written)}
        for key in keys:
            self._doubts[key] = self._either([doubt, self._of(key)])

    def _either(self, doubts: Iterable[_Doubt | None]) -> _Doubt:
        present = [each for each in doubts if each is not None and each is not self._no_doubt]
        return functools.reduce(_Doubt.joined, present or [self._no_doubt])

    def _only(self, mask: Mask, doubt: _Doubt) -> _Doubt:
        bits = doubt.bits if mask is None else doubt.bits * mask
        return _Doubt(bits, doubt.races) if bits.any() else self._no_doubt

    def _write(self, name: str, doubt: _Doubt, mask: Mask) -> None:
        old = self._doubts.pop(name, self._no_doubt)
        if mask is not None and old is not doubt:
            doubt = _Doubt(np.where(mask, doubt.bits, old.bits), np.where(mask, doubt.races, old.races))
        if doubt is not self._no_doubt and doubt.bits.any():
            self._doubts[name] = doubt


def _is_visible(instruction: Instruction) -> bool:
    """Whether it can have an effect outside its warp."""
    if instruction.is_branch or "local" in instruction.parts:
        return False
    return not instruction.written or not _WRITES_REGISTER_AND_MORE.isdisjoint(instruction.parts)


@functools.lru_cache(maxsize=4096)
def _steered_by(instruction: Instruction) -> list[Instruction]:
    """What a guard decides on: its own instruction, or all that lies between a branch and where its paths rejoin."""
    if not instruction.is_branch:
        return [instruction]
    for candidate in instruction.followers():
        is_candidate = functools.partial(operator.is_, candidate)
        if all(each.successors for each in instruction.followers(is_candidate)):  # No path ends without passing it.
            return list(instruction.followers(is_candidate))
        if _is_visible(candidate):  # The rest does not matter then.
            return [candidate]
    return []
