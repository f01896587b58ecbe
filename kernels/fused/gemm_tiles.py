"""The tiles of a matrix product, for the kernels that fuse one with a collective.

The rows come in bands, one for each rank where they are sharded, and no tile straddles two. Consecutive tiles are in
consecutive bands, so that every rank's rows are worked on from the start.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

BLOCK_COLUMNS = tl.constexpr(128)
_BLOCK_DEPTH_BYTES = tl.constexpr(128)


class Gemm(NamedTuple):
    """[bands * band_rows, depth] times [depth, columns]. Both are dense, and the second may be stored transposed."""

    a_ptr: Any
    b_ptr: Any
    bands: Any
    band_rows: Any
    columns: Any
    depth: Any


class Place(NamedTuple):
    band: tl.tensor
    row: tl.tensor  # Within the band.
    column: tl.tensor


@triton.jit
def count_tiles(gemm: Gemm, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    return gemm.bands * tl.cdiv(gemm.band_rows, BLOCK_ROWS) * tl.cdiv(gemm.columns, BLOCK_COLUMNS)


@triton.jit
def place_of(gemm: Gemm, tile: tl.tensor, BLOCK_ROWS: tl.constexpr) -> Place:
    within, across = tile // gemm.bands, tl.cdiv(gemm.columns, BLOCK_COLUMNS)
    return Place(tile % gemm.bands, within // across * BLOCK_ROWS, within % across * BLOCK_COLUMNS)


@triton.jit
def multiply_tile(gemm: Gemm, place: Place, BLOCK_ROWS: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """One tile of the product in fp32, with zeros past its edges."""
    BLOCK_DEPTH: tl.constexpr = _BLOCK_DEPTH_BYTES * 8 // gemm.a_ptr.dtype.element_ty.primitive_bitwidth
    rows, columns = place.row + tl.arange(0, BLOCK_ROWS), place.column + tl.arange(0, BLOCK_COLUMNS)
    a_ptr = gemm.a_ptr + (place.band.to(tl.int64) * gemm.band_rows + rows)[:, None] * gemm.depth
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, gemm.depth, BLOCK_DEPTH):
        inner = start + tl.arange(0, BLOCK_DEPTH)
        a = tl.load(a_ptr + inner[None, :], _inside(rows, gemm.band_rows, inner, gemm.depth), other=0.0)
        if TRANSPOSED:
            b_ptr = gemm.b_ptr + columns.to(tl.int64)[:, None] * gemm.depth + inner[None, :]
            b = tl.load(b_ptr, _inside(columns, gemm.columns, inner, gemm.depth), other=0.0).T
        else:
            b_ptr = gemm.b_ptr + inner.to(tl.int64)[:, None] * gemm.columns + columns[None, :]
            b = tl.load(b_ptr, _inside(inner, gemm.depth, columns, gemm.columns), other=0.0)
        # For fp32, three TF32 products keep about 22 bits. Plain multiply-adds would spill registers.
        total = tl.dot(a, b, total, input_precision="tf32x3")
    return total


@triton.jit
def store_product(out_ptr: tl.tensor, gemm: Gemm, place: Place, band: tl.tensor, values: tl.tensor) -> None:
    """Rounds a tile to the output's dtype, and writes it to its place in the output's `band`."""
    rows, columns = place.row + tl.arange(0, values.shape[0]), place.column + tl.arange(0, BLOCK_COLUMNS)
    offsets = (tl.cast(band, tl.int64) * gemm.band_rows + rows)[:, None] * gemm.columns + columns[None, :]
    inside = _inside(rows, gemm.band_rows, columns, gemm.columns)
    tl.store(out_ptr + offsets, values.to(out_ptr.dtype.element_ty), inside)


@triton.jit
def poison_product(out_ptr: tl.tensor, gemm: Gemm, place: Place, band: tl.tensor, BLOCK_ROWS: tl.constexpr) -> None:
    store_product(out_ptr, gemm, place, band, tl.full((BLOCK_ROWS, BLOCK_COLUMNS), float("nan"), tl.float32))


@triton.jit
def _inside(rows: tl.tensor, row_count: tl.tensor, columns: tl.tensor, column_count: tl.tensor) -> tl.tensor:
    return (rows < row_count)[:, None] & (columns < column_count)[None, :]
