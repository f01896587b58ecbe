"""What `parallelize` did to a model, and what a training loop needs to know of it."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from .parallel_dims import Layout
from .sharded_unit import reshard
from .steps import Step, without_numbers

STATE_ATTRIBUTE = "_thinreduce_parallel_state"


class ParallelState:
    """Printing it lists what was done to each module.

    Attributes:
        data_rank: Which of the `data_size` parts of a batch this rank takes. Ranks that share a sequence have the same.
        mesh: The `DeviceMesh` of "dp", "fsdp" and "tp".
        expert_mesh: That of "edp", "efsdp" and "ep", or None.
        actions: For each module that was changed, by name, what was done to it.
    """

    def __init__(self, model: nn.Module, layout: Layout, steps: Sequence[Step]) -> None:
        self._model, self._layout, sizes = model, layout, layout.sizes
        self.mesh, self.expert_mesh = layout.mesh, layout.expert_mesh
        self.data_rank, self.data_size = dist.get_rank() // (sizes.tp * sizes.cp), sizes.dp * sizes.fsdp // sizes.cp
        actions: dict[str, list[str]] = {name: [] for name, _ in model.named_modules()}
        for step in steps:
            if step.description:
                actions[step.name].append(step.description)
        # Unpickling a handle keeps new hooks from taking the numbers of the model's, and so replacing them.
        self._newest_hook = RemovableHandle(OrderedDict())
        self.actions = {name: done for name, done in actions.items() if done}

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For the optimizer, whose fused and foreach updates cannot mix DTensors with plain tensors."""
        reshard(self._model)
        groups: dict[Any, list[nn.Parameter]] = {}
        for parameter in self._model.parameters():
            groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        return [{"params": parameters} for parameters in groups.values()]

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Like PyTorch's, which cannot mix meshes. It is collective, and returns the 2-norm before clipping."""
        reshard(self._model)
        pieces, total = [], torch.zeros((), dtype=torch.float64, device=self._layout.device)
        for parameter in self._model.parameters():
            grad, shards = _local_gradient(parameter), 1
            if isinstance(parameter, DTensor):
                dims = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
                shards = math.prod(size for size, each in dims if not each.is_replicate())
            if grad is not None:
                pieces.append(grad)
                norm = torch.linalg.vector_norm(grad, dtype=torch.promote_types(grad.dtype, torch.float32))
                total += norm.to(total).square() * shards / dist.get_world_size()
        dist.all_reduce(total)
        norm = total.sqrt().float()
        for piece in pieces:
            piece.mul_((max_norm / (norm + 1e-6)).clamp(max=1).to(piece.device))
        return norm

    def grad_scaler(self, **settings: Any) -> torch.amp.GradScaler:
        """A new `torch.amp.GradScaler`, with these keywords of its constructor. PyTorch's own cannot mix meshes.

        Its `unscale_` and `step` are collective: if a gradient overflows on any rank, every rank skips the step.
        """
        return ShardedGradScaler(self._layout.device.type, **settings)

    def close(self) -> None:
        """Closes the communicators of `comm_plan`. It is collective, and the model and its copies need them."""
        for comm in self._layout.communicators.values():
            comm.close()

    def __repr__(self) -> str:
        # Layers that were treated alike share a line.
        lines: dict[tuple[str, str], list[str]] = {}
        for name, done in self.actions.items():
            lines.setdefault((without_numbers(name), "; ".join(done)), []).append(name)
        texts = [
            f"{(names[0] or '(the model)') if len(names) == 1 else f'{pattern} ({len(names)})'}: {done}"
            for (pattern, done), names in lines.items()
        ]
        return "\n  ".join([str(self._layout.sizes), *texts])


def parallel_state(model: nn.Module) -> ParallelState:
    if not hasattr(model, STATE_ATTRIBUTE):
        raise ValueError("this model has not been through parallelize")
    return getattr(model, STATE_ATTRIBUTE)


class ShardedGradScaler(torch.amp.GradScaler):
    """Works on each rank's shards of the gradients, since PyTorch's operations on lists cannot mix meshes."""

    @torch.no_grad()
    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        """`unscale_` goes through this, and so does the check before a fused optimizer's step."""
        holders = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (grad := _local_gradient(parameter)) is not None:
                    holders.append(holder := grad.detach())
                    holder.grad = grad
        local: Any = SimpleNamespace(param_groups=[{"params": holders}])
        for found in super()._unscale_grads_(local, inv_scale, found_inf, allow_fp16).values():
            found_inf = torch.maximum(found_inf, found.to(found_inf.device))
        dist.all_reduce(found_inf, dist.ReduceOp.MAX)
        return {found_inf.device: found_inf}


def _local_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """This rank's shard, to be changed in place. A gradient that is still a partial sum is first reduced."""
    if isinstance(parameter.grad, DTensor) and isinstance(parameter, DTensor):
        parameter.grad = grad = parameter.grad.redistribute(placements=parameter.placements)
        return grad.to_local()
    return parameter.grad
