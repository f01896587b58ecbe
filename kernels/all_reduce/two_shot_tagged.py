"""Two-shot in tagged words: two hops and no fence, for messages that are too long to send to every rank.

    a tile on every rank --scatter--> its owner's inbox --reduce--> every rank's inbox --gather--> out

Latency is all that counts here, so a chunk has a program for each of its pieces, and a piece is one tile. All of these
programs scatter and gather, and the one whose tile this rank owns also reduces. Where there are fewer programs than
ranks, each takes several such lanes, one after another.

A lane needs only one slot for each hop. A rank sends its next tile only when it has this one's sum, and the owner
sends the next sum only when it has every rank's next tile.
"""

import triton
import triton.language as tl

from thinreduce.configs.algorithm import Algorithm
from thinreduce.kernels.all_reduce.low_latency import add_arrivals, empty_sum, first_outbox, send_to_all
from thinreduce.kernels.chunks import Cut, Message, cut_message
from thinreduce.kernels.packets import decode_tile, encode_tile
from thinreduce.kernels.reference_sums import flat_error_bound, flat_reference
from thinreduce.kernels.signalling import Comm, Waited
from thinreduce.kernels.stages import encode_sum, load_tile, poison, store_tile
from thinreduce.kernels.tagged import outbox_to, receive_tagged, send_through
from thinreduce.kernels.tagged_packets import from_words, to_words, word_offsets
from thinreduce.kernels.trace import span


@triton.jit
def two_shot_tagged_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> Waited:
    cut, ok = cut_message(message, comm.world_size, WIRE), comm.ok
    places = tl.cdiv(cut.programs, comm.world_size)  # How many tiles of each shard are under way at once.
    for lane in tl.range(tl.program_id(0), places * comm.world_size, cut.programs, disable_licm=True):
        owner, place = lane % comm.world_size, lane // comm.world_size
        first, end = owner * cut.shard_tiles + place, min((owner + 1) * cut.shard_tiles, cut.tiles)
        for step in tl.range(tl.cdiv(end - first, places), disable_licm=True):
            span(comm, "scatter")
            tile, pieces = first + step * places, word_offsets(place, WIRE)
            # A peer's address is a load too. Asked for here and first used below, it arrives with the values.
            outbox = outbox_to(comm, owner)
            values = load_tile(x_ptr, cut, tile, WIRE)
            if ok:
                words = to_words(encode_tile(values, cut, tile, comm.rank, WIRE), WIRE)
                send_through(comm, outbox, pieces, words, step)
            sums = word_offsets(place, WIRE.GATHER, after=places * WIRE.TAGGED_WORDS)
            if ok & (owner == comm.rank):
                to_all = first_outbox(comm, WIRE)
                ok, total = add_arrivals(comm, cut, tile, pieces, empty_sum(values, ok), step, WIRE)
                if ok:
                    packet = encode_sum(comm, cut, tile, total, AVERAGE, WIRE)
                    send_to_all(comm, to_all, sums, packet, step, WIRE.GATHER)
            ok = gather(comm, cut, tile, owner, sums, step, out_ptr, ok, WIRE.GATHER)
    return Waited(cut.tiles > 0)


@triton.jit
def gather(
    comm: Comm,
    cut: Cut,
    tile: tl.tensor,
    owner: tl.tensor,
    sums: tl.tuple,
    step: tl.tensor,
    out_ptr: tl.tensor,
    ok: tl.tensor,
    WIRE: tl.constexpr,
) -> tl.tensor:
    """Dequantizes a tile's sum into the output. An owner reads the same words as its peers."""
    if ok:
        ok, words = receive_tagged(comm, owner, sums, step)
        span(comm, "gather")
        if ok:
            store_tile(out_ptr, cut, tile, decode_tile(from_words(words, WIRE), cut, tile, owner, WIRE), WIRE)
    if not ok:
        poison(out_ptr, cut.numel, tile, 1, WIRE)
    return ok


TWO_SHOT_TAGGED = Algorithm(
    name="two_shot_tagged",
    kernel=two_shot_tagged_kernel,
    reference=flat_reference,
    error_bound=flat_error_bound,
    slots=2,
    tagged=True,
    program_per_piece=True,
)
