"""Decodes and unrotates `int8_hadamard` on tensor cores, with the bits of the butterflies.

A code has 8 bits and so has a bf16 scale, so every sum in the butterflies is exact, and integers can make them first.
An int8 product does five of the six levels. The tile is held as runs of 8 values, in the order in which `mma.sync`
deals them to threads. Any order would give the same result, but this one moves no value between threads.
"""

import triton
import triton.language as tl

from ...toolchain.intrinsics import load_in_place
from ..channel_scaling import multiply_by_scales
from .hadamard import is_negated

_GROUP = tl.constexpr(64)
_LARGEST_SAFE_SCALE = tl.constexpr((127 + 112) << 7)  # As bf16 bits. Above it, the butterflies may overflow midway.


@triton.jit
def run_offsets(WIRE: tl.constexpr) -> tl.tensor:
    """Each value's place in the tile, as [runs, 8]. Four lanes hold half a group, and then its other half."""
    run = tl.arange(0, WIRE.TILE // 8)
    half = run // (32 * WIRE.WARPS) % 2
    return (_group_of(run, WIRE) * _GROUP + half * 32 + run % 4 * 8)[:, None] + tl.arange(0, 8)[None, :]


@triton.jit
def load_runs(packet_ptr: tl.tensor, WIRE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The codes, and each run's scale."""
    scales_ptr = (packet_ptr + WIRE.CODE_BYTES).to(tl.pointer_type(tl.bfloat16))
    scales = load_in_place(scales_ptr + _group_of(tl.arange(0, WIRE.TILE // 8), WIRE))
    return tl.load(packet_ptr + run_offsets(WIRE)), scales


@triton.jit
def decode_runs(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, WIRE: tl.constexpr) -> tl.tensor:
    """The values, ready to be stored as `DTYPE`."""
    warps: tl.constexpr = WIRE.WARPS
    blocks: tl.constexpr = WIRE.TILE // (512 * warps)  # Of 16 rows, in each warp.
    steps = tl.reshape((codes ^ 0x80).to(tl.int8, bitcast=True), (2 * blocks, warps, 8, 4, 2, 4))
    steps = tl.reshape(tl.permute(steps, (1, 0, 2, 4, 3, 5)), (warps, 16 * blocks, 32))
    sums = tl.dot(steps, tl.broadcast_to(_matrix()[None, :, :], (warps, 32, 32)), out_dtype=tl.int32)
    first, second = tl.split(tl.permute(tl.reshape(sums, (warps, blocks, 2, 8, 4, 4, 2)), (1, 0, 3, 5, 4, 6, 2)))
    sums = tl.permute(tl.join(first + second, first - second), (0, 6, 1, 2, 3, 4, 5))
    values = tl.reshape(sums, (WIRE.TILE // 8, 8)).to(tl.float32) * (scales.to(tl.float32) * (1.0 / _GROUP))[:, None]
    values = multiply_by_scales(values, run_offsets(WIRE), WIRE)
    # The signs cannot go into the matrix, because a zero gets one too.
    negated = is_negated(run_offsets(WIRE) % _GROUP)
    if DTYPE.is_bf16() or DTYPE.is_fp16():  # One instruction then flips two.
        signs = tl.where(negated, -(2**15), 0).to(tl.int16)
        values = (values.to(DTYPE).to(tl.int16, bitcast=True) ^ signs).to(DTYPE, bitcast=True)
    else:
        values *= tl.where(negated, -1.0, 1.0)
    return values


@triton.jit
def could_overflow(scales: tl.tensor) -> tl.tensor:
    """Where the butterflies' infinities and NaNs may differ from those of `decode_runs`."""
    return scales.to(tl.uint16, bitcast=True) > _LARGEST_SAFE_SCALE


@triton.jit
def _group_of(run: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    threads: tl.constexpr = 32 * WIRE.WARPS
    return (run // (2 * threads) * threads + run % threads) // 4


@triton.jit
def _matrix() -> tl.tensor:
    """The Hadamard matrix of 32, with its rows and columns in the order of a thread's runs."""
    index = tl.arange(0, 32)
    row = index // 4 % 4 * 8 + index // 16 * 4 + index % 4
    column = index // 2 % 4 * 8 + index // 8 * 2 + index % 2
    parity_of = row[:, None] & column[None, :]
    return (1 - 2 * ((0x96696996 >> parity_of.to(tl.uint32)) & 1)).to(tl.int8)
