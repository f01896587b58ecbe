"""The collectives as `torch.library` custom ops, which autograd and `torch.compile` both see through.

An op's arguments cannot be objects, so a communicator travels by name. Its own config applies.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...configs.checks import require_choice
from ...kernels.launch.arguments import require_op
from ...kernels.launch.channel_tables import require_scales_tensor
from ...kernels.launch.collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, Collective
from ...kernels.launch.splits import SplitSizes, split_sizes
from ..communicator import Communicator, counting_refusal, registered_as, registered_name
from .layer_sums import op_arguments, sum_with_key
from .ordered_ops import can_be_ordered, constant_when_compiled, define_op


def all_reduce(
    x: torch.Tensor,
    comm: Communicator,
    op: str = "sum",
    backward: str = "all_reduce",
    *,
    channel_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """`comm.all_reduce` with a gradient, which is all-reduced too.

    Choose `backward="identity"` where all ranks go on to compute one and the same loss, as in tensor parallelism.
    `channel_scales` do not apply to the gradient.
    """
    name, ranks = _checked(comm, x, op, backward, channel_scales)
    return _ALL_REDUCE[can_be_ordered()](x, name, ranks, op, backward == "identity", channel_scales)


def reduce_scatter(
    x: torch.Tensor, comm: Communicator, op: str = "sum", *, channel_scales: torch.Tensor | None = None
) -> torch.Tensor:
    """`comm.reduce_scatter` with a gradient, which is all-gathered."""
    name, ranks = _checked(comm, x, op, scales=channel_scales)
    return _REDUCE_SCATTER[can_be_ordered()](x, name, ranks, op, channel_scales)


def all_gather(x: torch.Tensor, comm: Communicator) -> torch.Tensor:
    """`comm.all_gather` with a gradient, which is reduce-scattered."""
    name, ranks = _checked(comm, x)
    return _ALL_GATHER[can_be_ordered()](x, name, ranks)


def all_to_all(
    x: torch.Tensor, comm: Communicator, output_split_sizes: SplitSizes = None, input_split_sizes: SplitSizes = None
) -> torch.Tensor:
    """`comm.all_to_all` with a gradient, each row of which returns to the rank that sent it."""
    name, ranks = _checked(comm, x)
    with counting_refusal(comm):
        received = _as_list(output_split_sizes, x, ranks, "output_split_sizes")
        sent = _as_list(input_split_sizes, x, ranks, "input_split_sizes")
    return _ALL_TO_ALL[can_be_ordered()](x, name, ranks, received, sent)


def sum_of_layer(
    x: torch.Tensor, comm: Communicator, layer: torch.nn.Module, scales: torch.Tensor | None, scatters: bool
) -> torch.Tensor:
    """A row-parallel layer's all-reduce or reduce-scatter. Its own codecs and carry do not apply to the gradient."""
    key, is_ordered, has_grad = op_arguments(layer)
    if key is None and scatters:
        return reduce_scatter(x, comm, channel_scales=scales)
    if key is None:
        return all_reduce(x, comm, backward="identity", channel_scales=scales)
    name, ranks = _checked(comm, x, scales=scales)
    return _LAYER_SUM[is_ordered](x, name, ranks, scatters, scales, key, is_ordered, has_grad)


def _checked(
    comm: Communicator, x: torch.Tensor, op: str = "sum", backward: str = "all_reduce", scales: Any = None
) -> tuple[str, int]:
    """The communicator's name and size. PyTorch would reject these arguments before the call could be counted."""
    name = registered_name(comm)
    with counting_refusal(comm):
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x must be a tensor, not {type(x).__name__}")
        require_op(op)
        require_choice("backward", backward, ("all_reduce", "identity"))
        if scales is not None:
            require_scales_tensor(scales)
    return name, _world_size(name)


@constant_when_compiled
def _world_size(comm: str) -> int:
    return registered_as(comm).world_size


def _as_list(sizes: Any, x: torch.Tensor, ranks: int, name: str) -> list[int] | None:
    """The communicator checks the values. Looking at symbolic ones here would compile again for every new size."""
    if sizes is None:
        return None
    if isinstance(sizes, list | tuple) and all(isinstance(each, int | torch.SymInt) for each in sizes):
        return list(sizes) or None
    return split_sizes(sizes, len(x), ranks, name)


def _run_all_reduce(
    x: torch.Tensor, comm: str, ranks: int, op: str, passes_gradient: bool, scales: torch.Tensor | None
) -> torch.Tensor:
    return registered_as(comm).all_reduce(x, op, channel_scales=scales)


def _all_reduce_backward(
    is_ordered: bool, grad: torch.Tensor, _: torch.Size, comm: str, ranks: int, op: str, passes: bool, scales: None
) -> torch.Tensor:
    return _scaled(grad, ranks, op) if passes else _ALL_REDUCE[is_ordered](grad, comm, ranks, op, False, None)


def _run_reduce_scatter(x: torch.Tensor, comm: str, ranks: int, op: str, scales: torch.Tensor | None) -> torch.Tensor:
    return registered_as(comm).reduce_scatter(x, op, channel_scales=scales)


def _reduce_scatter_backward(
    is_ordered: bool, grad: torch.Tensor, _: torch.Size, comm: str, ranks: int, op: str, scales: None
) -> torch.Tensor:
    return _scaled(_ALL_GATHER[is_ordered](grad, comm, ranks), ranks, op)


def _run_layer_sum(
    x: torch.Tensor,
    comm: str,
    ranks: int,
    scatters: bool,
    scales: torch.Tensor | None,
    key: torch.Tensor,
    is_ordered: bool,
    has_grad: bool,
) -> torch.Tensor:
    own, found = sum_with_key(key), registered_as(comm)
    if scatters:
        return found.reduce_scatter(x, config=own.config(found.config, ranks, "reduce_scatter"), channel_scales=scales)
    feedback = own.feedback(x, found, is_ordered, has_grad)
    return found.all_reduce(x, config=own.config(found.config, ranks), feedback=feedback, channel_scales=scales)


def _layer_sum_backward(
    is_ordered: bool, grad: torch.Tensor, _: torch.Size, comm: str, ranks: int, scatters: bool, *__: Any
) -> torch.Tensor:
    return _ALL_GATHER[is_ordered](grad, comm, ranks) if scatters else grad


def _fake_layer_sum(x: torch.Tensor, comm: str, ranks: int, scatters: bool, *_: Any) -> torch.Tensor:
    return _fake(REDUCE_SCATTER if scatters else ALL_REDUCE)(x, comm, ranks)


def _run_all_gather(x: torch.Tensor, comm: str, ranks: int) -> torch.Tensor:
    return registered_as(comm).all_gather(x)


def _all_gather_backward(
    is_ordered: bool, grad: torch.Tensor, shape: torch.Size, comm: str, ranks: int
) -> torch.Tensor:
    return _REDUCE_SCATTER[is_ordered](grad, comm, ranks, "sum", None).view(shape)


def _run_all_to_all(
    x: torch.Tensor, comm: str, ranks: int, received: list[int] | None, sent: list[int] | None
) -> torch.Tensor:
    return registered_as(comm).all_to_all(x, received, sent)


def _all_to_all_backward(
    is_ordered: bool, grad: torch.Tensor, shape: torch.Size, comm: str, ranks: int, received: Any, sent: Any
) -> torch.Tensor:
    # None would stand for as many rows as the gradient has, and not as the input had.
    return _ALL_TO_ALL[is_ordered](grad, comm, ranks, sent or [shape[0] // ranks] * ranks, received)


def _fake_all_to_all(x: torch.Tensor, comm: str, ranks: int, received: Any, sent: Any) -> torch.Tensor:
    return x.new_empty((sum(received), *x.shape[1:]) if received else x.shape)


def _fake(collective: Collective) -> Callable[..., torch.Tensor]:
    return lambda x, comm, ranks, *_: x.new_empty(collective.output_shape(x, ranks))


def _scaled(grad: torch.Tensor, ranks: int, op: str) -> torch.Tensor:
    return grad / ranks if op == "avg" else grad


_ALL_REDUCE = define_op("all_reduce", _run_all_reduce, _fake(ALL_REDUCE), _all_reduce_backward)
_REDUCE_SCATTER = define_op("reduce_scatter", _run_reduce_scatter, _fake(REDUCE_SCATTER), _reduce_scatter_backward)
_LAYER_SUM = define_op("layer_sum", _run_layer_sum, _fake_layer_sum, _layer_sum_backward)
_ALL_GATHER = define_op("all_gather", _run_all_gather, _fake(ALL_GATHER), _all_gather_backward)
_ALL_TO_ALL = define_op("all_to_all", _run_all_to_all, _fake_all_to_all, _all_to_all_backward)
