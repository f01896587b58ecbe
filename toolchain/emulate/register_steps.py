"""Instructions that touch only a thread's own registers."""

import functools

import numpy as np

from ..ptx import Instruction
from .float_ops import conversion, float_operation
from .integer_ops import integer_operation
from .opcodes import Array, Opcode, bits_of, is_float, join, require
from .operations import Operation, as_moved, as_selected, filled, select
from .registers import WARP, Fault, Mask, Operand
from .steps import Decoder, State, Step

_CLOCK_SKEW_NS = 32  # Between warps, which never read the clock at the same moment.


@functools.cache
def _operation(text: str) -> Operation:
    opcode = Opcode(text)
    require(opcode.types)
    if opcode.name == "cvt":
        operation = conversion(opcode)
    elif opcode.name == "selp":
        operation = Operation(select, [opcode.type] * 2 + ["pred"], opcode.type, as_selected, masks=True)
    elif opcode.name == "cvta":
        opcode.expect("global")  # Such an address is also a generic one.
        opcode.ignore("to")
        operation = _copy(opcode.type)
    else:
        operation = (float_operation if is_float(opcode.types[0]) else integer_operation)(opcode)
    opcode.require_all_taken()
    return operation


def compute(parts: Decoder) -> Step:
    operation = _operation(parts.instruction.opcode)
    parts.opcode.ignore(".*")  # The operation has taken them.
    if parts.opcode.name in ("min", "max") and operation.result == "f32" and len(parts.texts) == 4:  # From sm_100 on.
        of_two = operation.function
        operation = operation._replace(
            function=lambda a, b, c: of_two(of_two(a, b).view(a.dtype), c), sources=["f32"] * 3
        )
    parts.require_operands(1 + len(operation.sources))
    targets = parts.vector(0, operation.result)
    # Comparing a packed type gives a predicate for each half.
    require(len(targets) == 1 + (operation.result == "pred" and operation.sources[0].endswith("x2")))
    sources = [parts.operand(1 + at, kind) for at, kind in enumerate(operation.sources)]
    step = _apply(operation, targets, sources)
    may_pick_tensors = parts.opcode.name == "selp" and operation.result in ("b64", "u64", "s64")
    return _noting_a_pick(parts.instruction, step, targets[0], sources[2]) if may_pick_tensors else step


def move(parts: Decoder) -> Step:
    parts.require_operands(2)
    kind, targets, sources = parts.opcode.type, len(parts.names(0)), len(parts.names(1))
    if parts.texts[1] == "%globaltimer":
        return _read_clock(parts.operand(0, kind))
    if parts.opcode.take("v[24]"):
        return _move_vector(parts.vector(0, kind), parts.vector(1, kind) * (targets // sources))
    if sources > 1:
        part = f"b{bits_of(kind) // sources}"
        return _apply(Operation(join, [part], kind, as_moved), [parts.operand(0, kind)], parts.vector(1, part))
    part = f"b{bits_of(kind) // targets}" if targets > 1 else kind
    return _apply(_copy(kind), parts.vector(0, part), [parts.operand(1, kind)])


def load_parameter(parts: Decoder) -> Step:
    target, address = parts.operand(0, parts.opcode.type), parts.address(1)
    size = target.dtype.itemsize

    def run(state: State, mask: Mask) -> None:
        addresses, words = address.resolve(state, mask).view(np.uint64), state.parameters.view(f"u{size}")
        if addresses.max() >= words.nbytes or np.bitwise_or.reduce(addresses) % size:
            raise Fault("out_of_bounds", "Access out of bounds.\nThe address is not that of a parameter")
        state.write_some(target, values := words[addresses // size], mask)
        if address.base.constant is None:
            state.memory.ordering.note_pick(parts.instruction, values)

    return Step(run)


def _noting_a_pick(instruction: Instruction, step: Step, target: Operand, condition: Operand) -> Step:
    def run(state: State, mask: Mask) -> object:
        returned, picks = step.run(state, mask), state.registers.read(condition)
        if 0 < np.count_nonzero(picks) < len(picks):
            state.memory.ordering.note_pick(instruction, state.registers.read(target))
        return returned

    return step._replace(run=run)


def _copy(kind: str) -> Operation:
    return Operation(lambda a: a, [kind], kind, lambda function, sources, undefined: undefined[0])


def _move_vector(targets: list[Operand], sources: list[Operand]) -> Step:
    def run(state: State, mask: Mask) -> None:
        registers = state.registers
        # All are read first, since a target may also be a source.
        moved = [(registers.read(source), registers.undefined_bits(source)) for source in sources]
        for target, (value, undefined) in zip(targets, moved, strict=True):
            registers.write(target, value, mask, undefined)

    return Step(run)


def _read_clock(target: Operand) -> Step:
    def run(state: State, mask: Mask) -> None:
        state.registers.write(target, state.clock_ns() + state.registers.threads // WARP * _CLOCK_SKEW_NS, mask)

    return Step(run)


def _apply(operation: Operation, targets: list[Operand], sources: list[Operand]) -> Step:
    """Several targets each get a part of the result."""
    function, names, first = operation.function, {source.name for source in sources}, targets[0]
    masks = operation.masks
    part = np.dtype(bool) if first.dtype == bool else np.dtype(f"u{first.dtype.itemsize}")

    def cut(result: Array) -> list[Array]:
        return list(result.view(part).reshape(-1, len(targets)).T.copy())

    def run(state: State, mask: Mask) -> list[Array] | None:
        registers = state.registers
        values = [registers.read(source) for source in sources]
        result, undefined = function(*values), None
        if registers.undefined and not registers.undefined.keys().isdisjoint(names):
            undefined = operation.spread(function, values, [registers.undefined_bits(source) for source in sources])
        if operation.is_undefined:
            unspecified = filled(result, operation.is_undefined(*values))
            undefined = unspecified if undefined is None else undefined | unspecified
        if len(targets) == 1:
            registers.write(first, result.view(first.dtype), mask, None if undefined is None else undefined.view(part))
        else:
            undefined_parts = [None] * len(targets) if undefined is None else cut(undefined)
            for target, value, bits in zip(targets, cut(result), undefined_parts, strict=True):
                registers.write(target, value, mask, bits)
        return values if masks else None  # To record every operation's values would take too much memory.

    return Step(run, spread=functools.partial(operation.spread, function) if masks else None)
