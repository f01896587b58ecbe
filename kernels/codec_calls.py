"""Calls a codec that has named values or a context. For a live wire, these are `WIRE.ENCODE` and `WIRE.DECODE`."""

import triton
import triton.language as tl

from .live_wire import make_context
from .noise import derive_seed
from .packets import as_tuple, tile_offsets


@triton.jit
def live_encode(WIRE: tl.constexpr, values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Named values come as one tuple, in the place of the scales."""
    if WIRE.ENCODE_TAKES_CONTEXT:
        encoded = WIRE.FUNCTIONS[0](values, _context(WIRE))
    else:
        encoded = WIRE.FUNCTIONS[0](values)
    return encoded[0], encoded[1:] if WIRE.HAS_NAMED_VALUES else encoded[1]


@triton.jit
def live_decode(WIRE: tl.constexpr, codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    if WIRE.DECODE_TAKES_CONTEXT:
        return WIRE.FUNCTIONS[1](codes, *as_tuple(scales), _context(WIRE))
    else:
        return WIRE.FUNCTIONS[1](codes, *as_tuple(scales))


@triton.jit
def _context(WIRE: tl.constexpr) -> tl.tuple:
    tl.static_assert(WIRE.IS_LOCATED, "a codec with a context must be told its tile: pass at_tile(WIRE, tile)")
    seed = derive_seed(WIRE.seed, WIRE.call, WIRE.phase, WIRE.sender)
    return make_context(WIRE, seed, WIRE.position + tile_offsets(WIRE))
