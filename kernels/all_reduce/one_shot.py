"""One-shot all-reduce: every rank sends its whole message to every rank, and each adds them all up.

It waits once where two-shot waits twice, and sends W/2 times the bytes, so it suits small messages.
"""

import triton
import triton.language as tl

from ...configs.algorithm import FEATURES, Algorithm
from ..chunks import RING_SLOTS, Cut, Message
from ..one_hop import broadcast, one_hop, sum_into
from ..reference_sums import flat_error_bound, flat_reference
from ..signalling import Comm, Waited


@triton.jit
def one_shot_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> Waited:
    return one_hop(comm, x_ptr, out_ptr, message, 0, broadcast, _add_up, AVERAGE, WIRE)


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
    # Nothing is sent again, but this rounding makes the bits those of two-shot, so that size never changes them.
    sum_into(comm, cut, chunk, out_ptr, ok, True, AVERAGE, WIRE)


ONE_SHOT = Algorithm(
    name="one_shot",
    kernel=one_shot_kernel,
    reference=flat_reference,
    error_bound=flat_error_bound,
    slots=RING_SLOTS.value,
    sharded=False,
    features=FEATURES,
)
