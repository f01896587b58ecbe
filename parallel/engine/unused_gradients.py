"""Gradients of parameters that some ranks, or all, did not use in a backward pass.

Ranks must reduce the same parameters, so one that a rank did not use counts as zeros. At the end of the pass the ranks
compare notes, and a parameter that none of them used is left without a gradient, so that the optimizer skips it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ..integrations.accumulation import is_in_backward

Average = Callable[[torch.Tensor], None]  # In place.


class GradientUse:
    """One for each model. A copy starts empty, and is filled as the model's copy is sharded and called."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sharded: list[Any] = []  # FSDP's records of its parameters.
        self._whole: dict[nn.Parameter, Average] = {}  # Those that FSDP ignores.
        self._handles: list[Any] = []
        self._forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._device,)

    def watch_sharded(self, group: Any) -> None:
        """`group` is FSDP's private parameter group. It has no hook that runs before it reduces."""
        self._sharded += group.fsdp_params
        plain = type(group)

        def post_backward(group: Any, *unused: Any) -> None:
            if group.reduce_grads:
                self._fill_in(group.fsdp_params)
            plain.post_backward(group, *unused)
            if group.reduce_grads or self._whole:
                self._finish_after_backward()

        # `quantize_fsdp` may wrap the instance's method, and reads this flag to know that the buffer has no gaps.
        group.__class__ = type(plain.__name__, (plain,), {"post_backward": post_backward})
        group.reduce_scatter_unused_params = True

    def begin_call(self, whole: dict[nn.Parameter, Average]) -> None:
        """`to` and `to_empty` replace parameters, and one may be unfrozen later, so each call names them afresh."""
        if not is_in_backward():
            self._forget()  # What a backward pass left when it raised.
        while self._handles:
            self._handles.pop().remove()
        self._whole = whole
        for parameter in whole:
            self._handles.append(parameter.register_hook(functools.partial(self._set_aside, parameter)))
            parameter._backward_hooks = parameter._backward_hooks  # Moving a DTensor disconnects them.

    def _forget(self) -> None:
        self._is_due = False
        self._used: set[Any] = set()
        self._earlier: dict[Any, torch.Tensor | None] = {}  # The gradients from before this pass.

    def _fill_in(self, records: list[Any]) -> None:
        records = reduced_among(records)
        for each in records:
            self._earlier.setdefault(each, each.sharded_param.grad)
            if each.unsharded_accumulated_grad is None and each.unsharded_param.grad is None:
                each.unsharded_param.grad = torch.zeros_like(each.unsharded_param)
            else:
                self._used.add(each)
        # FSDP accumulates in the dtype of the reduction, and cannot reduce gradients of two dtypes together.
        if any(each.unsharded_accumulated_grad is not None for each in records):
            for each in records:
                if each.unsharded_accumulated_grad is None:
                    each.to_accumulated_grad_if_needed()

    def _set_aside(self, parameter: nn.Parameter, grad: torch.Tensor) -> torch.Tensor | None:
        if parameter._post_accumulate_grad_hooks:  # An optimizer inside the backward pass cannot wait for its end.
            return _averaged(grad, self._whole[parameter])
        if parameter not in self._used:
            self._used.add(parameter)
            self._earlier[parameter], parameter.grad = parameter.grad, None
        self._finish_after_backward()
        return None

    def _finish_after_backward(self) -> None:
        self._is_due = True
        if is_in_backward():
            _after_outermost_backward(self._finish)
        else:  # A pipeline schedule reduces by itself, later.
            self._finish()

    @torch.no_grad()
    def _finish(self) -> None:
        is_due, used, earlier = self._is_due, self._used, self._earlier
        self._forget()
        if not is_due:
            return
        everything = [*self._sharded, *self._whole]
        counts = torch.tensor([each in used for each in everything], dtype=torch.int32, device="cpu")
        dist.all_reduce(counts := counts.to(self._device, non_blocking=True))
        if not self._whole and used >= earlier.keys():
            return  # Reading the counts would make the host wait for the GPU.
        users = dict(zip(everything, counts.tolist(), strict=True))
        for each in self._sharded:
            if not users[each] and each in earlier and earlier[each] is None:
                each.sharded_param.grad = None
        for parameter, average in self._whole.items():
            if users[parameter]:
                own, before = (parameter.grad, earlier[parameter]) if parameter in used else (None, parameter.grad)
                is_used_by_all = users[parameter] == dist.get_world_size()
                if isinstance(own, DTensor) and isinstance(parameter, DTensor) and not is_used_by_all:
                    own = own.redistribute(placements=parameter.placements)  # As the other ranks' zeros are placed.
                if own is None and parameter in used:  # `torch.autograd.grad` leaves `grad` alone.
                    parameter.grad = before
                    continue
                total = _averaged(torch.zeros_like(parameter) if own is None else own, average)
                parameter.grad = total if before is None else before.add_(total)


def reduced_among(records: list[Any]) -> list[Any]:
    """Those that have a place in the buffer of gradients."""
    return [each for each in records if hasattr(each, "_unsharded_param") and each.unsharded_param.requires_grad]


def _averaged(grad: torch.Tensor, average: Average) -> torch.Tensor:
    grad = grad.clone(memory_format=torch.contiguous_format)
    average(grad.to_local() if isinstance(grad, DTensor) else grad)
    return grad


def _after_outermost_backward(callback: Callable[[], None]) -> None:
    """A reentrant checkpoint runs a backward pass inside a node of another, and maybe on some ranks only."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def at_end_of_pass() -> None:
        def after_node(*_: Any) -> None:
            handle.remove()
            queue(at_end_of_pass)

        if (enclosing := torch._C._current_autograd_node()) is None:
            queue(callback)  # Behind FSDP's last reductions, whether or not they were queued first.
        else:
            handle = enclosing.register_hook(after_node)

    queue(at_end_of_pass)
