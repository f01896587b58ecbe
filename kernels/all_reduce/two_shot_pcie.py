"""Two-shot for PCIe, where writing to one peer at a time is much faster than writing to several at once.

The steps, counts and rings are those of two_shot.py. Pieces are long, and each goes out whole before the next begins.
So an owner keeps its sums until its piece is complete, and then copies them to one peer after another.
"""

from dataclasses import replace

import triton
import triton.language as tl

from ...configs.algorithm import FEATURES
from ..chunks import Cut, Message, in_turn, piece, slot
from ..live_wire import at_tile
from ..packets import packet_at, store_packet
from ..signalling import Comm, Waited
from ..stages import copy_stage, encode_tile, for_gather, reduce_stage
from .two_shot import PIECES, SUMS, TWO_SHOT, two_shot_steps


@triton.jit
def two_shot_pcie_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> Waited:
    return two_shot_steps(comm, x_ptr, out_ptr, message, reduce_then_share, AVERAGE, WIRE)


@triton.jit
def reduce_then_share(comm: Comm, cut: Cut, chunk: tl.tensor, AVERAGE: tl.constexpr, WIRE: tl.constexpr) -> None:
    first, tiles = piece(cut, chunk, comm.rank)
    arrived_ptr, ranks = slot(comm, cut, comm.rank, PIECES, chunk, 0, WIRE), comm.world_size
    sums_ptr = slot(comm, cut, comm.rank, SUMS, chunk, comm.rank, WIRE)
    for tile in range(tiles):
        packet_ptr = packet_at(arrived_ptr, tile, WIRE)
        total = reduce_stage(packet_ptr, cut.piece_tiles, ranks, ranks, AVERAGE, at_tile(WIRE, first + tile, sender=0))
        codes, scales = encode_tile(for_gather(total, WIRE), at_tile(WIRE.GATHER, first + tile))
        store_packet(packet_at(sums_ptr, tile, WIRE), codes, scales, WIRE.GATHER)
    # A thread may copy what another has stored.
    tl.debug_barrier()
    for turn in range(ranks - 1):
        peer = in_turn(comm.rank, turn, ranks)
        copy_stage(sums_ptr, slot(comm, cut, peer, SUMS, chunk, comm.rank, WIRE), tiles, WIRE.GATHER)


TWO_SHOT_PCIE = replace(TWO_SHOT, name="two_shot_pcie", kernel=two_shot_pcie_kernel, features=FEATURES)
