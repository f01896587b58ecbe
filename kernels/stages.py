"""The pieces that every algorithm is made of.

A tensor is cut into tiles of `WIRE.TILE` values, held as fp32 [groups, group size]. A tile travels as one packet.
Between `load_tile` and `store_tile`, the values are divided by any channel scales, and rotated if the codec is.
"""

import triton
import triton.language as tl

from ..toolchain.intrinsics import compute_capability, keep_in_order
from .batches import Place, Walk, next_batch, place_of, tile_at, walk_from
from .channel_scaling import divide_by_scales, multiply_by_scales
from .codecs.hadamard import rotate, unrotate
from .codecs.hadamard_dot import could_overflow, decode_runs, load_runs, run_offsets
from .live_wire import advance, at_position, at_tile
from .packets import as_scales, as_tuple, load_packet, packet_at, store_packet, tile_offsets


@triton.jit
def quantize_stage(
    x_ptr: tl.tensor, numel: tl.tensor, first: tl.tensor, tiles: tl.tensor, packets_ptr: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Encodes `tiles` tiles of a tensor, from tile `first` on, into consecutive packets."""
    quantize_each(walk_from(0, tiles, tiles), _consecutive, (x_ptr, numel, first, packets_ptr), WIRE)


@triton.jit
def quantize_each(walk: Walk, PLACE: tl.constexpr, args: tl.tuple, WIRE: tl.constexpr) -> None:
    """Encodes the tiles of a walk. `PLACE` and `args` are as in `next_batch`."""
    # Only sm_90 packs a whole batch without spilling registers.
    BATCH: tl.constexpr = 1 if compute_capability() != 90 and WIRE.BITS < 8 else WIRE.TILE_BATCH
    for start in range(0, walk.count, BATCH):
        walk, places = next_batch(walk, PLACE, args, BATCH, WIRE)
        loaded = [_request(place[0], place[1], WIRE) for place in places]
        keep_in_order()
        for index in tl.static_range(len(places)):
            if index == 0 or start + index < walk.count:
                values_ptr, length, packet_ptr, position = places[index]
                values = _complete(values_ptr, length, loaded[index], at_position(WIRE, position))
                codes, scales = encode_tile(values, at_position(WIRE, position))
                store_packet(packet_ptr, codes, scales, WIRE)


@triton.jit
def reduce_stage(
    packet_ptr: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    divisor: tl.tensor,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
    FOR_OUTPUT: tl.constexpr = False,
) -> tl.tensor:
    """Adds up `count` packets that lie `stride` packets apart, in that order. With `AVERAGE` it divides the sum.

    `FOR_OUTPUT` is as in `load_packet`. For a codec's context, the packets' senders count up from that of `WIRE`.
    """
    total = empty_sum(WIRE)
    # Batches of 4, 2 and 1, say. The assembler would move a load into a branch that held its only use.
    largest: tl.constexpr = _halvings(compute_capability(), WIRE.PACKET_BATCH, WIRE.BITS)
    for level in tl.static_range(largest, tl.constexpr(WIRE.BATCH_SIZES)):
        size = WIRE.PACKET_BATCH >> level
        for start in range(0 if level == largest else count // (2 * size) * (2 * size), count - size + 1, size):
            batch: tl.tuple = ()
            for index in tl.static_range(tl.constexpr(WIRE.PACKET_BATCH >> level)):
                position = tl.cast(start + index, tl.int64) * stride
                batch += (load_packet(packet_at(packet_ptr, position, WIRE), WIRE, FOR_OUTPUT),)
            for index in tl.static_range(tl.constexpr(WIRE.PACKET_BATCH >> level)):
                keep_in_order()  # For each packet, since decoding them all at once would spill registers.
                total += advance(WIRE, "sender", start + index).DECODE(batch[index][0], batch[index][1])
    if AVERAGE:
        total = tl.div_rn(total, tl.cast(divisor, tl.float32))
    return total


@triton.jit
def for_gather(values: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """A tile of sums in the groups and the rotation of `WIRE.GATHER`, which encodes the all-gather phase."""
    if not WIRE.KEEPS_ROTATION:
        values = rotate(tl.reshape(unrotate(values, WIRE), (WIRE.GATHER.ROWS, WIRE.GATHER.GROUP)), WIRE.GATHER)
    return values


@triton.jit
def requantize(values: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """What a peer would decode, if these values were sent."""
    codes, scales = encode_tile(values, WIRE)
    return WIRE.DECODE(codes, scales)


@triton.jit
def empty_sum(WIRE: tl.constexpr) -> tl.tensor:
    """Negative zero, the only start that changes no sum."""
    return tl.full((WIRE.ROWS, WIRE.GROUP), -(2**31), tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def dequantize_stage(
    packets_ptr: tl.tensor, out_ptr: tl.tensor, numel: tl.tensor, first: tl.tensor, tiles: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Decodes consecutive packets into `tiles` tiles of a tensor, from tile `first` on."""
    dequantize_each(walk_from(0, tiles, tiles), _consecutive, (out_ptr, numel, first, packets_ptr), WIRE)


@triton.jit
def dequantize_each(walk: Walk, PLACE: tl.constexpr, args: tl.tuple, WIRE: tl.constexpr) -> None:
    """Decodes the packets of a walk. `PLACE` and `args` are as in `next_batch`."""
    if WIRE.DECODES_BY_DOT:
        if _dequantize_by_dot(walk, PLACE, args, WIRE):
            _dequantize_batches(walk, PLACE, args, 1, WIRE)
    else:
        _dequantize_batches(walk, PLACE, args, WIRE.PACKET_BATCH, WIRE)


@triton.jit
def _dequantize_batches(
    walk: Walk, PLACE: tl.constexpr, args: tl.tuple, BATCH: tl.constexpr, WIRE: tl.constexpr
) -> None:
    for start in range(0, walk.count, BATCH):
        walk, places = next_batch(walk, PLACE, args, BATCH, WIRE)
        packets = [load_packet(place[2], WIRE, True) for place in places]
        keep_in_order()
        for index in tl.static_range(BATCH):
            if index == 0 or start + index < walk.count:
                values_ptr, length, _, position = places[index]
                values = at_position(WIRE, position).DECODE(packets[index][0], packets[index][1])
                _restore_and_write(values_ptr, length, values, at_position(WIRE, position))


@triton.jit
def _dequantize_by_dot(walk: Walk, PLACE: tl.constexpr, args: tl.tuple, WIRE: tl.constexpr) -> tl.tensor:
    """Returns whether the work must be done again by the butterflies, for values close to overflowing."""
    is_huge = tl.zeros((WIRE.TILE // 8,), tl.int1)
    for start in tl.range(0, walk.count, WIRE.PACKET_BATCH, num_stages=1):  # Stages would go through shared memory.
        walk, places = next_batch(walk, PLACE, args, WIRE.PACKET_BATCH, WIRE)
        packets = [load_runs(place[2], WIRE) for place in places]
        keep_in_order()
        for index in tl.static_range(len(places)):
            codes, scales = packets[index]
            is_huge |= could_overflow(scales)
            if index == 0 or start + index < walk.count:
                values_ptr, length, _, position = places[index]
                values = decode_runs(codes, scales, values_ptr.dtype.element_ty, at_position(WIRE, position))
                _write(values_ptr, length, run_offsets(WIRE), values, WIRE)
    tl.debug_barrier()  # The second pass gives the values to other threads.
    return tl.max(is_huge) != 0


@triton.jit
def copy_stage(source_ptr: tl.tensor, target_ptr: tl.tensor, tiles: tl.tensor, WIRE: tl.constexpr) -> None:
    """Passes consecutive packets on unchanged."""
    for start in range(0, tiles, WIRE.PACKET_BATCH):
        batch: tl.tuple = ()
        for index in tl.static_range(tl.constexpr(WIRE.PACKET_BATCH)):
            batch += (load_packet(packet_at(source_ptr, min(start + index, tiles - 1), WIRE), WIRE),)
        keep_in_order()
        for index in tl.static_range(tl.constexpr(WIRE.PACKET_BATCH)):
            if index == 0 or start + index < tiles:
                store_packet(packet_at(target_ptr, start + index, WIRE), batch[index][0], batch[index][1], WIRE)


@triton.jit
def poison(out_ptr: tl.tensor, numel: tl.tensor, first: tl.tensor, tiles: tl.tensor, WIRE: tl.constexpr) -> None:
    """Fills tiles with NaN, so that the output of a failed call cannot pass for a result."""
    for tile in range(tiles):
        values_ptr, length = tile_at(out_ptr, numel, first + tile, WIRE)
        _write(values_ptr, length, tile_offsets(WIRE), tl.full((WIRE.ROWS, WIRE.GROUP), float("nan"), tl.float32), WIRE)


@triton.jit
def encode_tile(values: tl.tensor, WIRE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's codes and scales, as a peer would find them in its packet."""
    codes, scales = WIRE.ENCODE(values)
    sections: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(WIRE.SECTION_COUNT)):
        sections += (as_tuple(scales)[index].to(WIRE.SECTIONS[index].DTYPE),)
    if tl.uint8 == WIRE.CODE_DTYPE and codes.dtype.is_floating():
        codes = codes.to(tl.int32)  # So that a negative code wraps, as it does in PyTorch.
    codes = codes.to(WIRE.CODE_DTYPE)
    if WIRE.BITS < 8:
        codes &= (1 << WIRE.BITS) - 1
    return codes, as_scales(sections, WIRE)


@triton.jit
def load_tile(x_ptr: tl.tensor, numel: tl.tensor, tile: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """Reads one tile, with zeros past the tensor's end."""
    values_ptr, length = tile_at(x_ptr, numel, tile, WIRE)
    return _complete(values_ptr, length, _request(values_ptr, length, WIRE), at_tile(WIRE, tile))


@triton.jit
def store_tile(out_ptr: tl.tensor, numel: tl.tensor, tile: tl.tensor, values: tl.tensor, WIRE: tl.constexpr) -> None:
    """Rounds one tile to the tensor's dtype and writes it, up to the tensor's end."""
    values_ptr, length = tile_at(out_ptr, numel, tile, WIRE)
    _restore_and_write(values_ptr, length, values, at_tile(WIRE, tile))


@triton.constexpr_function
def _halvings(capability: int, batch: int, bits: int) -> int:
    """Reducing a whole batch would spill registers before sm_90, and when the codes come in several planes."""
    return int((capability < 90 or bits.bit_count() > 1) and batch > 2)


@triton.jit
def _consecutive(
    piece: tl.tensor,
    tile: tl.tensor,
    tensor_ptr: tl.tensor,
    numel: tl.tensor,
    first: tl.tensor,
    packets_ptr: tl.tensor,
    WIRE: tl.constexpr,
) -> Place:
    return place_of(tensor_ptr, 0, numel, first + tile, packet_at(packets_ptr, tile, WIRE), WIRE)


@triton.jit
def _request(values_ptr: tl.tensor, length: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """Loads the whole vectors. A mask that could end inside a vector would make every access one element wide."""
    offsets = tile_offsets(WIRE)
    return tl.load(values_ptr + offsets, offsets < length // WIRE.VECTOR * WIRE.VECTOR, other=0.0)


@triton.jit
def _complete(values_ptr: tl.tensor, length: tl.tensor, loaded: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    values = divide_by_scales(loaded, tile_offsets(WIRE), WIRE)
    if WIRE.VECTOR > 1 and length % WIRE.VECTOR != 0:
        offsets = tile_offsets(WIRE)
        is_rest = _is_rest(offsets, length, WIRE)
        values = tl.where(is_rest, divide_by_scales(tl.load(values_ptr + offsets, is_rest), offsets, WIRE), values)
    return rotate(values, WIRE)


@triton.jit
def _restore_and_write(values_ptr: tl.tensor, length: tl.tensor, values: tl.tensor, WIRE: tl.constexpr) -> None:
    # Loaded in the tile's own shape, the scales would take the layout of the codes, and not that of the store.
    RUN: tl.constexpr = WIRE.VECTOR if WIRE.VECTOR > 1 else WIRE.GROUP
    runs = tl.arange(0, WIRE.TILE // RUN)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    values = multiply_by_scales(unrotate(values, WIRE), runs, WIRE)
    _write(values_ptr, length, tile_offsets(WIRE), values, WIRE)


@triton.jit
def _write(values_ptr: tl.tensor, length: tl.tensor, offsets: tl.tensor, values: tl.tensor, WIRE: tl.constexpr) -> None:
    rounded = values.to(values_ptr.dtype.element_ty)
    tl.store(values_ptr + offsets, rounded, offsets < length // WIRE.VECTOR * WIRE.VECTOR)
    if WIRE.VECTOR > 1 and length % WIRE.VECTOR != 0:
        tl.store(values_ptr + offsets, rounded, _is_rest(offsets, length, WIRE))


@triton.jit
def _is_rest(offsets: tl.tensor, length: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """The values after the last whole vector. Comparing the offsets themselves would keep each in a register."""
    within: tl.constexpr = WIRE.VECTOR - 1
    return ((offsets & -WIRE.VECTOR) == (length & -WIRE.VECTOR)) & ((offsets & within) < (length & within))
