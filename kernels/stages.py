"""Between a tensor and its tiles: the pieces that every algorithm is made of.

A tensor is cut into tiles of `WIRE.TILE` values, held as fp32 [groups, group size]. A batch of tiles has the groups of
one tile after another. Between `load_tile` and `store_tile`, the values include any residual, are divided by any
channel scales, and are rotated if the codec is.
"""

import triton
import triton.language as tl

from ..toolchain.intrinsics import compute_capability, keep_in_order
from .chunks import Cut, part_of
from .codecs.hadamard import rotate, unrotate
from .context import divide_by_scales, multiply_by_scales
from .packets import (
    decode_tile,
    encode_tile,
    load_packet,
    packet_at,
    per_tile,
    position_of,
    store_packet,
    tile_of,
    tile_offsets,
)
from .residuals import take_residual
from .signalling import Comm

NEGATIVE_ZERO = tl.constexpr(-(2**31))  # As fp32 bits. It is the only start that changes no sum.


@triton.jit
def load_tile(x_ptr: tl.tensor, cut: Cut, tile: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """Reads a tile or a batch of them, with zeros past the tensor's end."""
    offsets, start = tile_offsets(WIRE.TILE, WIRE.GROUP), position_of(cut, tile, WIRE)
    tile_ptr, length, has_rest, rest = _locate(x_ptr, cut.numel, tile, WIRE)
    loaded = tl.load(tile_ptr + offsets, offsets < length, other=0.0)
    if WIRE.HAS_RESIDUAL:
        residual = take_residual(cut, per_tile(tile), start, offsets, WIRE)
    if start.numel > 1:
        keep_in_order()  # So that the whole batch is in flight before any of it is used.
    if has_rest:
        rest_ptr, is_rest = _locate_rest(tile_ptr, length, rest, offsets, WIRE)
        loaded = tl.where(is_rest, tl.load(rest_ptr, is_rest), loaded)
    values = divide_by_scales(loaded, cut.context, start, offsets, WIRE)
    values = tl.reshape(values, (values.numel // WIRE.GROUP, WIRE.GROUP)).to(tl.float32)
    if WIRE.HAS_RESIDUAL:
        values += residual
    return rotate(values, WIRE)


@triton.jit
def store_tile(out_ptr: tl.tensor, cut: Cut, tile: tl.tensor, values: tl.tensor, WIRE: tl.constexpr) -> None:
    """Rounds a tile or a batch of them to the tensor's dtype, and writes it, up to the tensor's end."""
    tl.static_assert(WIRE.IS_FINAL, "with a gather_codec, sums must go through for_gather and then take WIRE.GATHER")
    # Loaded in the tile's own shape, the scales would take the layout of the codes, and not that of the store.
    runs = tile_offsets(WIRE.TILE, WIRE.VECTOR if WIRE.VECTOR > 1 else WIRE.GROUP)
    if WIRE.IS_QUANTIZED:
        values = multiply_by_scales(unrotate(values, WIRE), cut.context, position_of(cut, tile, WIRE), runs, WIRE)
    write_values(out_ptr, cut.numel, tile, tile_offsets(WIRE.TILE, WIRE.GROUP), values, WIRE)


@triton.jit
def quantize_tile(
    x_ptr: tl.tensor, packet_ptr: tl.tensor, cut: Cut, tile: tl.tensor, sender: tl.tensor, WIRE: tl.constexpr
) -> None:
    """`load_tile`, `encode_tile` and `store_packet`, for those of a batch that the message has."""
    packet = encode_tile(load_tile(x_ptr, cut, tile, WIRE), cut, tile, sender, WIRE)
    store_packet(packet_ptr, packet, WIRE, mask=tile < cut.tiles)


@triton.jit
def dequantize_tile(
    packet_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cut: Cut,
    tile: tl.tensor,
    sender: tl.tensor,
    WIRE: tl.constexpr,
    stride: tl.tensor = None,
) -> None:
    """`load_packet` for a batch, and then `decode_tile` and `store_tile` for each of its tiles.

    A whole batch of values would spill registers. With `stride`, each sender has a shard, and those lie so far apart.
    """
    if WIRE.HAS_SHORTCUT:
        WIRE.SHORTCUT(packet_ptr, out_ptr, cut, tile, sender, WIRE, stride)
    else:
        batch = load_packet(packet_ptr, WIRE, FOR_OUTPUT=True)
        for index in tl.static_range(packet_ptr.numel):
            own_tile, own_sender = pick(tile, index), pick(sender, index)
            if index == 0 or own_tile < cut.tiles:
                offset = 0 if stride is None else own_sender.to(tl.int64) * stride
                own = part_of(cut, offset, cut.numel)
                packet = [tile_of(each, index, packet_ptr.numel) for each in batch]
                store_tile(out_ptr + offset, own, own_tile, decode_tile(packet, own, own_tile, own_sender, WIRE), WIRE)


@triton.jit
def pick(batch: tl.tensor, index: tl.tensor) -> tl.tensor:
    """One integer of a batch. A scalar stands for all of them."""
    batch += tl.cast(0, tl.int32)
    if len(batch.shape) > 0:
        batch = tl.sum(tl.where(tl.arange(0, batch.numel) == index, batch, 0))
    return batch


@triton.jit
def reduce_stage(
    packet_ptr: tl.tensor,
    count: tl.tensor,
    cut: Cut,
    tile: tl.tensor,
    WIRE: tl.constexpr,
    FOR_OUTPUT: tl.constexpr = False,
    first_sender: tl.tensor = 0,
) -> tl.tensor:
    """Adds up one tile as `count` senders sent it, in their order. The packets lie a piece apart, as in a slot.

    `FOR_OUTPUT` is as in `load_packet`.
    """
    total = tl.full((WIRE.ROWS, WIRE.GROUP), NEGATIVE_ZERO, tl.int32).to(tl.float32, bitcast=True)
    # A whole batch would spill registers before sm_90, and when the codes come in several planes.
    halved: tl.constexpr = (compute_capability() < 90 or WIRE.BITS & (WIRE.BITS - 1) != 0) and WIRE.PACKET_BATCH > 2
    # Batches of 4, 2 and 1, say. The sum's order is fixed, so here a batch is a tuple and not an axis.
    for level in tl.static_range(1 if halved else 0, tl.constexpr(WIRE.BATCH_SIZES)):
        size = WIRE.PACKET_BATCH >> level
        for start in range(0 if level == halved else count // (2 * size) * (2 * size), count - size + 1, size):
            packets: tl.tuple = ()
            for index in tl.static_range(tl.constexpr(WIRE.PACKET_BATCH >> level)):
                distance = tl.cast(start + index, tl.int64) * cut.piece_tiles
                packets += (load_packet(packet_at(packet_ptr, distance, WIRE), WIRE, FOR_OUTPUT),)
            for index in tl.static_range(len(packets)):
                keep_in_order()  # For each packet, since decoding them all at once would spill registers.
                total += decode_tile(packets[index], cut, tile, first_sender + start + index, WIRE)
    return total


@triton.jit
def for_gather(values: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """Sums in the groups and the rotation of `WIRE.GATHER`, which encodes the all-gather phase."""
    if not WIRE.KEEPS_ROTATION:
        regrouped = tl.reshape(unrotate(values, WIRE), (values.numel // WIRE.GATHER.GROUP, WIRE.GATHER.GROUP))
        values = rotate(regrouped, WIRE.GATHER)
    return values


@triton.jit
def encode_sum(
    comm: Comm, cut: Cut, tile: tl.tensor, total: tl.tensor, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> tl.tuple:
    """A tile's sum or average over all ranks, as a packet of `WIRE.GATHER`."""
    if AVERAGE:
        total = tl.div_rn(total, comm.world_size.to(tl.float32))
    return encode_tile(for_gather(total, WIRE), cut, tile, comm.rank, WIRE.GATHER)


@triton.jit
def quantize_stage(
    x_ptr: tl.tensor,
    cut: Cut,
    first: tl.tensor,
    tiles: tl.tensor,
    packets_ptr: tl.tensor,
    sender: tl.tensor,
    WIRE: tl.constexpr,
) -> None:
    """Encodes `tiles` tiles of a tensor, from tile `first` on, into consecutive packets."""
    batched = tiles // WIRE.TILE_BATCH * WIRE.TILE_BATCH
    for start in range(0, batched, WIRE.TILE_BATCH):
        places = start + tl.arange(0, WIRE.TILE_BATCH)
        quantize_tile(x_ptr, packet_at(packets_ptr, places, WIRE), cut, first + places, sender, WIRE)
    if WIRE.TILE_BATCH > 1:
        for place in range(batched, tiles):
            quantize_tile(x_ptr, packet_at(packets_ptr, place, WIRE), cut, first + place, sender, WIRE)


@triton.jit
def dequantize_stage(
    packets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cut: Cut,
    first: tl.tensor,
    tiles: tl.tensor,
    sender: tl.tensor,
    WIRE: tl.constexpr,
) -> None:
    """Decodes consecutive packets into `tiles` tiles of a tensor, from tile `first` on."""
    for start in tl.range(0, tiles, WIRE.PACKET_BATCH, num_stages=1):
        places = start + tl.arange(0, WIRE.PACKET_BATCH)
        packet_ptr = packet_at(packets_ptr, tl.minimum(places, tiles - 1), WIRE)
        dequantize_tile(packet_ptr, out_ptr, cut, tl.where(places < tiles, first + places, cut.tiles), sender, WIRE)


@triton.jit
def copy_stage(source_ptr: tl.tensor, target_ptr: tl.tensor, tiles: tl.tensor, WIRE: tl.constexpr) -> None:
    """Passes consecutive packets on unchanged."""
    # Narrow codes are unpacked on the way, so filling up their last batch would cost more than it saves.
    batched = tiles if WIRE.BITS >= 8 else tiles // WIRE.PACKET_BATCH * WIRE.PACKET_BATCH
    for start in range(0, batched, WIRE.PACKET_BATCH):
        places = start + tl.arange(0, WIRE.PACKET_BATCH)
        packet = load_packet(packet_at(source_ptr, tl.minimum(places, tiles - 1), WIRE), WIRE)
        store_packet(packet_at(target_ptr, places, WIRE), packet, WIRE, mask=places < tiles)
    if WIRE.BITS < 8:
        for place in range(batched, tiles):
            packet = load_packet(packet_at(source_ptr, place, WIRE), WIRE)
            store_packet(packet_at(target_ptr, place, WIRE), packet, WIRE)


@triton.jit
def poison(out_ptr: tl.tensor, numel: tl.tensor, first: tl.tensor, tiles: tl.tensor, WIRE: tl.constexpr) -> None:
    """Fills tiles with NaN, so that the output of a failed call cannot pass for a result."""
    for tile in range(tiles):
        nans = tl.full((WIRE.TILE,), float("nan"), tl.float32)
        write_values(out_ptr, numel, first + tile, tile_offsets(WIRE.TILE, WIRE.GROUP), nans, WIRE)


@triton.jit
def write_values(
    out_ptr: tl.tensor, numel: tl.tensor, tile: tl.tensor, offsets: tl.tensor, values: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Rounds values and stores them at `offsets` in their tiles, without undoing any rotation or scales."""
    tile_ptr, length, has_rest, rest = _locate(out_ptr, numel, tile, WIRE)
    rounded = tl.reshape(values.to(out_ptr.dtype.element_ty), (tile_ptr + offsets).shape)
    tl.store(tile_ptr + offsets, rounded, offsets < length)
    if has_rest:
        rest_ptr, is_rest = _locate_rest(tile_ptr, length, rest, offsets, WIRE)
        tl.store(rest_ptr, rounded, is_rest)


@triton.jit
def _locate(tensor_ptr: tl.tensor, numel: tl.tensor, tile: tl.tensor, WIRE: tl.constexpr) -> tl.tuple:
    """Each tile's start, the length of its whole vectors, whether any values follow those, and how many in each tile.

    A single mask that could end inside a vector would make every access one element wide.
    """
    whole_tiles, left = (numel.to(tl.uint64) // WIRE.TILE).to(tl.int32), numel.to(tl.int32) & (WIRE.TILE - 1)
    is_last = tile == whole_tiles
    length = per_tile(tl.where(tile < whole_tiles, WIRE.TILE, tl.where(is_last, left // WIRE.VECTOR * WIRE.VECTOR, 0)))
    rest = per_tile(tl.where(is_last, left & (WIRE.VECTOR - 1), 0))
    has_rest = left & (WIRE.VECTOR - 1) != 0
    if rest.numel == 1 or has_rest:  # For a batch this is a real reduction, which most tensors can skip.
        has_rest = tl.max(rest) != 0
    return per_tile(tensor_ptr + tl.cast(tile, tl.int64) * WIRE.TILE), length, has_rest, rest


@triton.jit
def _locate_rest(
    tile_ptr: tl.tensor, length: tl.tensor, rest: tl.tensor, offsets: tl.tensor, WIRE: tl.constexpr
) -> tl.tuple:
    """The pointers and the mask of the values after the last whole vector.

    With the offsets themselves, the compiler would work out each one ahead of the loop, and keep it in a register.
    """
    lanes = offsets % WIRE.VECTOR
    return tile_ptr + (length + lanes), (offsets & -WIRE.VECTOR == length) & (lanes < rest)
