"""Translates the methods of a process group into the communicator's calls."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from ....configs.comm import CommConfig
from ....kernels.wire import DTYPES
from ...communicator import Communicator, counting_refusal
from ...transport.work import Work

_OPS = {dist.ReduceOp.SUM: "sum", dist.ReduceOp.AVG: "avg"}
_OPTIONS: dict[str, Any] = {
    "all_reduce": dist.AllreduceOptions,
    "reduce_scatter": dist.ReduceScatterOptions,
    "all_gather": torch._C._distributed_c10d.AllgatherOptions,
    "all_to_all": dist.AllToAllOptions,
}


class Method(NamedTuple):
    """Its operands are those of one call ("bare"), lists that hold one call ("listed"), or lists of several calls."""

    collective: str
    form: Literal["bare", "listed", "coalesced"]

    @property
    def whole_operand(self) -> int:
        """The position of the one that holds the whole message."""
        return 1 if self.collective == "reduce_scatter" else 0

    def in_full(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        """A short form's arguments as `torch.distributed` passes them, since ranks may use different forms."""
        *operands, last = (*args, *kwargs.values())
        if kwargs.keys() - {"opts", "op"}:
            return None
        if hasattr(last, "asyncOp"):
            return *operands, last
        opts = _OPTIONS[self.collective]()
        if isinstance(last, dist.ReduceOp | dist.ReduceOp.RedOpType):
            opts.reduceOp = last
        elif isinstance(last, torch.Tensor | list | tuple):
            operands.append(last)
        else:
            return None
        if self.form == "listed" and any(isinstance(each, torch.Tensor) for each in operands):
            operands = [[each] for each in operands]
        return *operands, opts

    def calls(self, operands: Sequence[Any]) -> list[Sequence[Any]]:
        """Empty for the rarer signatures, such as one that sums several local tensors too."""
        if self.form == "bare":
            return [operands]
        if any(not isinstance(each, list | tuple) or len(each) != len(operands[0]) for each in operands):
            return []
        calls: list[Sequence[Any]] = list(zip(*operands, strict=True))
        return calls if self.form == "coalesced" or len(calls) == 1 else []


# Where two names stand together, the second is that of torch 2.11 and 2.12.
METHODS = {
    name: Method(collective, form)  # type: ignore[arg-type]
    for collective, form, *names in (
        ("all_reduce", "listed", "allreduce"),
        ("all_reduce", "coalesced", "allreduce_coalesced"),
        ("reduce_scatter", "listed", "reduce_scatter"),
        ("reduce_scatter", "bare", "reduce_scatter_single", "_reduce_scatter_base"),
        ("reduce_scatter", "coalesced", "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
        ("all_gather", "listed", "allgather"),
        ("all_gather", "bare", "all_gather_single", "_allgather_base"),
        ("all_gather", "coalesced", "all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
        ("all_to_all", "bare", "all_to_all_single", "alltoall_base"),
        ("all_to_all", "bare", "alltoall"),
    )
    for name in names
}


class Call(NamedTuple):
    """A call that could be quantized. Each side is one tensor, or one for each rank."""

    collective: str
    outputs: Sequence[torch.Tensor]
    inputs: Sequence[torch.Tensor]
    settings: dict[str, Any]

    @property
    def nbytes(self) -> int:
        """The whole message, as nccl-tests counts it."""
        return sum(each.nbytes for each in (self.outputs if self.collective == "all_gather" else self.inputs))

    @property
    def is_direct(self) -> bool:
        """Whether the kernel writes the output itself.

        On the CPU it never does, so that a call that fails leaves the program's tensor as it was, and not NaN.
        """
        return len(self.outputs) == 1 and self.outputs[0].is_cuda and self.outputs[0].is_contiguous()

    @property
    def may_be_complex(self) -> bool:
        """PyTorch passes complex numbers as pairs of reals. Only their shape says so in every mode, on every rank."""
        return self.inputs[0].dim() > 1 and self.inputs[0].shape[-1] == 2

    def start(self, comm: Communicator, config: CommConfig, async_op: bool) -> Work | None:
        """Returns None if there is nothing left to wait for."""
        with counting_refusal(comm):
            parts = [_values(each).reshape(-1) for each in self.inputs]
            x = parts[0] if len(parts) == 1 else torch.cat(parts)
        collective = functools.partial(getattr(comm, self.collective), x, config=config, **self.settings)
        if self.is_direct:
            work = collective(out=_values(self.outputs[0]).view(-1), async_op=async_op)
            return work if async_op else None
        results = collective().split([each.numel() for each in self.outputs])
        with torch.inference_mode():  # In it, any tensor can be written.
            for out, result in zip(self.outputs, results, strict=True):
                _values(out).copy_(result.view(out.shape))
        return None


def _values(x: torch.Tensor) -> torch.Tensor:
    """Writing to them leaves the tensor's version alone, as PyTorch's collectives do."""
    with torch._C.DisableTorchFunctionSubclass():
        return x.data


def copy_arguments(name: str, args: Sequence[Any]) -> tuple[Any, ...]:
    """The caller may refill its lists as soon as an async call returns. Split sizes may be any sequence of integers."""
    if name in ("all_to_all_single", "alltoall_base") and len(args) > 3:
        args = (*args[:2], *([operator.index(size) for size in sizes] for sizes in args[2:4]), *args[4:])
    return tuple(list(copy_arguments("", each)) if isinstance(each, list | tuple) else _waited(each) for each in args)


def _waited(x: Any) -> Any:
    """One rank may pass the result of a functional collective where another passes a plain tensor."""
    return x.wait() if type(x).__name__ == "AsyncCollectiveTensor" else x


def count_values(operand: Any) -> int:
    """In a tensor, or in nested lists of them."""
    if isinstance(operand, torch.Tensor):
        return operand.numel()
    return sum(map(count_values, operand)) if isinstance(operand, (list, tuple)) else 0


def as_call(collective: str, operands: Sequence[Any], opts: Any, ranks: int) -> Call | None:
    """None if the call must stay exact. So must a malformed one, for which PyTorch has its own error."""
    sides = (operands[0], operands[0]) if collective == "all_reduce" else operands[:2]
    outputs, inputs = (side if isinstance(side, list | tuple) else (side,) for side in sides)
    if not (len(outputs) in (1, ranks) and len(inputs) in (1, ranks) and _are_floats([*outputs, *inputs])):
        return None
    if collective == "all_to_all":
        if len(operands) == 2:
            received, sent = ([each.numel() for each in side] for side in (outputs, inputs))
        elif outputs[0].dim() and inputs[0].dim():
            received, sent = _lengths(outputs[0], operands[2], ranks), _lengths(inputs[0], operands[3], ranks)
        else:
            return None
        return Call(collective, outputs, inputs, {"output_split_sizes": received, "input_split_sizes": sent})
    if collective != "all_reduce":
        whole, (shard, *others) = (outputs, inputs) if collective == "all_gather" else (inputs, outputs)
        if others or any(each.numel() * len(whole) != shard.numel() * ranks for each in whole):
            return None
    if collective == "all_gather":
        return Call(collective, outputs, inputs, {})
    op = _OPS.get(opts.reduceOp.op)
    return Call(collective, outputs, inputs, {"op": op}) if op else None


def has_own_dispatch(x: torch.Tensor) -> bool:
    """Such a subclass has collectives of its own, or no values at all."""
    return torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python)


def _are_floats(tensors: Sequence[Any]) -> bool:
    first = tensors[0]
    return all(
        isinstance(each, torch.Tensor)
        and not has_own_dispatch(each)
        and each.dtype is first.dtype
        and each.dtype in DTYPES
        and each.layout is torch.strided
        and (each.is_cpu or each.is_cuda)
        for each in tensors
    )


def _lengths(x: torch.Tensor, split_sizes: Sequence[int], ranks: int) -> list[int]:
    """In elements, since the two sides may have rows of different widths."""
    return [rows * math.prod(x.shape[1:]) for rows in split_sizes or [len(x) // ranks] * ranks]
