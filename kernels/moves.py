"""Steps that several algorithms take with a chunk. They batch their loads across the ranks' pieces."""

import triton
import triton.language as tl

from .batches import Place, Walk, place_of, walk_from
from .chunks import Cut, in_turn, piece, slot
from .packets import packet_at, store_packet
from .signalling import Comm
from .stages import dequantize_each, encode_tile, poison, quantize_each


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
    walk = walk_chunk(comm, cut, chunk, comm.rank + 1, stride)
    quantize_each(walk, _place, (comm, cut, ring, chunk, x_ptr, stride, True), WIRE)


@triton.jit
def broadcast_tile(
    comm: Comm, cut: Cut, ring: tl.tensor, chunk: tl.tensor, tile: tl.tensor, values: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Quantizes one tile of this rank's piece into a ring of every rank."""
    codes, scales = encode_tile(values, WIRE)
    for start in range(0, comm.world_size, WIRE.PACKET_BATCH):
        batch: tl.tuple = ()  # Each peer's address is a load.
        for index in tl.static_range(tl.constexpr(WIRE.PACKET_BATCH)):
            peer = in_turn(comm.rank, min(start + index, comm.world_size - 1), comm.world_size)
            batch += (slot(comm, cut, peer, ring, chunk, comm.rank, WIRE),)
        for index in tl.static_range(tl.constexpr(WIRE.PACKET_BATCH)):
            if index == 0 or start + index < comm.world_size:
                store_packet(packet_at(batch[index], tile, WIRE), codes, scales, WIRE)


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
    """Dequantizes every owner's piece into the output. The owner reads the same bytes as its peers.

    `stride` is as in `scatter_pieces`.
    """
    if ok:
        dequantize_each(
            walk_chunk(comm, cut, chunk, 0, stride), _place, (comm, cut, ring, chunk, out_ptr, stride, False), WIRE
        )
    else:
        for owner in range(comm.world_size):
            start, first, tiles = _piece_of(cut, chunk, owner, stride)
            poison(out_ptr + start, cut.numel, first, tiles, WIRE)


@triton.jit
def walk_chunk(comm: Comm, cut: Cut, chunk: tl.tensor, owner: tl.tensor, stride: tl.tensor = None) -> Walk:
    """Over a chunk's tiles, from the piece of `owner` on. After a shorter piece, the rest are empty."""
    first, longest = piece(cut, chunk, 0)
    longest = max(longest, 0)
    count = longest * comm.world_size
    if stride is None:
        left, shard_tiles = cut.tiles - first, max(cut.shard_tiles, 1)
        count = min(count, left // shard_tiles * longest + min(left % shard_tiles, longest))
    return walk_from(owner, count, longest)


@triton.jit
def _piece_of(
    cut: Cut, chunk: tl.tensor, owner: tl.tensor, stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`piece`, after the element from which its tiles are counted."""
    if stride is None:
        start = tl.cast(0, tl.int64)
        first, tiles = piece(cut, chunk, owner)
    else:
        start = tl.cast(owner, tl.int64) * stride
        first, tiles = piece(cut, chunk, 0)
    return start, first, tiles


@triton.jit
def _place(
    owner: tl.tensor,
    tile: tl.tensor,
    comm: Comm,
    cut: Cut,
    ring: tl.tensor,
    chunk: tl.tensor,
    tensor_ptr: tl.tensor,
    stride: tl.tensor,
    IS_OUTGOING: tl.constexpr,
    WIRE: tl.constexpr,
) -> Place:
    start, first, _ = _piece_of(cut, chunk, owner, stride)
    host, sender = (owner, comm.rank) if IS_OUTGOING else (comm.rank, owner)
    packet_ptr = packet_at(slot(comm, cut, host, ring, chunk, sender, WIRE), tile, WIRE)
    return place_of(tensor_ptr, start, cut.numel, first + tile, packet_ptr, WIRE)
