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

from ..configs.algorithm import Algorithm
from .chunks import RING_SLOTS, Cut, Message, cut_message, in_turn, piece, slot
from .moves import broadcast_tile, gather
from .packets import packet_at
from .reference_sums import flat_error_bound, flat_reference
from .signalling import Comm, signal, wait
from .stages import quantize_stage, reduce_stage

PIECES = tl.constexpr(0)
SUMS = tl.constexpr(1)


@triton.jit
def two_shot_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> None:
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
                reduce(comm, cut, step - 1, AVERAGE, WIRE)
            signal(comm, step + 1)
        if step >= 2:
            gather(comm, cut, SUMS, step - 2, out_ptr, ok, WIRE)


@triton.jit
def scatter(comm: Comm, cut: Cut, chunk: tl.tensor, x_ptr: tl.tensor, WIRE: tl.constexpr) -> None:
    """Quantizes each piece of a chunk into its owner's ring."""
    for turn in range(comm.world_size):
        owner = in_turn(comm.rank, turn, comm.world_size)
        first, tiles = piece(cut, chunk, owner)
        quantize_stage(x_ptr, cut.numel, first, tiles, slot(comm, cut, owner, PIECES, chunk, comm.rank, WIRE), WIRE)


@triton.jit
def reduce(comm: Comm, cut: Cut, chunk: tl.tensor, AVERAGE: tl.constexpr, WIRE: tl.constexpr) -> None:
    """Adds up what arrived for this rank's piece, and sends the sum to every rank."""
    _, tiles = piece(cut, chunk, comm.rank)
    arrived_ptr, ranks = slot(comm, cut, comm.rank, PIECES, chunk, 0, WIRE), comm.world_size
    for tile in range(tiles):
        total = reduce_stage(packet_at(arrived_ptr, tile, WIRE), cut.piece_tiles, ranks, ranks, AVERAGE, WIRE)
        broadcast_tile(comm, cut, SUMS, chunk, tile, total, WIRE)


TWO_SHOT = Algorithm(
    name="two_shot",
    kernel=two_shot_kernel,
    reference=flat_reference,
    error_bound=flat_error_bound,
    slots=2 * RING_SLOTS.value,
)
