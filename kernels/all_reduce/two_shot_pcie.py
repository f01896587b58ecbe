"""Two-shot for PCIe, where writing to one peer at a time is much faster than writing to several at once.

The steps, counts and rings are those of two_shot.py. Pieces are long, and each goes out whole before the next begins.
So an owner keeps its sums until its piece is complete, and then copies them to one peer after another.
"""

from dataclasses import replace

import triton
import triton.language as tl

from thinreduce.kernels.all_reduce.two_shot import PIECES, SUMS, TWO_SHOT
from thinreduce.kernels.chunks import Cut, Message, cut_message, in_turn, piece, slot
from thinreduce.kernels.moves import gather, scatter_pieces
from thinreduce.kernels.packets import packet_at, store_packet
from thinreduce.kernels.signalling import Comm, Waited, signal, wait
from thinreduce.kernels.stages import copy_stage, encode_sum, reduce_stage
from thinreduce.kernels.trace import span


@triton.jit
def two_shot_pcie_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> Waited:
    cut = cut_message(message, comm.world_size, WIRE)
    ok = comm.ok
    for step in tl.range(cut.chunks + 2, disable_licm=True):
        if ok & (step < cut.chunks):
            scatter_pieces(comm, cut, PIECES, step, x_ptr, WIRE)
        if ok & (step >= 1):
            ok = wait(comm, step)
        if ok & (step <= cut.chunks):
            if step >= 1:
                reduce_then_share(comm, cut, step - 1, AVERAGE, WIRE)
            signal(comm, step + 1)
        if step >= 2:
            gather(comm, cut, SUMS, step - 2, out_ptr, ok, WIRE.GATHER)
    return Waited(True)


@triton.jit
def reduce_then_share(comm: Comm, cut: Cut, chunk: tl.tensor, AVERAGE: tl.constexpr, WIRE: tl.constexpr) -> None:
    span(comm, "reduce")
    first, tiles = piece(cut, chunk, comm.rank)
    arrived_ptr, ranks = slot(comm, cut, comm.rank, PIECES, chunk, 0, WIRE), comm.world_size
    sums_ptr = slot(comm, cut, comm.rank, SUMS, chunk, comm.rank, WIRE)
    for place in range(tiles):
        total = reduce_stage(packet_at(arrived_ptr, place, WIRE), ranks, cut, first + place, WIRE)
        packet = encode_sum(comm, cut, first + place, total, AVERAGE, WIRE)
        store_packet(packet_at(sums_ptr, place, WIRE), packet, WIRE.GATHER)
    # A thread may copy what another has stored.
    tl.debug_barrier()
    span(comm, "share")
    for turn in range(ranks - 1):
        peer = in_turn(comm.rank, turn, ranks)
        copy_stage(sums_ptr, slot(comm, cut, peer, SUMS, chunk, comm.rank, WIRE), tiles, WIRE.GATHER)


TWO_SHOT_PCIE = replace(
    TWO_SHOT,
    name="two_shot_pcie",
    kernel=two_shot_pcie_kernel,
    reference=TWO_SHOT.reference,
    error_bound=TWO_SHOT.error_bound,
)
