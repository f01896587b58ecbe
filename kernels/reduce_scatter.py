"""Reduce-scatter: every rank quantizes shard r for rank r, which adds them up and does not quantize again."""

import triton
import triton.language as tl

from .chunks import Cut, Message, in_turn, piece, slot
from .one_hop import one_hop, sum_into
from .signalling import Comm
from .stages import quantize_stage


@triton.jit
def reduce_scatter_kernel(
    comm: Comm,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    message: Message,
    stride: tl.tensor,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    one_hop(comm, x_ptr, out_ptr, message, stride, _scatter, _add_up, AVERAGE, WIRE)


@triton.jit
def _scatter(comm: Comm, cut: Cut, chunk: tl.tensor, x_ptr: tl.tensor, stride: tl.tensor, WIRE: tl.constexpr) -> None:
    first, tiles = piece(cut, chunk, 0)
    for turn in range(comm.world_size):
        owner = in_turn(comm.rank, turn, comm.world_size)
        packets_ptr = slot(comm, cut, owner, 0, chunk, comm.rank, WIRE)
        quantize_stage(x_ptr + owner.to(tl.int64) * stride, cut.numel, first, tiles, packets_ptr, WIRE)


@triton.jit
def _add_up(
    comm: Comm,
    cut: Cut,
    chunk: tl.tensor,
    out_ptr: tl.tensor,
    stride: tl.tensor,
    ok: tl.tensor,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    sum_into(comm, cut, chunk, out_ptr, ok, False, AVERAGE, WIRE)
