"""Low-latency all-reduce: a one-shot in tagged words. It sends twice the bytes, and in return needs no fence.

Step t of a program sends its tile t to every rank, and then receives tile t from every rank. Two slots are enough: a
rank sends tile t+2 only when it has every rank's tile t+1, which each sent after it had received tile t.
Every step rewrites its whole slot, so no older count is left for a later one to match.
"""

import triton
import triton.language as tl

from thinreduce.configs.algorithm import Algorithm
from thinreduce.kernels.all_reduce.one_shot import store_sum
from thinreduce.kernels.chunks import Cut, Message, cut_message, in_turn, piece
from thinreduce.kernels.packets import decode_tile, encode_tile
from thinreduce.kernels.reference_sums import flat_error_bound, flat_reference
from thinreduce.kernels.signalling import Comm, Waited
from thinreduce.kernels.stages import NEGATIVE_ZERO, load_tile, poison
from thinreduce.kernels.tagged import Outbox, outbox_to, receive_tagged, send_through
from thinreduce.kernels.tagged_packets import from_words, to_words, word_offsets
from thinreduce.kernels.trace import span
from thinreduce.toolchain.intrinsics import compute_capability

SLOTS = tl.constexpr(2)


@triton.jit
def low_latency_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> Waited:
    cut = cut_message(message, 1, WIRE)
    ok = comm.ok
    for step in tl.range(cut.chunks, disable_licm=True):
        span(comm, "scatter")
        tile, _ = piece(cut, step, 0)
        offsets = word_offsets(step % SLOTS * cut.programs + tl.program_id(0), WIRE)
        # A peer's address is a load too. Asked for here and first used below, it arrives with the values.
        outbox = first_outbox(comm, WIRE)
        values = load_tile(x_ptr, cut, tile, WIRE)
        total = empty_sum(values, ok)
        if ok:
            send_to_all(comm, outbox, offsets, encode_tile(values, cut, tile, comm.rank, WIRE), step, WIRE)
            ok, total = add_arrivals(comm, cut, tile, offsets, total, step, WIRE)
        if ok:
            store_sum(comm, cut, tile, out_ptr, total, AVERAGE, WIRE)
        else:
            poison(out_ptr, cut.numel, tile, 1, WIRE)
    return Waited(cut.chunks > 0)


@triton.jit
def first_outbox(comm: Comm, WIRE: tl.constexpr, start: tl.tensor = 0) -> Outbox:
    """To a batch of ranks, beginning with this one's next neighbour."""
    return outbox_to(comm, [in_turn(comm.rank, turn, comm.world_size) for turn in _batch(comm, start, WIRE)])


@triton.jit
def send_to_all(
    comm: Comm, outbox: Outbox, offsets: tl.tuple, packet: tl.tuple, step: tl.tensor, WIRE: tl.constexpr
) -> None:
    """`outbox` is the `first_outbox`."""
    words = to_words(packet, WIRE)
    send_through(comm, outbox, offsets, words, step)
    for start in range(len(outbox.peers), comm.world_size, len(outbox.peers)):
        send_through(comm, first_outbox(comm, WIRE, start), offsets, words, step)


@triton.jit
def empty_sum(values: tl.tensor, ok: tl.tensor) -> tl.tensor:
    """If `ok`, zeros in the layout of the values. In any other, every word would pass through shared memory."""
    return tl.where(ok, tl.cast(NEGATIVE_ZERO, tl.float32, bitcast=True), values)


@triton.jit
def add_arrivals(
    comm: Comm, cut: Cut, tile: tl.tensor, offsets: tl.tuple, total: tl.tensor, step: tl.tensor, WIRE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Adds up the ranks' tiles in their order."""
    ok = comm.ok
    for start in range(0, comm.world_size, _batch_size(WIRE.PACKET_BATCH, WIRE.TILE, compute_capability())):
        if ok:
            ok, packets = receive_tagged(comm, _batch(comm, start, WIRE), offsets, step)
            span(comm, "reduce")
            for index in tl.static_range(len(packets)):
                if index == 0 or start + index < comm.world_size:
                    total += decode_tile(from_words(packets[index], WIRE), cut, tile, start + index, WIRE)
    return ok, total


@triton.jit
def _batch(comm: Comm, start: tl.tensor, WIRE: tl.constexpr) -> tl.tuple:
    """Consecutive numbers below the number of ranks. The last is repeated to fill the batch."""
    numbers: tl.tuple = ()
    for index in tl.static_range(_batch_size(WIRE.PACKET_BATCH, WIRE.TILE, compute_capability())):
        numbers += (min(start + index, comm.world_size - 1),)
    return numbers


@triton.constexpr_function
def _batch_size(packets: int, tile: int, capability: int) -> int:
    """Before sm_90, the words of a whole batch would spill registers."""
    return packets if capability >= 90 else min(packets, 4 if tile <= 2048 else 2)


LOW_LATENCY = Algorithm(
    name="low_latency",
    kernel=low_latency_kernel,
    reference=flat_reference,
    error_bound=flat_error_bound,
    slots=SLOTS.value,
    sharded=False,
    tagged=True,
)
