"""The collectives as `torch.library` custom ops, which autograd and `torch.compile` both see through.

An op's arguments cannot be objects, so a communicator travels by name. Its own config applies.
"""

from typing import Any

import torch

from ..configs.checks import require_choice
from ..kernels.arguments import gathered_shape, shard_shape
from .communicator import Communicator, require_communicator
from .endpoint import BY_NAME
from .errors import CommError


def all_reduce(x: torch.Tensor, comm: Communicator, op: str = "sum", backward: str = "all_reduce") -> torch.Tensor:
    """`comm.all_reduce` with a gradient, which is all-reduced too.

    Choose `backward="identity"` where all ranks go on to compute one and the same loss, as in tensor parallelism.
    """
    require_communicator(comm)
    require_choice("backward", backward, ("all_reduce", "identity"))
    return _all_reduce(x, comm._name, comm.world_size, op, backward == "identity")


def reduce_scatter(x: torch.Tensor, comm: Communicator, op: str = "sum") -> torch.Tensor:
    """`comm.reduce_scatter` with a gradient, which is all-gathered."""
    require_communicator(comm)
    return _reduce_scatter(x, comm._name, comm.world_size, op)


def all_gather(x: torch.Tensor, comm: Communicator) -> torch.Tensor:
    """`comm.all_gather` with a gradient, which is reduce-scattered."""
    require_communicator(comm)
    return _all_gather(x, comm._name, comm.world_size)


def _named(name: str) -> Communicator:
    if (comm := BY_NAME.get(name)) is None:
        raise CommError("the communicator of this op is gone: keep it until the backward pass has run")
    assert isinstance(comm, Communicator)
    return comm


@torch.library.custom_op("thinreduce::all_reduce", mutates_args=())
def _all_reduce(x: torch.Tensor, comm: str, ranks: int, op: str, passes_gradient: bool) -> torch.Tensor:
    return _named(comm).all_reduce(x, op)


@torch.library.custom_op("thinreduce::reduce_scatter", mutates_args=())
def _reduce_scatter(x: torch.Tensor, comm: str, ranks: int, op: str) -> torch.Tensor:
    return _named(comm).reduce_scatter(x, op)


@torch.library.custom_op("thinreduce::all_gather", mutates_args=())
def _all_gather(x: torch.Tensor, comm: str, ranks: int) -> torch.Tensor:
    return _named(comm).all_gather(x)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shape, ctx.settings = inputs[0].shape, inputs[1:]


def _all_reduce_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    _, ranks, op, passes_gradient = ctx.settings
    grad = _scaled(grad, ranks, op) if passes_gradient else _all_reduce(grad, *ctx.settings)
    return grad, None, None, None, None


def _reduce_scatter_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    comm, ranks, op = ctx.settings
    return _scaled(_all_gather(grad, comm, ranks), ranks, op), None, None, None


def _all_gather_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _reduce_scatter(grad, *ctx.settings, "sum").view(ctx.shape), None, None


def _scaled(grad: torch.Tensor, ranks: int, op: str) -> torch.Tensor:
    return grad / ranks if op == "avg" else grad


_all_reduce.register_fake(lambda x, *_: x.new_empty(x.shape))
_reduce_scatter.register_fake(lambda x, comm, ranks, op: x.new_empty(shard_shape(x, ranks)))
_all_gather.register_fake(lambda x, comm, ranks: x.new_empty(gathered_shape(x, ranks)))
_all_reduce.register_autograd(_all_reduce_backward, setup_context=_remember)
_reduce_scatter.register_autograd(_reduce_scatter_backward, setup_context=_remember)
_all_gather.register_autograd(_all_gather_backward, setup_context=_remember)
