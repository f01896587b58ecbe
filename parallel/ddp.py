"""A communication hook for DistributedDataParallel."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .communicator import Communicator, require_communicator
from .feedback import ErrorFeedback

Exempt = Iterable[nn.Parameter | nn.Module] | nn.Parameter | nn.Module | Callable[[nn.Parameter], bool]


class DDPState:
    """The settings of `ddp_hook`, for one model.

    Args:
        error_feedback: Whether what quantizing drops from one step is added to the next. It costs 4 bytes and a
            little more per parameter.
        exempt: Parameters or modules whose gradients travel unquantized, or a function that picks the parameters.
    """

    def __init__(self, comm: Communicator, error_feedback: bool = False, exempt: Exempt = ()) -> None:
        require_communicator(comm)
        self.comm, self.error_feedback = comm, error_feedback
        self._exact = replace(comm.config, codec="none", group_size=None)
        is_function = callable(exempt) and not isinstance(exempt, nn.Module)
        self._is_exempt: Any = exempt if is_function else _parameters_in(exempt).__contains__
        self._feedback: dict[int, tuple[list[int], ErrorFeedback]] = {}

    def _feedback_for(self, bucket: dist.GradBucket) -> ErrorFeedback | None:
        if not self.error_feedback:
            return None
        # DDP rebuilds its buckets after the first step, and a residual fits only the layout that it came from.
        index, layout = bucket.index(), list(map(id, bucket.parameters()))
        if index not in self._feedback or self._feedback[index][0] != layout:
            self._feedback[index] = layout, ErrorFeedback()
        return self._feedback[index][1]


def ddp_hook(state: Communicator | DDPState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients beside the backward pass: `ddp.register_comm_hook(comm, tr.ddp_hook)`."""
    state = state if isinstance(state, DDPState) else DDPState(state)
    if (buffer := bucket.buffer()).is_sparse:
        group = getattr(state.comm._team, "group", None)
        work = dist.all_reduce(buffer.div_(state.comm.world_size), group=group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])
    gradients = bucket.gradients()
    exempt = [bool(state._is_exempt(parameter)) for parameter in bucket.parameters()]
    copies = []
    for is_exact in sorted(set(exempt)):
        parts = [grad.view(-1) for grad, each in zip(gradients, exempt, strict=True) if each == is_exact]
        values = buffer if len(parts) == len(gradients) else torch.cat(parts)
        config, feedback = (state._exact, None) if is_exact else (None, state._feedback_for(bucket))
        work = state.comm.all_reduce(values, "avg", values, config, async_op=True, feedback=feedback)
        if values is not buffer:
            copies.append((parts, values))

    def finish() -> torch.Tensor:
        for parts, values in copies:
            torch._foreach_copy_(parts, values.split([len(part) for part in parts]))
        return buffer

    return work._then(finish)  # Calls end in order, so the last stands for both.


def _parameters_in(exempt: Any) -> set[nn.Parameter]:
    parameters: set[nn.Parameter] = set()
    for item in [exempt] if isinstance(exempt, nn.Module | torch.Tensor | str) else exempt:
        if not isinstance(item, nn.Module | nn.Parameter):
            raise TypeError(f"exempt takes parameters, modules or a function of a parameter, not {item!r:.60}")
        parameters.update(item.parameters() if isinstance(item, nn.Module) else [item])
    return parameters
