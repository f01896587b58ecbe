"""Verifies that a decoder mixes tokens only in its attention function, where Ulysses has the whole sequence.

A stand-in of the model runs on a whole sequence, and again as the last rank would. Its attention function only records
what it is given. The queries, keys, values and logits must be that rank's part of the whole, and all else the same.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..hooks import change_input, change_rotations
from ..steps import Planning
from .split_check import SplitError, describe, is_close, trial_devices
from .stand_in import Call, StandIn

_IMPLEMENTATION = "thinreduce_trial"
Record = list[tuple[torch.Tensor, int | None]]  # Each tensor, and the dimension that holds the tokens, if it is split.


def verify_context(planning: Planning, first_block: str, attentions: list[str]) -> str | None:
    """Raises `SplitError` if the model mixes tokens elsewhere. Returns why it cannot be tried, if it cannot."""
    model, ranks, problem = planning.modules[""], planning.sizes.cp, None
    for place in trial_devices(planning):
        # Guessed tokens are tried even with an example, whose tokens may be too alike to show any mixing.
        for inputs in [None] if planning.example_inputs is None else [None, planning.example_inputs]:
            try:
                stand_in = StandIn(model, place, shared_by=ranks)
                calls = stand_in.guessed_calls("") if inputs is None else stand_in.calls_with(inputs)
                _verify(stand_in, _for_logits(model, calls[0]), ranks, first_block, attentions)
                problem = None
            except SplitError:
                raise
            except Exception as error:
                problem = describe(error)
        if problem is None:
            break
    return problem


def _for_logits(model: nn.Module, call: Call) -> Call:
    """Without labels, which the engine splits itself, and without a cache."""
    named = dict(zip(inspect.signature(model.forward).parameters, call.args, strict=False)) | call.kwargs
    kept = {key: value for key, value in named.items() if key not in ("labels", "shift_labels")}
    return call._replace(args=(), kwargs=kept | {"use_cache": False})


def _verify(stand_in: StandIn, call: Call, ranks: int, first_block: str, attentions: list[str]) -> None:
    stand_in.renew("")
    whole = _record_of(stand_in, call, attentions)
    if (tokens := whole[0][0].shape[2]) % ranks:
        raise ValueError(f"{ranks} ranks cannot share {tokens} tokens")
    stand_in.renew("")
    change_input(stand_in.modules[first_block], functools.partial(_last_part, ranks))
    for name in attentions:
        change_rotations(stand_in.modules[name], functools.partial(_last_part, ranks, dim=-2))
    try:
        own = _record_of(stand_in, call, attentions)
    except Exception as error:
        raise SplitError(f"its code fails on a part of the sequence ({describe(error)})") from error
    if len(own) != len(whole) or not all(
        is_close(x, _last_part(ranks, *each)) for (x, _), each in zip(own, whole, strict=True)
    ):
        raise SplitError(
            "it mixes tokens, or uses their positions, outside its attention function and rotary embedding"
        )


def _last_part(ranks: int, x: torch.Tensor, dim: int | None = 1) -> torch.Tensor:
    return x if dim is None else x.chunk(ranks, dim)[-1]


def _record_of(stand_in: StandIn, call: Call, attentions: list[str]) -> Record:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_IMPLEMENTATION, _recorded_attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["eager"])
    record: Record = []
    for name in attentions:
        stand_in.modules[name].config._attn_implementation = _IMPLEMENTATION
        stand_in.modules[name]._record = record
    results = stand_in.run(call)
    return [*record, (next(each for each in results if each.dim() == 3), 1)]


def _recorded_attention(module: Any, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    others = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    module._record += [(q, 2), (k, 2), (v, 2), *((each, None) for each in others)]
    return (q.mean(-1, keepdim=True) + v[:, :, : q.shape[2]].mean(1, keepdim=True)).transpose(1, 2).contiguous(), None
