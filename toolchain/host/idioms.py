"""Rewrites the patterns of Triton's IR that a CPU can do with less."""

from collections import Counter

from ..ir import Module, Op, Value


def simplify_idioms(module: Module) -> None:
    every_op = [op for function in module.functions.values() for op in function.walk()]
    _skip_round_trips(every_op)
    _name_flips(every_op)


def _skip_round_trips(every_op: list[Op]) -> None:
    """A float that is widened and narrowed again is unchanged."""
    for op in every_op:
        for at, value in enumerate(op.operands):
            chain = _made_by(value, "arith.truncf", "arith.extf")
            if chain and chain[1].operands[0].type == value.type:
                op.operands[at] = chain[1].operands[0]


def _name_flips(every_op: list[Op]) -> None:
    """`x ^ xor_sum(x, axis, keep_dims=True)` over an axis of two swaps the pair, as in `tl.flip` and `tl.sort`.

    Triton spells it out because its IR lacks the op. This puts one "flip" in its place.
    """
    uses = Counter(value for op in every_op for value in op.operands)
    unused = set()
    for op in (op for op in every_op if op.name == "arith.xori"):
        for value, other in (op.operands, op.operands[::-1]):
            chain = _made_by(other, "tt.broadcast", "tt.expand_dims", "tt.reduce")
            if chain and _sums_pairs(chain[1], chain[2], value) and all(uses[each.result] == 1 for each in chain):
                op.name, op.operands, op.attributes = "flip", [value], {"axis": chain[-1].attributes["axis"]}
                unused.update(chain)
                break
    for block in (block for op in every_op for region in op.regions for block in region):
        block.ops = [op for op in block.ops if op not in unused]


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
