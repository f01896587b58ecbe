"""Loss scaling on each rank's shards of the gradients, since PyTorch's operations on lists cannot mix meshes."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


class ShardedGradScaler(torch.amp.GradScaler):
    @torch.no_grad()
    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        """`unscale_` goes through this, and so does the check before a fused optimizer's step."""
        holders = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (grad := local_gradient(parameter)) is not None:
                    holders.append(holder := grad.detach())
                    holder.grad = grad
        local: Any = SimpleNamespace(param_groups=[{"params": holders}])
        for found in super()._unscale_grads_(local, inv_scale, found_inf, allow_fp16).values():
            found_inf = torch.maximum(found_inf, found.to(found_inf.device))
        dist.all_reduce(found_inf, dist.ReduceOp.MAX)
        return {found_inf.device: found_inf}


def local_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """This rank's shard, to be changed in place. A gradient that is still a partial sum is first reduced."""
    if isinstance(parameter.grad, DTensor) and isinstance(parameter, DTensor):
        parameter.grad = grad = parameter.grad.redistribute(placements=parameter.placements)
        return grad.to_local()
    return parameter.grad
