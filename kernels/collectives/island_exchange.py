"""All-to-all and all-gather of finished packets, for the ranks of one node in a job that spans several."""

import triton
import triton.language as tl

from ..chunks import Cut, Message, in_turn, piece, slot
from ..live_wire import at_tile
from ..one_hop import one_hop
from ..packets import packet_at, store_packet
from ..signalling import Comm
from ..stages import copy_stage, encode_tile


@triton.jit
def exchange_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, stride: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Rank r gets the packets from `r * stride` on, so a stride of 0 is an all-gather. `numel` fills whole tiles."""
    one_hop(comm, x_ptr, out_ptr, message, stride, _send, _receive, False, WIRE)


@triton.jit
def _send(comm: Comm, cut: Cut, chunk: tl.tensor, x_ptr: tl.tensor, stride: tl.tensor, WIRE: tl.constexpr) -> None:
    first, tiles = piece(cut, chunk, 0)
    for turn in range(comm.world_size):
        peer = in_turn(comm.rank, turn, comm.world_size)
        source_ptr = packet_at(x_ptr, peer * stride + first, WIRE)
        copy_stage(source_ptr, slot(comm, cut, peer, 0, chunk, comm.rank, WIRE), tiles, WIRE)


@triton.jit
def _receive(
    comm: Comm,
    cut: Cut,
    chunk: tl.tensor,
    out_ptr: tl.tensor,
    stride: tl.tensor,
    ok: tl.tensor,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    first, tiles = piece(cut, chunk, 0)
    for sender in range(comm.world_size):
        target_ptr = packet_at(out_ptr, sender * cut.tiles + first, WIRE)
        if ok:
            copy_stage(slot(comm, cut, comm.rank, 0, chunk, sender, WIRE), target_ptr, tiles, WIRE)
        else:
            # These packets go on to other nodes, which must not take them for values.
            codes, scales = encode_tile(tl.full((WIRE.ROWS, WIRE.GROUP), float("nan"), tl.float32), at_tile(WIRE, 0))
            for tile in range(tiles):
                store_packet(packet_at(target_ptr, tile, WIRE), codes, scales, WIRE)
