"""How ranks exchange and add their values."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .checks import require_callable, require_jit, require_positive_int


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Algorithm:
    """An all-reduce kernel with its PyTorch twin.

    Attributes:
        name: Labels results and figures.
        kernel: `kernel(comm, x_ptr, out_ptr, message, AVERAGE, WIRE)`; see docs/kernels.md.
        reference: `reference(inputs, config, op)` gives the kernel's bits from one tensor per rank. The config holds a
            `Codec` object and a group size. If the function has a parameter named `shards`, it gets the slices of the
            flattened tensors that the kernel's shards cover. With None, results are checked against a tolerance.
        slots: How many slots of workspace each program needs. A slot holds an encoded piece from every rank.
        error_bound: `error_bound(inputs, config, op)`, like `reference`. Only `thinreduce.error_bound` needs it.
        sharded: Whether a chunk is a piece for each rank, or a single piece that goes to all of them.
        tagged: Whether its slots are tagged words instead. A piece is then a single small tile.
    """

    name: str
    kernel: Any
    reference: Callable[..., torch.Tensor] | None = None
    slots: int
    error_bound: Callable[..., torch.Tensor] | None = None
    sharded: bool = True
    tagged: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"an algorithm needs a name, not {self.name!r}")
        require_jit("kernel", self.kernel)
        for field in ("reference", "error_bound"):
            if getattr(self, field) is not None:
                require_callable(field, getattr(self, field))
        require_positive_int("slots", self.slots)

    def __repr__(self) -> str:
        return f"Algorithm({self.name!r})"


def takes_shards(function: Callable[..., Any] | None) -> bool:
    """Whether an algorithm's reference or error bound depends on how the message is cut."""
    try:
        return function is not None and "shards" in inspect.signature(function).parameters
    except ValueError:  # A compiled function need not have a signature.
        return False
