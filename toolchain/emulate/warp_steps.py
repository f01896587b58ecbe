"""Instructions in which the threads of a warp exchange values."""

import functools

import numpy as np

from .float_ops import ARITHMETIC
from .floats import encode
from .integer_ops import REDUCTIONS
from .memory_steps import gather_registers, scatter_registers
from .opcodes import Array, is_float, require
from .operations import filled
from .registers import WARP, Mask, Operand
from .steps import Decoder, Flow, State, Step, member_lanes

_ALL_LANES = 0xFFFFFFFF


def shuffle(parts: Decoder) -> Step:
    mode = parts.opcode.expect("bfly|idx|up|down")
    parts.opcode.expect("sync")
    parts.require_operands(5)
    target, source = parts.operand(0, "b32"), parts.operand(1, "b32")
    controls, members = [parts.operand(position, "s32") for position in (2, 3)], parts.operand(4, "s32")

    def run(state: State, mask: Mask) -> Array:
        registers = state.registers
        amount, bounds = (registers.read_defined(each, mask, "a shuffle's lane") for each in controls)
        lane, amount, segment = registers.threads % WARP, amount & 31, bounds >> 8 & 31
        limit = lane & segment | bounds & 31 & ~segment
        if mode in ("up", "down"):
            other = lane - amount if mode == "up" else lane + amount
        else:
            other = lane ^ amount if mode == "bfly" else lane & segment | amount & ~segment
        other = registers.threads - lane + np.where(other >= limit if mode == "up" else other <= limit, other, lane)
        values, undefined = registers.read(source), registers.undefined.get(source.name)
        undefined = None if undefined is None else undefined[other]
        if mask is not None or members.constant != _ALL_LANES:
            # A lane that takes no part gives no value.
            takes_part = _members(state, members, mask)[registers.threads, other % WARP]
            absent = filled(values, ~takes_part if mask is None else ~(takes_part & mask[other]))
            undefined = absent if undefined is None else undefined | absent
        registers.write(target, values[other], mask, undefined)
        return other

    return Step(run, Flow.WARP, group=members)


def reduce(parts: Decoder) -> Step:
    name, kind = parts.opcode.expect("|".join(REDUCTIONS)), parts.opcode.type
    parts.opcode.expect("sync")
    parts.require_operands(3)
    target, source, members = parts.operand(0, kind), parts.operand(1, kind), parts.operand(2, "s32")
    keeps_nan = is_float(kind) and parts.opcode.take("NaN")

    def run(state: State, mask: Mask) -> None:
        _require_whole_warps(state, members, mask)
        values = state.registers.read(source).reshape(-1, WARP)
        if is_float(kind):
            result = _reduce_floats(values, name == "max", bool(keeps_nan))
        else:
            result = REDUCTIONS[name].reduce(values, axis=1, dtype=values.dtype)
        _write_to_warps(state, target, result, source, mask)

    return Step(run, Flow.WARP, group=members)


def vote(parts: Decoder) -> Step:
    mode = parts.opcode.expect("all|any|ballot")
    parts.opcode.expect("sync")
    parts.require_operands(3)
    target, source, members = parts.operand(0, parts.opcode.type), parts.operand(1, "pred"), parts.operand(2, "s32")

    def run(state: State, mask: Mask) -> None:
        _require_whole_warps(state, members, mask)
        ballot = np.packbits(state.registers.read(source), bitorder="little").view(np.uint32)
        result = {"ballot": ballot, "any": ballot != 0, "all": ~ballot == 0}[mode]
        _write_to_warps(state, target, result, source, mask)

    return Step(run, Flow.WARP, group=members)


def warp_barrier(parts: Decoder) -> Step:
    members = parts.operand(0, "s32")

    def run(state: State, mask: Mask) -> None:
        threads = state.threads(mask)
        masks = np.packbits(_members(state, members, mask)[threads], axis=1).view(np.uint32).ravel()
        keys = threads // WARP << WARP | masks
        state.memory.views.warp_barrier(threads[keys == key] for key in np.unique(keys))

    return Step(run, Flow.WARP, group=members)


def move_matrices(parts: Decoder) -> Step:
    """`ldmatrix` and `stmatrix`. Lane 8j + r addresses row r of matrix j, and lane t holds two values of row t / 4."""
    opcode, loads = parts.opcode, parts.opcode.name == "ldmatrix"
    require(opcode.take("m8n8") and opcode.type == "b16")
    opcode.ignore("sync|aligned|x[124]|shared(::cta)?")
    transposes = opcode.take("trans")
    registers, address = parts.vector(0 if loads else 1, "b32"), parts.address(1 if loads else 0)

    def to_registers(rows: Array) -> Array:
        matrices = rows.view(np.uint16).reshape(-1, len(registers), 8, 8)
        matrices = matrices.swapaxes(2, 3) if transposes else matrices
        pairs = matrices.reshape(-1, len(registers), WARP, 2).swapaxes(1, 2)
        return np.ascontiguousarray(pairs).view(np.uint8).reshape(-1, 4 * len(registers))

    def to_rows(data: Array) -> Array:
        pairs = data.view(np.uint16).reshape(-1, WARP, len(registers), 2).swapaxes(1, 2)
        matrices = pairs.reshape(-1, len(registers), 8, 8)
        return np.ascontiguousarray(matrices.swapaxes(2, 3) if transposes else matrices).view(np.uint8).reshape(-1, 16)

    def run(state: State, mask: Mask) -> None:
        gives_row = state.registers.threads % WARP < 8 * len(registers)
        gives_row = gives_row if mask is None else gives_row & mask
        shared, threads = state.memory.spaces["shared"], state.threads(gives_row)
        addresses = address.resolve(state, gives_row)
        warps = state.threads(mask).reshape(-1, WARP)
        state.memory.views.warp_barrier(warps)  # The warp makes the access as one.
        if loads:
            rows, undefined = shared.load(parts.instruction, threads, addresses, 16), shared.undefined_at(addresses, 16)
            undefined = None if undefined is None else to_registers(undefined)
            scatter_registers(state, registers, mask, to_registers(rows), undefined)
        else:
            rows, undefined = map(to_rows, gather_registers(state, registers, mask))
            shared.store(parts.instruction, threads, addresses, rows)
            shared.set_undefined(threads, addresses, undefined)
        state.memory.views.warp_barrier(warps)

    return Step(run, Flow.WARP)


def _members(state: State, members: Operand, mask: Mask) -> Array:
    lanes, threads = member_lanes(state, members, mask), state.threads(mask)
    require(lanes[threads, threads % WARP].all(), "in a thread that is not in its member mask")
    return lanes


def _require_whole_warps(state: State, members: Operand, mask: Mask) -> None:
    if mask is not None or members.constant != _ALL_LANES:
        threads = state.threads(mask)
        are_whole = len(threads) == WARP * len(np.unique(threads // WARP))
        require(are_whole and member_lanes(state, members, mask)[threads].all(), "for a part of a warp")


def _reduce_floats(values: Array, largest: bool, keeps_nan: bool) -> Array:
    function = ARITHMETIC["max" if largest else "min"][0]
    result = functools.reduce(function, values.T.astype(np.float64))
    return encode("f32", np.where(np.isnan(values).any(axis=1) & keeps_nan, np.nan, result))


def _write_to_warps(state: State, target: Operand, result: Array, source: Operand, mask: Mask) -> None:
    result, undefined = result.repeat(WARP), None
    if source.name in state.registers.undefined:
        undefined = filled(result, state.registers.undefined_bits(source).reshape(-1, WARP).any(axis=1).repeat(WARP))
    state.registers.write(target, result, mask, undefined)
