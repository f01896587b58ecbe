"""Walks over tiles a batch at a time.

A GPU has no other program to run while one waits for memory, so the stages issue the loads of a whole batch before
they use the first. A batch that runs past the last tile starts over, because a spare load costs less than a branch.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Walk(NamedTuple):
    """`count` tiles, in pieces of `longest` of which only the last may be shorter, and the next one to visit."""

    count: tl.tensor
    longest: tl.tensor
    index: tl.tensor
    piece: tl.tensor
    tile: tl.tensor  # Within its piece.


class Place(NamedTuple):
    """Where a tile is in the tensor, and where its packet is."""

    values_ptr: tl.tensor
    length: tl.tensor  # How many of its values the tensor has.
    packet_ptr: tl.tensor
    position: tl.tensor  # Of its first value.


@triton.jit
def walk_from(piece: tl.tensor, count: tl.tensor, longest: tl.tensor) -> Walk:
    """It starts at `piece`, or at the first if there is no such piece, and wraps around."""
    count, longest = tl.cast(count, tl.int32), tl.cast(longest, tl.int32)
    piece = tl.where(piece * longest < count, piece, 0)
    return Walk(count, longest, piece * longest, piece, tl.cast(0, tl.int32))


@triton.jit
def next_batch(
    walk: Walk, PLACE: tl.constexpr, args: tl.tuple, BATCH: tl.constexpr, WIRE: tl.constexpr
) -> tuple[Walk, tl.tuple]:
    """The walk after a batch, and `PLACE(piece, tile, *args, WIRE)` for each of the batch's tiles.

    Inside a tuple, Triton 3.6 forgets the names of a `Place`'s fields.
    """
    count, longest, index, piece, tile = walk
    places: tl.tuple = ()
    for _ in tl.static_range(BATCH):
        places += (PLACE(piece, tile, *args, WIRE),)
        wraps, ends_piece = index + 1 == count, tile + 1 == longest
        index = tl.where(wraps, 0, index + 1)
        piece = tl.where(wraps, 0, piece + ends_piece)
        tile = tl.where(wraps | ends_piece, 0, tile + 1)
    return Walk(count, longest, index, piece, tile), places


@triton.jit
def tile_at(
    tensor_ptr: tl.tensor, numel: tl.tensor, tile: tl.tensor, WIRE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first two fields of its `Place`."""
    whole_tiles, rest = tl.cast(numel // WIRE.TILE, tl.int32), tl.cast(numel % WIRE.TILE, tl.int32)
    length = tl.where(tile < whole_tiles, WIRE.TILE, tl.where(tile == whole_tiles, rest, 0))
    return tensor_ptr + tl.cast(tile, tl.int64) * WIRE.TILE, length


@triton.jit
def place_of(
    tensor_ptr: tl.tensor,
    start: tl.tensor,
    numel: tl.tensor,
    tile: tl.tensor,
    packet_ptr: tl.tensor,
    WIRE: tl.constexpr,
) -> Place:
    """For a tile of the `numel` values from `start` on."""
    values_ptr, length = tile_at(tensor_ptr + start, numel, tile, WIRE)
    return Place(values_ptr, length, packet_ptr, start + tl.cast(tile, tl.int64) * WIRE.TILE)
