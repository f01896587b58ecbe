"""A packet: one encoded tile as it lies in memory.

Codes narrower than a byte are cut into planes of 4 and 2 bits. A byte of a plane holds the same position of each half,
or quarter, of the tile, so that neighbouring values stay in neighbouring bytes, and accesses stay wide.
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
        _store_plane(packet_ptr, codes, 4, WIRE)
        if WIRE.BITS == 6:
            _store_plane(packet_ptr + WIRE.TILE // 2, codes >> 4, 2, WIRE)
    if WIRE.SCALE_DTYPE is not None:
        store_in_place(_scale_pointers(packet_ptr, WIRE), scales)


@triton.jit
def load_packet(packet_ptr: tl.tensor, WIRE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A packet's codes and scales."""
    if WIRE.BITS >= 8:
        codes = tl.load(packet_ptr.to(tl.pointer_type(WIRE.CODE_DTYPE)) + tile_offsets(WIRE))
    else:
        codes = _load_plane(packet_ptr, 4, WIRE)
        if WIRE.BITS == 6:
            codes |= _load_plane(packet_ptr + WIRE.TILE // 2, 2, WIRE) << 4
    if WIRE.SCALE_DTYPE is not None:
        scales = load_in_place(_scale_pointers(packet_ptr, WIRE))
    else:
        scales = tl.full((WIRE.ROWS,), 1.0, tl.float32)
    return codes, scales


@triton.jit
def tile_offsets(WIRE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, WIRE.ROWS)[:, None] * WIRE.GROUP + tl.arange(0, WIRE.GROUP)[None, :]


@triton.jit
def _store_plane(plane_ptr: tl.tensor, codes: tl.tensor, BITS: tl.constexpr, WIRE: tl.constexpr) -> None:
    rows: tl.constexpr = WIRE.ROWS * BITS // 8
    shifted = (codes & ((1 << BITS) - 1)) << _shifts(BITS, WIRE)
    plane = tl.xor_sum(tl.reshape(shifted, (8 // BITS, rows, WIRE.GROUP)), 0)
    offsets = tl.arange(0, rows)[:, None] * WIRE.GROUP + tl.arange(0, WIRE.GROUP)[None, :]
    if BITS == 4:
        tl.store(plane_ptr + offsets, plane)
    else:
        # There are only 8 bytes per thread. Storing two copies, one masked off, has half the threads store 16.
        copy = tl.arange(0, 2)[:, None, None]
        tl.store(plane_ptr + copy * rows * WIRE.GROUP + offsets[None, :, :], plane[None, :, :], mask=copy == 0)


@triton.jit
def _load_plane(plane_ptr: tl.tensor, BITS: tl.constexpr, WIRE: tl.constexpr) -> tl.tensor:
    # Every part reads the plane for itself. The repeats hit the cache, and the codes arrive in the tile's own layout.
    rows = tl.arange(0, WIRE.ROWS) % (WIRE.ROWS * BITS // 8)
    plane = tl.load(plane_ptr + rows[:, None] * WIRE.GROUP + tl.arange(0, WIRE.GROUP)[None, :])
    return (plane >> _shifts(BITS, WIRE)) & ((1 << BITS) - 1)


@triton.jit
def _shifts(BITS: tl.constexpr, WIRE: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, WIRE.ROWS) // (WIRE.ROWS * BITS // 8) * BITS).to(tl.uint8)[:, None]


@triton.jit
def _scale_pointers(packet_ptr: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    return (packet_ptr + WIRE.CODE_BYTES).to(tl.pointer_type(WIRE.SCALE_DTYPE)) + tl.arange(0, WIRE.ROWS)


def reference_unpack(planes: torch.Tensor, bits: int) -> torch.Tensor:
    """One byte per code, from the code bytes of each packet, [packets, bytes]."""
    if bits >= 8:
        return planes
    low, high = planes.tensor_split([planes.shape[1] * 4 // bits], dim=1)
    codes = torch.cat([low & 15, low >> 4], dim=1)
    return codes | torch.cat([high >> shift & 3 for shift in (0, 2, 4, 6)], dim=1) << 4 if bits == 6 else codes
