"""`mma.sync` and `wgmma`. Each instruction sums in fp64 and rounds once, which real tensor cores do not promise."""

import re
from collections.abc import Sequence

import numpy as np

from .floats import decode, encode
from .memory_steps import gather_registers, group_step
from .opcodes import Array, bits_of, dtype_of, is_float, require
from .operations import filled
from .registers import WARP, Fault, Mask, Operand
from .steps import Decoder, Flow, State, Step

_ROW_BYTES = 32  # Of K, in one wgmma.
_PIECE = 16  # The bytes that a swizzle keeps together.


def mma(parts: Decoder) -> Step:
    opcode = parts.opcode
    require(opcode.take(r"m16n8k\d+") and opcode.take("row") and opcode.take("col") and len(opcode.types) == 4)
    opcode.ignore("sync|aligned")
    parts.require_operands(4)
    sum_type, a_type, b_type, addend_type = opcode.types
    require(sum_type == addend_type and sum_type in ("f32", "s32"))
    saturates = opcode.take("satfinite") is not None
    targets, addends = parts.vector(0, sum_type), parts.vector(3, sum_type)
    a, b = parts.vector(1, "b32"), parts.vector(2, "b32")

    def run(state: State, mask: Mask) -> None:
        left, right = _left_operand(state, a, a_type), np.concatenate(_fragments(state, b, b_type), axis=2)
        _accumulate(state, left @ right.swapaxes(1, 2), targets, addends, [*a, *b], mask, saturates)

    return Step(run, Flow.WARP)


def wgmma(parts: Decoder) -> Step:
    opcode = parts.opcode
    opcode.ignore("sync|aligned")
    if step := Step() if opcode.take("fence") else group_step(parts):
        return step
    shape = re.fullmatch(r"m64n(\d+)k\d+", opcode.take(r"m64n\w+") or "")
    require(opcode.take("mma_async") and shape and len(opcode.types) == 3 and opcode.types[0] in ("f32", "s32"))
    assert shape
    (sum_type, a_type, b_type), saturates = opcode.types, opcode.take("satfinite") is not None
    targets, b, keeps = parts.vector(0, sum_type), parts.operand(2, "u64"), parts.operand(3, "pred")
    a_in_registers = len(parts.names(1)) > 1
    a = parts.vector(1, "b32" if a_in_registers else "u64")
    flags = [parts.constant(position) for position in range(4, len(parts.texts))]
    require(set(flags[:2]) <= {1}, "with a negated operand")
    a_transposed, b_transposed = [0, 0, *flags[2:]][-2:]

    def run(state: State, mask: Mask) -> None:
        require(mask is None, "in only some threads of a block")
        warps = state.registers.threads[::WARP, None] // WARP
        if a_in_registers:
            left = _left_operand(state, a, a_type)
        else:
            left = _shared_operand(state, parts, a[0], a_type, warps % 4 * 16, 16, a_transposed)
        right = _shared_operand(state, parts, b, b_type, 0 * warps, int(shape[1]), b_transposed)
        keep = state.registers.read_defined(keeps, mask, "a predicate")
        require(keep.all() or not keep.any(), "with a predicate that differs between threads")
        addends = targets if keep[0] else []
        _accumulate(state, left @ right.swapaxes(1, 2), targets, addends, a if a_in_registers else [], mask, saturates)

    return Step(run, Flow.WARP)


def _numbers(kind: str, data: Array) -> Array:
    return decode(kind, data) if is_float(kind) else data.view(dtype_of(kind)).astype(np.float64)


def _fragments(state: State, operands: Sequence[Operand], kind: str) -> list[Array]:
    """Each register as [warp, 8 rows, K]. Four neighbouring lanes hold a row."""
    return [_numbers(kind, state.registers.read(each)).reshape(-1, 8, 4 * 32 // bits_of(kind)) for each in operands]


def _left_operand(state: State, operands: Sequence[Operand], kind: str) -> Array:
    """[warp, 16 rows, K]. The registers alternate between the upper and the lower 8 rows."""
    fragments = _fragments(state, operands, kind)
    return np.block([fragments[0::2], fragments[1::2]])


def _shared_operand(
    state: State, parts: Decoder, descriptor: Operand, kind: str, first_row: Array, rows: int, transposed: int
) -> Array:
    """[warp, rows, K], read as a matrix descriptor lays it out."""
    fields = state.registers.read_defined(descriptor, None, "a matrix descriptor").view(np.int64).reshape(-1, WARP)
    require((fields == fields[:, :1]).all(), "with a descriptor that differs within a warp")
    fields = fields[:, :1]
    start, leading, stride = ((fields >> shift & 0x3FFF) * _PIECE for shift in (0, 16, 32))
    width = 256 >> (fields >> 62 & 3)  # The bytes in a row of the swizzle pattern.
    require((width < 256).all() and not (fields >> 49 & 7).any(), "without a swizzle, or with a base offset")

    pieces = np.arange(rows * _ROW_BYTES // _PIECE)
    if transposed:  # A piece is 8 rows of 16-bit values, at one K.
        row, k = first_row + pieces // 16 * 8, pieces % 16
        addresses = start + 2 * row % width + 2 * row // width * leading + k % 8 * width + k // 8 * stride
    else:
        row = first_row + pieces // 2
        addresses = start + row % 8 * width + row // 8 * stride + pieces % 2 * _PIECE
    addresses = (addresses ^ (addresses >> 7 & width // _PIECE - 1) << 4).ravel()
    threads = (state.registers.threads[::WARP, None] + pieces % WARP).ravel()

    def read() -> Array:
        shared = state.memory.spaces["shared"]
        data = shared.load(parts.instruction, threads, addresses, _PIECE)
        if shared.undefined_at(addresses, _PIECE) is not None:
            raise Fault("undefined", "Multiplication of undefined bytes in shared memory")
        return data

    state.groups["wgmma"][-1].append(read)  # It may read at any time until the wait.
    values = _numbers(kind, read().ravel())
    if transposed:
        values = values.reshape(-1, rows // 8, 16, 8).swapaxes(2, 3)
    return values.reshape(len(fields), rows, -1)


def _accumulate(
    state: State,
    product: Array,
    targets: Sequence[Operand],
    addends: Sequence[Operand],
    factors: Sequence[Operand],
    mask: Mask,
    saturates: bool,
) -> None:
    """`product` is [warp, 16, N]. In every 8 columns, a lane holds two neighbours in each of two rows."""
    registers = state.registers
    # From [warp, half, row, 8 columns, lane in the row, neighbour] to [register, thread].
    totals = product.reshape(len(product), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(targets), -1)
    totals = totals + np.array([registers.read(each) for each in addends]) if addends else totals
    undefined = None
    if any(each.name in registers.undefined for each in (*factors, *addends)):
        tainted = [gather_registers(state, each, None)[1].any(axis=1) for each in (factors, addends) if each]
        undefined = np.any(tainted, axis=0).reshape(-1, WARP).any(axis=1).repeat(WARP)
    if targets[0].dtype.kind == "f":
        results = encode("f32", totals.ravel()).reshape(totals.shape)
    else:
        results = (totals.clip(-(2**31), 2**31 - 1) if saturates else totals).astype(np.int64).astype(np.int32)
    for target, result in zip(targets, results, strict=True):
        registers.write(target, result, mask, None if undefined is None else filled(result, undefined))
