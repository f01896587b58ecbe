"""How offsets and addresses grow along each axis. That tells which stores are contiguous."""

from collections.abc import Sequence

from ..ir import Op
from .scalars import bit_width, byte_width
from .writer import Tile

Strides = tuple[int | None, ...]


def strides_of(op: Op, operands: Sequence[Tile]) -> Strides | None:
    """Like `Tile.unwrapped`, it takes arithmetic on ranges not to wrap."""
    type_ = op.results[0].type
    if op.name in ("arith.constant", "tt.splat"):
        return (0,) * len(type_.shape)
    if op.name == "tt.make_range":
        return (1,)
    known = [tile.strides for tile in operands if tile.strides is not None and tile.type.shape]
    if not known or len(known) < len(operands) or type_.is_float or bit_width(type_.element) < 32:
        return None
    first, last = known[0], known[-1]
    if op.name == "tt.expand_dims":
        return (*first[: op.integer("axis")], 0, *first[op.integer("axis") :])
    if op.name == "tt.broadcast":
        return tuple(stride if size > 1 else 0 for stride, size in zip(first, operands[0].type.shape, strict=True))
    if op.name == "arith.extsi":
        return first
    if op.name in ("arith.addi", "tt.addptr"):
        scale = byte_width(type_.pointee) if type_.pointee else 1
        return tuple(None if a is None or b is None else a + b * scale for a, b in zip(first, last, strict=True))
    if op.name == "arith.muli":
        factor = op.operands[1].producer
        if factor and factor.name == "arith.constant":
            by = int(factor.attributes["value"].removeprefix("dense<").partition(">")[0])
            return tuple(stride and stride * by for stride in first)
        return tuple(0 if pair == (0, 0) else None for pair in zip(first, last, strict=True))
    return None


def contiguous_run(address: Tile) -> int:
    """How many consecutive elements are sure to be neighbours in memory."""
    if not address.type.pointee:
        return 1
    run, width = 1, byte_width(address.type.pointee)
    for size, stride in zip(reversed(address.type.shape), reversed(address.strides or ()), strict=False):
        if size > 1 and stride != run * width:
            break
        run *= size
    return run
