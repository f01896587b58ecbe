"""Divides values by their channel's scale on the way to the wire, and multiplies them back on the way out.

A table repeats the scales for longer than a tile, so a tile finds its own with one remainder and wide loads.
"""

import torch
import triton
import triton.language as tl

MOST_CHANNELS = 1 << 20  # `_first_channel` is exact up to here.
# Two bf16 products, each widened to fp32. Adding negative zero changes nothing, and sm_80 has no plain product.
_WIDE_PRODUCTS = tl.constexpr(
    "{ .reg .b32 pair; mov.b32 pair, 0x80008000; fma.rn.bf16x2 pair, $2, $3, pair; "
    "shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }"
)


def scaling_dtype(dtype: torch.dtype) -> torch.dtype:
    """One instruction scales two bf16 values. An fp16 value has too little range to be scaled as it is."""
    return dtype if dtype == torch.bfloat16 else torch.float32


@triton.jit
def divide_by_scales(values: tl.tensor, offsets: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """Gives fp32 values. `offsets` count from the position of `WIRE`."""
    if WIRE.SCALES_CHANNELS:
        inverses = tl.load(WIRE.inverses_ptr + _first_channel(WIRE) + offsets)
        if values.dtype.is_bf16() and WIRE.VECTOR > 1:  # On a GPU, LLVM would pair each value with the wrong neighbour.
            values = tl.inline_asm_elementwise(_WIDE_PRODUCTS, "=r,=r,r,r", [values, inverses], tl.float32, True, 2)
        else:
            values = values.to(WIRE.SCALING_DTYPE) * inverses
    return values.to(tl.float32)


@triton.jit
def multiply_by_scales(values: tl.tensor, offsets: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    if WIRE.SCALES_CHANNELS:
        scales = tl.load(WIRE.scales_ptr + _first_channel(WIRE) + offsets)
        values = values.to(WIRE.SCALING_DTYPE) * tl.reshape(scales, values.shape)
    return values


@triton.jit
def _first_channel(WIRE: tl.constexpr) -> tl.tensor:
    """The position modulo the channels. A 64-bit division would cost more than scaling the tile (Lemire's fastmod)."""
    fraction = (WIRE.position.to(tl.uint64) * WIRE.reciprocal.to(tl.uint64)) >> 32
    channel = ((fraction * WIRE.channels.to(tl.uint64) + 2**31) >> 32).to(tl.uint32)
    return channel // WIRE.CHANNEL_ALIGNMENT * WIRE.CHANNEL_ALIGNMENT
