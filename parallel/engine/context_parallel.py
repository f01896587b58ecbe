"""Ulysses context parallelism, for Hugging Face decoders.

Every rank is given the whole sequence, from which the model makes its masks and positions as usual. From the first
layer on, a rank keeps only its part. Around attention, all-to-alls trade that part for a share of the heads.
"""

import functools
import inspect
import math
import sys
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ...configs.comm import CommConfig, name_codecs
from .all_to_all import Route, start_all_to_all, wait_for
from .context_loss import ContextLoss, own_part
from .guard.borders import Held, Trusted, across, attend_by_heads, restore_marks
from .guard.parts import Guard, split_along
from .hooks import change_input, change_rotations
from .parallel_dims import Layout
from .steps import Planning, is_within, parent_of
from .trial.context_check import verify_context
from .trial.split_activations import NEEDS_INPUTS
from .trial.split_check import SplitError

_PREFIX = "thinreduce_ulysses_"


def plan_context_parallel(planning: Planning) -> None:
    ranks, modules, traffic = planning.sizes.cp, planning.modules, planning.config.comm_plan.context
    if ranks == 1:
        if planning.config.cp_plan.is_pack:
            planning.no_effect("cp_plan.is_pack", "context_parallel_size is 1")
        if traffic:
            planning.no_effect("comm_plan.context", "context_parallel_size is 1")
        return
    attentions = [name for name, module in modules.items() if _is_attention(module)]
    blocks = list(map(parent_of, attentions))
    stacks = set(map(parent_of, blocks))
    if len(stacks) != 1 or not isinstance(stack := modules[stacks.pop()], nn.ModuleList) or len(stack) != len(blocks):
        raise ValueError(
            f"context_parallel_size={ranks} needs a Hugging Face decoder with one attention module in every layer, "
            "which takes rotary position_embeddings"
        )
    for name, module in modules.items():
        if isinstance(module, nn.Conv1d) and is_within(name, blocks):
            raise ValueError(f"context_parallel_size={ranks}: {name} mixes tokens, and would see only a part of them")
    model = modules[""]
    if stack not in model.children() and getattr(model, "get_output_embeddings", lambda: None)() is None:
        raise ValueError(
            f"context_parallel_size={ranks} needs a language-model head or none, not {type(model).__name__}'s"
        )
    decoder = planning.caller_of(blocks[0])
    split_by_tp, guard = planning.with_split_activations, planning.new_guard("cp", [decoder])
    for name in attentions:
        heads = modules[name].config.num_attention_heads // (planning.sizes.tp if name in split_by_tp else 1)
        if heads % ranks:
            raise ValueError(
                f"context_parallel_size={ranks} does not divide the {heads} heads that a rank has in {name}"
            )
        description = "Ulysses attention over cp" + (f", sent as {name_codecs(traffic)}" if traffic else "")
        planning.add(name, description, _attend_over_cp, traffic, guard)
    try:
        problem = verify_context(planning, blocks[0], attentions)
    except SplitError as error:
        raise ValueError(f"context_parallel_size={ranks} cannot run {type(model).__name__}: {error}") from error
    if problem:
        planning.warnings.append(
            f"context_parallel_size={ranks} is not checked, because the model cannot be tried ({problem}). Its results "
            f"are wrong if it mixes tokens outside its attention function. {NEEDS_INPUTS}"
        )
    # This split must come before sequence parallelism's.
    planning.add(blocks[0], "keeps its part of the context", _split_input, guard, is_first=True)
    if guard:
        _guard_blocks(planning, blocks, guard)
    last, is_pack = modules[decoder or blocks[-1]], planning.config.cp_plan.is_pack
    planning.add("", "keeps its part of the labels", ContextLoss, last, is_pack, guard)
    planning.turn_cache_off()


def _guard_blocks(planning: Planning, blocks: list[str], guard: Guard) -> None:
    for block in blocks:
        planning.add(block, "", restore_marks, guard)
        for name in planning.children(block):
            if _has_experts(planning.modules[name]):
                # They sort the tokens by their values, which the guard cannot follow.
                planning.add(name, "", trusted=Trusted(name, None, draws=True))


def _has_experts(module: nn.Module) -> bool:
    is_listed = any(name.endswith("experts") for name, _ in module.named_modules())
    return is_listed or any(each.dim() == 3 and len(each) > 1 for each in module.parameters())


def _is_attention(module: Any) -> bool:
    is_configurable = hasattr(getattr(module, "config", None), "_attn_implementation")
    takes = inspect.signature(module.forward).parameters if is_configurable else {}
    return hasattr(module, "num_key_value_groups") and "position_embeddings" in takes


def _split_input(block: nn.Module, guard: Guard | None, layout: Layout) -> None:
    split: Any = functools.partial(own_part, mesh=layout.axis("cp"))
    if guard:
        split = functools.partial(across, guard, Held.WHOLE, Held.SEQUENCE, "the input of the first block", split)
    change_input(block, split)


def _attend_over_cp(attention: Any, traffic: CommConfig | None, guard: Guard | None, layout: Layout) -> None:
    inner = (attention.config._attn_implementation or "eager").removeprefix(_PREFIX)
    attention._ulysses = _Ulysses(inner, Route(layout.axis("cp"), layout.communicator("cp", traffic)))
    change_rotations(attention, functools.partial(_own_rotations, layout.axis("cp"), guard))
    attention.config._attn_implementation = _PREFIX + inner


def _own_rotations(mesh: DeviceMesh, guard: Guard | None, x: torch.Tensor) -> torch.Tensor:
    x = own_part(x, mesh, -2)
    return split_along(guard, -2, x) if guard else x


class _Ulysses:
    """Making one registers the implementation with Hugging Face, and so does unpickling one in another process."""

    def __init__(self, inner: str, route: Route) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface

        self._inner, self.route = inner, route
        AttentionInterface.register(
            _PREFIX + inner, functools.partial(attend_by_heads, functools.partial(_attention, inner))
        )
        AttentionMaskInterface.register(_PREFIX + inner, AttentionMaskInterface()[inner])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner, self.route)


class _WithOwnHeads:
    """An attention module, as it looks with only this rank's heads."""

    def __init__(self, module: nn.Module, **changes: Any) -> None:
        vars(self).update(changes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _attention(inner: str, module: Any, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """The inputs are [batch, heads, tokens, size], and the result is [batch, tokens, heads, size]."""
    from transformers import AttentionInterface

    attend = (
        sys.modules[type(module).__module__].eager_attention_forward
        if inner == "eager"
        else AttentionInterface()[inner]
    )
    if not hasattr(module, "_ulysses"):  # Another model, which shares the config.
        return attend(module, q, k, v, *args, **kwargs)
    route, ranks = module._ulysses.route, module._ulysses.route.mesh.size()
    repeats = ranks // math.gcd(k.shape[1], ranks)
    q, k, v = (_trade(x, route) for x in (q, k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)))
    changes = {"num_key_value_groups": q.shape[1] // k.shape[1]}
    if getattr(module, "sinks", None) is not None:
        changes["sinks"] = kwargs["s_aux"] = own_part(module.sinks, route.mesh, 0)
    return _trade(attend(_WithOwnHeads(module, **changes), q, k, v, *args, **kwargs)[0], route), None


def _trade(x: torch.Tensor, route: Route) -> torch.Tensor:
    """Splits dim 1 among the ranks, and joins their parts of dim 2."""
    parts = x.unflatten(1, (route.mesh.size(), -1)).movedim(1, 0)
    return wait_for(start_all_to_all(parts, route)).movedim(0, 2).flatten(2, 3)
