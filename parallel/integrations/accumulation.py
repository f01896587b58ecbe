"""Notices the parameters whose `.grad` still holds an earlier average when DDP reduces it again.

That is gradient accumulation without `no_sync`. Rounding the running sum at every pass would drop each new gradient
that is small next to it. An average is equal on all ranks, so ranks that clear their gradients alike agree.
"""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakTensorKeyDictionary

from ..exactness import never_traced
from ..transport.streams import is_capturing
from .exemptions import is_small


@dataclass
class _Record:
    holds_average: bool | torch.Tensor = False  # It stays on the device until a bucket asks.
    accumulates: bool = False
    has_accumulated: bool = False


_RECORDS = WeakTensorKeyDictionary()


def accumulating(parameters: Sequence[torch.Tensor], ever: bool = False, is_joined: bool = False) -> list[bool]:
    """Call it once for each reduction of a bucket.

    Args:
        ever: Whether earlier passes count too.
        is_joined: Whether this rank has run out of inputs under `join`. It then reduces outside any backward
            pass, and its gradients are stale.
    """
    records = [_RECORDS.get(each) or _watch(each) for each in parameters]
    # A graph cannot read a value back, so it repeats the pass that warmed it up.
    if not is_capturing(parameters[0].device):
        for parameter, record in zip(parameters, records, strict=True):
            record.holds_average = not is_joined and bool(record.holds_average)
            _check(parameter, record)  # Its hook has not run if this rank left it unused.
            record.accumulates = bool(record.holds_average)
            record.has_accumulated |= record.accumulates
    for parameter, record in zip(parameters, records, strict=True):
        record.holds_average = not is_small(parameter)
    return [each.has_accumulated if ever else each.accumulates for each in records]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _watch(parameter: torch.Tensor) -> _Record:
    _RECORDS[parameter] = record = _Record()
    if not is_small(parameter):
        hook = unserializable_hook(functools.partial(_before_adding, weakref.ref(parameter), record))
        is_trained = parameter.requires_grad  # A frozen parameter takes no hook, but may be thawed later.
        parameter.requires_grad_().register_hook(hook)
        parameter.requires_grad_(is_trained)
    return record


@never_traced
def _before_adding(parameter: weakref.ref[torch.Tensor], record: _Record, _: torch.Tensor) -> None:
    _check(parameter(), record)


def _check(parameter: torch.Tensor | None, record: _Record) -> None:
    if parameter is None or parameter.grad is None:
        record.holds_average = False
    elif record.holds_average is not False:
        record.holds_average = parameter.grad.any() & record.holds_average
