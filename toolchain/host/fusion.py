"""Fuses ops, by deciding which tensor values get an array. The others are recomputed in the loops that use them."""

from collections import Counter, defaultdict

from ..accesses import access_of
from ..ir import Block, Op, Value
from .elementwise import ELEMENTWISE
from .lanes import BLOCK, axis_bits
from .writer import SHORT_AXIS

VIEWS = ("tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "tt.split", "flip")
_SOURCES = ("arith.constant", "tt.make_range", "tt.splat")
_WORTH_STORING = 3  # Ops per element from which an array is cheaper than computing twice.
_LONGEST_CHAIN = 48  # Keeps the emitter's recursion, and the compiler's loop bodies, bounded.


def values_to_store(function: Op) -> set[Value]:
    """The values that cannot wait, and the costly ones that would otherwise be computed more than once per element."""
    loop_depth: dict[Op, int] = {}
    for block in function.regions[0]:
        _record_depths(block, 0, loop_depth)
    ops = list(loop_depth)
    branches = {
        inner: (op, at)
        for op in ops
        if op.name == "scf.if"
        for at, region in enumerate(op.regions)
        for block in region
        for inner in block.ops
    }
    stored: set[Value] = set()

    # The ops that feed each value from memory. Index arithmetic is not counted: it is cheap, and the C compiler can
    # only vectorize an access whose index it sees.
    work: dict[Value, frozenset[Op]] = {}
    chain: dict[Value, int] = defaultdict(int)
    for op in ops:
        for result in filter(lambda value: value.type.shape, op.results):
            if not _is_lazy(op):
                work[result] = frozenset()
                continue
            chain[result] = 1 + max((chain[value] for value in op.operands), default=0)
            inputs = [work.get(value, frozenset()) for value in op.operands if _holds_data(value, work)]
            if chain[result] > _LONGEST_CHAIN or _may_access_memory(op):
                stored.add(result)
                chain[result], work[result] = 0, frozenset()
            elif inputs:
                work[result] = frozenset().union(*inputs, [] if op.name in VIEWS else [op])

    # Going backwards, find the loops that would evaluate each value.
    loops: dict[Value, set[Op]] = defaultdict(set)
    repeated: set[Value] = set()
    for op in reversed(ops):
        for result in op.results:
            in_inner_loop = any(loop_depth[user] > loop_depth[op] for user in loops[result])
            is_shared = _most_that_run(loops[result], branches) > 1 or in_inner_loop
            cost = len(work.get(result, ()))
            if (is_shared and cost >= _WORTH_STORING) or (result in repeated and cost and op.name not in VIEWS):
                stored.add(result)
        is_fused = _is_lazy(op) and not stored.intersection(op.results)
        for operand in op.operands:
            loops[operand] |= set().union(*(loops[result] for result in op.results)) if is_fused else {op}
            multiplies = op.name == "tt.broadcast" and op.result.type.size > SHORT_AXIS * operand.type.size
            # A partner in another block would be computed twice.
            is_far = op.name == "flip" and 1 << axis_bits(operand.type.shape)[op.integer("axis")].start >= BLOCK
            if is_far:
                stored.add(operand)
            if multiplies or (is_fused and repeated.intersection(op.results)):
                repeated.add(operand)
    return stored


def _most_that_run(users: set[Op], branches: dict[Op, tuple[Op, int]]) -> int:
    """Of the two branches of an `if`, only one does."""
    counts = Counter(branches.get(user, (user, 0)) for user in users)
    return sum(max(counts[op, 0], counts[op, 1]) for op in {op for op, _ in counts})


def is_short_reduction(op: Op) -> bool:
    return (
        op.name == "tt.reduce" and len(op.results) == 1 and op.operands[0].type.shape[op.integer("axis")] <= SHORT_AXIS
    )


def _is_lazy(op: Op) -> bool:
    is_formula = op.name in ELEMENTWISE or op.name in VIEWS or op.name in _SOURCES or op.name == "tt.addptr"
    return is_formula or is_short_reduction(op)


def _may_access_memory(op: Op) -> bool:
    """A reduction's combining function can. As a formula it would run at each use, perhaps after a store."""
    return any(access_of(inner) or inner.name == "tt.call" for inner in op.walk())


def _holds_data(value: Value, work: dict[Value, frozenset[Op]]) -> bool:
    return value in work or (value.producer is None and bool(value.type.shape))


def _record_depths(block: Block, depth: int, depths: dict[Op, int]) -> None:
    for op in block.ops:
        depths[op] = depth
        for region in op.regions:
            for inner in region:
                _record_depths(inner, depth + (op.name != "scf.if"), depths)
