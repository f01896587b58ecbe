"""The pieces that every algorithm is made of.

A tensor is cut into tiles of `WIRE.TILE` values, held as fp32 [groups, group size]. A tile travels as one packet.
Between `load_tile` and `store_tile`, the values of a rotated codec are rotated.
"""

import triton
import triton.language as tl

from .packets import load_packet, packet_at, store_packet, tile_offsets
from .rotation import rotate, unrotate


@triton.jit
def quantize_stage(
    x_ptr: tl.tensor, numel: tl.tensor, first: tl.tensor, tiles: tl.tensor, packets_ptr: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Encodes `tiles` tiles of a tensor, from tile `first` on, into consecutive packets."""
    for tile in range(tiles):
        codes, scales = encode_tile(load_tile(x_ptr, numel, first + tile, WIRE), WIRE)
        store_packet(packet_at(packets_ptr, tile, WIRE), codes, scales, WIRE)


@triton.jit
def reduce_stage(
    packet_ptr: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    divisor: tl.tensor,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> tl.tensor:
    """Adds up `count` packets that lie `stride` packets apart, in that order. With `AVERAGE` it divides the sum."""
    # Negative zero is the only start that changes no sum.
    total = tl.full((WIRE.ROWS, WIRE.GROUP), -(2**31), tl.int32).to(tl.float32, bitcast=True)
    # Unrolling lets a GPU have two loads in flight.
    for index in tl.range(count, loop_unroll_factor=2):
        codes, scales = load_packet(packet_at(packet_ptr, tl.cast(index, tl.int64) * stride, WIRE), WIRE)
        total += WIRE.DECODE(codes, scales)
    if AVERAGE:
        total = tl.div_rn(total, tl.cast(divisor, tl.float32))
    return total


@triton.jit
def dequantize_stage(
    packets_ptr: tl.tensor, out_ptr: tl.tensor, numel: tl.tensor, first: tl.tensor, tiles: tl.tensor, WIRE: tl.constexpr
) -> None:
    """Decodes consecutive packets into `tiles` tiles of a tensor, from tile `first` on."""
    for tile in range(tiles):
        codes, scales = load_packet(packet_at(packets_ptr, tile, WIRE), WIRE)
        store_tile(out_ptr, numel, first + tile, WIRE.DECODE(codes, scales), WIRE)


@triton.jit
def copy_stage(source_ptr: tl.tensor, target_ptr: tl.tensor, tiles: tl.tensor, WIRE: tl.constexpr) -> None:
    """Passes consecutive packets on unchanged."""
    for tile in range(tiles):
        codes, scales = load_packet(packet_at(source_ptr, tile, WIRE), WIRE)
        store_packet(packet_at(target_ptr, tile, WIRE), codes, scales, WIRE)


@triton.jit
def poison(out_ptr: tl.tensor, numel: tl.tensor, first: tl.tensor, tiles: tl.tensor, WIRE: tl.constexpr) -> None:
    """Fills tiles with NaN, so that the output of a failed call cannot pass for a result."""
    for tile in range(tiles):
        _write(out_ptr, numel, first + tile, tl.full((WIRE.ROWS, WIRE.GROUP), float("nan"), tl.float32), WIRE)


@triton.jit
def encode_tile(values: tl.tensor, WIRE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's codes and scales, as a peer would find them in its packet."""
    codes, scales = WIRE.ENCODE(values)
    if WIRE.SCALE_DTYPE is not None:
        scales = scales.to(WIRE.SCALE_DTYPE)
    else:
        scales = tl.full((WIRE.ROWS,), 1.0, tl.float32)
    codes = codes.to(WIRE.CODE_DTYPE)
    if WIRE.BITS < 8:
        codes &= (1 << WIRE.BITS) - 1
    return codes, scales


@triton.jit
def load_tile(x_ptr: tl.tensor, numel: tl.tensor, tile: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """Reads one tile, with zeros past the tensor's end."""
    start = tl.cast(tile, tl.int64) * WIRE.TILE
    offsets = tile_offsets(WIRE)
    # A mask on a run-time length would make every access one element wide, so only the last tile has one.
    if start + WIRE.TILE <= numel:
        values = tl.load(x_ptr + start + offsets)
    else:
        values = tl.load(x_ptr + start + offsets, mask=offsets < (numel - start).to(tl.int32), other=0.0)
    return rotate(values.to(tl.float32), WIRE)


@triton.jit
def store_tile(out_ptr: tl.tensor, numel: tl.tensor, tile: tl.tensor, values: tl.tensor, WIRE: tl.constexpr) -> None:
    """Rounds one tile to the tensor's dtype and writes it, up to the tensor's end."""
    _write(out_ptr, numel, tile, unrotate(values, WIRE), WIRE)


@triton.jit
def _write(out_ptr: tl.tensor, numel: tl.tensor, tile: tl.tensor, values: tl.tensor, WIRE: tl.constexpr) -> None:
    start = tl.cast(tile, tl.int64) * WIRE.TILE
    offsets = tile_offsets(WIRE)
    rounded = values.to(out_ptr.dtype.element_ty)
    if start + WIRE.TILE <= numel:
        tl.store(out_ptr + start + offsets, rounded)
    else:
        tl.store(out_ptr + start + offsets, rounded, mask=offsets < (numel - start).to(tl.int32))
