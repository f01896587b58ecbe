"""Short loops that several collectives share. `all_reduce/two_shot.py` spells all three out."""

import triton
import triton.language as tl

from .chunks import Cut, batch_of, count_tiles, in_turn, part_of, piece, slot
from .packets import encode_tile, packet_at, store_packet
from .signalling import Comm
from .stages import dequantize_tile, load_tile, poison
from .trace import span


@triton.jit
def scatter_pieces(
    comm: Comm,
    cut: Cut,
    ring: tl.tensor,
    chunk: tl.tensor,
    x_ptr: tl.tensor,
    WIRE: tl.constexpr,
    stride: tl.tensor = None,
) -> None:
    """Quantizes each piece of a chunk into its owner's ring, starting with this rank's next neighbour.

    With `stride`, the cut is that of one shard, and the owners' shards lie that many elements apart.
    """
    span(comm, "scatter")
    count = count_tiles(cut, chunk) * (1 if stride is None else comm.world_size)
    for start in range(0, count, WIRE.TILE_BATCH):
        owners, places, tiles = batch_of(comm, cut, chunk, start, count, WIRE.TILE_BATCH)
        slots = slot(comm, cut, owners, ring, chunk, comm.rank, WIRE)
        offsets = 0 if stride is None else owners.to(tl.int64) * stride
        tiles -= 0 if stride is None else owners * cut.shard_tiles
        shards = part_of(cut, offsets, cut.numel)
        packet = encode_tile(load_tile(x_ptr + offsets, shards, tiles, WIRE), shards, tiles, comm.rank, WIRE)
        store_packet(packet_at(slots, places, WIRE), packet, WIRE, mask=tiles < cut.tiles)


@triton.jit
def broadcast_tile(
    comm: Comm, cut: Cut, ring: tl.tensor, chunk: tl.tensor, place: tl.tensor, packet: tl.tuple, WIRE: tl.constexpr
) -> None:
    """Stores one packet in a ring of every rank, at `place` in this rank's piece."""
    for start in range(0, comm.world_size, WIRE.PACKET_BATCH):
        turns = start + tl.arange(0, WIRE.PACKET_BATCH)
        peers = in_turn(comm.rank, tl.minimum(turns, comm.world_size - 1), comm.world_size)
        slots = slot(comm, cut, peers, ring, chunk, comm.rank, WIRE)
        store_packet(packet_at(slots, place, WIRE), packet, WIRE, mask=turns < comm.world_size)


@triton.jit
def gather(
    comm: Comm,
    cut: Cut,
    ring: tl.tensor,
    chunk: tl.tensor,
    out_ptr: tl.tensor,
    ok: tl.tensor,
    WIRE: tl.constexpr,
    stride: tl.tensor = None,
) -> None:
    """Dequantizes every owner's piece into the output, or unless `ok` fills them with NaN.

    `stride` is as in `scatter_pieces`.
    """
    span(comm, "gather")
    if ok:
        count = count_tiles(cut, chunk) * (1 if stride is None else comm.world_size)
        for start in tl.range(0, count, WIRE.PACKET_BATCH, num_stages=1):
            owners, places, tiles = batch_of(comm, cut, chunk, start, count, WIRE.PACKET_BATCH)
            slots = slot(comm, cut, comm.rank, ring, chunk, owners, WIRE)
            tiles -= 0 if stride is None else owners * cut.shard_tiles
            dequantize_tile(packet_at(slots, places, WIRE), out_ptr, cut, tiles, owners, WIRE, stride)
    else:
        for owner in range(comm.world_size):
            first, length = piece(cut, chunk, owner if stride is None else 0)
            offset = 0 if stride is None else tl.cast(owner, tl.int64) * stride
            poison(out_ptr + offset, cut.numel, first, length, WIRE)
