"""The outputs of row-parallel linear layers, in PyTorch's and transformers' styles. Their gradients stay exact."""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ....configs.meanings import ACTIVATIONS
from ...exactness import exact
from ..backend.policies import quantizer_of
from ..ordered_ops import can_be_ordered, constant_when_compiled, define_op
from .patching import with_all_reduce

_group_named: Any = dist.distributed_c10d._resolve_process_group


def recognise_pytorch_style(module: Any) -> None:
    plain = module.RowwiseParallel._prepare_output_fn

    def prepare_output(output_layouts: Any, use_local_output: bool, mod: Any, outputs: Any, device_mesh: Any) -> Any:
        if isinstance(mod, nn.Linear) and len(output_layouts) == 1:  # The style splits embeddings too.
            outputs = _summed(outputs, output_layouts[0])
        return plain(output_layouts, use_local_output, mod, outputs, device_mesh)

    module.RowwiseParallel._prepare_output_fn = staticmethod(prepare_output)


def recognise_transformers_styles(module: Any) -> None:
    row_parallel = getattr(module, "RowwiseParallel", None)
    for style in (row_parallel, *row_parallel.__subclasses__()) if row_parallel else ():
        if finish := vars(style).get("transform_output_post_forward"):
            style.transform_output_post_forward = _quantizing(finish)


def _quantizing(finish: Any) -> Any:
    """In training, the style gets a DTensor. In inference it gets a local tensor, and calls `dist.all_reduce`."""
    finish_locally = with_all_reduce(finish, _all_reduce_in_place)

    @functools.wraps(finish)
    def finish_quantized(self: Any, module: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(output, DTensor):
            return finish(self, module, _summed(output, self.output_layouts), *args, **kwargs)
        return finish_locally(self, module, output, *args, **kwargs)

    return finish_quantized


def _all_reduce_in_place(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    group = kwargs.get("group")
    if args or len(kwargs) > 1 or group is None or not _may_quantize(x, group.group_name, "all_reduce"):
        return dist.all_reduce(x, *args, **kwargs)
    x.copy_(_ALL_REDUCE[can_be_ordered()](x, group=group.group_name))
    return None


def _summed(x: Any, target: Placement) -> Any:
    """`x` with its partial sums added up and placed as `target`, or `x` itself where that is left to the style."""
    if not isinstance(x, DTensor) or x.placements[0] != Partial():
        return x
    mesh, others = x.device_mesh, x.placements[1:]
    is_scattered = type(target) is Shard and x.size(target.dim) % mesh.size(0) == 0
    if not (is_scattered or target == Replicate()) or any(each != Replicate() for each in others):
        return x
    group = mesh.get_group(0).group_name
    if not _may_quantize(x, group, "reduce_scatter" if is_scattered else "all_reduce"):
        return x
    partial = x.to_local(grad_placements=[Replicate(), *others])
    if isinstance(target, Shard):
        total = _REDUCE_SCATTER[can_be_ordered()](partial.transpose(0, target.dim), group=group, ranks=mesh.size(0))
        total = total.transpose(0, target.dim).contiguous()
    else:
        total = _ALL_REDUCE[can_be_ordered()](partial, group=group)
    return DTensor.from_local(total, mesh, [target, *others], run_check=False)


def _may_quantize(x: torch.Tensor, group: str, collective: str) -> bool:
    """Other calls keep PyTorch's own ops, which its compiler can overlap and fuse. So does an exported program."""
    if torch.compiler.is_exporting() or not _is_ours(group):
        return False
    # Compiled code may know the size only as a symbol, on which it can branch, but which it cannot pass on.
    if x.numel() * x.element_size() < _min_bytes(group):
        return _connects(group, collective, x.device, x.dtype, 0)
    return _connects(group, collective, x.device, x.dtype, sys.maxsize)


@constant_when_compiled
def _is_ours(group: str) -> bool:
    return quantizer_of(_group_named(group)) is not None


@constant_when_compiled
def _min_bytes(group: str) -> int:
    return _quantizer(group).policy.min_bytes


@constant_when_compiled
def _connects(group: str, collective: str, device: torch.device, dtype: torch.dtype, nbytes: int) -> bool:
    return _quantizer(group).communicator(ACTIVATIONS, collective, device, dtype, nbytes) is not None


def _quantizer(group: str) -> Any:
    return quantizer_of(_group_named(group))


def _run_all_reduce(x: torch.Tensor, group: str) -> torch.Tensor:
    if route := _quantizer(group).route(ACTIVATIONS, "all_reduce", x):
        return route.comm.all_reduce(x, config=route.config)
    with exact():
        dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format), group=_group_named(group))
    return total


def _run_reduce_scatter(x: torch.Tensor, group: str, ranks: int) -> torch.Tensor:
    if route := _quantizer(group).route(ACTIVATIONS, "reduce_scatter", x):
        return route.comm.reduce_scatter(x, config=route.config)
    functional = torch.ops._c10d_functional
    with exact():
        return functional.wait_tensor(functional.reduce_scatter_tensor(x.contiguous(), "sum", ranks, group))


def _gather_gradient(_: bool, grad: torch.Tensor, shape: torch.Size, group: str, ranks: int) -> torch.Tensor:
    functional = torch.ops._c10d_functional
    return functional.wait_tensor(functional.all_gather_into_tensor(grad.contiguous(), ranks, group))


_ALL_REDUCE = define_op(
    "sum_row_parallel", _run_all_reduce, lambda x, _: x.new_empty(x.shape), lambda _, grad, *__: grad
)
_REDUCE_SCATTER = define_op(
    "scatter_row_parallel",
    _run_reduce_scatter,
    lambda x, _, ranks: x.new_empty(x.shape[0] // ranks, *x.shape[1:]),
    _gather_gradient,
)
