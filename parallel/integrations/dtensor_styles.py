"""A row-parallel style for PyTorch's `parallelize_module`, whose partial sums travel quantized."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import RowwiseParallel

from ...configs.comm import CommConfig
from ...kernels.launch.channel_tables import applies_scales, checked_scales
from ..communicator import Communicator, end_process_on_failure, require_communicator, require_same_ranks
from ..error_feedback import ErrorFeedback
from . import custom_ops
from .layer_sums import Carry, give_sum

NEEDS_WHOLE_OUTPUTS = "only a replicated output can carry its error, and not one that is reduce-scattered"
_carries: "weakref.WeakValueDictionary[int, Carry]" = weakref.WeakValueDictionary()  # By the id of their feedback.


class QuantizedRowwiseParallel(RowwiseParallel):
    """`RowwiseParallel` for an `nn.Linear`, with its keywords. `comm` must span the mesh's ranks.

    A replicated output is all-reduced. A sharded one is reduce-scattered, and its gradient is all-gathered.
    `channel_scales` apply to the forward pass. They become the layer's attribute of that name, as `calibrate`'s do.

    Layers that are given the same `ErrorFeedback` as `carry` pass each sum's rounding error on to the next. That is
    right only if one model adds all their outputs unchanged to its residual stream, which `calibrate` measures.
    """

    def __init__(
        self,
        comm: Communicator,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
        channel_scales: torch.Tensor | None = None,
        carry: ErrorFeedback | None = None,
    ) -> None:
        require_communicator(comm)
        if carry is not False and not isinstance(carry, ErrorFeedback | None):
            raise TypeError(
                f"carry cannot be {carry!r:.60}, because a style does not know which layers form one model. Pass one "
                "thinreduce.ErrorFeedback() to all the styles of a model, or let thinreduce.calibrate switch it on"
            )
        if carry and output_layouts not in (None, Replicate()):
            raise ValueError(NEEDS_WHOLE_OUTPUTS)
        end_process_on_failure(comm)
        super().__init__(input_layouts=input_layouts, output_layouts=output_layouts, use_local_output=use_local_output)
        self._comm, self._channel_scales = comm, channel_scales
        self._carry = _carries.setdefault(id(carry), Carry(carry)) if carry else None

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, nn.Linear):
            raise TypeError(f"QuantizedRowwiseParallel takes an nn.Linear, not {type(module).__name__}")
        require_same_ranks(self._comm, device_mesh.get_group(), "the mesh is")
        scales = None if self._channel_scales is None else scales_for(module, self._channel_scales, self._comm.config)
        distribute_module(module, device_mesh, self._partition_linear_fn)
        give = functools.partial(self._prepare_output_fn, self.output_layouts, self.use_local_output)
        distribute_calls(module, device_mesh, self.input_layouts[0], Shard(-1), give)
        vars(module).update(channel_scales=scales, _channel_statistics=None, _comm_config=self._comm.config)
        vars(module)["_has_whole_output"] = self.output_layouts[0].is_replicate()
        if self._carry:
            give_sum(module).carry = self._carry
        return module

    def _prepare_output_fn(  # type: ignore[override]
        self, layouts: Any, use_local_output: bool, module: Any, output: DTensor, mesh: DeviceMesh
    ) -> Any:
        (layout,), scales = layouts, module.channel_scales
        is_summed = output.placements == (Partial(),) and not layout.is_partial()
        if isinstance(layout, Shard) and layout.dim in (-1, output.dim() - 1):
            if scales is not None or module._channel_statistics is not None:
                raise ValueError("channel scales cannot go with an output that is sharded along its channels")
        if is_summed and module._channel_statistics is not None:
            output = output.redistribute(mesh, [Replicate()])
            module._channel_statistics.add(output.to_local())
        elif is_summed:
            partial = output.to_local(grad_placements=[Replicate()])
            if isinstance(layout, Shard):
                total = custom_ops.sum_of_layer(partial.transpose(0, layout.dim), self._comm, module, scales, True)
                total = total.transpose(0, layout.dim).contiguous()
            else:
                total = custom_ops.sum_of_layer(partial, self._comm, module, scales, False)
            if use_local_output:
                return total
            output = DTensor.from_local(total, mesh, layouts, run_check=False)
        return placed_output(layout, use_local_output, module, output, mesh)


def distribute_calls(
    module: nn.Module, mesh: DeviceMesh, given: Placement, wanted: Placement, give: Callable[..., Any]
) -> None:
    """The hooks of PyTorch's styles, but these can be pickled, and take an input that comes by keyword.

    Stored pickles name them, so their names and arguments must stay.
    The input is placed as `given`, and the module needs it as `wanted`. It returns `give(module, output, mesh)`.
    """
    handles = (
        module.register_forward_pre_hook(functools.partial(_take, mesh, given, wanted), with_kwargs=True),
        module.register_forward_hook(functools.partial(_give, mesh, give)),
    )
    # Unpickling a handle reserves its number, which a later hook would otherwise take, and so replace ours.
    vars(module)["_distributing_hooks"] = handles


def placed_output(target: Placement, is_local: bool, module: nn.Module, output: DTensor, mesh: DeviceMesh) -> Any:
    if output.placements != (target,):
        output = output.redistribute(placements=[target], async_op=True)
    return local_result(output) if is_local else output


def local_result(x: DTensor) -> torch.Tensor:
    """`x.to_local()`, which the model may change in place, as it may the result of a plain layer."""
    local = x.to_local()
    if not local.requires_grad:
        return local
    return local.clone() if torch.compiler.is_compiling() else Unviewed.apply(local)


class Unviewed(torch.autograd.Function):
    """Autograd forbids changing a function's result in place if that is a view, as `to_local`'s is."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def _take(
    mesh: DeviceMesh, given: Placement, wanted: Placement, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    key = None if args else next(iter(kwargs))
    x = args[0] if key is None else kwargs[key]
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, [given], run_check=False)
    if given != wanted:
        x = x.redistribute(placements=[wanted], async_op=True)
    return ((x, *args[1:]), kwargs) if key is None else (args, kwargs | {key: x})


def _give(mesh: DeviceMesh, give: Callable[..., Any], module: nn.Module, _: Any, output: DTensor) -> Any:
    return give(module, output, mesh)


def scales_for(layer: nn.Linear, scales: torch.Tensor, config: CommConfig) -> torch.Tensor:
    """Raises now what the forward pass would."""
    if config.codec != "auto":
        applies_scales(config)
    if len(scales := checked_scales(scales)) != layer.out_features:
        raise ValueError(f"channel_scales has {len(scales)} values, and the layer {layer.out_features} out_features")
    return scales


def redistribute(x: DTensor, target: Placement, comm: Communicator | None) -> DTensor:
    """`x.redistribute` on a mesh of one dimension, through `comm` if there is one. It has no gradient."""
    (source,), local, mesh = x.placements, x.to_local(), x.device_mesh
    if comm and source == Partial() and target == Replicate():
        local = comm.all_reduce(local)
    elif comm and source == Partial() and isinstance(target, Shard):
        local = _along(target.dim, comm.reduce_scatter, local)
    elif comm and isinstance(source, Shard) and target == Replicate():
        local = _along(source.dim, comm.all_gather, local)
    else:
        return x.redistribute(mesh, [target])
    return DTensor.from_local(local, mesh, [target], run_check=False)


def _along(dim: int, collective: Any, x: torch.Tensor) -> torch.Tensor:
    return collective(x.transpose(0, dim)).transpose(0, dim).contiguous()
