"""Floating-point arithmetic, comparisons and conversions.

Results are computed in fp64, exactly or rounded to odd, and then rounded once to their type. An approximate instruction
gives the correctly rounded result, which is within its documented error but need not be a GPU's last bit.
"""

import functools
from collections.abc import Sequence

import numpy as np

from .floats import decode, encode, flush, sum_to_odd, with_one_nan
from .integer_ops import COMPARISONS
from .opcodes import Array, Opcode, bits_of, dtype_of, element_of, is_float, join, require
from .operations import Function, Operation, as_moved, filled, to_all_bits, to_own_half

_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_NATIVE = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_APPROXIMATE_ONLY = {"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}


def _order_zeros(result: Array, a: Array, b: Array, merge_signs: Function) -> Array:
    """Negative zero is the smaller one."""
    return np.where((a == 0) & (b == 0), merge_signs(a.view(np.int64), b.view(np.int64)).view(np.float64), result)


def _on_magnitudes(function: Function, a: Array, b: Array) -> Array:
    """The result has the sign of the product. Triton makes this of a clamp between -b and b."""
    return np.copysign(function(np.abs(a), np.abs(b)), np.copysign(1, a) * np.copysign(1, b))


ARITHMETIC: dict[str, tuple[Function, int]] = {  # With the number of sources.
    "add": (sum_to_odd, 2),
    "sub": (lambda a, b: sum_to_odd(a, -b), 2),
    "fma": (lambda a, b, c: sum_to_odd(a * b, c), 3),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "rcp": (np.reciprocal, 1),
    "sqrt": (np.sqrt, 1),
    "rsqrt": (lambda a: 1 / np.sqrt(a), 1),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
    "copysign": (lambda a, b: np.copysign(b, a), 2),
    "min": (lambda a, b: _order_zeros(np.fmin(a, b), a, b, np.bitwise_or), 2),
    "max": (lambda a, b: _order_zeros(np.fmax(a, b), a, b, np.bitwise_and), 2),
    **{name: (function, 1) for name, function in _APPROXIMATE_ONLY.items()},
}


def float_operation(opcode: Opcode) -> Operation:
    name, kind, element = opcode.name, opcode.types[0], element_of(opcode.types[0])
    spread = to_all_bits if element == kind else to_own_half
    flushes = opcode.take("ftz") is not None
    require(not flushes or element != "f64")
    if name == "setp":
        return Operation(_comparison(opcode, element, flushes), [opcode.type] * 2, "pred", spread)
    require(name in ARITHMETIC)
    function, count = ARITHMETIC[name]
    rounding, clamps = opcode.take("r[nzmp]") or "rn", opcode.take("sat") is not None
    keeps_nan = name in ("min", "max") and opcode.take("NaN") is not None
    if name in ("min", "max") and opcode.take("xorsign") and opcode.take("abs"):
        function = functools.partial(_on_magnitudes, function)
    opcode.ignore("approx|full")
    # From sm_100 on, the other sources of an fp32 sum may be halves, as in add.rn.f32.bf16.
    require(len(opcode.types) == 1 or (kind == "f32" and name in ("add", "sub", "fma")))
    sources = [opcode.types[-1]] * (count - 1) + [kind]
    if element == "f64":
        require(rounding == "rn" and name != "fma")
        function = _NATIVE.get(name, function)
    elif name in _NATIVE and sources == ["f32", "f32"] and rounding == "rn" and not (flushes or clamps):
        native = _NATIVE[name]
        return Operation(lambda a, b: with_one_nan(native(a, b)), sources, kind)

    def compute(*words: Array) -> Array:
        values = [decode(element_of(source), word) for source, word in zip(sources, words, strict=True)]
        values = [flush(element, each) for each in values] if flushes else values
        if rounding == "rm" and name in ("add", "sub", "fma"):
            # Only when rounding down do opposite values add up to negative zero.
            result = -function(-values[0], *values[1:-1], -values[-1])
        else:
            result = function(*values)
        if keeps_nan:
            result = np.where(np.isnan(values).any(axis=0), np.nan, result)
        return _finish(element, result, rounding, flushes, clamps)

    return Operation(compute, sources, kind, spread)


def _finish(element: str, values: Array, rounding: str, flushes: bool, clamps: bool, saturates: bool = False) -> Array:
    if clamps:
        values = np.fmin(np.fmax(values, 0.0), 1.0) + 0.0
    words = encode(element, values, rounding, saturates)
    return encode(element, flush(element, decode(element, words))) if flushes else words


def _comparison(opcode: Opcode, element: str, flushes: bool) -> Function:
    name = opcode.expect("(eq|ne|[lg][te])u?|nan|num")

    def compare(left: Array, right: Array) -> Array:
        a, b = decode(element, left), decode(element, right)
        a, b = (flush(element, a), flush(element, b)) if flushes else (a, b)
        unordered = (a != a) | (b != b)
        if name in ("nan", "num"):
            return unordered if name == "nan" else ~unordered
        return np.where(unordered, name.endswith("u"), COMPARISONS[name[:2]](a, b))

    return compare


def conversion(opcode: Opcode) -> Operation:
    require(len(opcode.types) == 2)
    target, source = opcode.types
    if is_float(target):
        return _to_float(opcode, target, source)
    dtype = dtype_of(target)
    if not is_float(source):
        return Operation(lambda a: a.astype(dtype), [source], target, as_moved)
    rounding, flushes, limits = opcode.expect("r[nzmp]i"), opcode.take("ftz"), np.iinfo(dtype)
    require(element_of(source) == source)
    opcode.ignore("sat")  # It always does.
    for_nan = np.array(1 << (limits.bits - 1)).astype(dtype) if "64" in source + target else dtype.type(0)

    def to_integer(words: Array) -> Array:
        values = flush(source, decode(source, words)) if flushes else decode(source, words)
        whole = np.maximum(_TO_INTEGER[rounding](values), limits.min)
        result = np.where(whole >= float(limits.max), dtype.type(limits.max), whole.astype(dtype))
        return np.where(values != values, for_nan, result)

    return Operation(to_integer, [source], target)


def _to_float(opcode: Opcode, target: str, source: str) -> Operation:
    element, source_element = element_of(target), element_of(source)
    rounding = opcode.take("r[nzmp]i?|rna") or "rn"
    flushes, clamps, saturates = (opcode.take(name) is not None for name in ("ftz", "sat", "satfinite"))
    require(saturates or bits_of(element) > 8)
    require(rounding == "rn" or element != "f64" or rounding in _TO_INTEGER)

    def convert(words: Array) -> Array:
        if is_float(source):
            values = decode(source_element, words)
            values = flush("f32", values) if flushes and source == "f32" else values
        else:
            values = words.astype(np.float64) if element == "f64" else _integer_to_odd(words)
        if rounding in _TO_INTEGER:
            return _finish(element, _TO_INTEGER[rounding](values), "rn", False, clamps)
        return _finish(element, values, rounding, flushes and element == "f32", clamps, saturates)

    if element == target:
        return Operation(convert, [source], target)
    if source_element != source:
        return Operation(convert, [source], target, to_own_half)

    # Of two sources, the first gives the high half.
    def spread(function: Function, sources: Sequence[Array], undefined: Sequence[Array]) -> Array:
        return filled(function(*sources), join(*undefined[::-1]).view(np.uint32) != 0)

    require(source == "f32")
    return Operation(lambda high, low: convert(join(low, high)), [source, source], target, spread)


def _integer_to_odd(integers: Array) -> Array:
    if integers.itemsize < 8:
        return integers.astype(np.float64)
    return sum_to_odd((integers >> 32) * 2.0**32, (integers & 0xFFFFFFFF).astype(np.float64))
