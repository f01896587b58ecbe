"""Reductions and scans, with any combining function and any number of operands."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..ir import Op, Type
from .lanes import BLOCK, log2
from .scalars import bit_width, byte_width
from .vectors import VectorWriter, has_lanes, vector_combiner
from .writer import Index, Tile, Writer

# Emits the op's combining function for C operands, and returns C for its results.
Combine = Callable[[Sequence[str]], list[str]]
_PARTIAL_SUMS = 16


def emit_reduce(out: VectorWriter, op: Op, operands: Sequence[Tile], combine: Combine) -> list[Tile]:
    axis, shape = op.integer("axis"), operands[0].type.shape
    results = [out.declare(result.type) for result in op.results]
    is_of_rows = axis == len(shape) - 1 and shape[axis] >= out.lane_count and results[0].type.size > 1
    if is_of_rows and _identity(op) is not None and has_lanes(operands[0]) and (on_vectors := vector_combiner(out, op)):
        _reduce_rows(out, operands[0], results[0], on_vectors)
        return results
    operands = list(map(out.for_scalar_loops, operands))

    def elements(outer: Index, position: str, inner: Index) -> list[str]:
        return [out.element(tile, (*outer, position, *inner)) for tile in operands]

    with out.loops(shape[:axis]) as outer:
        if (identity := _identity(op)) is not None and axis == len(shape) - 1:
            # The compiler vectorizes an integer reduction by itself.
            total = out.declare(replace(op.result.type, shape=()))
            out.line(f"{total.at(())} = {identity}u;")
            with out.loops(shape[axis:]) as (position,):
                _fold(out, [total], (), elements(outer, position, ()), combine)
            out.line(f"{results[0].at(outer)} = {total.at(())};")
            return results

        # It may not reorder anything else, so spell out independent lanes, and then a tree over them.
        rest = shape[axis + 1 :]
        lanes = 1 if rest else min(_PARTIAL_SUMS, shape[axis])
        partial = [out.declare(replace(result.type, shape=(lanes, *rest))) for result in op.results]
        with out.loops((lanes, *rest)) as index:
            _set(out, partial, index, elements(outer, index[0], index[1:]))
        if shape[axis] > lanes:
            with out.loops((shape[axis] // lanes - 1, lanes, *rest)) as (step, lane, *inner):
                values = elements(outer, f"({step} + 1) * {lanes} + {lane}", tuple(inner))
                _fold(out, partial, (lane, *inner), values, combine)
        while lanes := lanes // 2:
            with out.loops((lanes,)) as index:
                _fold(out, partial, index, [tile.at((f"{index[0]} + {lanes}",)) for tile in partial], combine)
        with out.loops(rest) as index:
            _set(out, results, (*outer, *index), [tile.at(("0", *index)) for tile in partial])
    return results


def _reduce_rows(out: VectorWriter, source: Tile, result: Tile, combine: Callable[[str, str], str]) -> None:
    """In any order: each row down to one vector, and then a row per lane at once, by transposing while combining."""
    length, count, width = source.type.shape[-1], result.type.size, out.lane_count
    together, blocks = min(length, BLOCK) // width, max(1, length // BLOCK)
    partial = out.declare(Type("i32", (count, width))).storage
    with out.blocks(source.type.size) as block:
        for at in range(0, len(block), together):
            total = functools.reduce(combine, [out.vector(source, lanes) for lanes in block[at : at + together]])
            row = f"{partial} + {block[at].indices((count, length))[0]} * {width}"
            if blocks > 1:
                merged = combine(f"load_u32({row})", total)
                total = f"{block[0].counter} % {blocks} ? {merged} : {total}"
            out.line(f"store_1_u32({row}, {total});")
    # Too few rows for a vector are repeated.
    totals = result if count >= width else out.declare(replace(result.type, shape=(width,)))
    with out.loops((totals.type.size // width,), unrolled=False) as (step,):
        rows = [f"load_u32({partial} + ({step} * {width} + {row % count}) * {width})" for row in range(width)]
        for level in range(log2(width)):
            pairs, orders = zip(rows[::2], rows[1::2], strict=True), [_half(width, level, odd) for odd in (0, 1)]
            rows = [combine(*(f"SHUFFLE({a}, {b}, {order})" for order in orders)) for a, b in pairs]
        total = f"{rows[0]} & 1" if result.type.element == "i1" else rows[0]
        out.line(f"store_1_u{8 * byte_width(result.type.element)}({totals.storage} + {step} * {width}, {total});")
    if totals is not result:
        out.line(f"memcpy({result.storage}, {totals.storage}, sizeof {result.storage});")


def _half(width: int, level: int, odd: int) -> str:
    """Takes the even or odd parts of two vectors in one instruction: first lanes within each 128 bits, then those."""
    if level < 2:
        order = [side + start + odd + at for start in range(0, width, 4) for side in (0, width) for at in (0, 2)]
    else:
        order = [start + at for start in range(4 * odd, 2 * width, 8) for at in range(4)]
    return ", ".join(map(str, order))


def short_reduce(out: Writer, op: Op, source: Tile, combine: Combine) -> Tile:
    """A formula, so that butterflies and bit packing fuse with the arithmetic around them."""
    axis = op.integer("axis")

    def at(index: Index) -> str:
        positions = map(str, range(source.type.shape[axis]))
        elements = [out.element(source, (*index[:axis], position, *index[axis:])) for position in positions]
        return functools.reduce(lambda total, element: combine([total, element])[0], elements)

    return Tile(op.result.type, at, reads=source.reads, reads_elsewhere=source.reads)


def emit_scan(out: Writer, op: Op, operands: Sequence[Tile], combine: Combine) -> list[Tile]:
    axis, shape = op.integer("axis"), operands[0].type.shape
    results = [out.copy(tile) for tile in operands]
    if shape[axis] == 1:
        return results
    with out.loops((*shape[:axis], shape[axis] - 1, *shape[axis + 1 :])) as index:

        def at_step(step: str) -> Index:
            position = f"{shape[axis] - 1} - ({step})" if op.attributes["reverse"] == "true" else step
            return (*index[:axis], position, *index[axis + 1 :])

        previous, current = at_step(index[axis]), at_step(f"{index[axis]} + 1")
        values = [tile.at(previous) for tile in results] + [tile.at(current) for tile in results]
        _set(out, results, current, combine(values))
    return results


def _set(out: Writer, targets: Sequence[Tile], index: Index, values: Sequence[str]) -> None:
    for target, value in zip(targets, values, strict=True):
        out.line(f"{target.at(index)} = {value};")


def _fold(out: Writer, totals: Sequence[Tile], index: Index, values: Sequence[str], combine: Combine) -> None:
    _set(out, totals, index, combine([*(total.at(index) for total in totals), *values]))


def _identity(op: Op) -> int | None:
    """The neutral element, if the combining function is one integer op on its two arguments."""
    body = op.regions[0][0]
    if len(body.ops) != 2 or op.result.type.is_float or set(body.ops[0].operands) != set(body.arguments):
        return None
    top = 1 << (bit_width(op.result.type.element) - 1)
    neutral = {"addi": 0, "ori": 0, "xori": 0, "maxui": 0, "maxsi": top, "minsi": top - 1}
    neutral |= {"andi": 2 * top - 1, "minui": 2 * top - 1}
    return neutral.get(body.ops[0].name.removeprefix("arith."))
