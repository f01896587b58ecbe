"""Writes loops over one vector of the processor at a time, for the tiles whose whole formula has a vector form.

The C compiler would vectorize most of these too, but it packs and unpacks at every change of width, and gives up on
short axes. Here every element keeps one 32-bit lane from its load to its store, as in a GPU's thread.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..ir import Op
from .fusion import VIEWS
from .lanes import BLOCK, Lanes, axis_bits, log2, source_bits
from .scalars import byte_width, literal, to_bits
from .vector_rules import extended, fits_a_lane, vector_rule
from .writer import Stream, Tile, VectorFormula, Writer

_VIEWS = (*VIEWS, "tt.bitcast", "arith.bitcast")


def has_lanes(tile: Tile) -> bool:
    return fits_a_lane(tile.type.element) and bool(tile.lanes or tile.storage or tile.type.size == 1)


class VectorWriter(Writer):
    def is_worth_lanes(self, tile: Tile) -> bool:
        """An array's plain copy is left to the compiler."""
        return bool(tile.lanes) and tile.type.size >= self.lane_count

    def assign(self, target: Tile, source: Tile) -> None:
        if not self.is_worth_lanes(source):
            super().assign(target, source)
            return
        with self.blocks(source.type.size, self.take_streams(source.type.size)) as block:
            self.store(source, block, lambda lanes: f"{target.storage} + {lanes.position()}")

    def for_scalar_loops(self, tile: Tile) -> Tile:
        return self.copy(tile) if tile.is_reshaped else tile

    @contextmanager
    def blocks(self, size: int, streams: Sequence[Stream] = ()) -> Iterator[list[Lanes]]:
        """A loop over a tile's blocks, each of which prefetches its share of the streams. Yields the vectors of one."""
        with self.loops((count := max(1, size // BLOCK),), unrolled=False) as (counter,):
            for stream in streams:
                self.line(stream.prefetch(counter, count))
            starts = range(0, min(size, BLOCK), self.lane_count)
            yield [Lanes.of_block(counter, size, start, self.lane_count) for start in starts]

    def store(self, tile: Tile, block: Sequence[Lanes], address: Callable[[Lanes], str], run: int = BLOCK) -> None:
        """Memory is contiguous for `run` elements. The block is computed first, so it may read what it replaces."""
        element, width = tile.type.element, byte_width(tile.type.element)
        values = [self.vector(tile, lanes, "zero" if element == "i1" else "any") for lanes in block]
        together = 4 // width if 4 // width <= min(len(block), run // self.lane_count) else 1
        for at in range(0, len(block), together):
            parts = ", ".join(values[at : at + together])
            self.line(f"store_{together}_u{8 * width}({address(block[at])}, {parts});")

    def vector(self, tile: Tile, lanes: Lanes, extension: str = "any") -> str:
        """A variable with these elements of the tile."""
        element, window = tile.type.element, lanes.window() if tile.type.shape else None
        if window and window != lanes and not lanes.is_uniform and not tile.is_view and (tile.lanes or tile.storage):
            order = ", ".join(str(each % self.lane_count) for each in lanes.fixed)
            whole = self.vector(tile, window, extension)
            return self._kept(f"SHUFFLE({whole}, {whole}, {order})")
        if tile.lanes and tile.is_view:
            return self._kept(tile.lanes(lanes, extension))
        if tile.lanes:
            return self._computed_once(tile, lanes, extension)
        if tile.storage and window == lanes:
            kind = f"{'i' if extension == 'sign' else 'u'}{8 * byte_width(element)}"
            code = f"load_{kind}({tile.storage} + {lanes.position()})"
            return self._kept(extended(f"-{code}", element, extension) if element == "i1" else code)
        # One element at a time, which as a rule is the same one.
        is_same = lanes.is_uniform or tile.type.size == 1
        indices = [lanes.indices(tile.type.shape, lane) for lane in range(1 if is_same else self.lane_count)]
        words = [f"{'-' * (element == 'i1')}(u32){to_bits(self.element(tile, index), element)}" for index in indices]
        code = f"splat({words[0]})" if is_same else f"(lanes){{{', '.join(words)}}}"
        return self._kept(extended(code, element, extension))

    def _computed_once(self, tile: Tile, lanes: Lanes, extension: str) -> str:
        formula, known = tile.lanes, self._computed[-1]
        assert formula
        if (formula, lanes) not in known:
            known[formula, lanes] = self._kept(formula(lanes, "any"))
        return self._kept(extended(known[formula, lanes], tile.type.element, extension))

    def _kept(self, code: str) -> str:
        known = self._computed[-1]
        if not code.isidentifier() and ("lanes", code) not in known:
            known["lanes", code] = self.constant("lanes", code)
        return known.get(("lanes", code), code)


def add_vector_form(out: VectorWriter, op: Op, operands: Sequence[Tile], results: Sequence[Tile]) -> None:
    """Gives the results of a lazy op their `lanes`, if it has a vector form on these operands."""
    for number, result in enumerate(results):
        if result.type.shape and not result.storage and fits_a_lane(result.type.element):
            view = _view(out, op, operands, number)
            result.lanes, result.is_view = view or _computation(out, op, operands), bool(view)
            result.is_reshaped |= any(tile.is_reshaped for tile in operands)


def has_vector_form(op: Op, operands: Sequence[Tile]) -> bool:
    is_known = op.name in _VIEWS or vector_rule(op)
    return bool(is_known) and all(map(has_lanes, operands))


def _view(out: VectorWriter, op: Op, operands: Sequence[Tile], number: int) -> VectorFormula | None:
    if op.name not in _VIEWS:
        return None
    source, shape, flip = operands[0], op.results[number].type.shape, 0
    own = source.type.shape
    bits: Sequence[int | None] = range(log2(source.type.size))
    if op.name == "tt.broadcast":
        bits = source_bits(shape, own, range(len(own)))
    elif op.name == "tt.trans":
        bits = source_bits(shape, own, [op.integers("order").index(axis) for axis in range(len(own))])
    elif op.name == "tt.split":
        bits, flip = [None, *bits[:-1]], number
    elif op.name == "flip":
        flip = 1 << axis_bits(own)[op.integer("axis")].start
    # A value per row needs no vector form of its own, since all lanes share it.
    is_per_row = op.name == "tt.broadcast" and own[-1] == 1 and shape[-1] >= out.lane_count
    if not (has_lanes(source) or is_per_row):
        return None
    return lambda lanes, extension: out.vector(source, lanes.through(bits, flip), extension)


def _computation(out: VectorWriter, op: Op, operands: Sequence[Tile]) -> VectorFormula | None:
    if op.name == "arith.constant":
        constant = Tile(op.result.type, _literal_of(op))
        return lambda lanes, _: out.vector(constant, lanes.all_at(0))
    if op.name == "tt.make_range":
        return lambda lanes, _: _positions(lanes, op.integer("start"))
    if not all(map(has_lanes, operands)):
        return None
    if op.name == "tt.reduce":
        return _short_reduction(out, op, operands[0])
    if rule := vector_rule(op):
        return lambda lanes, _: rule(op, lambda at, extension: out.vector(operands[at], lanes, extension))
    return None


def _positions(lanes: Lanes, start: int) -> str:
    return f"(splat({lanes.all_at(0).position()}) ^ (lanes){{{', '.join(map(str, lanes.fixed))}}}) + (u32){start}"


def _literal_of(op: Op) -> Callable[[object], str]:
    return lambda index: literal(op.attributes["value"], op.result.type)


def vector_combiner(out: VectorWriter, op: Op) -> Callable[[str, str], str] | None:
    """A reduction's combining function on vectors, if that is one op on its two arguments."""
    body = op.regions[0][0]
    inner = body.ops[0]
    is_one_op = (
        len(body.ops) == 2 and body.ops[1].operands == inner.results and set(inner.operands) == set(body.arguments)
    )
    if not is_one_op or len(body.arguments) != 2 or not (rule := vector_rule(inner)):
        return None

    def combine(*pair: str) -> str:
        def operand(at: int, extension: str) -> str:
            value = inner.operands[at]
            return extended(pair[body.arguments.index(value)], value.type.element, extension)

        return out.constant("lanes", rule(inner, operand))

    return combine


def _short_reduction(out: VectorWriter, op: Op, source: Tile) -> VectorFormula | None:
    if not (combine := vector_combiner(out, op)):
        return None
    axis, own = op.integer("axis"), source.type.shape
    bits = source_bits(op.result.type.shape, own, [*range(axis), None, *range(axis, len(own) - 1)])
    flips = [position << axis_bits(own)[axis].start for position in range(own[axis])]
    return lambda lanes, _: functools.reduce(combine, [out.vector(source, lanes.through(bits, flip)) for flip in flips])
