"""A GEMM whose epilogue quantizes each tile and pushes it to its owner. The partial product never reaches memory.

It is a two-shot with the GEMM as its first stage. Step t of a program multiplies its tile t, adds up tile t-1 if this
rank owns it, and decodes the sum of tile t-2. The counts, and the reasons that three slots are enough, are those of
two_shot.py. A whole tile's multiplication lies between each signal and the wait for it.

With `SCATTER` the owner keeps the sum, which makes it a reduce-scatter of the rows.
"""

import triton
import triton.language as tl

from ..chunks import RING_SLOTS, Cut, Message, cut_message, in_turn
from ..codecs.hadamard import rotate, unrotate
from ..context import divide_by_scales, multiply_by_scales
from ..packets import decode_tile, encode_tile, load_packet, packet_at, store_packet, tile_offsets
from ..signalling import Comm, signal, wait, workspace
from ..stages import for_gather, reduce_stage
from ..trace import span
from .gemm_tiles import BLOCK_COLUMNS, Gemm, count_tiles, multiply_tile, place_of, poison_product, store_product


@triton.jit
def gemm_reduce_kernel(
    comm: Comm,
    gemm: Gemm,
    out_ptr: tl.tensor,
    message: Message,
    SCATTER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    """A piece of `message` is one tile. The tiles are no runs of the tensor, so a codec can have no context."""
    cut = cut_message(message, 1, WIRE)
    steps = tl.cdiv(count_tiles(gemm, WIRE.TILE // BLOCK_COLUMNS) - tl.program_id(0), tl.num_programs(0))
    ok = comm.ok
    for step in tl.range(steps + 2, disable_licm=True):
        if ok & (step < steps):
            multiply_and_push(comm, cut, gemm, step, TRANSPOSED, WIRE)
        if ok & (step >= 1):
            ok = wait(comm, step)
        if (step >= 1) & (step <= steps) & (_owner(comm, step - 1) == comm.rank):
            if ok:
                add_up(comm, cut, gemm, step - 1, out_ptr, SCATTER, WIRE)
            elif SCATTER:
                _poison(gemm, step - 1, out_ptr, WIRE)
        if ok & (step <= steps):
            signal(comm, step + 1)
        if not SCATTER:
            if step >= 2:
                decode_sum(comm, cut, gemm, step - 2, out_ptr, ok, WIRE.GATHER)


@triton.jit
def multiply_and_push(
    comm: Comm, cut: Cut, gemm: Gemm, step: tl.tensor, TRANSPOSED: tl.constexpr, WIRE: tl.constexpr
) -> None:
    span(comm, "gemm")
    BLOCK_ROWS: tl.constexpr = WIRE.TILE // BLOCK_COLUMNS
    place = place_of(gemm, _tile(step), BLOCK_ROWS)
    # Rounding first sends the very values that a separate GEMM and all-reduce would.
    product = multiply_tile(gemm, place, BLOCK_ROWS, TRANSPOSED).to(gemm.a_ptr.dtype.element_ty)
    values = tl.reshape(product, (WIRE.ROWS, WIRE.GROUP))
    values = divide_by_scales(values, cut.context, place.column, _columns(WIRE), WIRE)
    packet = encode_tile(rotate(values.to(tl.float32), WIRE), cut, 0, comm.rank, WIRE)
    store_packet(_packet(comm, _owner(comm, step), step, comm.rank, WIRE), packet, WIRE)


@triton.jit
def add_up(
    comm: Comm, cut: Cut, gemm: Gemm, step: tl.tensor, out_ptr: tl.tensor, SCATTER: tl.constexpr, WIRE: tl.constexpr
) -> None:
    span(comm, "reduce")
    total = reduce_stage(_packet(comm, comm.rank, step, 0, WIRE), comm.world_size, cut, 0, WIRE)
    if SCATTER:
        _store(cut, gemm, step, out_ptr, total, WIRE)
    else:
        packet = encode_tile(for_gather(total, WIRE), cut, 0, comm.rank, WIRE.GATHER)
        for turn in range(comm.world_size):
            peer = in_turn(comm.rank, turn, comm.world_size)
            store_packet(_packet(comm, peer, step, comm.world_size, WIRE), packet, WIRE.GATHER)


@triton.jit
def decode_sum(
    comm: Comm, cut: Cut, gemm: Gemm, step: tl.tensor, out_ptr: tl.tensor, ok: tl.tensor, WIRE: tl.constexpr
) -> None:
    span(comm, "gather")
    if ok:
        packet = load_packet(_packet(comm, comm.rank, step, comm.world_size, WIRE), WIRE)
        _store(cut, gemm, step, out_ptr, decode_tile(packet, cut, 0, 0, WIRE), WIRE)
    else:
        _poison(gemm, step, out_ptr, WIRE)


@triton.jit
def _tile(step: tl.tensor) -> tl.tensor:
    return tl.program_id(0) + step * tl.num_programs(0)


@triton.jit
def _owner(comm: Comm, step: tl.tensor) -> tl.tensor:
    """With a band for each rank, this is the tile's band."""
    return _tile(step) % comm.world_size


@triton.jit
def _packet(comm: Comm, host: tl.tensor, step: tl.tensor, place: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """A slot has a packet from each rank, and then one for their sum."""
    slot = step % RING_SLOTS * tl.num_programs(0) + tl.program_id(0)
    return packet_at(workspace(comm, host), slot * (comm.world_size + 1) + place, WIRE)


@triton.jit
def _store(cut: Cut, gemm: Gemm, step: tl.tensor, out_ptr: tl.tensor, values: tl.tensor, WIRE: tl.constexpr) -> None:
    BLOCK_ROWS: tl.constexpr = WIRE.TILE // BLOCK_COLUMNS
    place = place_of(gemm, _tile(step), BLOCK_ROWS)
    values = multiply_by_scales(unrotate(values, WIRE), cut.context, place.column, _columns(WIRE), WIRE)
    store_product(out_ptr, gemm, place, 0, tl.reshape(values, (BLOCK_ROWS, BLOCK_COLUMNS)))


@triton.jit
def _columns(WIRE: tl.constexpr) -> tl.tensor:
    """Of a tile's values, within the tile."""
    return tl.reshape(tile_offsets(WIRE.TILE, WIRE.GROUP), (WIRE.ROWS, WIRE.GROUP)) % BLOCK_COLUMNS


@triton.jit
def _poison(gemm: Gemm, step: tl.tensor, out_ptr: tl.tensor, WIRE: tl.constexpr) -> None:
    BLOCK_ROWS: tl.constexpr = WIRE.TILE // BLOCK_COLUMNS
    poison_product(out_ptr, gemm, place_of(gemm, _tile(step), BLOCK_ROWS), 0, BLOCK_ROWS)
