"""Code that does not expect a part takes its length for the whole one's. These are the mistakes that no op shows."""

from collections.abc import Callable, Iterable
from functools import partialmethod
from typing import Any, NoReturn

import numpy as np
import torch

from .split_rules import MixingError, Places, is_pointwise

_TAKE_SIZES = "zeros ones empty full rand view reshape unflatten expand repeat broadcast"


class PartLength(int):
    """The length of a split dimension. It may size a view, but it may not enter a formula."""

    guard: Any

    def _combined(self, op: Callable[[int, Any], Any], other: Any) -> Any:
        if isinstance(other, float):
            self.refuse()
        value = op(int(self), other)
        return _length(value, self.guard) if type(other) is int else value

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def refuse(self, *_: Any) -> NoReturn:
        raise self.guard.error("it computes with the length of the split dimension")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        value = getattr(ufunc, method)(*(int(x) if isinstance(x, PartLength) else x for x in inputs), **kwargs)
        if not isinstance(value, np.integer | np.bool_):
            self.refuse()
        return _length(int(value), self.guard) if isinstance(value, np.integer) else value

    __add__ = __radd__ = partialmethod(_combined, int.__add__)
    __mul__ = __rmul__ = partialmethod(_combined, int.__mul__)
    __sub__ = partialmethod(_combined, int.__sub__)
    __rsub__ = partialmethod(_combined, int.__rsub__)
    __floordiv__ = partialmethod(_combined, int.__floordiv__)
    __float__ = __truediv__ = __rtruediv__ = __pow__ = __rpow__ = refuse


def _length(value: int, guard: Any) -> PartLength:
    length = PartLength(value)
    length.guard = guard
    return length


def with_part_lengths(shape: torch.Size, splits: dict[Any, Places]) -> torch.Size:
    if torch._guards.TracingContext.try_get():  # The compiler is asking.
        return shape
    lengths = list(shape)
    for guard, places in splits.items():
        if len(places) == 1:
            ((dim, _),) = places
            lengths[dim] = _length(shape[dim], guard)
    return torch.Size(lengths)


def refuse_lengths_in_formulas(name: str, args: tuple[Any, ...]) -> None:
    for each in args:
        if isinstance(each, PartLength) and name != "expand":
            if is_pointwise(name.strip("_")) or name.strip("_").endswith(("add", "sub", "mul", "div", "pow", "tensor")):
                each.refuse()


def refuse_lengths_except_as_sizes(name: str, values: Iterable[Any]) -> None:
    """For an op on whole tensors. `arange(length)` or `mask[:length]` would give every rank the first rank's part."""
    for each in values:
        for length in (each.start, each.stop) if isinstance(each, slice) else (each,):
            if isinstance(length, PartLength) and not length.guard.has_lost_track:
                if not name.removeprefix("new_").startswith(tuple(_TAKE_SIZES.split())):
                    length.refuse()


def require_whole_slices(rank: int, places: Places, index: Any) -> None:
    """PyTorch drops a slice that covers the whole part, as `[..., :128]` does on half of 256 features."""
    items = [each for each in (index if isinstance(index, tuple) else (index,)) if each is not None]
    cut, dim = set(), 0
    for each in items:
        if isinstance(each, slice) and (type(each.stop) is int or (type(each.start) is int and each.start < 0)):
            cut.add(dim)
        dim += rank - len(items) + 1 if each is Ellipsis else 1
    if places and all(each.dim in cut for each in places):
        raise MixingError("a slice has fixed bounds along the split dimension")
