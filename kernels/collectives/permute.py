"""Point to point: every rank sends its tensor to one peer, and receives one. Ring exchange is made of this."""

import triton
import triton.language as tl

from ..chunks import Cut, Message, piece, slot
from ..live_wire import at_tile
from ..one_hop import one_hop
from ..signalling import Comm, Waited
from ..stages import dequantize_stage, poison, quantize_stage


@triton.jit
def permute_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, target: tl.tensor, WIRE: tl.constexpr
) -> Waited:
    """No two ranks may have the same `target`."""
    return one_hop(comm, x_ptr, out_ptr, message, target, _send, _receive, False, WIRE)


@triton.jit
def _send(comm: Comm, cut: Cut, chunk: tl.tensor, x_ptr: tl.tensor, target: tl.tensor, WIRE: tl.constexpr) -> None:
    first, tiles = piece(cut, chunk, 0)
    # A rank does not know its source, so for a codec's context a packet goes by its target's number.
    quantize_stage(x_ptr, cut.numel, first, tiles, slot(comm, cut, target, 0, chunk, 0, WIRE), at_tile(WIRE, 0, target))


@triton.jit
def _receive(
    comm: Comm,
    cut: Cut,
    chunk: tl.tensor,
    out_ptr: tl.tensor,
    target: tl.tensor,
    ok: tl.tensor,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    first, tiles = piece(cut, chunk, 0)
    if ok:
        dequantize_stage(slot(comm, cut, comm.rank, 0, chunk, 0, WIRE), out_ptr, cut.numel, first, tiles, WIRE)
    else:
        poison(out_ptr, cut.numel, first, tiles, WIRE)
