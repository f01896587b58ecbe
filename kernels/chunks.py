"""How a message is cut up, and where the pieces go in a workspace.

The tiles are split into shards, usually one per rank, its owner. A chunk is one piece of each shard, and programs take
the chunks round-robin. A slot has room for a piece from each rank, and a ring is three slots that chunks cycle through.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .packets import packet_at
from .signalling import Comm, workspace

RING_SLOTS = tl.constexpr(3)


class Message(NamedTuple):
    """What the host tells an algorithm. Later versions may add fields at the end."""

    numel: Any
    piece_tiles: Any
    island_size: Any
    solo: Any  # Nonzero if each program has a message of its own, and takes all of its chunks.


class Cut(NamedTuple):
    numel: tl.tensor
    tiles: tl.tensor
    shard_tiles: tl.tensor
    piece_tiles: tl.tensor
    chunks: tl.tensor  # How many this program takes,
    first_chunk: tl.tensor  # from this one on,
    chunk_stride: tl.tensor  # and this far apart.
    programs: tl.tensor  # How many have rings.


@triton.jit
def cut_message(message: Message, shards: tl.tensor, WIRE: tl.constexpr, programs: tl.tensor = None) -> Cut:
    """By default all of the launch's programs share the message, and otherwise the first `programs`."""
    if programs is None:
        programs = tl.num_programs(0)
    tiles = tl.cdiv(message.numel, WIRE.TILE).to(tl.int32)
    shard_tiles = tl.cdiv(tiles, shards)
    first = tl.where(message.solo != 0, 0, tl.program_id(0))
    stride = tl.where(message.solo != 0, 1, programs)
    chunks = tl.cdiv(tl.cdiv(shard_tiles, message.piece_tiles) - first, stride)
    return Cut(message.numel, tiles, shard_tiles, message.piece_tiles, chunks, first, stride, programs)


@triton.jit
def piece(cut: Cut, chunk: tl.tensor, shard: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first tile and the number of tiles that `shard` has in this program's `chunk`. The number may be below 1."""
    start = (cut.first_chunk + chunk * cut.chunk_stride) * cut.piece_tiles
    first = shard * cut.shard_tiles + start
    return first, min(cut.piece_tiles, cut.shard_tiles - start, cut.tiles - first)


@triton.jit
def slot(
    comm: Comm, cut: Cut, host: tl.tensor, ring: tl.tensor, chunk: tl.tensor, place: tl.tensor, WIRE: tl.constexpr
) -> tl.tensor:
    """The packets at `place`, usually the sender's rank, in the slot that `chunk` has in a ring on the rank `host`."""
    index = (ring * RING_SLOTS + chunk % RING_SLOTS) * cut.programs + tl.program_id(0)
    return packet_at(workspace(comm, host), (index * comm.world_size + place).to(tl.int64) * cut.piece_tiles, WIRE)


@triton.jit
def in_turn(own: tl.tensor, turn: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Each of `count` ranks starts with its next neighbour and ends with itself, so they do not all write to one."""
    peer = own + 1 + turn
    return tl.where(peer < count, peer, peer - count)
