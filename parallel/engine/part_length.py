"""Code that does not expect a part takes its length for the whole one's. These are the mistakes that no op shows."""

from typing import Any, NoReturn

import torch

from .split_rules import MixingError, Places


class PartLength(int):
    """The length of a split dimension. It may size a view, but it may not enter a formula."""

    guard: Any

    def _scaled(self, value: int) -> "PartLength":
        length = PartLength(value)
        length.guard = self.guard
        return length

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float):
            self.refuse()
        return self._scaled(int(self) * other) if type(other) is int else int(self) * other

    def __floordiv__(self, other: Any) -> Any:
        return self._scaled(int(self) // other) if type(other) is int else int(self) // other

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def refuse(self, *_: Any) -> NoReturn:
        raise self.guard.error("it computes with the length of the split dimension")

    __rmul__ = __mul__
    __float__ = __rtruediv__ = __pow__ = refuse


def with_part_lengths(shape: torch.Size, splits: dict[Any, Places]) -> torch.Size:
    lengths = list(shape)
    for guard, places in splits.items():
        if len(places) == 1:
            ((dim, _),) = places
            length = lengths[dim] = PartLength(shape[dim])
            length.guard = guard
    return torch.Size(lengths)


def require_whole_slices(rank: int, places: Places, index: Any) -> None:
    """PyTorch drops a slice that covers the whole part, as `[..., :128]` does on half of 256 features."""
    items = [each for each in (index if isinstance(index, tuple) else (index,)) if each is not None]
    cut, dim = set(), 0
    for each in items:
        if isinstance(each, slice) and (type(each.stop) is int or (type(each.start) is int and each.start < 0)):
            cut.add(dim)
        dim += rank - len(items) + 1 if each is Ellipsis else 1
    if all(each.dim in cut for each in places):
        raise MixingError("a slice has fixed bounds along the split dimension")
