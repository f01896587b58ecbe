"""Reductions and scans, with any combining function and any number of operands."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..ir import Op
from .scalars import bit_width
from .writer import Index, Tile, Writer

# Emits the op's combining function for C operands, and returns C for its results.
Combine = Callable[[Sequence[str]], list[str]]
_LANES = 16


def emit_reduce(out: Writer, op: Op, operands: Sequence[Tile], combine: Combine) -> list[Tile]:
    axis, shape = op.integer("axis"), operands[0].type.shape
    results = [out.declare(result.type) for result in op.results]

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
        lanes = 1 if rest else min(_LANES, shape[axis])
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
