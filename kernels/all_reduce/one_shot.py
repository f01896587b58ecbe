"""One-shot all-reduce: every rank sends its whole message to every rank, and each adds them all up.

It waits once where two-shot waits twice, and sends W/2 times the bytes, so it suits small messages.

Step t of a program sends its chunk t and receives chunk t-1. The count t+1 says that both are done, so sending chunk t
may overwrite chunk t-3, which count t-1 reported as received. Every collective that makes one hop has these steps.

On 2 ranks, the order of the sum does not matter. If the inputs travel unquantized, a rank then keeps its own tile out
of the ring, and reads it from its input again.
"""

import triton
import triton.language as tl

from thinreduce.configs.algorithm import Algorithm
from thinreduce.kernels.chunks import RING_SLOTS, Cut, Message, cut_message, piece, slot
from thinreduce.kernels.moves import broadcast_tile
from thinreduce.kernels.packets import decode_tile, encode_tile, load_packet, packet_at, store_packet
from thinreduce.kernels.reference_sums import flat_error_bound, flat_reference
from thinreduce.kernels.signalling import Comm, Waited, signal, wait
from thinreduce.kernels.stages import encode_sum, load_tile, poison, reduce_stage, store_tile
from thinreduce.kernels.trace import span


@triton.jit
def one_shot_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> Waited:
    cut = cut_message(message, 1, WIRE)
    ok = comm.ok
    for step in tl.range(cut.chunks + 1, disable_licm=True):
        if ok & (step < cut.chunks):
            broadcast(comm, cut, step, x_ptr, WIRE)
        if ok & (step >= 1):
            ok = wait(comm, step)
        if step >= 1:
            add_up(comm, cut, step - 1, x_ptr, out_ptr, ok, AVERAGE, WIRE)
        if ok & (step < cut.chunks):
            signal(comm, step + 1)
    return Waited(cut.chunks > 0)


@triton.jit
def broadcast(comm: Comm, cut: Cut, chunk: tl.tensor, x_ptr: tl.tensor, WIRE: tl.constexpr) -> None:
    """Quantizes a chunk once, and sends it to every rank."""
    span(comm, "scatter")
    first, tiles = piece(cut, chunk, 0)
    for place in range(tiles):
        packet = encode_tile(load_tile(x_ptr, cut, first + place, WIRE), cut, first + place, comm.rank, WIRE)
        if WIRE.KEEPS_OWN_TILE:
            store_packet(packet_at(slot(comm, cut, 1 - comm.rank, 0, chunk, 0, WIRE), place, WIRE), packet, WIRE)
        else:
            broadcast_tile(comm, cut, 0, chunk, place, packet, WIRE)


@triton.jit
def add_up(
    comm: Comm,
    cut: Cut,
    chunk: tl.tensor,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ok: tl.tensor,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    """Adds up what every rank sent of a chunk, into the output."""
    span(comm, "reduce")
    first, tiles = piece(cut, chunk, 0)
    if ok:
        arrived_ptr, ranks = slot(comm, cut, comm.rank, 0, chunk, 0, WIRE), comm.world_size
        for place in range(tiles):
            tile, packet_ptr = first + place, packet_at(arrived_ptr, place, WIRE)
            if WIRE.KEEPS_OWN_TILE:
                theirs = load_packet(packet_ptr, WIRE, FOR_OUTPUT=True)
                own = encode_tile(load_tile(x_ptr, cut, tile, WIRE), cut, tile, comm.rank, WIRE)
                total = decode_tile(own, cut, tile, comm.rank, WIRE)
                total += decode_tile(theirs, cut, tile, 1 - comm.rank, WIRE)
            else:
                total = reduce_stage(packet_ptr, ranks, cut, tile, WIRE, FOR_OUTPUT=True)
            store_sum(comm, cut, tile, out_ptr, total, AVERAGE, WIRE)
    else:
        poison(out_ptr, cut.numel, first, tiles, WIRE)


@triton.jit
def store_sum(
    comm: Comm,
    cut: Cut,
    tile: tl.tensor,
    out_ptr: tl.tensor,
    total: tl.tensor,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    # Nothing is sent again, but this rounding makes the bits those of two-shot, so that size never changes them.
    packet = encode_sum(comm, cut, tile, total, AVERAGE, WIRE)
    store_tile(out_ptr, cut, tile, decode_tile(packet, cut, tile, comm.rank, WIRE.GATHER), WIRE.GATHER)


ONE_SHOT = Algorithm(
    name="one_shot",
    kernel=one_shot_kernel,
    reference=flat_reference,
    error_bound=flat_error_bound,
    slots=RING_SLOTS.value,
    sharded=False,
)
