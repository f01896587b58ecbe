"""What a call brings at run time besides its tensors: channel scales, a codec's seed and parameters, and residuals.

They travel in one `Context`, as a field of the message and then of the cut. The stages apply them, so an algorithm
never has to. An unused field is an empty tuple, which generates no code: Triton 3.6 cannot return None.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..configs.codec import Codec, parameters_on
from ..toolchain.specialization import Int32, Int64
from .noise import GATHER_PHASE, derive_seed
from .wire import Wire

MOST_CHANNELS = 1 << 20  # `load_scales` finds a position's channel exactly up to here.
# Two bf16 products, each widened to fp32. Adding negative zero changes nothing, and sm_80 has no plain product.
_WIDE_PRODUCTS = tl.constexpr(
    "{ .reg .b32 pair; mov.b32 pair, 0x80008000; fma.rn.bf16x2 pair, $2, $3, pair; "
    "shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }"
)


class Context(NamedTuple):
    # The tables repeat the channel scales for longer than a tile, so that a tile finds its own with wide loads.
    scales_ptr: Any = ()
    inverses_ptr: Any = ()
    channels: Any = ()
    reciprocal: Any = ()  # 2^64 / channels, rounded up.
    # The number of earlier calls whose codec had a context. It is on the device, so that a graph's replays count too.
    calls_ptr: Any = ()
    codec: Any = ()  # Its seed, and then its parameters.
    gather_codec: Any = ()
    residuals: Any = ()  # Of error feedback: a `Residual` for each phase.


NO_CONTEXT = Context()


def with_codecs(context: Context, wire: Wire, device: torch.device, calls: torch.Tensor | int = 0) -> Context:
    """Adds what the wire's codecs need. `calls` is the call's number, or holds it on the device."""
    if not wire.HAS_CONTEXT:
        return context

    def arguments(codec: Codec) -> tuple[Any, ...]:
        parameters = parameters_on(codec, device).values()
        return Int64(codec.seed), *(Int32(each) if isinstance(each, int) else each for each in parameters)

    calls = calls if isinstance(calls, torch.Tensor) else torch.tensor([calls], device=device)
    return context._replace(calls_ptr=calls, codec=arguments(wire.codec), gather_codec=arguments(wire.gather.codec))


def scaling_dtype(dtype: torch.dtype) -> torch.dtype:
    """One instruction scales two bf16 values. An fp16 value has too little range to be scaled as it is."""
    return dtype if dtype == torch.bfloat16 else torch.float32


@triton.jit
def codec_context(context: Context, start: tl.tensor, sender: tl.tensor, WIRE: tl.constexpr) -> tl.tuple:
    """The `context` that a codec gets for the tiles at the positions `start`, [tiles, 1, 1]."""
    if WIRE.PHASE == GATHER_PHASE:
        own, sender = context.gather_codec, 0
    else:
        own = context.codec
    seed = derive_seed(own[0], tl.load(context.calls_ptr), WIRE.PHASE, sender)
    positions = tl.reshape(start + tl.arange(0, WIRE.TILE)[None, None, :], (start.shape[0] * WIRE.ROWS, WIRE.GROUP))
    return WIRE.CODEC_CONTEXT(seed, positions, *own[1:])


@triton.jit
def divide_by_scales(
    values: tl.tensor, context: Context, start: tl.tensor, offsets: tl.tensor, WIRE: tl.constexpr
) -> tl.tensor:
    """The values are at the positions `start + offsets` of the tensor."""
    if WIRE.CHANNEL_ALIGNMENT:
        inverses = load_scales(context.inverses_ptr, context, start, offsets, WIRE)
        if values.dtype.is_bf16() and WIRE.VECTOR > 1:  # On a GPU, LLVM would pair each value with the wrong neighbour.
            values = tl.inline_asm_elementwise(_WIDE_PRODUCTS, "=r,=r,r,r", [values, inverses], tl.float32, True, 2)
        else:
            values = values.to(inverses.dtype) * inverses
    return values


@triton.jit
def multiply_by_scales(
    values: tl.tensor, context: Context, start: tl.tensor, offsets: tl.tensor, WIRE: tl.constexpr
) -> tl.tensor:
    if WIRE.CHANNEL_ALIGNMENT:
        scales = load_scales(context.scales_ptr, context, start, offsets, WIRE)
        values = values.to(scales.dtype) * tl.reshape(scales, values.shape)
    return values


@triton.jit
def load_scales(
    table_ptr: tl.tensor, context: Context, start: tl.tensor, offsets: tl.tensor, WIRE: tl.constexpr
) -> tl.tensor:
    # This is `start % channels`. A 64-bit division would cost more than scaling the tile (Lemire's fastmod).
    fraction = (start.to(tl.uint64) * context.reciprocal.to(tl.uint64)) >> 32
    channel = ((fraction * context.channels.to(tl.uint64) + 2**31) >> 32).to(tl.uint32)
    return tl.load(table_ptr + channel // WIRE.CHANNEL_ALIGNMENT * WIRE.CHANNEL_ALIGNMENT + offsets)
