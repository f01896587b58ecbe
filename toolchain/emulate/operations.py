"""The form of an instruction that each thread computes alone, and the ways in which undefined bits pass through one.

LLVM feeds registers that nobody wrote into moves and packed instructions, and drops those bits later. So being
undefined is tracked for each bit, and is a fault only when such a bit decides something or reaches global memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .opcodes import Array, raw

Function = Callable[..., Array]
# Gives the undefined bits of a result, from the function, its sources, and their undefined bits.
Spread = Callable[[Function, Sequence[Array], Sequence[Array]], Array]


def to_all_bits(function: Function, sources: Sequence[Array], undefined: Sequence[Array]) -> Array:
    return filled(function(*sources), np.any(undefined, axis=0))


def to_own_half(function: Function, sources: Sequence[Array], undefined: Sequence[Array]) -> Array:
    """For packed types."""
    halves = [bits.view(f"u{bits.itemsize // 2}") for bits in undefined]
    return filled(function(*sources), np.any(halves, axis=0))


def to_own_bit(function: Function, sources: Sequence[Array], undefined: Sequence[Array]) -> Array:
    return functools.reduce(np.bitwise_or, undefined)


def as_moved(function: Function, sources: Sequence[Array], undefined: Sequence[Array]) -> Array:
    """For functions that move or mask bits: what differs between all undefined bits being 0 and being 1."""
    pairs = list(zip(sources, undefined, strict=True))
    zeros = function(*[(raw(source) & ~bits).view(source.dtype) for source, bits in pairs])
    ones = function(*[(raw(source) | bits).view(source.dtype) for source, bits in pairs])
    return raw(zeros) ^ raw(ones)


def as_selected(function: Function, sources: Sequence[Array], undefined: Sequence[Array]) -> Array:
    if_true, if_false, condition = sources
    either = undefined[0] | undefined[1] | raw(if_true) ^ raw(if_false)
    return select(either, select(undefined[0], undefined[1], condition), undefined[2])


def unless_unequal(function: Function, sources: Sequence[Array], undefined: Sequence[Array]) -> Array:
    """For a test of equality, which one defined bit that differs decides. LLVM makes `(a|b) == 0` of two such tests."""
    unknown = undefined[0] | undefined[1]
    return (unknown != 0) & ((raw(sources[0]) ^ raw(sources[1])) & ~unknown == 0)


def filled(like: Array, where: Array) -> Array:
    """All bits set in the chosen ones of the equal parts that `like` is cut into."""
    if like.dtype == bool:
        return where
    return -where.astype(f"u{like.nbytes // where.size}")


def select(if_true: Array, if_false: Array, condition: Array) -> Array:
    return np.where(condition, if_true, if_false)


class Operation(NamedTuple):
    """`function` returns all threads' results in one array, whose elements may be parts of a register."""

    function: Function
    sources: Sequence[str]  # Their types.
    result: str
    spread: Spread = to_all_bits
    is_undefined: Function | None = None  # From the sources, the threads for which PTX promises no result.
    masks: bool = False  # Whether one source can make another irrelevant, as when a store's conditions are combined.
