"""All-to-all: every rank quantizes a part of its tensor for each rank, itself included. The parts may have any lengths.

A rank knows only the parts that it sends and receives. So program 0 first writes their lengths into a table on every
rank. Each program then checks the whole table, which gives all ranks one verdict before any value is sent, and the
length of the longest part. That sets the number of steps, and shorter parts just end early. The steps and counts are
those of all_reduce/one_shot.py.

The lengths are run-time arguments, and the grid and the tile do not depend on them.
"""

import triton
import triton.language as tl

from ..chunks import Cut, Message, in_turn, part_of, slot
from ..signalling import Comm, Waited, fail_on_lengths, signal, wait, workspace
from ..stages import dequantize_stage, poison, quantize_stage
from ..workspace_layout import LENGTHS_BYTES, MAX_RANKS

LENGTHS_CHANNEL = tl.constexpr(1)


@triton.jit
def all_to_all_kernel(
    comm: Comm,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sent: tl.tuple,
    received: tl.tuple,
    message: Message,
    ALIGNMENT: tl.constexpr,
    WIRE: tl.constexpr,
) -> Waited:
    """Rank r gets `x[sent[r]:sent[r + 1]]`, and fills `out[received[r]:received[r + 1]]`.

    Those bounds are multiples of `ALIGNMENT`, and the last is repeated up to `MAX_RANKS`.
    """
    source, target = _parts(x_ptr, sent), _parts(out_ptr, received)
    ok, longest = comm.ok, tl.max(target[2])
    if ok & (tl.program_id(0) == 0):
        _publish_lengths(comm, source[2], target[2])
    if ok:
        ok = wait(comm, 1, LENGTHS_CHANNEL, program=0)
    if ok:
        ok, longest = _check_lengths(comm, longest)

    tiles, programs = tl.cdiv(longest, WIRE.TILE).to(tl.int32), tl.num_programs(0)
    chunks = tl.cdiv(tl.cdiv(tiles, message.piece_tiles), programs)
    cut = Cut(longest, 0, message.context, tiles, tiles, message.piece_tiles, chunks, programs)
    for step in tl.range(chunks + 1, disable_licm=True):
        if ok & (step < chunks):
            _send(comm, cut, step, source, ALIGNMENT, WIRE)
        if ok & (step >= 1):
            ok = wait(comm, step)
        if step >= 1:
            _receive(comm, cut, step - 1, target, ok, ALIGNMENT, WIRE)
        if ok & (step < chunks):
            signal(comm, step + 1)
    return Waited(True)


@triton.jit
def _publish_lengths(comm: Comm, sent: tl.tensor, expected: tl.tensor) -> None:
    peer = tl.arange(0, MAX_RANKS)
    for host in range(comm.world_size):
        row_ptr = _lengths_of(comm, host, comm.rank)
        tl.store(row_ptr + peer, sent, peer < comm.world_size)
        tl.store(row_ptr + MAX_RANKS + peer, expected, peer < comm.world_size)
    signal(comm, 1, LENGTHS_CHANNEL)


@triton.jit
def _check_lengths(comm: Comm, own_longest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whether every rank expects what is sent to it. If so, the longest part of all, and otherwise `own_longest`."""
    pair = tl.arange(0, MAX_RANKS * MAX_RANKS)
    sender, receiver = pair // MAX_RANKS, pair % MAX_RANKS
    exists = (sender < comm.world_size) & (receiver < comm.world_size)
    length = tl.load(_lengths_of(comm, comm.rank, sender) + receiver, exists, other=0)
    expected = tl.load(_lengths_of(comm, comm.rank, receiver) + MAX_RANKS + sender, exists, other=0)
    # As an unsigned number, -1 is the largest, so one reduction finds both.
    longest = tl.max(tl.where(length == expected, length, -1).to(tl.uint64)).to(tl.int64)
    if longest < 0:
        fail_on_lengths(comm)
    return longest >= 0, tl.where(longest >= 0, longest, own_longest)


@triton.jit
def _send(
    comm: Comm, cut: Cut, chunk: tl.tensor, source: tl.tuple, ALIGNMENT: tl.constexpr, WIRE: tl.constexpr
) -> None:
    for turn in range(comm.world_size):
        peer = in_turn(comm.rank, turn, comm.world_size)
        part_ptr, length = _part(source, peer, ALIGNMENT)
        first, tiles = _piece(comm, cut, chunk, peer, length, WIRE)
        packets_ptr = slot(comm, cut, peer, 0, chunk, comm.rank, WIRE)
        pair = comm.rank * comm.world_size + peer  # For a codec's context, each pair is a sender of its own.
        quantize_stage(part_ptr, part_of(cut, 0, length), first, tiles, packets_ptr, pair, WIRE)


@triton.jit
def _receive(
    comm: Comm, cut: Cut, chunk: tl.tensor, target: tl.tuple, ok: tl.tensor, ALIGNMENT: tl.constexpr, WIRE: tl.constexpr
) -> None:
    for peer in range(comm.world_size):
        part_ptr, length = _part(target, peer, ALIGNMENT)
        first, tiles = _piece(comm, cut, chunk, peer, length, WIRE)
        if ok:
            packets_ptr, pair = slot(comm, cut, comm.rank, 0, chunk, peer, WIRE), peer * comm.world_size + comm.rank
            dequantize_stage(packets_ptr, part_ptr, part_of(cut, 0, length), first, tiles, pair, WIRE)
        else:
            poison(part_ptr, length, first, tiles, WIRE)


@triton.jit
def _piece(
    comm: Comm, cut: Cut, chunk: tl.tensor, peer: tl.tensor, length: tl.tensor, WIRE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first tile and the number of tiles that a part has in this program's `chunk`. Both of its ends get the same.

    To keep all programs busy, a short part has shorter pieces, and each of a rank's parts starts at another program.
    """
    tiles = tl.cdiv(length, WIRE.TILE).to(tl.int32)
    size = min(cut.piece_tiles, tl.cdiv(tiles, cut.programs))
    position = (tl.program_id(0) + (comm.rank + peer) * tl.cdiv(cut.programs, comm.world_size)) % cut.programs
    first = (position + chunk * cut.programs) * size
    return first, min(size, tiles - first)


@triton.jit
def _parts(tensor_ptr: tl.tensor, bounds: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """With each part's start and length. Those are vectors, since arguments cannot be indexed at run time."""
    peer = tl.arange(0, MAX_RANKS)
    starts, ends = tl.zeros(peer.shape, tl.int64), tl.zeros(peer.shape, tl.int64)
    for index in tl.static_range(MAX_RANKS):
        starts = tl.where(peer == index, bounds[index], starts)
        ends = tl.where(peer == index, bounds[index + 1], ends)
    return tensor_ptr, starts, ends - starts


@triton.jit
def _part(parts: tl.tuple, peer: tl.tensor, ALIGNMENT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its first value and its length."""
    tensor_ptr, starts, lengths = parts
    is_peer = tl.arange(0, MAX_RANKS) == peer
    start, length = tl.sum(tl.where(is_peer, starts, 0)), tl.sum(tl.where(is_peer, lengths, 0))
    # Rounding changes neither. It lets the compiler use wide accesses, and drop the code for a last partial one.
    return tensor_ptr + start // ALIGNMENT * ALIGNMENT, length & -ALIGNMENT


@triton.jit
def _lengths_of(comm: Comm, host: tl.tensor, writer: tl.tensor) -> tl.tensor:
    table_ptr = workspace(comm, host) + comm.workspace_bytes - LENGTHS_BYTES
    return table_ptr.to(tl.pointer_type(tl.int64)) + writer * (2 * MAX_RANKS)
