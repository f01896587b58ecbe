"""How a message is cut up, and where the pieces go in a workspace.

The tiles are split into one shard per rank, its owner. A chunk is one piece of each shard, and programs take the
chunks in turn. A slot holds one encoded chunk: a piece from each sender.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .signalling import Comm, workspace
from .stages import packet_at


class Cut(NamedTuple):
    tiles: tl.tensor
    shard_tiles: tl.tensor
    piece_tiles: tl.tensor
    chunks: tl.tensor  # This program's.


@triton.jit
def cut_message(comm: Comm, numel: tl.tensor, piece_tiles: tl.tensor, WIRE: tl.constexpr) -> Cut:
    tiles = tl.cdiv(numel, WIRE.TILE).to(tl.int32)
    shard_tiles = tl.cdiv(tiles, comm.world_size)
    chunks = tl.cdiv(tl.cdiv(shard_tiles, piece_tiles) - tl.program_id(0), tl.num_programs(0))
    return Cut(tiles, shard_tiles, piece_tiles, chunks)


@triton.jit
def piece(cut: Cut, chunk: tl.tensor, owner: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first tile and the number of tiles that `owner` has in this program's `chunk`. The number may be below 1."""
    start = (chunk * tl.num_programs(0) + tl.program_id(0)) * cut.piece_tiles
    first = owner * cut.shard_tiles + start
    return first, min(cut.piece_tiles, cut.shard_tiles - start, cut.tiles - first)


@triton.jit
def slot(comm: Comm, cut: Cut, host: tl.tensor, index: tl.tensor, sender: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """The packets from `sender` in this program's slot `index` on the rank `host`."""
    place = (index * tl.num_programs(0) + tl.program_id(0)) * comm.world_size + sender
    return packet_at(workspace(comm, host), place.to(tl.int64) * cut.piece_tiles, WIRE)


@triton.jit
def peer_in_turn(comm: Comm, turn: tl.tensor) -> tl.tensor:
    """Every rank starts with its next neighbour and ends with itself, so that they do not all write to one peer."""
    peer = comm.rank + 1 + turn
    return tl.where(peer < comm.world_size, peer, peer - comm.world_size)
