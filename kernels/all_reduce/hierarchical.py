"""Hierarchical all-reduce, for islands of ranks that are joined by a slow link.

1. Reduce-scatter inside each island, and quantize the island's sums.
2. All-reduce each shard between the ranks at the same position in every island. This is a two-shot of its own, so the
   slow link carries 2 (N-1)/N of a message per island, where a flat two-shot sends that for each of its ranks.
3. All-gather inside each island, and dequantize.

Shard s is finally summed by rank s, and inside every island it is handled by the rank at s's position. Step t works on
chunks t to t-4, one for each hop and one to decode. As in two-shot, one count per step both announces and acknowledges.
"""

import triton
import triton.language as tl

from thinreduce.configs.algorithm import Algorithm
from thinreduce.kernels.chunks import RING_SLOTS, Cut, Message, batch_of, count_tiles, cut_message, in_turn, piece, slot
from thinreduce.kernels.moves import gather
from thinreduce.kernels.packets import encode_tile, packet_at, store_packet
from thinreduce.kernels.reference_sums import hierarchical_error_bound, hierarchical_reference
from thinreduce.kernels.signalling import Comm, Waited, signal, wait
from thinreduce.kernels.stages import copy_stage, for_gather, load_tile, reduce_stage
from thinreduce.kernels.trace import span

PIECES = tl.constexpr(0)
ISLAND_SUMS = tl.constexpr(1)
SUMS = tl.constexpr(2)
ALL_SUMS = tl.constexpr(3)


@triton.jit
def hierarchical_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> Waited:
    cut, size = cut_message(message, comm.world_size, WIRE), message.island_size
    ok = comm.ok
    for step in tl.range(cut.chunks + 4, disable_licm=True):
        if ok & (step < cut.chunks):
            scatter_in_island(comm, cut, step, x_ptr, size, WIRE)
        if ok & (step >= 1):
            ok = wait(comm, step)
        if ok & (step < cut.chunks + 3):
            if (step >= 1) & (step < cut.chunks + 1):
                reduce_in_island(comm, cut, step - 1, size, WIRE)
            if (step >= 2) & (step < cut.chunks + 2):
                reduce_across_islands(comm, cut, step - 2, size, AVERAGE, WIRE)
            if step >= 3:
                share_in_island(comm, cut, step - 3, size, WIRE.GATHER)
            signal(comm, step + 1)
        if step >= 4:
            gather(comm, cut, ALL_SUMS, step - 4, out_ptr, ok, WIRE.GATHER)
    return Waited(True)


@triton.jit
def scatter_in_island(
    comm: Comm, cut: Cut, chunk: tl.tensor, x_ptr: tl.tensor, size: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Quantizes each piece for the rank of this island that has its owner's position."""
    span(comm, "scatter")
    count = count_tiles(cut, chunk)
    for start in range(0, count, WIRE.TILE_BATCH):
        owners, places, tiles = batch_of(comm, cut, chunk, start, count, WIRE.TILE_BATCH)
        shifts = owners % size - comm.rank % size
        slots = slot(comm, cut, comm.rank + shifts, PIECES, chunk, owners - shifts, WIRE)
        packet = encode_tile(load_tile(x_ptr, cut, tiles, WIRE), cut, tiles, comm.rank, WIRE)
        store_packet(packet_at(slots, places, WIRE), packet, WIRE, mask=tiles < cut.tiles)


@triton.jit
def reduce_in_island(comm: Comm, cut: Cut, chunk: tl.tensor, size: tl.tensor, WIRE: tl.constexpr) -> None:
    """Sends the island's sum of each shard that this rank handles to the shard's owner."""
    span(comm, "reduce in island")
    island, islands = comm.rank // size, comm.world_size // size
    for turn in range(islands):
        base = in_turn(island, turn, islands) * size
        owner = base + comm.rank % size
        first, tiles = piece(cut, chunk, owner)
        arrived_ptr = slot(comm, cut, comm.rank, PIECES, chunk, base, WIRE)
        sums_ptr = slot(comm, cut, owner, ISLAND_SUMS, chunk, island, WIRE)
        for place in range(tiles):
            packet_ptr = packet_at(arrived_ptr, place, WIRE)
            total = reduce_stage(packet_ptr, size, cut, first + place, WIRE, first_sender=island * size)
            packet = encode_tile(total, cut, first + place, island, WIRE.ISLAND)
            store_packet(packet_at(sums_ptr, place, WIRE), packet, WIRE.ISLAND)


@triton.jit
def reduce_across_islands(
    comm: Comm, cut: Cut, chunk: tl.tensor, size: tl.tensor, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> None:
    """Sends the final sum of this rank's shard to one rank of each island."""
    span(comm, "reduce")
    island, islands = comm.rank // size, comm.world_size // size
    first, tiles = piece(cut, chunk, comm.rank)
    arrived_ptr = slot(comm, cut, comm.rank, ISLAND_SUMS, chunk, 0, WIRE)
    for place in range(tiles):
        total = reduce_stage(packet_at(arrived_ptr, place, WIRE), islands, cut, first + place, WIRE.ISLAND)
        if AVERAGE:
            total = tl.div_rn(total, comm.world_size.to(tl.float32))
        packet = encode_tile(for_gather(total, WIRE), cut, first + place, comm.rank, WIRE.GATHER)
        for turn in range(islands):
            peer = in_turn(island, turn, islands) * size + comm.rank % size
            sums_ptr = slot(comm, cut, peer, SUMS, chunk, comm.rank, WIRE)
            store_packet(packet_at(sums_ptr, place, WIRE), packet, WIRE.GATHER)


@triton.jit
def share_in_island(comm: Comm, cut: Cut, chunk: tl.tensor, size: tl.tensor, WIRE: tl.constexpr) -> None:
    span(comm, "share")
    position = comm.rank % size
    for turn in range(size):
        peer = comm.rank - position + in_turn(position, turn, size)
        for owner in range(position, comm.world_size, size):
            _, tiles = piece(cut, chunk, owner)
            sums_ptr = slot(comm, cut, comm.rank, SUMS, chunk, owner, WIRE)
            copy_stage(sums_ptr, slot(comm, cut, peer, ALL_SUMS, chunk, owner, WIRE), tiles, WIRE)


HIERARCHICAL = Algorithm(
    name="hierarchical",
    kernel=hierarchical_kernel,
    reference=hierarchical_reference,
    error_bound=hierarchical_error_bound,
    slots=4 * RING_SLOTS.value,
)
