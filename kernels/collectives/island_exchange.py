"""All-to-all and all-gather of finished packets, for the ranks of one node in a job that spans several.

The steps and counts are those of all_reduce/one_shot.py.
"""

import triton
import triton.language as tl

from ..chunks import Cut, Message, cut_message, in_turn, piece, slot
from ..packets import encode_tile, packet_at, store_packet
from ..signalling import Comm, signal, wait
from ..stages import copy_stage


@triton.jit
def exchange_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, stride: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Rank r gets the packets from `r * stride` on, so a stride of 0 is an all-gather. `numel` fills whole tiles."""
    cut = cut_message(message, 1, WIRE)
    ok = comm.ok
    for step in tl.range(cut.chunks + 1, disable_licm=True):
        if ok & (step < cut.chunks):
            first, tiles = piece(cut, step, 0)
            for turn in range(comm.world_size):
                peer = in_turn(comm.rank, turn, comm.world_size)
                source_ptr = packet_at(x_ptr, peer * stride + first, WIRE)
                copy_stage(source_ptr, slot(comm, cut, peer, 0, step, comm.rank, WIRE), tiles, WIRE)
        if ok & (step >= 1):
            ok = wait(comm, step)
        if step >= 1:
            receive(comm, cut, step - 1, out_ptr, ok, WIRE)
        if ok & (step < cut.chunks):
            signal(comm, step + 1)


@triton.jit
def receive(comm: Comm, cut: Cut, chunk: tl.tensor, out_ptr: tl.tensor, ok: tl.tensor, WIRE: tl.constexpr) -> None:
    first, tiles = piece(cut, chunk, 0)
    for sender in range(comm.world_size):
        target_ptr = packet_at(out_ptr, sender * cut.tiles + first, WIRE)
        if ok:
            copy_stage(slot(comm, cut, comm.rank, 0, chunk, sender, WIRE), target_ptr, tiles, WIRE)
        else:
            # These packets go on to other nodes, which must not take them for values.
            nans = encode_tile(tl.full((WIRE.ROWS, WIRE.GROUP), float("nan"), tl.float32), cut, 0, 0, WIRE)
            for place in range(tiles):
                store_packet(packet_at(target_ptr, place, WIRE), nans, WIRE)
