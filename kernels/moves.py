"""Steps that several algorithms take with a chunk."""

import triton
import triton.language as tl

from .chunks import Cut, in_turn, piece, slot
from .packets import packet_at, store_packet
from .signalling import Comm
from .stages import dequantize_stage, encode_tile, poison


@triton.jit
def broadcast_tile(
    comm: Comm, cut: Cut, ring: tl.tensor, chunk: tl.tensor, tile: tl.tensor, values: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Quantizes one tile of this rank's piece into a ring of every rank."""
    codes, scales = encode_tile(values, WIRE)
    for turn in range(comm.world_size):
        packets_ptr = slot(comm, cut, in_turn(comm.rank, turn, comm.world_size), ring, chunk, comm.rank, WIRE)
        store_packet(packet_at(packets_ptr, tile, WIRE), codes, scales, WIRE)


@triton.jit
def gather(
    comm: Comm, cut: Cut, ring: tl.tensor, chunk: tl.tensor, out_ptr: tl.tensor, ok: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Dequantizes every owner's sum into the output. The owner reads the same bytes as its peers."""
    for owner in range(comm.world_size):
        first, tiles = piece(cut, chunk, owner)
        if ok:
            sums_ptr = slot(comm, cut, comm.rank, ring, chunk, owner, WIRE)
            dequantize_stage(sums_ptr, out_ptr, cut.numel, first, tiles, WIRE)
        else:
            poison(out_ptr, cut.numel, first, tiles, WIRE)
