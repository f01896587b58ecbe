"""An opcode taken apart into its name, types and modifiers."""

import functools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|[su]16x2|f64|tf32|(f32|b?f16|e4m3|e5m2)(x2)?")
_BITS = {"pred": 1, "e4m3": 8, "e5m2": 8}


class Unsupported(Exception):
    """Raised wherever an instruction's meaning is not known. It reaches the user as `UnsupportedOpError`."""


class Opcode:
    """Decoders take the modifiers that they implement. One that is left over makes the instruction unsupported."""

    def __init__(self, text: str) -> None:
        self.name, *parts = text.split(".")
        self.types = list(filter(_TYPE.fullmatch, parts))
        self._modifiers = [part for part in parts if part not in self.types]

    @property
    def type(self) -> str:
        require(len(self.types) == 1)
        return self.types[0]

    def take(self, pattern: str) -> str | None:
        """Removes and returns the first modifier that matches."""
        found = next((each for each in self._modifiers if re.fullmatch(pattern, each)), None)
        if found:
            self._modifiers.remove(found)
        return found

    def expect(self, pattern: str) -> str:
        """Like `take`, for a modifier that must be there."""
        if (found := self.take(pattern)) is None:
            raise Unsupported
        return found

    def ignore(self, pattern: str) -> None:
        while self.take(pattern):
            pass

    def require_all_taken(self) -> None:
        require(not self._modifiers)


def require(condition: object, detail: str = "") -> None:
    if not condition:
        raise Unsupported(detail)


def element_of(kind: str) -> str:
    """A packed type such as bf16x2 holds two elements, the first in the low bits."""
    return kind.removesuffix("x2")


def is_float(kind: str) -> bool:
    return kind.startswith(("f", "bf", "tf", "e"))


@functools.cache
def bits_of(kind: str) -> int:
    require(_TYPE.fullmatch(kind), f"on the type {kind}")
    element = element_of(kind)
    return (_BITS.get(element) or int(element.lstrip("bsuft"))) * (1 if element == kind else 2)


@functools.cache
def unsigned(bits: int) -> np.dtype[Any]:
    return np.dtype(bool if bits == 1 else f"u{bits // 8}")


@functools.cache
def dtype_of(kind: str) -> np.dtype[Any]:
    """Types that NumPy lacks are held as their bits."""
    if kind in ("f32", "f64", "s8", "s16", "s32", "s64"):
        return np.dtype(f"{kind[0].replace('s', 'i')}{bits_of(kind) // 8}")
    return unsigned(bits_of(kind))


def raw(values: Array) -> Array:
    """The same bits as unsigned integers. Predicates stay as they are."""
    return values if values.dtype.kind in "ub" else values.view(f"u{values.itemsize}")


def join(*parts: Array) -> Array:
    """Packs each thread's parts into one word, the first in the low bits."""
    words = np.empty((len(parts[0]), len(parts)), parts[0].dtype)
    for index, part in enumerate(parts):
        words[:, index] = part
    return words.view(f"u{words.itemsize * len(parts)}").ravel()
