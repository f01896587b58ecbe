"""An all-to-all that has a gradient, and runs beside whatever comes before the wait for it."""

from typing import Any

import torch
import torch.distributed as dist

Started = tuple[torch.Tensor, list[Any]]


def start_all_to_all(
    x: torch.Tensor, group: dist.ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Started:
    """Sends `sent[r]` rows to rank r, or equally many to each."""
    works: list[Any] = []
    return _Start.apply(x, group, sent, received, works), works


def wait_for(started: Started) -> torch.Tensor:
    return _Wait.apply(*started)


def _launch(x: torch.Tensor, group: dist.ProcessGroup, sent: Any, received: Any) -> tuple[torch.Tensor, Any]:
    out = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
    return out, dist.all_to_all_single(out, x.contiguous(), received, sent, group, async_op=True)


class _Start(torch.autograd.Function):
    """The backward pass swaps the roles: `_Wait` starts the gradient's exchange, and this waits for it."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any, sent: Any, received: Any, works: list[Any]) -> torch.Tensor:
        out, work = _launch(x, group, sent, received)
        works += [work, (group, received, sent)]
        ctx.works = works
        return out

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad, work = ctx.works.pop()
        work.wait()
        return grad, None, None, None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, works: list[Any]) -> torch.Tensor:
        works.pop(0).wait()
        ctx.works = works
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.works.append(_launch(grad, *ctx.works[0]))
        return grad, None
