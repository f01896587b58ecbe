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
from .chunks import Cut, cut_message, peer_in_turn, piece, slot
from .flat_reference import flat_error_bound, flat_reference
from .signalling import Comm, signal, wait
from .stages import dequantize_stage, encode_tile, packet_at, poison, quantize_stage, reduce_stage, store_packet

RING_SLOTS = tl.constexpr(3)


@triton.jit
def two_shot_kernel(
    comm: Comm,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    numel: tl.tensor,
    piece_tiles: tl.tensor,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    cut = cut_message(comm, numel, piece_tiles, WIRE)
    ok = comm.ok
    # Hoisting every stage's constants out of this loop would spill registers.
    for step in tl.range(cut.chunks + 2, disable_licm=True):
        if ok & (step < cut.chunks):
            scatter(comm, cut, step, x_ptr, numel, WIRE)
        if ok & (step >= 1):
            ok = wait(comm, step)
        if ok & (step <= cut.chunks):
            if step >= 1:
                reduce(comm, cut, step - 1, AVERAGE, WIRE)
            signal(comm, step + 1)
        if step >= 2:
            gather(comm, cut, step - 2, out_ptr, numel, ok, WIRE)


@triton.jit
def scatter(comm: Comm, cut: Cut, chunk: tl.tensor, x_ptr: tl.tensor, numel: tl.tensor, WIRE: tl.constexpr) -> None:
    """Quantizes each piece of a chunk into its owner's first ring."""
    for turn in range(comm.world_size):
        owner = peer_in_turn(comm, turn)
        first, tiles = piece(cut, chunk, owner)
        quantize_stage(x_ptr, numel, first, tiles, slot(comm, cut, owner, chunk % RING_SLOTS, comm.rank, WIRE), WIRE)


@triton.jit
def reduce(comm: Comm, cut: Cut, chunk: tl.tensor, AVERAGE: tl.constexpr, WIRE: tl.constexpr) -> None:
    """Adds up what arrived for this rank's piece, and quantizes the sum into every rank's second ring."""
    _, tiles = piece(cut, chunk, comm.rank)
    arrived_ptr = slot(comm, cut, comm.rank, chunk % RING_SLOTS, 0, WIRE)
    for tile in range(tiles):
        total = reduce_stage(packet_at(arrived_ptr, tile, WIRE), cut.piece_tiles, comm.world_size, AVERAGE, WIRE)
        codes, scales = encode_tile(total, WIRE)
        for turn in range(comm.world_size):
            sums_ptr = slot(comm, cut, peer_in_turn(comm, turn), RING_SLOTS + chunk % RING_SLOTS, comm.rank, WIRE)
            store_packet(packet_at(sums_ptr, tile, WIRE), codes, scales, WIRE)


@triton.jit
def gather(
    comm: Comm, cut: Cut, chunk: tl.tensor, out_ptr: tl.tensor, numel: tl.tensor, ok: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Dequantizes every owner's sum into the output. The owner reads the same bytes as its peers."""
    for owner in range(comm.world_size):
        first, tiles = piece(cut, chunk, owner)
        if ok:
            sums_ptr = slot(comm, cut, comm.rank, RING_SLOTS + chunk % RING_SLOTS, owner, WIRE)
            dequantize_stage(sums_ptr, out_ptr, numel, first, tiles, WIRE)
        else:
            poison(out_ptr, numel, first, tiles, WIRE)


TWO_SHOT = Algorithm(
    name="two_shot",
    kernel=two_shot_kernel,
    reference=flat_reference,
    error_bound=flat_error_bound,
    slots=2 * RING_SLOTS.value,
)
