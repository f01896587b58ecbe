"""All-gather: every rank quantizes its shard once, and all ranks, the sender too, decode those same bytes."""

import triton
import triton.language as tl

from ..chunks import Cut, Message
from ..moves import gather
from ..one_hop import broadcast, one_hop
from ..signalling import Comm, Waited


@triton.jit
def all_gather_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, stride: tl.tensor, WIRE: tl.constexpr
) -> Waited:
    return one_hop(comm, x_ptr, out_ptr, message, stride, broadcast, decode_all, False, WIRE)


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
    gather(comm, cut, 0, chunk, out_ptr, ok, WIRE, stride)
