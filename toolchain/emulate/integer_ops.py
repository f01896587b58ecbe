"""Instructions on integers, bits and predicates."""

from collections.abc import Callable

import numpy as np

from .opcodes import Array, Opcode, bits_of, dtype_of, element_of, join, raw, require
from .operations import Function, Operation, as_moved, to_own_bit, to_own_half, unless_unequal

_NIBBLES = np.arange(0, 16, 4, dtype=np.uint32)
REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
COMPARISONS: dict[str, np.ufunc] = {
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "eq": np.equal,
    "ne": np.not_equal,
}


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b  # Toward zero.


def _high_product(a: Array, b: Array) -> Array:
    exact = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return (a.astype(exact) * b.astype(exact) >> 8 * a.itemsize).astype(a.dtype)


def _count(amount: Array, like: Array) -> Array:
    """NumPy, like PTX, shifts every bit out for a count beyond the width."""
    return np.minimum(amount, 64).astype(like.dtype)


def _permute_bytes(a: Array, b: Array, selector: Array) -> Array:
    if (selector == selector[0]).all():
        selector = selector[:1]  # The usual case, and much quicker.
    nibbles = selector[:, None] >> _NIBBLES
    source = join(a, b).view(np.uint8).reshape(-1, 8)
    chosen = source[:, nibbles[0] & 7] if len(selector) == 1 else np.take_along_axis(source, nibbles & 7, 1)
    if (spreads_sign := nibbles & 8).any():
        chosen = np.where(spreads_sign, -(chosen >> 7), chosen)
    return np.ascontiguousarray(chosen).view(np.uint32).ravel()


def _extract_field(a: Array, position: Array, length: Array) -> Array:
    width, position, length = 8 * a.itemsize, position & 255, length & 255
    above = width - np.minimum(position + length, width)
    return (a << _count(above, a) >> _count(above + position, a)) * (length != 0)


def _insert_field(a: Array, b: Array, position: Array, length: Array) -> Array:
    start = _count(position & 255, a)
    field = ((1 << _count(length & 255, a)) - 1) << start
    return b & ~field | a << start & field


def _bits(a: Array) -> Array:
    """[thread, bit], from the lowest."""
    return np.unpackbits(a.view(np.uint8), bitorder="little").reshape(len(a), -1)


def _look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8)]
    return np.bitwise_or.reduce([term * (table >> row & 1) for row, term in enumerate(terms)])


_ARITHMETIC: dict[str, tuple[Function, int]] = {  # With the number of sources.
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
    "div": (_divide, 2),
    "rem": (np.fmod, 2),
}

# Each takes the instruction's type.
_BITWISE: dict[str, Callable[[str], Operation]] = {
    "and": lambda t: Operation(np.bitwise_and, [t, t], t, as_moved, masks=True),
    "or": lambda t: Operation(np.bitwise_or, [t, t], t, as_moved, masks=True),
    "xor": lambda t: Operation(np.bitwise_xor, [t, t], t, to_own_bit),
    "not": lambda t: Operation(np.invert, [t], t, to_own_bit),
    "shl": lambda t: Operation(lambda a, n: a << _count(n, a), [t, "u32"], t, as_moved),
    "shr": lambda t: Operation(lambda a, n: a >> _count(n, a), [t, "u32"], t, as_moved),
    "prmt": lambda t: Operation(_permute_bytes, [t, t, t], t, as_moved),
    "bfe": lambda t: Operation(_extract_field, [t, "u32", "u32"], t, as_moved),
    "bfi": lambda t: Operation(_insert_field, [t, t, "u32", "u32"], t, as_moved),
    "lop3": lambda t: Operation(_look_up, [t, t, t, t], t),
    "popc": lambda t: Operation(lambda a: _bits(a).sum(1, np.uint32), [t], "u32"),
    "clz": lambda t: Operation(lambda a: (_bits(a)[:, ::-1].cumsum(1) == 0).sum(1, np.uint32), [t], "u32"),
    "brev": lambda t: Operation(lambda a: np.packbits(_bits(a)[:, ::-1], bitorder="little"), [t], t, as_moved),
}


def integer_operation(opcode: Opcode) -> Operation:
    name, kind = opcode.name, opcode.type
    if name in _ARITHMETIC:
        function, sources = _ARITHMETIC[name]
        if name in ("min", "max") and opcode.take("relu"):
            function = _at_least_zero(function)
        if (element := element_of(kind)) == kind:
            by_zero = (lambda a, b: b == 0) if name in ("div", "rem") else None
            return Operation(function, [kind] * sources, kind, is_undefined=by_zero)
        halves = dtype_of(element)
        return Operation(lambda *xs: function(*[x.view(halves) for x in xs]), [kind] * sources, kind, to_own_half)
    require(element_of(kind) == kind)
    if name in ("mul", "mad"):
        return _multiply(opcode)
    if name == "shf":
        return _funnel_shift(opcode)
    if name == "setp":
        comparison = opcode.expect("|".join(COMPARISONS))
        operation = Operation(COMPARISONS[comparison], [kind, kind], "pred")
        return operation._replace(spread=unless_unequal, masks=True) if comparison in ("eq", "ne") else operation
    require(name in _BITWISE)
    return _BITWISE[name](kind)


def _at_least_zero(function: Function) -> Function:
    return lambda *sources: np.maximum(function(*sources), 0)


def _multiply(opcode: Opcode) -> Operation:
    kind, part = opcode.type, opcode.expect("lo|hi|wide")
    result = f"{kind[0]}{2 * bits_of(kind)}" if part == "wide" else kind
    dtype = dtype_of(result)
    product: Function = _high_product if part == "hi" else lambda a, b: np.multiply(a, b, dtype=dtype)
    if opcode.name == "mul":
        return Operation(product, [kind, kind], result)
    return Operation(lambda a, b, c: product(a, b) + c, [kind, kind, result], result)


def _funnel_shift(opcode: Opcode) -> Operation:
    direction, mode = opcode.expect("l|r"), opcode.expect("wrap|clamp")

    def shift(low: Array, high: Array, amount: Array) -> Array:
        count = amount & 31 if mode == "wrap" else np.minimum(amount, 32)
        return (join(raw(low), raw(high)) >> (32 - count if direction == "l" else count)).astype(np.uint32)

    return Operation(shift, ["b32", "b32", "u32"], "b32", as_moved)
