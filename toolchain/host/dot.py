"""`tl.dot`. Products and sums are rounded at the accumulator's precision or better, so there is no TF32."""

import itertools
from dataclasses import replace

from ..ir import Op
from .scalars import byte_width, c_type, is_narrow_float, narrowed, signed, widened
from .writer import Tile, Writer

# A block of the result stays in registers: 4 rows of 2 vectors leave half of AVX2's for the operands.
_BLOCK_ROWS, _BLOCK_VECTORS = 4, 2


def emit_dot(out: Writer, op: Op, operands: list[Tile]) -> list[Tile]:
    result = op.result.type
    element = "f32" if is_narrow_float(result.element) else result.element
    a, b, total = (out.copy(_as(out, tile, element)) for tile in operands)
    *batches, rows, columns = result.shape
    lanes = min(columns, 4 * out.lane_count // byte_width(element))
    block_rows, vectors = min(rows, _BLOCK_ROWS), min(columns // lanes, _BLOCK_VECTORS)
    vector = out.name("vector")
    out.line(f"typedef {c_type(element)} {vector} __attribute__((vector_size({lanes * byte_width(element)})));")

    with out.loops((*batches, columns // (vectors * lanes), rows // block_rows)) as (*batch, n, m):

        def row_at(row: int) -> str:
            return f"{m} * {block_rows} + {row}"

        def vector_at(tile: Tile, row: str, position: int) -> str:
            return f"*({vector} *)&{tile.at((*batch, row, f'({n} * {vectors} + {position}) * {lanes}'))}"

        sums = {place: out.name("sum") for place in itertools.product(range(block_rows), range(vectors))}
        for (row, position), name in sums.items():
            out.line(f"{vector} {name} = {vector_at(total, row_at(row), position)};")
        with out.loops(a.type.shape[-1:]) as (k,):
            for (row, position), name in sums.items():
                out.line(f"{name} += {a.at((*batch, row_at(row), k))} * {vector_at(b, k, position)};")
        for (row, position), name in sums.items():
            out.line(f"{vector_at(total, row_at(row), position)} = {name};")
    if element == result.element:
        return [total]
    return [out.copy(Tile(result, lambda index: narrowed(total.at(index), result.element)))]


def _as(out: Writer, tile: Tile, element: str) -> Tile:
    widen = widened if tile.type.is_float else signed
    return Tile(replace(tile.type, element=element), lambda index: widen(out.element(tile, index), tile.type.element))
