"""An all-to-all that has a gradient, and overlaps with whatever comes before the wait for it."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..communicator import Communicator

Started = tuple[torch.Tensor, list[Any]]


class Route(NamedTuple):
    mesh: DeviceMesh  # Of one dimension.
    comm: Communicator | None  # Quantizes floats, in both passes. Integers always go exactly.

    @property
    def group(self) -> dist.ProcessGroup:
        return self.mesh.get_group()


def start_all_to_all(
    x: torch.Tensor, route: Route, sent: list[int] | None = None, received: list[int] | None = None
) -> Started:
    """Sends `sent[r]` rows to rank r, or equally many to each."""
    works: list[Any] = []
    return _Start.apply(x, route, sent, received, works), works


def wait_for(started: Started) -> torch.Tensor:
    return _Wait.apply(*started)


def _launch(x: torch.Tensor, route: Route, sent: Any, received: Any) -> tuple[torch.Tensor, Any]:
    out = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
    if route.comm and x.is_floating_point():
        # Autograd must not see the writes, which come after `out` has been returned.
        return out, route.comm.all_to_all(x.detach().contiguous(), received, sent, out=out.data, async_op=True)
    return out, dist.all_to_all_single(out, x.contiguous(), received, sent, route.group, async_op=True)


class _Start(torch.autograd.Function):
    """The backward pass swaps the roles: `_Wait` starts the gradient's exchange, and this waits for it."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, route: Route, sent: Any, received: Any, works: list[Any]) -> torch.Tensor:
        out, work = _launch(x, route, sent, received)
        works += [work, (route, received, sent)]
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
        return out.detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.works.append(_launch(grad, *ctx.works[0]))
        return grad, None
