"""How ranks exchange and add their values."""

from collections.abc import Callable, Sequence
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
            `Codec` object and a group size.
        slots: How many slots of workspace each program needs. A slot holds an encoded piece from every rank.
        error_bound: `error_bound(inputs, config, op)`, like `reference`. Only `thinreduce.error_bound` needs it.
        sharded: Whether a chunk is a piece for each rank, or a single piece that goes to all of them.
    """

    name: str
    kernel: Any
    reference: Callable[[Sequence[torch.Tensor], Any, str], torch.Tensor]
    slots: int
    error_bound: Callable[[Sequence[torch.Tensor], Any, str], torch.Tensor] | None = None
    sharded: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"an algorithm needs a name, not {self.name!r}")
        require_jit("kernel", self.kernel)
        require_callable("reference", self.reference)
        require_positive_int("slots", self.slots)

    def __repr__(self) -> str:
        return f"Algorithm({self.name!r})"
