"""Follows a rank's part of the activations through every op of a trial run.

Final values can hide that code mixes the ranks' parts: a clip may be inactive, a gate 0, or a result used only later.
So each tensor that is computed from a part must itself be split along one dimension, and be a part of the whole run's.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_TOLERANCE = 1e-4  # Both runs do the same arithmetic in fp32, but kernels may order it by the shape.
_COPIES = ("clone", "_unsafe_view")
# What the code then does with the values, or with their gradient, is no op of the run.
_UNTRACEABLE = ("tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "register_hook", "retain_grad")


class _Op(NamedTuple):
    name: str
    lengths: list[int]  # Of the dimensions along which it works.
    result: torch.Tensor


class PartTrace(TorchDispatchMode):
    """Records the ops that take what was marked as a part, or what was computed from that."""

    def __init__(self) -> None:
        super().__init__()
        self._parts: set[StorageWeakRef] = set()  # By storage, so that views and in-place writes count.
        self._ops: list[_Op] = []
        self._untraceable: list[str] = []

    def mark(self, x: torch.Tensor) -> None:
        self._parts.add(StorageWeakRef(x.untyped_storage()))

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self, _Methods(self):
            yield

    def fault(self, whole: "PartTrace", rank: int, ranks: int) -> str | None:
        """Why this finished run is not that rank's part of the whole one, if it is not."""
        if self._untraceable:
            return f"its code calls {self._untraceable[0]} on split activations"
        for own, expected in zip(self._ops, whole._ops, strict=False):
            if own.name != expected.name:
                break
            if own.lengths != expected.lengths or not _is_part(own.result, expected.result, rank, ranks):
                return f"the result of {own.name} depends on more than a rank's part"
        if [op.name for op in self._ops] != [op.name for op in whole._ops]:
            return "its code takes another path on a part"
        if not all(each.expired() for each in self._parts):
            gc.collect()  # It is slow, so it runs only when it may matter.
        if not all(each.expired() for each in self._parts):
            return "its code keeps split activations after the call"
        return None

    def _holds_part(self, *values: Any) -> bool:
        dense = (each for each in operands(*values) if each.layout is torch.strided)
        return any(StorageWeakRef(each.untyped_storage()) in self._parts for each in dense)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result = func(*args, **kwargs)
        takes_no_values = name.startswith("new_") or name.endswith("_like")
        # Which views and copies a reshape makes depends on the sizes, so the runs are not compared at those.
        if func.is_view or torch.Tag.inplace_view in func.tags or takes_no_values:
            return result
        if self._holds_part(*args, *kwargs.values()):
            results = operands(result)
            for each in results:
                self.mark(each)
            if not results:
                self._untraceable.append(name)
            elif name not in _COPIES:
                # Later results may be a kernel's scratch memory.
                self._ops.append(_Op(name, _lengths_along(func, args, kwargs), results[0].detach().clone()))
        return result


class _Methods(TorchFunctionMode):
    """Sees the methods that never reach the dispatcher."""

    def __init__(self, trace: PartTrace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _UNTRACEABLE and self._trace._holds_part(args):
            self._trace._untraceable.append(func.__name__)
        return func(*args, **(kwargs or {}))


@contextmanager
def untraced() -> Iterator[None]:
    """For the trial's own ops. No mode applies, not even that of the default device."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def operands(*values: Any) -> list[torch.Tensor]:
    """The tensors among an op's arguments or results, which nest only once. A pytree walk is much slower."""
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
    return [each for each in flat if isinstance(each, torch.Tensor)]


def _lengths_along(func: Any, args: Any, kwargs: dict[str, Any]) -> list[int]:
    """An op such as `cumsum` keeps the shape, and on zeros even the values, but names the dimension that it mixes."""
    for position, each in enumerate(func._schema.arguments):
        if each.name in ("dim", "dims") and torch.is_tensor(args[0]) and args[0].dim():
            dims = args[position] if position < len(args) else kwargs.get(each.name, each.default_value)
            return [args[0].shape[dim] for dim in ([dims] if isinstance(dims, int) else dims or [])]
    return []


def _is_part(x: torch.Tensor, whole: torch.Tensor, rank: int, ranks: int) -> bool:
    if x.dim() != whole.dim():
        return False
    dims = [dim for dim in range(x.dim()) if x.shape[dim] != whole.shape[dim]]
    if len(dims) != 1 or whole.shape[dims[0]] != ranks * x.shape[dims[0]]:
        return False
    dim, length = dims[0], x.shape[dims[0]]
    # The split dimension may be merged with outer ones, as a batched matmul merges the heads with the batch.
    return any(
        is_close(x, whole.unflatten(dim, (outer, ranks, -1)).select(dim + 1, rank).flatten(dim, dim + 1))
        for outer in range(1, length + 1)
        if length % outer == 0
    )


def is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    if torch.equal(found, expected):
        return True
    found, expected = (each.detach() for each in (found, expected))
    if found.is_complex():
        found, expected = (torch.view_as_real(each.resolve_conj()) for each in (found, expected))
    found, expected = (each.double().nan_to_num(0, 0, 0) for each in (found, expected))
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())
