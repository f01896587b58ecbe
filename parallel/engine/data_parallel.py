"""Plans FSDP and data parallelism: which modules are wrapped, and which parameters are left whole or exempt."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_map_only

from ...configs.comm import CommConfig, name_codecs
from ...configs.engine.module_patterns import matches
from ...configs.engine.plans import DTYPE_OF, FSDPPlanConfig
from ..integrations.exemptions import is_small
from .copying import shard_copyably
from .parallel_dims import Layout
from .sharded_unit import Slot, Unit, average_over, parameters_in, slots_of
from .steps import Planning, Step, is_within, outermost
from .unused_gradients import GradientUse


def plan_data_parallel(planning: Planning, experts: list[str]) -> None:
    plan, sizes, traffic = planning.config.fsdp_plan, planning.sizes, planning.config.comm_plan
    if traffic.parameters and sizes.fsdp == sizes.efsdp == 1:
        planning.no_effect("comm_plan.parameters", "no parameters are sharded by FSDP")
    if traffic.gradients and sizes.dp * sizes.fsdp == 1 and not (experts and sizes.edp * sizes.efsdp > 1):
        planning.no_effect("comm_plan.gradients", "there is one data-parallel rank")
    if traffic.exempt and not (traffic.gradients or traffic.parameters):
        planning.no_effect("comm_plan.exempt", "neither gradients nor parameters are quantized")
    exempt = _exempt_parameters(planning)
    if sizes.dp * sizes.fsdp == 1 and not experts and plan == FSDPPlanConfig():
        return
    ignored = outermost(planning.matching("fsdp_plan.ignored_modules", plan.ignored_modules))
    if clash := [
        name for name in ignored if is_within(name, experts) or any(is_within(each, [name]) for each in experts)
    ]:
        raise ValueError(f"fsdp_plan.ignored_modules: {clash[0]} holds experts, which ep_plan shards")
    for name in ignored:
        planning.add(name, "left whole by FSDP, with gradients averaged")
        if plan.param_dtype:
            planning.add(
                name, "computes in its own dtype", _cast_around, DTYPE_OF[str(plan.param_dtype)], is_first=True
            )

    use, wrapped = GradientUse(planning.device), _units(planning, ignored, experts)
    whole = [slot for name in ignored for slot in slots_of(planning.modules[name])]
    taken, units = set(parameters_in(whole)), {}
    for name in reversed(wrapped):  # Children before their parents.
        module = planning.modules[name]
        slots = [(owner, key) for owner, key in slots_of(module) if owner._parameters[key] not in taken]
        taken.update(parameters_in(slots))
        _require_shardable(planning, name, slots)
        keywords = {"mp_policy": _precision_of(plan, is_root=not name), **wrapped[name]}
        axes = ("efsdp", "edp") if name in experts else ("fsdp", "dp")
        exempt_slots = [(owner, key) for owner, key in slots if owner._parameters[key] in exempt]
        units[name] = unit = Unit(module, slots, exempt_slots, keywords, *axes, traffic, use)
        planning.steps.append(Step(name, _describe(planning, unit), functools.partial(shard_copyably, unit)))
    configs = [None if each in exempt else traffic.gradients for each in parameters_in(whole)]
    planning.add("", "", _watch_calls, use, whole, configs)
    if plan.num_to_forward_prefetch or plan.num_to_backward_prefetch:
        _plan_prefetch(planning, units[""], [name for name in wrapped if name and name not in experts])


def _describe(planning: Planning, unit: Unit) -> str:
    is_sharded, is_replicated = (getattr(planning.sizes, axis) > 1 for axis in (unit.shards, unit.replicas))
    parts = [f"sharded over {unit.shards}"] * is_sharded + [f"replicated over {unit.replicas}"] * is_replicated
    if dtype := planning.config.fsdp_plan.param_dtype:
        parts.append(f"computes in {dtype}")
    for kind, applies in (("gradients", is_sharded or is_replicated), ("parameters", is_sharded)):
        if applies and (config := getattr(unit.traffic, kind)):
            parts.append(f"{kind} sent as {name_codecs(config)}")
    if unit.exempt:
        parts.append(f"{len(unit.exempt)} exempt")
    return ", ".join(parts) or "wrapped by FSDP"


def _exempt_parameters(planning: Planning) -> set[nn.Parameter]:
    named, exempt = dict(planning.modules[""].named_parameters(remove_duplicate=False)), set()
    for pattern in planning.config.comm_plan.exempt:
        found = {each for name, each in named.items() if matches(pattern, name) or matches(f"{pattern}.*", name)}
        if not found:
            raise ValueError(f"comm_plan.exempt: the pattern {pattern!r} matches no parameter, nor a module with one")
        exempt |= found
    return exempt


def _require_shardable(planning: Planning, name: str, slots: list[Slot]) -> None:
    """FSDP would raise halfway through the model, or at its first call."""
    parameters, remedy = parameters_in(slots), "or name its module in fsdp_plan.ignored_modules"
    for parameter in parameters:
        if not parameter.dim() or not parameter.is_contiguous():
            key = next(key for key, each in planning.modules[""].named_parameters() if each is parameter)
            raise ValueError(f"FSDP cannot shard {key}: make it contiguous, with one dimension or more, {remedy}")
    if len(dtypes := sorted({str(each.dtype) for each in parameters if each.requires_grad})) > 1:
        raise ValueError(
            f"FSDP cannot train {' and '.join(dtypes)} together in {name or 'the model'}: convert one of them, {remedy}"
        )


def _units(planning: Planning, ignored: list[str], experts: list[str]) -> dict[str, dict[str, Any]]:
    """The modules to wrap, parents first, each with its keywords."""
    keywords: dict[str, dict[str, Any]] = {"": {}}
    for pattern, more in planning.config.fsdp_plan.apply_modules.items():
        for name in planning.callable_matches("fsdp_plan.apply_modules", [pattern]):
            if not is_within(name, ignored + experts):
                keywords.setdefault(name, {}).update(more)
    owners = Counter(id(each) for _, each in planning.modules[""].named_parameters(remove_duplicate=False))
    for name in list(keywords):
        own = Counter(id(each) for _, each in planning.modules[name].named_parameters(remove_duplicate=False))
        if any(count < owners[key] for key, count in own.items()):
            planning.add(name, "sharded with the root, because its weight is tied to another module's")
            del keywords[name]
    keywords |= {name: {"shard_placement_fn": _along_dim_1} for name in experts}
    return {name: keywords[name] for name in planning.modules if name in keywords}


def _along_dim_1(parameter: nn.Parameter) -> Shard:
    return Shard(1)


def _precision_of(plan: FSDPPlanConfig, is_root: bool) -> MixedPrecisionPolicy:
    """Only the model's own output changes dtype. An inner module's would meet parameters of another."""
    dtypes = plan.param_dtype, plan.reduce_dtype, plan.output_dtype if is_root else None
    param, reduce, output = (DTYPE_OF.get(str(each)) for each in dtypes)
    return MixedPrecisionPolicy(param, reduce, output, plan.cast_forward_inputs)


def _watch_calls(model: nn.Module, use: GradientUse, whole: list[Slot], configs: list[Any], layout: Layout) -> None:
    model.register_forward_pre_hook(functools.partial(_begin_call, use, whole, configs, layout))


def _begin_call(use: GradientUse, whole: list[Slot], configs: list[Any], layout: Layout, *_: Any) -> None:
    pairs = zip(parameters_in(whole), configs, strict=True)
    use.begin_call({each: functools.partial(_average, layout, config) for each, config in pairs if each.requires_grad})


def _average(layout: Layout, traffic: CommConfig | None, grad: torch.Tensor) -> None:
    for axis in ("fsdp", "dp"):
        average_over(layout, axis, traffic, grad, ((grad.numel(), is_small(grad)),))


def _cast_around(module: nn.Module, outside: torch.dtype, layout: Layout) -> None:
    own = next((each.dtype for each in module.parameters()), outside)
    module.register_forward_pre_hook(functools.partial(_cast_inputs, own), with_kwargs=True)
    module.register_forward_hook(functools.partial(_cast_output, outside))


def _cast_inputs(dtype: torch.dtype, module: nn.Module, *inputs: Any) -> Any:
    return _cast_output(dtype, module, None, inputs)


def _cast_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, output)


def _plan_prefetch(planning: Planning, root: Unit, units: list[str]) -> None:
    plan, modules = planning.config.fsdp_plan, planning.modules
    if len(units) < 2:
        planning.no_effect("fsdp_plan's prefetch count", "apply_modules wraps fewer than two modules")
    for direction, order in (("forward", units), ("backward", units[::-1])):
        count = getattr(plan, f"num_to_{direction}_prefetch")
        for position, name in enumerate(order, start=1):
            if ahead := [modules[each] for each in order[position : position + count]]:
                root.prefetches.append((modules[name], direction, ahead))
                planning.add(name, f"prefetches {len(ahead)} {direction}")
