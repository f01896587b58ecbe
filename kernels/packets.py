"""A packet: one encoded tile as it lies in memory.

Codes narrower than a byte are cut into planes of 4, 2 and 1 bits. A byte of a plane holds the same position of each
half, quarter or eighth of the tile, so that neighbouring values stay in neighbouring bytes, and accesses stay wide.

Wherever a function takes or returns `scales`, a codec with named values has a tuple of those instead.
"""

import torch
import triton
import triton.language as tl

from ..toolchain.intrinsics import load_in_place, store_in_place


@triton.jit
def packet_at(packets_ptr: tl.tensor, index: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    return packets_ptr + tl.cast(index, tl.int64) * WIRE.PACKET_BYTES


@triton.jit
def store_packet(packet_ptr: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIRE: tl.constexpr) -> None:
    if WIRE.BITS >= 8:
        tl.store(packet_ptr.to(tl.pointer_type(WIRE.CODE_DTYPE)) + tile_offsets(WIRE), codes)
    else:
        for level in tl.static_range(2, -1, -1):
            if WIRE.BITS & (1 << level):
                lower = codes >> _bits_below(WIRE.BITS, 1 << level)
                _store_plane(packet_ptr + WIRE.TILE // 8 * _bits_below(WIRE.BITS, 1 << level), lower, 1 << level, WIRE)
    for index in tl.static_range(tl.constexpr(WIRE.SECTION_COUNT)):
        store_in_place(_section_pointers(packet_ptr, index, WIRE), as_tuple(scales)[index])


@triton.jit
def load_packet(
    packet_ptr: tl.tensor, WIRE: tl.constexpr, FOR_OUTPUT: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """A packet's codes and scales. Set `FOR_OUTPUT` if its values go to the tensor, and not into another packet."""
    # A thread then loads just the codes of one wide store, so that they need not pass through shared memory.
    RUN: tl.constexpr = WIRE.VECTOR if FOR_OUTPUT and WIRE.VECTOR > 1 else WIRE.GROUP
    if WIRE.BITS >= 8:
        codes = _load_plane(packet_ptr.to(tl.pointer_type(WIRE.CODE_DTYPE)), 8, RUN, WIRE)
    else:
        codes = tl.full((WIRE.ROWS, WIRE.GROUP), 0, tl.uint8)
        for level in tl.static_range(2, -1, -1):
            if WIRE.BITS & (1 << level):
                plane_ptr = packet_ptr + WIRE.TILE // 8 * _bits_below(WIRE.BITS, 1 << level)
                codes |= _load_plane(plane_ptr, 1 << level, RUN, WIRE) << _bits_below(WIRE.BITS, 1 << level)
    sections: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(WIRE.SECTION_COUNT)):
        sections += (load_in_place(_section_pointers(packet_ptr, index, WIRE)),)
    return codes, as_scales(sections, WIRE)


@triton.jit
def as_tuple(value: tl.tensor) -> tl.tuple:
    return value if isinstance(value, tl.tuple) else (value,)


@triton.jit
def as_scales(sections: tl.tuple, WIRE: tl.constexpr) -> tl.tensor:
    if WIRE.HAS_NAMED_VALUES:
        return sections
    elif WIRE.SECTION_COUNT:
        return sections[0]
    else:
        return tl.full((WIRE.ROWS,), 1.0, tl.float32)


@triton.jit
def tile_offsets(WIRE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, WIRE.ROWS)[:, None] * WIRE.GROUP + tl.arange(0, WIRE.GROUP)[None, :]


@triton.constexpr_function
def _bits_below(bits: int, plane_bits: int) -> int:
    """The wider planes come first, and hold a code's lower bits."""
    return bits & -2 * plane_bits


@triton.jit
def _store_plane(plane_ptr: tl.tensor, codes: tl.tensor, BITS: tl.constexpr, WIRE: tl.constexpr) -> None:
    rows: tl.constexpr = max(1, WIRE.ROWS * BITS // 8)
    columns: tl.constexpr = WIRE.TILE * BITS // 8 // rows
    plane = _fold_halves(tl.reshape(codes & ((1 << BITS) - 1), (WIRE.TILE // columns, columns)), 4)
    if BITS <= 2:
        plane = _fold_halves(plane, 2)
    if BITS == 1:
        plane = _fold_halves(plane, 1)
    offsets = tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns)[None, :]
    if BITS == 4:
        tl.store(plane_ptr + offsets, plane)
    else:
        # There are 8 or 4 bytes per thread. Storing copies, all but one masked off, has some threads store 16.
        copy = tl.arange(0, 4 // BITS)[:, None, None]
        tl.store(plane_ptr + copy * rows * columns + offsets[None, :, :], plane[None, :, :], mask=copy == 0)


@triton.jit
def _fold_halves(codes: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Puts the second half of the rows into the higher bits of the first."""
    # Triton 3.6 and 3.7 miscompile a reduction over this axis when the codes come from a wgmma.
    halves = tl.reshape(codes, (2, codes.shape[0] // 2, codes.shape[1]))
    first, second = tl.split(tl.permute(halves, (1, 2, 0)))
    return first | (second << SHIFT)


@triton.jit
def _load_plane(plane_ptr: tl.tensor, BITS: tl.constexpr, MOST: tl.constexpr, WIRE: tl.constexpr) -> tl.tensor:
    """No thread loads more than `MOST` codes at once."""
    RUN: tl.constexpr = min(MOST, WIRE.TILE * BITS // 8)
    runs: tl.constexpr = WIRE.TILE // RUN * BITS // 8
    run = tl.arange(0, WIRE.TILE // RUN)[:, None]
    if BITS == 8:
        codes = tl.load(plane_ptr + (run * RUN + tl.arange(0, RUN)[None, :]))
    else:
        # Every part reads the plane for itself. The repeats hit the cache, and the codes arrive in the tile's layout.
        plane = tl.load(plane_ptr + run % runs * RUN + tl.arange(0, RUN)[None, :])
        codes = (plane >> (run // runs * BITS).to(tl.uint8)) & ((1 << BITS) - 1)
    return tl.reshape(codes, (WIRE.ROWS, WIRE.GROUP))


@triton.jit
def _section_pointers(packet_ptr: tl.tensor, INDEX: tl.constexpr, WIRE: tl.constexpr) -> tl.tensor:
    start_ptr = (packet_ptr + WIRE.SECTIONS[INDEX].START).to(tl.pointer_type(WIRE.SECTIONS[INDEX].DTYPE))
    return start_ptr + tl.reshape(tl.arange(0, WIRE.SECTIONS[INDEX].COUNT), WIRE.SECTIONS[INDEX].SHAPE)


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
