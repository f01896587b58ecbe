"""Two-shot all-reduce: a quantized reduce-scatter and a quantized all-gather, streamed through two rings.

    x on every rank --scatter--> the owner's PIECES ring --reduce--> every rank's SUMS ring --gather--> out

Step t of a program scatters its chunk t, reduces chunk t-1 and gathers chunk t-2, with one wait and one signal.
The count t+1 says "I have scattered chunk t, reduced chunk t-1 and gathered chunk t-3". So it announces new data and
also acknowledges old slots, and three slots per ring are enough:

- scattering chunk t overwrites chunk t-3, which count t-1 reported as reduced;
- reducing chunk t-1 overwrites chunk t-4, which count t reported as gathered.

A gather and a scatter lie between each signal and the wait for it, which hides the link's latency.
"""

import triton
import triton.language as tl

from thinreduce.configs.algorithm import Algorithm
from thinreduce.kernels.chunks import RING_SLOTS, Cut, Message, batch_of, count_tiles, cut_message, in_turn, piece, slot
from thinreduce.kernels.packets import encode_tile, packet_at, store_packet
from thinreduce.kernels.reference_sums import flat_error_bound, flat_reference
from thinreduce.kernels.signalling import Comm, Waited, signal, wait
from thinreduce.kernels.stages import dequantize_tile, for_gather, load_tile, poison, reduce_stage
from thinreduce.kernels.trace import span

PIECES = tl.constexpr(0)
SUMS = tl.constexpr(1)


@triton.jit
def two_shot_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, AVERAGE: tl.constexpr, WIRE: tl.constexpr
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
                reduce(comm, cut, step - 1, AVERAGE, WIRE)
            signal(comm, step + 1)
        if ok & (step >= 2):
            gather(comm, cut, step - 2, out_ptr, WIRE.GATHER)
        elif step >= 2:  # The call has failed, so its output must not pass for a sum.
            for owner in range(comm.world_size):
                first, tiles = piece(cut, step - 2, owner)
                poison(out_ptr, cut.numel, first, tiles, WIRE)
    return Waited(True)


@triton.jit
def scatter(comm: Comm, cut: Cut, chunk: tl.tensor, x_ptr: tl.tensor, WIRE: tl.constexpr) -> None:
    """Quantizes each piece of a chunk into its owner's PIECES ring."""
    span(comm, "scatter")
    count = count_tiles(cut, chunk)
    for start in range(0, count, WIRE.TILE_BATCH):
        owners, places, tiles = batch_of(comm, cut, chunk, start, count, WIRE.TILE_BATCH)
        # A peer's address is a load too. Asked for here and first used below, it arrives with the values.
        slots = slot(comm, cut, owners, PIECES, chunk, comm.rank, WIRE)
        values = load_tile(x_ptr, cut, tiles, WIRE)
        packet = encode_tile(values, cut, tiles, comm.rank, WIRE)
        store_packet(packet_at(slots, places, WIRE), packet, WIRE, mask=tiles < cut.tiles)


@triton.jit
def reduce(comm: Comm, cut: Cut, chunk: tl.tensor, AVERAGE: tl.constexpr, WIRE: tl.constexpr) -> None:
    """Adds up what every rank sent of this rank's piece, and quantizes the sum into every rank's SUMS ring."""
    span(comm, "reduce")
    first, tiles = piece(cut, chunk, comm.rank)
    arrived_ptr, ranks = slot(comm, cut, comm.rank, PIECES, chunk, 0, WIRE), comm.world_size
    for place in range(tiles):
        total = reduce_stage(packet_at(arrived_ptr, place, WIRE), ranks, cut, first + place, WIRE)
        if AVERAGE:
            total = tl.div_rn(total, ranks.to(tl.float32))
        packet = encode_tile(for_gather(total, WIRE), cut, first + place, comm.rank, WIRE.GATHER)
        for start in range(0, ranks, WIRE.PACKET_BATCH):
            turns = start + tl.arange(0, WIRE.PACKET_BATCH)
            peers = in_turn(comm.rank, tl.minimum(turns, ranks - 1), ranks)
            slots = slot(comm, cut, peers, SUMS, chunk, comm.rank, WIRE)
            store_packet(packet_at(slots, place, WIRE), packet, WIRE.GATHER, mask=turns < ranks)


@triton.jit
def gather(comm: Comm, cut: Cut, chunk: tl.tensor, out_ptr: tl.tensor, WIRE: tl.constexpr) -> None:
    """Dequantizes this rank's SUMS ring into the output. An owner reads the same bytes as its peers."""
    span(comm, "gather")
    count = count_tiles(cut, chunk)
    # With more stages, Triton may prefetch the packets through shared memory.
    for start in tl.range(0, count, WIRE.PACKET_BATCH, num_stages=1):
        owners, places, tiles = batch_of(comm, cut, chunk, start, count, WIRE.PACKET_BATCH)
        slots = slot(comm, cut, comm.rank, SUMS, chunk, owners, WIRE)
        dequantize_tile(packet_at(slots, places, WIRE), out_ptr, cut, tiles, owners, WIRE)


TWO_SHOT = Algorithm(
    name="two_shot",
    kernel=two_shot_kernel,
    reference=flat_reference,
    error_bound=flat_error_bound,
    slots=2 * RING_SLOTS.value,
)
