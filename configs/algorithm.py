"""How ranks exchange and add their values."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .checks import require_callable, require_jit, require_positive_int

_NOT_GIVEN: Any = object()


@dataclass(frozen=True, eq=False, kw_only=True, repr=False, init=False)
class Algorithm:
    """An all-reduce kernel with its PyTorch twin.

    `dataclasses.replace` with another `kernel` keeps `reference` and `error_bound` only if you pass them again.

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
        program_per_piece: Whether each piece of a chunk has a program of its own. Those programs share their `slots`.
    """

    name: str
    kernel: Any
    slots: int
    sharded: bool = True
    tagged: bool = False
    program_per_piece: bool = False
    if TYPE_CHECKING:  # As fields, `replace` would pass them on, and that could not be told from asking for them.
        reference: Callable[..., torch.Tensor] | None = None
        error_bound: Callable[..., torch.Tensor] | None = None
    _twins: tuple[Any, ...] = (None, None, None)  # A kernel, and the reference and error bound that were given for it.

    def __init__(
        self,
        *,
        name: str,
        kernel: Any,
        reference: Callable[..., torch.Tensor] | None = _NOT_GIVEN,
        slots: int,
        error_bound: Callable[..., torch.Tensor] | None = _NOT_GIVEN,
        sharded: bool = True,
        tagged: bool = False,
        program_per_piece: bool = False,
        _twins: tuple[Any, ...] = (None, None, None),
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"an algorithm needs a name, not {name!r}")
        require_jit("kernel", kernel)
        require_positive_int("slots", slots)
        if program_per_piece and not (sharded and tagged):
            raise ValueError("program_per_piece is for an algorithm that is both sharded and tagged")
        twins = {"reference": reference, "error_bound": error_bound}
        for field, inherited in zip(twins, _twins[1:], strict=True):
            if twins[field] is _NOT_GIVEN:
                twins[field] = inherited if kernel is _twins[0] else None
            if twins[field] is not None:
                require_callable(field, twins[field])
        vars(self).update(name=name, kernel=kernel, slots=slots, sharded=sharded, tagged=tagged)
        vars(self).update(twins, program_per_piece=program_per_piece, _twins=(kernel, *twins.values()))

    def programs_per_chunk(self, world_size: int) -> int:
        return world_size if self.program_per_piece else 1

    def __repr__(self) -> str:
        return f"Algorithm({self.name!r})"


def takes_shards(function: Callable[..., Any] | None) -> bool:
    """Whether an algorithm's reference or error bound depends on how the message is cut."""
    try:
        return function is not None and "shards" in inspect.signature(function).parameters
    except ValueError:  # A compiled function need not have a signature.
        return False
