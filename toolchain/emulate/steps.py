"""What a decoded instruction is, and what it works on."""

import enum
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..ptx import Instruction, Register
from .copies import BitSpread
from .memory import Memory
from .opcodes import Array, Opcode, require
from .registers import WARP, Counts, Mask, Operand, Registers, elements_of, operand_of


@dataclass
class State:
    """One block."""

    registers: Registers
    memory: Memory
    counts: Counts
    parameters: Array  # A slot for each.
    clock_ns: Callable[[], int]
    note: Callable[[str, list[int]], None]
    changes: int = 0  # Counts its stores to global memory, and the atomics that changed a word there.
    # What finishes each asynchronous instruction, by kind and group. The last group is still open.
    groups: dict[str, list[list[Callable[[], object]]]] = field(default_factory=lambda: defaultdict(lambda: [[]]))

    def threads(self, mask: Mask) -> Array:
        return self.registers.threads if mask is None else np.flatnonzero(mask)

    def write_some(self, target: Operand, values: Array, mask: Mask, undefined: Array | None = None) -> None:
        """Like `Registers.write`, with values only for the threads in the mask."""
        values = self._widened(values, mask)
        self.registers.write(target, values, mask, None if undefined is None else self._widened(undefined, mask))

    def _widened(self, values: Array, mask: Mask) -> Array:
        if mask is None:
            return np.ascontiguousarray(values)
        result = np.zeros(len(mask), values.dtype)
        result[mask] = values
        return result


class Address(NamedTuple):
    base: Operand
    offset: int

    def resolve(self, state: State, mask: Mask) -> Array:
        """For the threads in the mask."""
        base = state.registers.read_defined(self.base, mask, "an address")
        base = base if mask is None else base[mask]
        return (base + base.dtype.type(self.offset % 2 ** (8 * base.itemsize))).astype(np.int64)


def member_lanes(state: State, members: Operand, mask: Mask) -> Array:
    """[thread, lane], for the lanes that each thread names."""
    bits = state.registers.read_defined(members, mask, "a member mask")
    return np.unpackbits(np.ascontiguousarray(bits).view(np.uint8), bitorder="little").view(bool).reshape(-1, WARP)


class Flow(enum.Enum):
    """How an instruction concerns threads other than those that execute it."""

    PLAIN = enum.auto()
    WARP = enum.auto()  # It waits for the lanes in its member mask, or for the whole warp if it has none.
    BARRIER = enum.auto()
    BRANCH = enum.auto()
    EXIT = enum.auto()
    ATOMIC = enum.auto()  # Other programs get a turn before it.


class Step(NamedTuple):
    run: Callable[[State, Mask], object] = lambda state, mask: None  # What it returns is recorded for `Copies`.
    flow: Flow = Flow.PLAIN
    polls: tuple[Address, int] | None = None  # Where an atomic instruction reads, and how many bytes.
    signals: bool = False  # Whether it may write there.
    group: Operand | None = None  # Whom it waits for: a warp's member mask, or a barrier's number.
    jumps: tuple[int, ...] = ()  # The positions that a branch can go to.
    jump_index: Operand | None = None  # Which of them each thread takes, if they are a jump table.
    spread: BitSpread | None = None  # Set if one source can make another irrelevant.


class Decoder:
    """The parts of one instruction."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction, self.opcode, self.texts = instruction, Opcode(instruction.opcode), instruction.operands

    def require_operands(self, *counts: int) -> None:
        require(len(self.texts) in counts, f"with {len(self.texts)} operands")

    def names(self, position: int) -> list[str]:
        return elements_of(self.texts[position], self.instruction.scope)

    def vector(self, position: int, kind: str) -> list[Operand]:
        return [operand_of(name, kind, self.instruction.scope) for name in self.names(position)]

    def operand(self, position: int, kind: str) -> Operand:
        first, *others = self.vector(position, kind)
        require(not others, f"with the operand {self.texts[position]}")
        return first

    def constant(self, position: int) -> int:
        value = self.operand(position, "u32").constant
        require(value is not None, f"with a register as operand {position + 1}")
        return value or 0

    def address(self, position: int) -> Address:
        found = re.fullmatch(r"\[([^-+]+)(?:\+?(-?\w+))?\]", self.texts[position])
        require(found, f"with the address {self.texts[position]}")
        assert found
        register = self.instruction.scope.get(found[1])
        kind = register.type if isinstance(register, Register) else "u64"
        return Address(operand_of(found[1], f"u{kind[1:]}", self.instruction.scope), int(found[2] or "0", 0))
