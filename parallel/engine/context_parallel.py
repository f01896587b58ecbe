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

from ...configs.comm import CommConfig, name_codecs
from .all_to_all import Route, start_all_to_all, wait_for
from .context_loss import ContextLoss, own_part
from .guard.borders import Held, Trusted, across, attend_by_heads, restore_marks
from .guard.parts import Guard, split_along
from .hooks import change_input
from .parallel_dims import Layout
from .steps import Planning, Step, is_within, parent_of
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
        apply = functools.partial(_attend_over_cp, modules[name], traffic, guard)
        planning.steps.append(Step(name, description, apply))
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
    apply = functools.partial(_split_input, modules[blocks[0]], guard)
    planning.steps.insert(0, Step(blocks[0], "keeps its part of the context", apply))
    if guard:
        _guard_blocks(planning, blocks, guard)
    last, is_pack = modules[decoder or blocks[-1]], planning.config.cp_plan.is_pack
    apply = functools.partial(_split_labels, model, last, is_pack, guard)
    planning.steps.append(Step("", "keeps its part of the labels", apply))
    planning.turn_cache_off()


def _guard_blocks(planning: Planning, blocks: list[str], guard: Guard) -> None:
    for block in blocks:
        planning.steps.append(Step(block, "", functools.partial(restore_marks, planning.modules[block], guard)))
        for name in planning.children(block):
            if _has_experts(module := planning.modules[name]):
                # They sort the tokens by their values, which the guard cannot follow.
                planning.steps.append(Step(name, "", Trusted(name, None, draws=True).around(module)))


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


def _split_labels(model: nn.Module, decoder: nn.Module, is_pack: bool, guard: Guard | None, layout: Layout) -> None:
    names = list(inspect.signature(model.forward).parameters)
    model.register_forward_pre_hook(functools.partial(_require_whole_sequences, names, is_pack), with_kwargs=True)
    ContextLoss(model, decoder, layout.axis("cp"), guard)


def _require_whole_sequences(
    names: list[str], is_pack: bool, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    kwargs = dict(zip(names, args, strict=False)) | kwargs
    keeps_all = isinstance(kept := kwargs.get("logits_to_keep", 0), int) and kept == 0
    has_cache = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    if kwargs.get("use_cache") or has_cache or not keeps_all:
        raise ValueError("context_parallel_size is for whole sequences: it cannot generate, or use a cache")
    balances = kwargs.get("output_router_logits", getattr(model.config, "output_router_logits", False))
    if balances and kwargs.get("attention_mask") is not None:
        raise ValueError("context_parallel_size: the routers' balancing loss cannot take an attention_mask")
    if is_pack and (kwargs.get("position_ids") is None or kwargs.get("attention_mask") is not None):
        raise ValueError("cp_plan.is_pack needs position_ids that restart with each sequence, and no attention_mask")


def _attend_over_cp(attention: Any, traffic: CommConfig | None, guard: Guard | None, layout: Layout) -> None:
    inner = (attention.config._attn_implementation or "eager").removeprefix(_PREFIX)
    attention._ulysses = _Ulysses(inner, Route(layout.axis("cp"), layout.communicator("cp", traffic)), guard)
    attention.register_forward_pre_hook(attention._ulysses.with_own_rotations, with_kwargs=True)
    attention.config._attn_implementation = _PREFIX + inner


class _Ulysses:
    """Making one registers the implementation with Hugging Face, and so does unpickling one in another process."""

    def __init__(self, inner: str, route: Route, guard: Guard | None) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface

        self._inner, self.route, self._guard = inner, route, guard
        AttentionInterface.register(
            _PREFIX + inner, functools.partial(attend_by_heads, functools.partial(_attention, inner))
        )
        AttentionMaskInterface.register(_PREFIX + inner, AttentionMaskInterface()[inner])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner, self.route, self._guard)

    def with_own_rotations(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        rotations = tuple(own_part(each, self.route.mesh, -2) for each in kwargs["position_embeddings"])
        if self._guard:
            rotations = tuple(split_along(self._guard, -2, each) for each in rotations)
        return args, kwargs | {"position_embeddings": rotations}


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
