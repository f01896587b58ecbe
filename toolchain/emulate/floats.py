"""Floating-point formats and rounding, written from their definitions so that they share nothing with PyTorch's."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from .opcodes import Array, unsigned


@dataclass(frozen=True)
class Format:
    exponent_bits: int
    mantissa_bits: int
    has_infinity: bool = True

    @property
    def sign_bit(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @property
    def least_exponent(self) -> int:
        return 2 - 2 ** (self.exponent_bits - 1)

    @property
    def first_not_finite(self) -> int:
        return self.sign_bit - (1 << self.mantissa_bits if self.has_infinity else 1)

    @functools.cached_property
    def values(self) -> Array:
        """What each code of a format of up to 16 bits stands for."""
        exponent, mantissa = np.divmod(np.arange(self.first_not_finite), 1 << self.mantissa_bits)
        significand = (exponent > 0) + mantissa / (1 << self.mantissa_bits)
        positive = np.full(self.sign_bit, np.nan)
        positive[: self.first_not_finite] = np.ldexp(significand, np.maximum(exponent - 1, 0) + self.least_exponent)
        positive[self.first_not_finite] = np.inf if self.has_infinity else np.nan
        return np.concatenate([positive, -positive])

    def encode(self, values: Array, rounding: str = "rn", saturates: bool = False) -> Array:
        """Rounds fp64 values to codes. A GPU has one NaN, which is positive and has every other bit set."""
        magnitude, negative = np.abs(values), np.signbit(values)
        exponent = np.frexp(np.maximum(magnitude, 2.0**self.least_exponent))[1] - 1
        steps = np.ldexp(magnitude, self.mantissa_bits - exponent)
        largest: int | Array = self.first_not_finite - saturates
        if rounding in ("rn", "rna"):
            steps = np.rint(steps) if rounding == "rn" else np.floor(steps + 0.5)
        else:
            outward = {"rz": np.zeros_like(negative), "rm": negative, "rp": ~negative}[rounding]
            steps = np.where(outward, np.ceil(steps), np.floor(steps))
            largest = np.where(outward | np.isinf(values), largest, self.first_not_finite - 1)
        # A mantissa that rounds up to the next power of two carries into the exponent.
        codes = np.minimum((exponent - self.least_exponent) * 2.0**self.mantissa_bits + steps, largest)
        codes = np.where(values != values, self.sign_bit - 1, codes + negative * float(self.sign_bit))
        return codes.astype(unsigned(max(8, 1 << (self.sign_bit.bit_length() - 1).bit_length())))


FORMATS = {
    "f32": Format(8, 23),
    "tf32": Format(8, 10),
    "bf16": Format(8, 7),
    "f16": Format(5, 10),
    "e5m2": Format(5, 2),
    "e4m3": Format(4, 3, has_infinity=False),
}
_TF32_SHIFT = 13  # It lies in the high bits of a word.
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)


def decode(element: str, words: Array) -> Array:
    """Every element in the words, as fp64, which holds them all exactly."""
    if element == "f64":
        return words.view(np.float64)
    if element == "tf32":
        words = words.view(np.uint32) >> _TF32_SHIFT << _TF32_SHIFT
    if element in ("f32", "tf32"):
        return words.view(np.float32).astype(np.float64)
    values = FORMATS[element].values
    return values.take(words.view(np.uint8 if len(values) == 256 else np.uint16))


def encode(element: str, values: Array, rounding: str = "rn", saturates: bool = False) -> Array:
    if element == "f64":
        return values
    if (element, rounding, saturates) == ("f32", "rn", False):
        return with_one_nan(values.astype(np.float32))
    codes = FORMATS[element].encode(values, rounding, saturates)
    return codes << _TF32_SHIFT if element == "tf32" else codes


def with_one_nan(values: Array) -> Array:
    """Kernels that work on a float's bits can tell a GPU's NaN from the CPU's."""
    # A sum of squares is the quickest test for any NaN.
    return np.where(values != values, _NAN, values) if math.isnan(values.dot(values)) else values


def flush(element: str, values: Array) -> Array:
    """Subnormal numbers become zeros of the same sign."""
    return np.where(np.abs(values) < 2.0 ** FORMATS[element].least_exponent, values * 0, values)


def sum_to_odd(left: Array, right: Array) -> Array:
    """An fp64 sum whose last bit is set if it is inexact, so that rounding it again equals rounding once."""
    total = left + right
    right_part = total - left
    error = (left - (total - right_part)) + (right - right_part)
    bits = total.view(np.int64)
    moves = np.isfinite(total) & (error != 0) & (bits & 1 == 0)
    return (bits + moves * np.where((error > 0) == (total > 0), 1, -1)).view(np.float64)
