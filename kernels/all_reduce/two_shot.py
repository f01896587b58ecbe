"""Two-shot all-reduce: a quantized reduce-scatter and a quantized all-gather, streamed through two rings.

Step t of a program scatters its chunk t, reduces chunk t-1 and gathers chunk t-2, with one wait and one signal.
The count t+1 says "I have scattered chunk t, reduced chunk t-1 and gathered chunk t-3". So it announces new data and
also acknowledges old slots, and three slots per ring are enough:

- scattering chunk t overwrites chunk t-3, which count t-1 reported as reduced;
- reducing chunk t-1 overwrites chunk t-4, which count t reported as gathered.

A gather and a scatter lie between each signal and the wait for it, which hides the link's latency.
"""

import triton
import triton.language as tl

from ...configs.algorithm import FEATURES, Algorithm
from ..chunks import RING_SLOTS, Cut, Message, cut_message, piece, slot
from ..live_wire import at_tile
from ..moves import broadcast_tile, gather, scatter_pieces
from ..packets import packet_at
from ..reference_sums import flat_error_bound, flat_reference
from ..signalling import Comm, Waited, signal, wait
from ..stages import for_gather, reduce_stage

PIECES = tl.constexpr(0)
SUMS = tl.constexpr(1)


@triton.jit
def two_shot_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> Waited:
    return two_shot_steps(comm, x_ptr, out_ptr, message, reduce, AVERAGE, WIRE)


@triton.jit
def two_shot_steps(
    comm: Comm,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    message: Message,
    REDUCE: tl.constexpr,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> Waited:
    cut = cut_message(message, comm.world_size, WIRE)
    ok = comm.ok
    # Hoisting every stage's constants out of this loop would spill registers.
    for step in tl.range(cut.chunks + 2, disable_licm=True):
        if ok & (step < cut.chunks):
            scatter(comm, cut, step, x_ptr, WIRE)
        if ok & (step >= 1):
            ok = wait(comm, step)
        if ok & (step <= cut.chunks):
            if step >= 1:
                REDUCE(comm, cut, step - 1, AVERAGE, WIRE)
            signal(comm, step + 1)
        if step >= 2:
            gather(comm, cut, SUMS, step - 2, out_ptr, ok, WIRE.GATHER)
    return Waited(True)


@triton.jit
def scatter(comm: Comm, cut: Cut, chunk: tl.tensor, x_ptr: tl.tensor, WIRE: tl.constexpr) -> None:
    """Quantizes each piece of a chunk into its owner's ring."""
    scatter_pieces(comm, cut, PIECES, chunk, x_ptr, WIRE)


@triton.jit
def reduce(comm: Comm, cut: Cut, chunk: tl.tensor, AVERAGE: tl.constexpr, WIRE: tl.constexpr) -> None:
    """Adds up what arrived for this rank's piece, and sends the sum to every rank."""
    first, tiles = piece(cut, chunk, comm.rank)
    arrived_ptr, ranks = slot(comm, cut, comm.rank, PIECES, chunk, 0, WIRE), comm.world_size
    for tile in range(tiles):
        packet_ptr = packet_at(arrived_ptr, tile, WIRE)
        total = reduce_stage(packet_ptr, cut.piece_tiles, ranks, ranks, AVERAGE, at_tile(WIRE, first + tile, sender=0))
        broadcast_tile(comm, cut, SUMS, chunk, tile, for_gather(total, WIRE), at_tile(WIRE.GATHER, first + tile))


TWO_SHOT = Algorithm(
    name="two_shot",
    kernel=two_shot_kernel,
    reference=flat_reference,
    error_bound=flat_error_bound,
    slots=2 * RING_SLOTS.value,
    features=FEATURES,
)
