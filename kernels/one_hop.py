"""The pipeline of every collective in which data makes a single hop.

Step t of a program sends its chunk t and receives chunk t-1. The count t+1 says that both are done, so sending chunk t
may overwrite chunk t-3, which count t-1 reported as received.
"""

import triton
import triton.language as tl

from .chunks import Cut, Message, cut_message, piece, slot
from .live_wire import at_position, at_tile
from .moves import broadcast_tile
from .packets import packet_at
from .signalling import Comm, Waited, signal, wait
from .stages import for_gather, load_tile, poison, reduce_stage, requantize, store_tile


@triton.jit
def one_hop(
    comm: Comm,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    message: Message,
    stride: tl.tensor,
    SEND: tl.constexpr,
    RECEIVE: tl.constexpr,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> Waited:
    """`message` is what goes to one peer. Where a tensor has a part for each rank, they are `stride` apart."""
    cut = cut_message(message, 1, WIRE)
    hop_chunks(comm, cut, x_ptr, out_ptr, stride, SEND, RECEIVE, AVERAGE, WIRE)
    return Waited(cut.chunks > 0)


@triton.jit
def hop_chunks(
    comm: Comm,
    cut: Cut,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride: tl.tensor,
    SEND: tl.constexpr,
    RECEIVE: tl.constexpr,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> tl.tensor:
    """Returns whether all of this program's chunks arrived."""
    ok = comm.ok
    for step in tl.range(cut.chunks + 1, disable_licm=True):
        if ok & (step < cut.chunks):
            SEND(comm, cut, step, x_ptr, stride, WIRE)
        if step >= 1:
            if ok:
                ok = wait(comm, step)
            RECEIVE(comm, cut, step - 1, out_ptr, stride, ok, AVERAGE, WIRE)
        if ok & (step < cut.chunks):
            signal(comm, step + 1)
    return ok


@triton.jit
def broadcast(comm: Comm, cut: Cut, chunk: tl.tensor, x_ptr: tl.tensor, stride: tl.tensor, WIRE: tl.constexpr) -> None:
    """Quantizes a chunk once, and sends it to every rank. In the output, it will lie `stride` times the rank in."""
    first, tiles = piece(cut, chunk, 0)
    for tile in range(tiles):
        values = load_tile(x_ptr, cut.numel, first + tile, WIRE)
        position = comm.rank.to(tl.int64) * stride + (first + tile).to(tl.int64) * WIRE.TILE
        broadcast_tile(comm, cut, 0, chunk, tile, values, at_position(WIRE, position))


@triton.jit
def sum_into(
    comm: Comm,
    cut: Cut,
    chunk: tl.tensor,
    out_ptr: tl.tensor,
    ok: tl.tensor,
    REQUANTIZE: tl.constexpr,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    """Adds up what every rank sent of a chunk, into the output."""
    first, tiles = piece(cut, chunk, 0)
    if ok:
        arrived_ptr, ranks = slot(comm, cut, comm.rank, 0, chunk, 0, WIRE), comm.world_size
        for tile in range(tiles):
            packet_ptr = packet_at(arrived_ptr, tile, WIRE)
            total = reduce_stage(
                packet_ptr, cut.piece_tiles, ranks, ranks, AVERAGE, at_tile(WIRE, first + tile, 0), FOR_OUTPUT=True
            )
            if REQUANTIZE:
                rounded = requantize(for_gather(total, WIRE), at_tile(WIRE.GATHER, first + tile))
                store_tile(out_ptr, cut.numel, first + tile, rounded, WIRE.GATHER)
            else:
                store_tile(out_ptr, cut.numel, first + tile, total, WIRE)
    else:
        poison(out_ptr, cut.numel, first, tiles, WIRE)
