"""Reduce-scatter: every rank quantizes shard r for rank r, which adds them up and does not quantize again.

The steps and counts are those of all_reduce/one_shot.py.
"""

import triton
import triton.language as tl

from ..chunks import Cut, Message, cut_message, part_of, piece, slot
from ..moves import scatter_pieces
from ..packets import packet_at
from ..signalling import Comm, Waited, signal, wait
from ..stages import poison, reduce_stage, store_tile
from ..trace import span


@triton.jit
def reduce_scatter_kernel(
    comm: Comm,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    message: Message,
    stride: tl.tensor,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> Waited:
    """`message` is one shard. In the input, the shards lie `stride` apart."""
    cut = cut_message(message, 1, WIRE)
    own, ok = part_of(cut, comm.rank.to(tl.int64) * stride, cut.numel), comm.ok
    for step in tl.range(cut.chunks + 1, disable_licm=True):
        if ok & (step < cut.chunks):
            scatter_pieces(comm, cut, 0, step, x_ptr, WIRE, stride)
        if ok & (step >= 1):
            ok = wait(comm, step)
        if step >= 1:
            add_up(comm, own, step - 1, out_ptr, ok, AVERAGE, WIRE)
        if ok & (step < cut.chunks):
            signal(comm, step + 1)
    return Waited(cut.chunks > 0)


@triton.jit
def add_up(
    comm: Comm, cut: Cut, chunk: tl.tensor, out_ptr: tl.tensor, ok: tl.tensor, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> None:
    span(comm, "reduce")
    first, tiles = piece(cut, chunk, 0)
    if ok:
        arrived_ptr, ranks = slot(comm, cut, comm.rank, 0, chunk, 0, WIRE), comm.world_size
        for place in range(tiles):
            total = reduce_stage(packet_at(arrived_ptr, place, WIRE), ranks, cut, first + place, WIRE, FOR_OUTPUT=True)
            if AVERAGE:
                total = tl.div_rn(total, ranks.to(tl.float32))
            store_tile(out_ptr, cut, first + place, total, WIRE)
    else:
        poison(out_ptr, cut.numel, first, tiles, WIRE)
