"""The forward and backward passes of the parallel linear layers. All ranks must need the same gradients."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ...configs.comm import CommConfig
from ..communicator import Communicator
from .overlap import OverlappedGemm

Gemms = Mapping[str, OverlappedGemm]  # By "fprop", "dgrad" and "wgrad".
_EXACT = CommConfig("none")


class GatherThenMultiply(torch.autograd.Function):
    """Keeps only this rank's tokens for the backward pass, which gathers them again."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, gemms: Gemms, dgrad_scatters: bool) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.gemms, ctx.dgrad_scatters = gemms, dgrad_scatters
        return _own(gemms["fprop"].gather_matmul(x, weight.T)[0])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, *_) = ctx.saved_tensors, ctx.needs_input_grad
        dgrad, wgrad = ctx.gemms["dgrad"], ctx.gemms["wgrad"]
        grad, grad_x, grad_weight = grad.contiguous(), None, None
        if needs_x and needs_weight and not ctx.dgrad_scatters:
            partial, gathered = dgrad.matmul_overlapped(grad, weight, "all_gather", x)
            grad_weight, grad_x = wgrad.matmul_overlapped(grad.T, gathered, "reduce_scatter", partial)
            return grad_x, grad_weight, None, None
        if needs_x:
            grad_x = dgrad.matmul_scatter(grad, weight)
        if needs_weight:
            grad_weight = grad.T @ dgrad.comm.all_gather(x, config=_EXACT)
        return grad_x, grad_weight, None, None


class MultiplyThenScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, gemms: Gemms) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dgrad = gemms["dgrad"]
        return _own(gemms["fprop"].matmul_scatter(x, weight.T))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        if needs_x:
            grad_x, gathered = ctx.dgrad.gather_matmul(grad, weight)
        else:
            grad_x, gathered = None, ctx.dgrad.comm.all_gather(grad, config=ctx.dgrad.traffic)
        return grad_x, gathered.T @ x if needs_weight else None, None


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, comm: Communicator) -> torch.Tensor:
        ctx.comm = comm
        return parameter.view_as(parameter)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.comm.all_reduce(grad, config=_EXACT), None


def replicated(parameter: torch.Tensor, comm: Communicator) -> torch.Tensor:
    """A parameter that every rank holds whole and applies to its own tokens, so its gradient is summed over them."""
    return _SumGradients.apply(parameter, comm)


def _own(result: torch.Tensor) -> torch.Tensor:
    """Autograd forbids changing a function's result in place if that is a view, as an in-place activation would."""
    return result.detach()
