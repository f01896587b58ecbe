"""FSDP and data parallelism. `fully_shard` shards, even over one rank, and its hook averages over the replicas.

Unlike the all-reduce of PyTorch's hybrid sharding, that hook can be quantized.
"""

import functools
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map_only

from ...configs.comm import CommConfig, name_of
from ...configs.engine_plans import DTYPE_OF, FSDPPlanConfig
from ..fsdp import send_gradients, send_parameters
from .layout import Layout
from .steps import Planning, Step, is_within, outermost


def plan_data_parallel(planning: Planning, experts: list[str]) -> None:
    plan, sizes, traffic = planning.config.fsdp_plan, planning.sizes, planning.config.comm_plan
    if traffic.parameters and sizes.fsdp == sizes.efsdp == 1:
        planning.no_effect("comm_plan.parameters", "no parameters are sharded by FSDP")
    if traffic.gradients and sizes.dp * sizes.fsdp == 1 and not (experts and sizes.edp * sizes.efsdp > 1):
        planning.no_effect("comm_plan.gradients", "there is one data-parallel rank")
    if sizes.dp * sizes.fsdp == 1 and not experts and plan == FSDPPlanConfig():
        return
    ignored = outermost(planning.matching("fsdp_plan.ignored_modules", plan.ignored_modules))
    if clash := [
        name for name in ignored if is_within(name, experts) or any(is_within(each, [name]) for each in experts)
    ]:
        raise ValueError(f"fsdp_plan.ignored_modules: {clash[0]} holds experts, which ep_plan shards")
    for name in ignored:
        apply = functools.partial(
            _average_whole_gradients, planning.modules[""], planning.modules[name], traffic.gradients
        )
        planning.steps.append(Step(name, "left whole by FSDP, with gradients averaged", apply))
        if plan.param_dtype:
            apply = functools.partial(_cast_around, planning.modules[name], DTYPE_OF[str(plan.param_dtype)])
            planning.steps.insert(0, Step(name, "computes in its own dtype", apply))

    units = _units(planning, ignored, experts)
    for name in reversed(units):  # Children before their parents.
        shards, replicas = ("efsdp", "edp") if name in experts else ("fsdp", "dp")
        is_sharded, is_replicated = getattr(sizes, shards) > 1, getattr(sizes, replicas) > 1
        parts = [f"sharded over {shards}"] * is_sharded + [f"replicated over {replicas}"] * is_replicated
        parts += [f"computes in {plan.param_dtype}"] * bool(plan.param_dtype)
        for kind, applies in (("gradients", is_sharded or is_replicated), ("parameters", is_sharded)):
            if applies and (config := getattr(traffic, kind)):
                parts.append(f"{kind} sent as {name_of(config.codec)}")
        apply = functools.partial(_shard, planning, name, units[name], ignored, shards, replicas)
        planning.steps.append(Step(name, ", ".join(parts) or "wrapped by FSDP", apply))
    if plan.num_to_forward_prefetch or plan.num_to_backward_prefetch:
        _plan_prefetch(planning, [name for name in units if name and name not in experts])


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
            planning.steps.append(Step(name, "sharded with the root, because its weight is tied to another module's"))
            del keywords[name]
    keywords |= {name: {"shard_placement_fn": lambda _: Shard(1)} for name in experts}
    return {name: keywords[name] for name in planning.modules if name in keywords}


def _shard(
    planning: Planning,
    name: str,
    keywords: dict[str, Any],
    ignored: list[str],
    shards: str,
    replicas: str,
    layout: Layout,
) -> None:
    module, plan, traffic = planning.modules[name], planning.config.fsdp_plan, planning.config.comm_plan
    param, reduce, output = (
        DTYPE_OF.get(str(each)) for each in (plan.param_dtype, plan.reduce_dtype, plan.output_dtype)
    )
    # Only the model's own output changes dtype. An inner module's would meet parameters of another.
    policy = MixedPrecisionPolicy(param, reduce, None if name else output, plan.cast_forward_inputs)
    left_whole = {each for other in ignored for each in planning.modules[other].parameters()}
    keywords = {"mp_policy": policy, **keywords}
    fully_shard(module, mesh=layout.axis(shards), ignored_params=left_whole, **keywords)
    if hasattr(module, "set_reduce_scatter_unused_params"):
        # Otherwise ranks that used different parameters would add one's gradient to another's.
        module.set_reduce_scatter_unused_params(True, recurse=False)
    if comm := layout.communicator(shards, traffic.gradients):
        send_gradients(module, comm)
    if comm := layout.communicator(shards, traffic.parameters):
        send_parameters(module, comm)
    # An expert's gradient already sums the tokens of all the ranks in its ep group.
    divisor = layout.sizes.ep if shards == "efsdp" else 1
    if divisor * layout.group(replicas).size() > 1:
        module.set_all_reduce_hook(_averaging(layout, replicas, traffic.gradients, divisor))


def _averaging(layout: Layout, axis: str, traffic: CommConfig | None, divisor: int = 1) -> Any:
    """A function that averages a tensor over the axis, in place."""
    group, comm = layout.group(axis), layout.communicator(axis, traffic)

    def average(grad: torch.Tensor) -> None:
        if (before := divisor * (1 if comm else group.size())) > 1:
            grad.div_(before)
        if comm:
            comm.all_reduce(grad, "avg", grad)
        elif group.size() > 1:
            dist.all_reduce(grad, group=group)

    return average


def _average_whole_gradients(model: nn.Module, module: nn.Module, traffic: CommConfig | None, layout: Layout) -> None:
    stages = [_averaging(layout, axis, traffic) for axis in ("fsdp", "dp")]

    def hook(grad: torch.Tensor) -> torch.Tensor:
        grad = grad.clone(memory_format=torch.contiguous_format)
        for average in stages:
            average(grad.to_local() if isinstance(grad, DTensor) else grad)
        return grad

    handles: list[Any] = []

    def attach(*_: Any) -> None:
        while handles:
            handles.pop().remove()
        for parameter in filter(lambda each: each.requires_grad, module.parameters()):
            handles.append(parameter.register_hook(hook))
            parameter._backward_hooks = parameter._backward_hooks  # Moving a DTensor disconnects them.

    # At every call, because `to` and `to_empty` replace parameters, and one may be unfrozen later.
    model.register_forward_pre_hook(attach)


def _cast_around(module: nn.Module, outside: torch.dtype, layout: Layout) -> None:
    def cast(values: Any, dtype: torch.dtype) -> Any:
        return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)

    own = next((each.dtype for each in module.parameters()), outside)
    module.register_forward_pre_hook(lambda _, *inputs: cast(inputs, own), with_kwargs=True)
    module.register_forward_hook(lambda _, args, output: cast(output, outside))


def _plan_prefetch(planning: Planning, units: list[str]) -> None:
    plan, modules = planning.config.fsdp_plan, planning.modules
    if len(units) < 2:
        planning.no_effect("fsdp_plan's prefetch count", "apply_modules wraps fewer than two modules")
    for direction, order in (("forward", units), ("backward", units[::-1])):
        count = getattr(plan, f"num_to_{direction}_prefetch")
        for position, name in enumerate(order, start=1):
            if ahead := [modules[each] for each in order[position : position + count]]:
                apply = functools.partial(_prefetch, modules[name], direction, ahead)
                planning.steps.append(Step(name, f"prefetches {len(ahead)} {direction}", apply))


def _prefetch(module: nn.Module, direction: str, ahead: list[nn.Module], layout: Layout) -> None:
    getattr(module, f"set_modules_to_{direction}_prefetch")(ahead)
