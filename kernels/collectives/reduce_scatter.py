"""Reduce-scatter: every rank quantizes shard r for rank r, which adds them up and does not quantize again."""

import triton
import triton.language as tl

from ..chunks import Cut, Message
from ..live_wire import advance
from ..moves import scatter_pieces
from ..one_hop import one_hop, sum_into
from ..signalling import Comm, Waited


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
    return one_hop(comm, x_ptr, out_ptr, message, stride, _scatter, _add_up, AVERAGE, WIRE)


@triton.jit
def _scatter(comm: Comm, cut: Cut, chunk: tl.tensor, x_ptr: tl.tensor, stride: tl.tensor, WIRE: tl.constexpr) -> None:
    scatter_pieces(comm, cut, 0, chunk, x_ptr, WIRE, stride)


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
    sum_into(comm, cut, chunk, out_ptr, ok, False, AVERAGE, advance(WIRE, "origin", comm.rank.to(tl.int64) * stride))
