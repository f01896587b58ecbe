"""The parts of an all-to-all. They may change with every call, so nothing here is cached or compiled in."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

SplitSizes = Sequence[int] | None
PART_ALIGNMENT = 16  # Parts that all start on a multiple of this many values get wide accesses on a GPU.


class Splits(NamedTuple):
    """Where each rank's part starts in the flattened input and output, and then where the last one ends."""

    sent: tuple[int, ...]
    received: tuple[int, ...]

    @property
    def is_aligned(self) -> bool:
        return math.gcd(*self.sent, *self.received) % PART_ALIGNMENT == 0


def row_length_of(x: torch.Tensor, name: str = "x") -> int:
    if not x.dim():
        raise ValueError(f"an all-to-all splits {name} along dim 0, so it cannot be a scalar")
    return math.prod(x.shape[1:])


def possible_alignments(row_length: int) -> tuple[bool, ...]:
    """What `is_aligned` can be for such rows. Loading a kernel for each keeps new sizes from compiling."""
    return (True, False) if row_length % PART_ALIGNMENT else (True,)


def bounds_of(sizes: Sequence[int], row_length: int) -> tuple[int, ...]:
    return tuple([rows * row_length for rows in itertools.accumulate(sizes, initial=0)])


def input_sizes(sizes: SplitSizes, rows: int, world_size: int, name: str = "input_split_sizes") -> list[int]:
    """The rows that go to each rank."""
    checked = split_sizes(sizes, rows, world_size, name)
    if sum(checked) != rows:
        raise ValueError(f"{name} adds up to {sum(checked)} rows, but the input has {rows}")
    return checked


def split_sizes(sizes: Any, rows: int, world_size: int, name: str) -> list[int]:
    """As in `torch.distributed`, None or an empty list splits the `rows` evenly."""
    try:
        if isinstance(sizes, torch.Tensor):  # Reading one on a GPU would synchronize unseen.
            raise TypeError
        checked = [] if sizes is None else [*map(operator.index, sizes)]
    except TypeError:
        raise TypeError(f"{name} must be a list of integers or None, not {sizes!r:.80}") from None
    if not checked:
        if rows % world_size:
            raise ValueError(f"{rows} rows cannot be split evenly over {world_size} ranks: pass {name}")
        return [rows // world_size] * world_size
    if len(checked) != world_size or min(checked) < 0:
        raise ValueError(f"{name} must have a size of zero or more for each of {world_size} ranks, not {checked!r:.80}")
    return checked
