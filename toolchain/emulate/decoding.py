"""Turns an instruction into the step that executes it. To add an instruction, start here."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..intrinsics import NOTE_PREFIX
from ..ptx import Instruction
from . import memory_steps, register_steps, tensor_cores, warp_steps
from .opcodes import require
from .registers import Fault, Mask, Operand, operand_of
from .steps import Decoder, Flow, State, Step


class Decoded(NamedTuple):
    instruction: Instruction
    step: Step
    guard: Operand | None
    is_negated: bool


def decode(instruction: Instruction) -> Decoded:
    parts, guard = Decoder(instruction), instruction.guard or ""
    is_note = instruction.operand_text.startswith(NOTE_PREFIX)
    step = (_note if is_note else _DECODERS.get(parts.opcode.name, register_steps.compute))(parts)
    parts.opcode.require_all_taken()
    predicate = operand_of(guard.lstrip("!"), "pred", instruction.scope) if guard else None
    return Decoded(instruction, step, predicate, guard.startswith("!"))


def _branch(parts: Decoder) -> Step:
    parts.opcode.ignore("uni")
    require(jumps := tuple(parts.instruction.targets), "to an unknown label")
    index = parts.operand(0, "u32") if parts.opcode.take("idx") else None
    return Step(flow=Flow.BRANCH, jumps=jumps, jump_index=index)


def _barrier(parts: Decoder) -> Step:
    parts.opcode.ignore("cta|aligned")
    parts.opcode.expect("sync")
    require(len(parts.texts) == 1, "for a part of a block")
    if parts.opcode.take("warp"):
        return warp_steps.warp_barrier(parts)
    return Step(flow=Flow.BARRIER, group=parts.operand(0, "u32"))


def _note(parts: Decoder) -> Step:
    parts.opcode.ignore("lo")
    text = bytes.fromhex(parts.texts[0].removeprefix(NOTE_PREFIX)).decode()
    operands = [parts.operand(at, parts.opcode.type) for at in (1, 2, 3)]

    def run(state: State, mask: Mask) -> None:
        require(mask is None, "in only some threads of a block")
        state.counts.instructions -= 1
        state.memory.ordering.flush()
        state.note(text, [int(state.registers.read(each)[0]) for each in operands])

    return Step(run)


def _trap(parts: Decoder) -> Step:
    def run(state: State, mask: Mask) -> None:
        raise Fault("trap", f"Trap in thread {state.threads(mask)[0]}")

    return Step(run)


def _launch_dependency(parts: Decoder) -> Step:
    parts.opcode.expect("wait|launch_dependents")
    return Step()  # A rank's launches never overlap here.


def _cache_policy(parts: Decoder) -> Step:
    parts.opcode.ignore(r"fractional|L2::\w+")
    policy = parts.operand(0, "b64")  # Only a hint, so any value will do.
    return Step(lambda state, mask: state.registers.write(policy, state.registers.threads.astype(np.uint64), mask))


# Any other name is arithmetic.
_DECODERS: dict[str, Callable[[Decoder], Step]] = {
    **dict.fromkeys(("bra", "brx"), _branch),
    **dict.fromkeys(("ret", "exit"), lambda parts: Step(flow=Flow.EXIT)),
    **dict.fromkeys(("bar", "barrier"), _barrier),
    "trap": _trap,
    "nanosleep": lambda parts: Step(),
    "griddepcontrol": _launch_dependency,
    "pmevent": lambda parts: Step(lambda state, mask: state.registers.end_stretch()),
    "mov": register_steps.move,
    "ld": memory_steps.load,
    "st": memory_steps.store,
    **dict.fromkeys(("atom", "red"), memory_steps.update),
    **dict.fromkeys(("fence", "membar"), memory_steps.fence),
    "cp": memory_steps.copy_async,
    "createpolicy": _cache_policy,
    "shfl": warp_steps.shuffle,
    "redux": warp_steps.reduce,
    "vote": warp_steps.vote,
    **dict.fromkeys(("ldmatrix", "stmatrix"), warp_steps.move_matrices),
    "mma": tensor_cores.mma,
    "wgmma": tensor_cores.wgmma,
}
