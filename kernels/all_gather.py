"""All-gather: every rank quantizes its shard once, and all ranks, the sender too, decode those same bytes."""

import triton
import triton.language as tl

from .chunks import Cut, Message, piece, slot
from .one_hop import broadcast, one_hop
from .signalling import Comm
from .stages import dequantize_stage, poison


@triton.jit
def all_gather_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, stride: tl.tensor, WIRE: tl.constexpr
) -> None:
    one_hop(comm, x_ptr, out_ptr, message, stride, broadcast, decode_all, False, WIRE)


@triton.jit
def decode_all(
    comm: Comm,
    cut: Cut,
    chunk: tl.tensor,
    out_ptr: tl.tensor,
    stride: tl.tensor,
    ok: tl.tensor,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    first, tiles = piece(cut, chunk, 0)
    for sender in range(comm.world_size):
        shard_ptr = out_ptr + tl.cast(sender, tl.int64) * stride
        if ok:
            dequantize_stage(
                slot(comm, cut, comm.rank, 0, chunk, sender, WIRE), shard_ptr, cut.numel, first, tiles, WIRE
            )
        else:
            poison(shard_ptr, cut.numel, first, tiles, WIRE)
