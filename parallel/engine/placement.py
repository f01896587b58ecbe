"""Places a module's parameters on the tensor-parallel mesh, and moves activations between placements."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_module, distribute_tensor

from ..communicator import Communicator
from ..integrations.dtensor_styles import distribute_calls, placed_output, redistribute

SEQUENCE = Shard(1)


def distribute(
    module: nn.Module,
    mesh: DeviceMesh,
    parameters: dict[str, Any],
    given: Placement,
    wanted: Placement,
    output: Placement,
) -> None:
    """Like one of PyTorch's styles. Parameters that are not named are replicated, and the result is a local tensor."""
    for name, whole in list(module.named_parameters(recurse=False)):
        part = distribute_tensor(whole.detach(), mesh, [parameters.get(name, Replicate())], src_data_rank=None)
        module.register_parameter(name, nn.Parameter(part, whole.requires_grad))
    distribute_module(module, mesh)  # Replicates the buffers.
    distribute_calls(module, mesh, given, wanted, functools.partial(placed_output, output, True))


def moved(x: torch.Tensor, source: Placement, target: Placement, mesh: DeviceMesh, comm: Communicator | None) -> Any:
    """This rank's `x` of a tensor that is placed as `source`, as a DTensor that is placed as `target`."""
    return _Move.apply(x, source, target, mesh, comm)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, source: Placement, target: Placement, mesh: DeviceMesh, comm: Any
    ) -> DTensor:
        ctx.source, ctx.comm = source, comm
        return redistribute(DTensor.from_local(x.detach(), mesh, [source], run_check=False), target, comm)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[torch.Tensor | None, ...]:
        return redistribute(grad, ctx.source, ctx.comm).to_local(), None, None, None, None
