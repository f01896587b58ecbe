"""Finds the ops that Triton spells out because its IR lacks them, and puts one op in their place."""

from collections import Counter
from collections.abc import Iterator

from ..ir import Block, Module, Op, Value


def name_flips(module: Module) -> None:
    """`x ^ xor_sum(x, axis, keep_dims=True)` over an axis of two swaps the pair, as in `tl.flip` and `tl.sort`."""
    blocks = [block for function in module.functions.values() for block in _blocks(function)]
    uses = Counter(value for block in blocks for op in block.ops for value in op.operands)
    unused = set()
    for op in (op for block in blocks for op in block.ops if op.name == "arith.xori"):
        for value, other in (op.operands, op.operands[::-1]):
            chain = _made_by(other, "tt.broadcast", "tt.expand_dims", "tt.reduce")
            if chain and _sums_pairs(chain[1], chain[2], value) and all(uses[each.result] == 1 for each in chain):
                op.name, op.operands, op.attributes = "flip", [value], {"axis": chain[-1].attributes["axis"]}
                unused.update(chain)
                break
    for block in blocks:
        block.ops = [op for op in block.ops if op not in unused]


def _blocks(op: Op) -> Iterator[Block]:
    for block in (block for region in op.regions for block in region):
        yield block
        for inner in block.ops:
            yield from _blocks(inner)


def _made_by(value: Value, *names: str) -> list[Op]:
    chain = []
    for name in names:
        if value.producer is None or value.producer.name != name:
            return []
        chain.append(value.producer)
        value = value.producer.operands[0]
    return chain


def _sums_pairs(expansion: Op, reduction: Op, value: Value) -> bool:
    body, axis = reduction.regions[0][0], reduction.integer("axis")
    is_xor = [op.name for op in body.ops[:-1]] == ["arith.xori"] and set(body.ops[0].operands) == set(body.arguments)
    return (
        is_xor and reduction.operands == [value] and value.type.shape[axis] == 2 and expansion.integer("axis") == axis
    )
