"""The shortcut of `int8_hadamard`: `dequantize_tile` on tensor cores, with the bits of the butterflies.

A code has 8 bits and so has a bf16 scale, so every sum in the butterflies is exact, and integers can make them first.
An int8 product does five of the six levels. The tile is held as runs of 8 values, in the order in which `mma.sync`
deals them to threads. Any order would give the same result, but this one moves no value between threads.
"""

import triton
import triton.language as tl

from ...toolchain.intrinsics import keep_in_order, load_in_place
from ..chunks import Cut, part_of
from ..context import multiply_by_scales
from ..packets import load_packet, per_tile, position_of, tile_of
from ..stages import pick, store_tile, write_values
from .hadamard import is_negated

_GROUP = tl.constexpr(64)
_LARGEST_SAFE_SCALE = tl.constexpr((127 + 112) << 7)  # As bf16 bits. Above it, the butterflies may overflow midway.


@triton.jit
def dequantize_by_dot(
    packet_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cut: Cut,
    tile: tl.tensor,
    sender: tl.tensor,
    WIRE: tl.constexpr,
    stride: tl.tensor,
) -> None:
    # Four lanes hold half a group, and then its other half.
    threads: tl.constexpr = 32 * WIRE.WARPS
    run = tl.arange(0, WIRE.TILE // 8)[None, :, None]
    group = (run // (2 * threads) * threads + run % threads) // 4
    offsets = group * _GROUP + run // threads % 2 * 32 + run % 4 * 8 + tl.arange(0, 8)[None, None, :]
    scales = load_in_place((per_tile(packet_ptr) + WIRE.CODE_BYTES).to(tl.pointer_type(tl.bfloat16)) + group)
    codes = tl.load(per_tile(packet_ptr) + offsets)
    keep_in_order()
    for index in tl.static_range(packet_ptr.numel):
        if index == 0 or pick(tile, index) < cut.tiles:
            offset = 0 if stride is None else pick(sender, index).to(tl.int64) * stride
            start = position_of(part_of(cut, offset, cut.numel), pick(tile, index), WIRE)
            values = _unrotated(tile_of(codes, index, packet_ptr.numel), tile_of(scales, index, packet_ptr.numel), WIRE)
            values = _signed(multiply_by_scales(values, cut.context, start, offsets, WIRE), offsets, WIRE)
            write_values(out_ptr + offset, cut.numel, pick(tile, index), offsets, values, WIRE)

    if tl.max(scales.to(tl.uint16, bitcast=True)) > _LARGEST_SAFE_SCALE:
        tl.debug_barrier()  # The butterflies give the values to other threads.
        for turn in range(packet_ptr.numel):
            own_ptr = tl.multiple_of(pick(packet_ptr.to(tl.int64), turn).to(packet_ptr.dtype), 16)
            shift = 0 if stride is None else pick(sender, turn).to(tl.int64) * stride
            decoded = WIRE.DECODE(*load_packet(own_ptr, WIRE, FOR_OUTPUT=True))
            store_tile(out_ptr + shift, part_of(cut, shift, cut.numel), pick(tile, turn), decoded, WIRE)


@triton.jit
def _unrotated(codes: tl.tensor, scales: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """A tile's values, except for their signs. Those cannot go into the matrix, because a zero gets one too."""
    warps: tl.constexpr = WIRE.WARPS
    blocks: tl.constexpr = WIRE.TILE // (512 * warps)  # Of 16 rows, in each warp.
    steps = tl.reshape((codes ^ 0x80).to(tl.int8, bitcast=True), (2 * blocks, warps, 8, 4, 2, 4))
    steps = tl.reshape(tl.permute(steps, (1, 0, 2, 4, 3, 5)), (warps, 16 * blocks, 32))
    sums = tl.dot(steps, tl.broadcast_to(_matrix()[None, :, :], (warps, 32, 32)), out_dtype=tl.int32)
    first, second = tl.split(tl.permute(tl.reshape(sums, (warps, blocks, 2, 8, 4, 4, 2)), (1, 0, 3, 5, 4, 6, 2)))
    sums = tl.permute(tl.join(first + second, first - second), (0, 6, 1, 2, 3, 4, 5))
    return tl.reshape(sums, codes.shape).to(tl.float32) * (scales.to(tl.float32) * (1.0 / _GROUP))


@triton.jit
def _signed(values: tl.tensor, offsets: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """In the tensor's 16-bit dtype, where one instruction flips two."""
    signs = tl.where(is_negated(offsets % _GROUP), -(2**15), 0).to(tl.int16)
    return (values.to(WIRE.DTYPE).to(tl.int16, bitcast=True) ^ signs).to(WIRE.DTYPE, bitcast=True)


@triton.jit
def _matrix() -> tl.tensor:
    """The Hadamard matrix of 32, with its rows and columns in the order of a thread's runs."""
    index = tl.arange(0, 32)
    row = index // 4 % 4 * 8 + index // 16 * 4 + index % 4
    column = index // 2 % 4 * 8 + index // 8 * 2 + index % 2
    parity_of = row[:, None] & column[None, :]
    return (1 - 2 * ((0x96696996 >> parity_of.to(tl.uint32)) & 1)).to(tl.int8)
