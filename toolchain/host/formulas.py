"""Ops that emit no loop of their own: they compose the formulas of their operands."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..errors import UnsupportedOpError
from ..ir import Op, Type
from .elementwise import ELEMENTWISE
from .lanes import index_at
from .scalars import byte_width, literal, signed
from .writer import Index, Tile, Writer, flat_index, stored_tile

Formula = Callable[[Writer, Op, Sequence[Tile]], list[Tile]]
_AFFINE = {"arith.addi": "{} + {}", "arith.subi": "{} - {}", "arith.muli": "{} * {}", "arith.extsi": "{}"}


def _offset(out: Writer, tile: Tile, index: Index) -> str:
    """An integer element as a 64-bit offset."""
    if tile.unwrapped:
        return out.once(tile.unwrapped, index, "i64")
    return f"(i64){signed(out.element(tile, index), tile.type.element)}"


def _derived(type_: Type, at: Callable[[Index], str], operands: Sequence[Tile], same_index: bool = True) -> Tile:
    reads = frozenset[str]().union(*(tile.reads for tile in operands))
    elsewhere = frozenset[str]().union(*(tile.reads_elsewhere for tile in operands))
    return Tile(type_, at, reads=reads, reads_elsewhere=elsewhere if same_index else reads)


def _elementwise(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    rule = ELEMENTWISE[op.name]
    tile = _derived(op.result.type, lambda index: rule(op, [out.element(x, index) for x in operands]), operands)
    # Only arithmetic on ranges is taken not to wrap. Scalars and loaded offsets wrap as they do on a GPU.
    if op.name in _AFFINE and any(x.unwrapped for x in operands) and operands[0].type.element in ("i32", "i64"):
        tile.unwrapped = lambda index: _AFFINE[op.name].format(*(_offset(out, x, index) for x in operands))
    return [tile]


def _add_pointer(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    base, offset = operands
    stride = byte_width(base.type.pointee)
    return [_derived(base.type, lambda i: f"{out.element(base, i)} + {_offset(out, offset, i)} * {stride}", operands)]


def _constant(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    if op.attributes["value"].startswith(("dense<[", 'dense<"')):
        raise UnsupportedOpError(op, "with differing elements")
    code = literal(op.attributes["value"], op.result.type)
    return [Tile(op.result.type, lambda index: code)]


def _range(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    def at(index: Index) -> str:
        return f"{index[0]} + {op.integer('start')}"

    return [Tile(op.result.type, at, unwrapped=at)]


def _view(out: Writer, type_: Type, source: Tile, source_index: Callable[[Index], Sequence[str]]) -> Tile:
    tile = _derived(type_, lambda index: out.element(source, tuple(source_index(index))), [source], same_index=False)
    if source.unwrapped:
        tile.unwrapped = lambda index: _offset(out, source, tuple(source_index(index)))
    return tile


def _broadcast(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    shape = operands[0].type.shape

    def source_index(index: Index) -> list[str]:
        return [position if size > 1 else "0" for position, size in zip(index, shape, strict=False)]

    return [_view(out, op.result.type, operands[0], source_index)]


def _expand_dims(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    axis = op.integer("axis")
    return [_view(out, op.result.type, operands[0], lambda index: index[:axis] + index[axis + 1 :])]


def _transpose(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    order = op.integers("order")
    return [_view(out, op.result.type, operands[0], lambda index: [index[order.index(a)] for a in range(len(order))])]


def _reshape(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    source, type_ = operands[0], op.result.type
    if len(source.type.shape) == 1 and source.storage is None:
        return [_view(out, type_, source, lambda index: [flat_index(index, type_.shape)])]
    if source.lanes and type_.size >= out.lane_count:
        view = _view(out, type_, source, lambda index: index_at(flat_index(index, type_.shape), source.type.shape))
        return [replace(view, is_reshaped=True)]
    # Taking a flat index apart would defeat the C compiler's vectorizer, while an array has any shape for free.
    storage = source.storage or out.copy(source).storage
    assert storage is not None
    return [stored_tile(type_, storage)]


def _unsplat(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    return [_view(out, op.result.type, operands[0], lambda index: ["0"] * len(operands[0].type.shape))]


def _split(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    def half(position: str) -> Tile:
        return _view(out, op.result.type, operands[0], lambda index: [*index, position])

    return [half("0"), half("1")]


def _flip(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    source, axis = operands[0], op.integer("axis")
    return [
        _view(out, op.result.type, source, lambda index: [*index[:axis], f"(1 - ({index[axis]}))", *index[axis + 1 :]])
    ]


def _join(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    joined = out.declare(op.result.type)
    with out.loops(operands[0].type.shape) as index:
        for position, half in enumerate(operands):
            out.line(f"{joined.at((*index, str(position)))} = {out.element(half, index)};")
    return [joined]


def _gather(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    source, positions = out.copy(operands[0]), operands[1]
    axis = op.integer("axis")

    def at(index: Index) -> str:
        position = f"({out.element(positions, index)} & {source.type.shape[axis] - 1})"
        return source.at((*index[:axis], position, *index[axis + 1 :]))

    return [_derived(op.result.type, at, [source, positions], same_index=False)]


def _concatenate(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    whole, size = out.declare(op.result.type), operands[0].type.size
    for start, part in zip((0, size), operands, strict=True):
        with out.loops(part.type.shape) as index:
            out.line(f"{whole.at((f'{start} + {index[0]}',))} = {out.element(part, index)};")
    return [whole]


def _histogram(out: Writer, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    """Values outside the bins are not counted."""
    counts = out.copy(Tile(op.result.type, lambda index: "0"))
    with out.loops(operands[0].type.shape) as index:
        value, *mask = (out.element(tile, index) for tile in operands)
        out.line(f"if ({' && '.join([f'{value} < {counts.type.size}', *mask])}) {counts.at((value,))}++;")
    return [counts]


def _program(field: str) -> Formula:
    return lambda out, op, operands: [Tile(op.result.type, lambda index: f"self->{field}[{op.integer('axis')}]")]


FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "arith.constant": _constant,
    "ub.poison": lambda out, op, operands: [Tile(op.result.type, lambda index: "0")],
    "tt.get_program_id": _program("id"),
    "tt.get_num_programs": _program("count"),
    "tt.make_range": _range,
    "tt.addptr": _add_pointer,
    "tt.splat": _broadcast,
    "tt.broadcast": _broadcast,
    "tt.unsplat": _unsplat,
    "tt.expand_dims": _expand_dims,
    "tt.trans": _transpose,
    "tt.reshape": _reshape,
    "tt.split": _split,
    "flip": _flip,
    "tt.join": _join,
    "tt.gather": _gather,
    "tt.cat": _concatenate,
    "tt.histogram": _histogram,
}
