"""Counts the collectives that a piece of code issues: PyTorch's, DTensor's and ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from ..tracing import Action, IssuedCall, observing

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem", "thinreduce")
# The first of these in an op's name, without its underscores, says what it is.
_KINDS = (
    *("all-reduce", "reduce-scatter", "all-gather", "all-to-all", "broadcast", "barrier"),
    *("send", "recv", "permute", "reduce", "gather", "scatter"),
)


class CountedCall(NamedTuple):
    kind: str  # Such as "all-reduce" or "all-gather".
    nbytes: int  # Of the larger of its input and its output, unquantized.


@dataclass
class CollectiveCounts:
    calls: list[CountedCall] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        """Keyed "all-reduce" and "other", like the rows of `ShardingConfigs`."""
        return {key: len(calls) for key, calls in self._grouped().items()}

    @property
    def bytes(self) -> dict[str, int]:
        return {key: sum(call.nbytes for call in calls) for key, calls in self._grouped().items()}

    def _grouped(self) -> dict[str, list[CountedCall]]:
        return {
            "all-reduce": [call for call in self.calls if call.kind == "all-reduce"],
            "other": [call for call in self.calls if call.kind != "all-reduce"],
        }

    def _add(self, name: str, operands: list[Any]) -> None:
        if kind := next((kind for kind in _KINDS if kind.replace("-", "") in name.replace("_", "")), None):
            sizes = [sum(x.nbytes for x in tree_leaves(each) if isinstance(x, torch.Tensor)) for each in operands]
            self.calls.append(CountedCall(kind, 0 if kind == "barrier" else max(sizes, default=0)))


@contextmanager
def count_collectives() -> Iterator[CollectiveCounts]:
    """Yields the record of the collectives that this thread, and its backward passes, issue inside the block."""
    counts = CollectiveCounts()
    mode = _Counting(counts)

    def count_ours(call: IssuedCall, action: Action) -> Action:
        # The mode is not on the stack in another rank's thread, nor inside a custom op, which it has counted.
        if mode in _get_current_dispatch_mode_stack():
            counts._add(call.name, list(call.tensors[-1:] if "matmul" in call.name else call.tensors))
        return action

    with mode, observing(count_ours):
        yield counts


class _Counting(TorchDispatchMode):
    def __init__(self, counts: CollectiveCounts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # DTensor goes first, and its collectives then come here.
        result = func(*args, **(kwargs or {}))
        if func.namespace in _NAMESPACES:
            self._counts._add(func.overloadpacket.__name__, [*args, result])
        return result
