"""Between tiles and bytes. A packet is one encoded tile: its codes, and then its scales.

In registers it is the tuple that a codec's `encode` returns and its `decode` takes: `(codes, scales)`, or the codes and
each named value. For a batch, each of these holds the groups of all its tiles.

In memory, codes narrower than a byte are cut into planes of 4, 2 and 1 bits. A byte of a plane holds the same position
of each half, quarter or eighth of the tile, so that neighbouring values stay in neighbouring bytes, and accesses stay
wide.
"""

import torch
import triton
import triton.language as tl

from ..toolchain.intrinsics import keep_in_order, load_in_place, store_in_place
from .chunks import Cut
from .codecs.hadamard import rotate, unrotate
from .context import codec_context, multiply_by_scales
from .noise import INPUT_PHASE
from .residuals import keep_residual, take_residual


@triton.jit
def packet_at(packets_ptr: tl.tensor, index: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    return packets_ptr + tl.cast(index, tl.int64) * WIRE.PACKET_BYTES


@triton.jit
def encode_tile(values: tl.tensor, cut: Cut, tile: tl.tensor, sender: tl.tensor, WIRE: tl.constexpr) -> tl.tuple:
    """The packet, as a peer would load it. A seed goes by the `tile` and the `sender`, and a residual by the `tile`."""
    start, offsets = position_of(cut, tile, WIRE), tile_offsets(WIRE.TILE, WIRE.GROUP)
    if not WIRE.IS_QUANTIZED:  # Scaled values may not fit the tensor's dtype.
        values = multiply_by_scales(values, cut.context, start, offsets, WIRE).to(tl.float32)
    if WIRE.HAS_RESIDUAL and WIRE.PHASE != INPUT_PHASE:
        values += rotate(take_residual(cut, per_tile(tile), start, offsets, WIRE), WIRE)
    encoded = _call_codec((values,), cut, start, sender, True, WIRE)
    codes = encoded[0]
    if tl.uint8 == WIRE.CODE_DTYPE and codes.dtype.is_floating():
        codes = codes.to(tl.int32)  # So that a negative code wraps, as it does in PyTorch.
    codes = codes.to(WIRE.CODE_DTYPE)
    packet: tl.tuple = (codes & ((1 << WIRE.BITS) - 1) if WIRE.BITS < 8 else codes,)
    for index in tl.static_range(tl.constexpr(WIRE.SECTION_COUNT)):
        packet += (encoded[1 + index].to(WIRE.SECTIONS[index].DTYPE),)
    if WIRE.HAS_RESIDUAL:
        error = unrotate(values - decode_tile(packet, cut, tile, sender, WIRE), WIRE)
        keep_residual(error, cut, per_tile(tile), start, offsets, WIRE)
    return packet


@triton.jit
def decode_tile(packet: tl.tuple, cut: Cut, tile: tl.tensor, sender: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """`tile` and `sender` are those that it was encoded with."""
    if WIRE.SECTION_COUNT == 0:
        packet = (packet[0], tl.full((packet[0].shape[0],), 1.0, tl.float32))
    return _call_codec(packet, cut, position_of(cut, tile, WIRE), sender, False, WIRE)[0]


@triton.jit
def store_packet(packet_ptr: tl.tensor, packet: tl.tuple, WIRE: tl.constexpr, mask: tl.tensor = True) -> None:
    """Stores a tile at each pointer, or one tile at all of them. `mask` has an element for each pointer."""
    packet_ptr, mask = per_tile(packet_ptr), per_tile(tl.cast(mask, tl.int32)) != 0
    for index in tl.static_range(tl.constexpr(WIRE.PLANE_COUNT)):
        _store_plane(packet_ptr, packet[0], mask, index, WIRE)
    for index in tl.static_range(tl.constexpr(WIRE.SECTION_COUNT)):
        start_ptr = (packet_ptr + WIRE.SECTIONS[index].START).to(tl.pointer_type(WIRE.SECTIONS[index].DTYPE))
        section = tl.reshape(packet[1 + index], (packet[0].numel // WIRE.TILE, 1, WIRE.SECTIONS[index].COUNT))
        store_in_place(start_ptr + tl.arange(0, WIRE.SECTIONS[index].COUNT), section, mask)


@triton.jit
def load_packet(packet_ptr: tl.tensor, WIRE: tl.constexpr, FOR_OUTPUT: tl.constexpr = False) -> tl.tuple:
    """Set `FOR_OUTPUT` if its values go to the tensor, and not into another packet."""
    # A thread then loads just the codes of one wide store, so that they need not pass through shared memory.
    RUN: tl.constexpr = WIRE.VECTOR if FOR_OUTPUT and WIRE.VECTOR > 1 else WIRE.GROUP
    packet_ptr = per_tile(packet_ptr)
    rows: tl.constexpr = packet_ptr.numel * WIRE.ROWS
    codes = _load_plane(packet_ptr, 0, RUN, WIRE)
    for index in tl.static_range(1, tl.constexpr(WIRE.PLANE_COUNT)):
        codes |= _load_plane(packet_ptr, index, RUN, WIRE) << WIRE.PLANES[index].SHIFT
    packet: tl.tuple = (codes,)
    for index in tl.static_range(tl.constexpr(WIRE.SECTION_COUNT)):
        start_ptr = (packet_ptr + WIRE.SECTIONS[index].START).to(tl.pointer_type(WIRE.SECTIONS[index].DTYPE))
        section = load_in_place(start_ptr + tl.arange(0, WIRE.SECTIONS[index].COUNT))
        packet += (tl.reshape(section, (rows,) if section.numel == rows else (rows, section.numel // rows)),)
    if packet_ptr.numel > 1:
        keep_in_order()
    return packet


@triton.jit
def position_of(cut: Cut, tile: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """Of each tile's first value in the whole tensor."""
    tile = tl.cast(tile, tl.int64)
    if tile.numel > 1:
        tile = tl.minimum(tile, cut.tiles - 1)  # A codec may index a table by position, even for a batch's filler.
    return per_tile(cut.origin + tile * WIRE.TILE)


@triton.jit
def per_tile(value: tl.tensor) -> tl.tensor:
    """A scalar or a batch as [tiles, 1, 1], to which a tile's offsets can be added."""
    return (value + tl.zeros((1,), tl.int32))[:, None, None]


@triton.jit
def tile_offsets(SIZE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """0, 1, 2, ... as [1, runs, RUN]. No thread accesses more than one run at once."""
    return (tl.arange(0, SIZE // RUN)[:, None] * RUN + tl.arange(0, RUN)[None, :])[None, :, :]


@triton.jit
def tile_of(batch: tl.tensor, INDEX: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The rows of one of a batch's `COUNT` tiles. Every thread holds a part of each, so this moves nothing."""
    if COUNT == 1:
        return batch
    else:
        half = tl.split(tl.trans(tl.reshape(batch, (2, batch.numel // 2))))[2 * INDEX // COUNT]
        return tile_of(tl.reshape(half, (batch.shape[0] // 2,) + batch.shape[1:]), INDEX % (COUNT // 2), COUNT // 2)


@triton.jit
def _call_codec(
    tensors: tl.tuple, cut: Cut, start: tl.tensor, sender: tl.tensor, ENCODES: tl.constexpr, WIRE: tl.constexpr
) -> tl.tuple:
    """A user's codec gets one tile at a time, since it may depend on the tile's shape."""
    results: tl.tuple = ()
    if tensors[0].numel > WIRE.TILE and not WIRE.TAKES_BATCHES:
        first = _call_codec([tile_of(each, 0, 2) for each in tensors], cut, tile_of(start, 0, 2), sender, ENCODES, WIRE)
        last = _call_codec([tile_of(each, 1, 2) for each in tensors], cut, tile_of(start, 1, 2), sender, ENCODES, WIRE)
        for index in tl.static_range(len(first)):
            both = tl.trans(tl.join(tl.ravel(first[index]), tl.ravel(last[index])))
            results += (tl.reshape(both, (2 * first[index].shape[0],) + first[index].shape[1:]),)
    elif ENCODES:
        if WIRE.ENCODE_TAKES_CONTEXT:
            encoded = WIRE.ENCODE(*tensors, codec_context(cut.context, start, sender, WIRE))
        else:
            encoded = WIRE.ENCODE(*tensors)
        for index in tl.static_range(tl.constexpr(1 + WIRE.SECTION_COUNT)):
            part = encoded[index]  # A single scale stands for every group.
            results += (tl.broadcast_to(part, (tensors[0].shape[0],)) if part.numel == 1 else part,)
    elif WIRE.DECODE_TAKES_CONTEXT:
        results += (WIRE.DECODE(*tensors, codec_context(cut.context, start, sender, WIRE)),)
    else:
        results += (WIRE.DECODE(*tensors),)
    return results


@triton.jit
def _store_plane(
    packet_ptr: tl.tensor, codes: tl.tensor, mask: tl.tensor, INDEX: tl.constexpr, WIRE: tl.constexpr
) -> None:
    BITS: tl.constexpr = WIRE.PLANES[INDEX].BITS
    plane_ptr = packet_ptr.to(tl.pointer_type(WIRE.CODE_DTYPE)) + WIRE.TILE // 8 * WIRE.PLANES[INDEX].SHIFT
    tiles: tl.constexpr = codes.numel // WIRE.TILE
    size: tl.constexpr = WIRE.TILE * BITS // 8
    run: tl.constexpr = min(WIRE.GROUP, size)
    if BITS < 8:
        codes = (codes >> WIRE.PLANES[INDEX].SHIFT) & ((1 << BITS) - 1)
    for fold in tl.static_range(3):
        if 4 >> fold >= BITS:
            # The second half goes into the higher bits of the first.
            # Triton 3.6 and 3.7 miscompile this as a reduction when the codes come from a wgmma.
            halves = tl.reshape(codes, (tiles, 2, (WIRE.TILE >> (fold + 1)) // run, run))
            first, second = tl.split(tl.permute(halves, (0, 2, 3, 1)))
            codes = first | (second << (4 >> fold))
    # Stored in the tile's own shape, as copies of which all but the first are masked off, it moves 16 bytes at a time.
    copies: tl.constexpr = 8 // BITS if WIRE.VECTOR > 1 else 1
    offsets = tile_offsets(copies * size, run)
    codes = tl.broadcast_to(tl.reshape(codes, (tiles, 1, size // run, run)), (tiles, copies, size // run, run))
    if copies > 1:
        mask &= offsets < size
    tl.store(plane_ptr + offsets, tl.reshape(codes, (tiles, copies * size // run, run)), mask)


@triton.jit
def _load_plane(packet_ptr: tl.tensor, INDEX: tl.constexpr, MOST: tl.constexpr, WIRE: tl.constexpr) -> tl.tensor:
    """No thread loads more than `MOST` codes at once."""
    BITS: tl.constexpr = WIRE.PLANES[INDEX].BITS
    plane_ptr = packet_ptr.to(tl.pointer_type(WIRE.CODE_DTYPE)) + WIRE.TILE // 8 * WIRE.PLANES[INDEX].SHIFT
    size: tl.constexpr = WIRE.TILE * BITS // 8
    RUN: tl.constexpr = min(MOST, size)
    if BITS == 8:
        codes = tl.load(plane_ptr + tile_offsets(size, RUN))
    else:
        # Every part reads the plane for itself. The repeats hit the cache, and the codes arrive in the tile's layout.
        run = tl.arange(0, WIRE.TILE // RUN)[None, :, None]
        plane = tl.load(plane_ptr + run % (size // RUN) * RUN + tl.arange(0, RUN)[None, None, :])
        codes = (plane >> (run // (size // RUN) * BITS).to(tl.uint8)) & ((1 << BITS) - 1)
    return tl.reshape(codes, (plane_ptr.numel * WIRE.ROWS, WIRE.GROUP))


def reference_unpack(planes: torch.Tensor, bits: int) -> torch.Tensor:
    """One byte per code, from the code bytes of each packet, [packets, bytes]."""
    if bits >= 8:
        return planes
    eighth = planes.shape[1] // bits
    codes, done = planes.new_zeros(len(planes), 8 * eighth), 0
    for width in (each for each in (4, 2, 1) if bits & each):
        plane = planes[:, done * eighth : (done + width) * eighth]
        codes |= torch.cat([plane >> shift & (2**width - 1) for shift in range(0, 8, width)], dim=1) << done
        done += width
    return codes
