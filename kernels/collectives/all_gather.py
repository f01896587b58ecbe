"""All-gather: every rank quantizes its shard once, and all ranks, the sender too, decode those same bytes.

The steps and counts are those of all_reduce/one_shot.py.
"""

import triton
import triton.language as tl

from ..chunks import Cut, Message, cut_message, part_of, piece
from ..moves import broadcast_tile, gather
from ..packets import encode_tile
from ..signalling import Comm, Waited, signal, wait
from ..stages import load_tile
from ..trace import span


@triton.jit
def all_gather_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, stride: tl.tensor, WIRE: tl.constexpr
) -> Waited:
    """`message` is one shard. In the output, the shards lie `stride` apart."""
    cut = cut_message(message, 1, WIRE)
    all_gather_steps(comm, cut, x_ptr, out_ptr, stride, WIRE)
    return Waited(cut.chunks > 0)


@triton.jit
def all_gather_steps(
    comm: Comm, cut: Cut, x_ptr: tl.tensor, out_ptr: tl.tensor, stride: tl.tensor, WIRE: tl.constexpr
) -> tl.tensor:
    """Returns whether all of this program's chunks arrived."""
    own, ok = part_of(cut, comm.rank.to(tl.int64) * stride, cut.numel), comm.ok
    for step in tl.range(cut.chunks + 1, disable_licm=True):
        if ok & (step < cut.chunks):
            span(comm, "scatter")
            first, tiles = piece(cut, step, 0)
            for place in range(tiles):
                packet = encode_tile(load_tile(x_ptr, own, first + place, WIRE), own, first + place, comm.rank, WIRE)
                broadcast_tile(comm, cut, 0, step, place, packet, WIRE)
        if ok & (step >= 1):
            ok = wait(comm, step)
        if step >= 1:
            gather(comm, cut, 0, step - 1, out_ptr, ok, WIRE, stride)
        if ok & (step < cut.chunks):
            signal(comm, step + 1)
    return ok
