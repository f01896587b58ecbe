"""Finds the loops that wait on a plain load. The audit and the race checker both report them."""

import functools
from collections.abc import Iterator, Mapping

from .accesses import access_of
from .frontend import lower
from .ir import Module, Op, SourceLine, Value, reached
from .specialization import Specialization


@functools.lru_cache(maxsize=16)
def plain_waits(specialization: Specialization) -> list[tuple[SourceLine, ...]]:
    """Where the kernel spins on a plain load. Simplifying would delete such a loop, as it does for a GPU."""
    return [load.stack for load in _plain_polls(lower(specialization, simplified=False))]


def _plain_polls(module: Module) -> Iterator[Op]:
    """Plain loads of an unchanging address that decide whether a loop, which writes nothing, goes on.

    Such a loop waits for another program. A compiler may load once, or drop the loop, and nothing gets ordered.
    """
    for loop in (op for function in module.functions.values() for op in function.walk() if op.name == "scf.while"):
        inside = list(module.walk(loop))
        if any(access.writes or access.is_atomic for op in inside if (access := access_of(op))):
            continue
        test, body = (region[0] for region in loop.regions)
        # What each of the loop's variables comes from. One that is passed round untouched does not change.
        sources = dict(zip(body.arguments, test.ops[-1].operands[1:], strict=True))
        sources |= dict(zip(test.arguments, body.ops[-1].operands, strict=True))
        changing = {value for value in test.arguments if sources.get(sources[value]) is not value}
        deciding = _origins(test.ops[-1].operands[0], sources)
        for op in dict.fromkeys(inside):
            if op.name == "tt.load" and op.result in deciding and not changing & _origins(op.operands[0], sources):
                yield op


def _origins(value: Value, sources: Mapping[Value, Value]) -> set[Value]:
    """Every value that this one is computed from."""

    def inputs(value: Value) -> list[Value]:
        return value.producer.operands if value.producer else [sources[value]] if value in sources else []

    return set(reached([value], inputs))
