"""A quantized ring all-reduce, as an example of an algorithm of your own.

    python examples/ring.py
    thinreduce check examples/ring.py:RING
    thinreduce sweep size --algorithm examples/ring.py:RING,two_shot --codec int8 --ranks 2,4

Each shard's partial sum starts at its owner's right neighbour and travels right. Every rank adds its own values and
quantizes again, so the owner holds the sum after W-1 hops. That packet then makes W-1 more hops unchanged. A ring sends
as many bytes as two-shot, all to one peer, but it quantizes W times where two-shot quantizes twice.

Each hop of a chunk arrives at a place of its own. No rank can finish a chunk before every rank has begun it, so when a
rank starts chunk c+2, all have finished chunk c. Three slots are therefore enough, without any acknowledgement.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

import thinreduce as tr
from thinreduce.kernels.chunks import RING_SLOTS, Cut, Message, cut_message, piece, slot
from thinreduce.kernels.noise import INPUT_PHASE
from thinreduce.kernels.packets import decode_tile, encode_tile, load_packet, packet_at, store_packet
from thinreduce.kernels.reference_sums import from_groups, gathered, loaded, round_trip
from thinreduce.kernels.signalling import Comm
from thinreduce.kernels.stages import copy_stage, dequantize_stage, for_gather, load_tile, poison, quantize_stage


@triton.jit
def ring_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> None:
    ranks = comm.world_size
    cut, hops = cut_message(message, ranks, WIRE), 2 * (ranks - 1)
    left, right = (comm.rank + ranks - 1) % ranks, (comm.rank + 1) % ranks
    ok = comm.ok
    # Hoisting every stage's constants out of these loops would spill registers.
    for chunk in tl.range(cut.chunks, disable_licm=True):
        for hop in tl.range(hops + 1, disable_licm=True):
            if ok & (hop > 0):
                ok = tr.wait(comm, chunk * hops + hop, peers=1 << left)  # The previous hop's packets have arrived.
            first, tiles = piece(cut, chunk, (left + 2 * ranks - hop) % ranks)
            held_ptr = _packets(comm, cut, comm.rank, chunk, hop, WIRE)
            next_ptr = _packets(comm, cut, right, chunk, min(hop + 1, hops), WIRE)
            if ok & (hop < hops):
                if hop == 0:
                    quantize_stage(x_ptr, cut, first, tiles, next_ptr, comm.rank, WIRE)
                elif hop < ranks - 1:
                    _add_own(comm, held_ptr, x_ptr, cut, first, tiles, next_ptr, False, False, WIRE)
                else:
                    if hop == ranks - 1:  # This rank owns the shard. It keeps the sum where no hop arrives.
                        sum_ptr = _packets(comm, cut, comm.rank, chunk, 0, WIRE)
                        _add_own(comm, held_ptr, x_ptr, cut, first, tiles, sum_ptr, True, AVERAGE, WIRE)
                        tl.debug_barrier()  # Other threads read the packets than wrote them.
                        held_ptr = sum_ptr
                    copy_stage(held_ptr, next_ptr, tiles, WIRE.GATHER)
                tr.signal(comm, chunk * hops + hop + 1, peers=1 << right)
            if hop >= ranks - 1:
                if ok:
                    dequantize_stage(held_ptr, out_ptr, cut, first, tiles, left, WIRE.GATHER)
                else:
                    poison(out_ptr, cut.numel, first, tiles, WIRE)


@triton.jit
def _add_own(
    comm: Comm,
    arrived_ptr: tl.tensor,
    x_ptr: tl.tensor,
    cut: Cut,
    first: tl.tensor,
    tiles: tl.tensor,
    sums_ptr: tl.tensor,
    IS_FINAL: tl.constexpr,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    """Adds this rank's tiles to the partial sums that have arrived, and quantizes them again."""
    left = (comm.rank + comm.world_size - 1) % comm.world_size
    for place in range(tiles):
        arrived = decode_tile(load_packet(packet_at(arrived_ptr, place, WIRE), WIRE), cut, first + place, left, WIRE)
        total, sum_ptr = arrived + load_tile(x_ptr, cut, first + place, WIRE), packet_at(sums_ptr, place, WIRE)
        if AVERAGE:
            total = tl.div_rn(total, comm.world_size.to(tl.float32))
        if IS_FINAL:
            packet = encode_tile(for_gather(total, WIRE), cut, first + place, comm.rank, WIRE.GATHER)
            store_packet(sum_ptr, packet, WIRE.GATHER)
        else:
            store_packet(sum_ptr, encode_tile(total, cut, first + place, comm.rank, WIRE), WIRE)


@triton.jit
def _packets(comm: Comm, cut: Cut, host: tl.tensor, chunk: tl.tensor, hop: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """A slot has one place per rank, so the hops take two rings."""
    return slot(comm, cut, host, hop // comm.world_size, chunk, hop % comm.world_size, WIRE)


def ring_reference(inputs: Sequence[torch.Tensor], config: Any, op: str, shards: list[slice]) -> torch.Tensor:
    """The order of the additions depends on a value's owner, so this asks for the `shards`."""
    dtype, ranks = inputs[0].dtype, len(inputs)
    sums = []
    for owner, shard in enumerate(shards):
        if shard.start == shard.stop:
            break
        order = [(owner + 1 + hop) % ranks for hop in range(ranks)]
        total, *others = (loaded(inputs[rank].flatten()[shard], config) for rank in order)
        for sender, values in zip(order, others, strict=False):
            total = round_trip(total, dtype, config, INPUT_PHASE.value, sender, shard.start) + values
        total = gathered(total / torch.full_like(total, ranks) if op == "avg" else total, dtype, config, shard.start)
        sums.append(from_groups(total, torch.Size([shard.stop - shard.start])))
    return torch.cat(sums).view(inputs[0].shape).to(dtype)


RING = tr.Algorithm(name="ring", kernel=ring_kernel, reference=ring_reference, slots=2 * RING_SLOTS.value)

if __name__ == "__main__":
    config, inputs = tr.CommConfig("int8", RING), torch.randn(4, 100_000)
    result = tr.run_ranks(lambda comm: comm.all_reduce(inputs[comm.rank]), 4, config=config)[0]
    assert torch.equal(result, tr.reference_all_reduce(inputs, config))
    exact, two_shot = inputs.sum(0), tr.reference_all_reduce(inputs, tr.CommConfig("int8"))
    for name, found in (("ring", result), ("two_shot", two_shot)):
        print(f"{name}: relative error {(found - exact).norm() / exact.norm():.2e}")
