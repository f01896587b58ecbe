"""Expert parallelism: each rank holds a block of the experts, and tokens travel to them and back.

An expert module stacks its parameters along dim 0, and is called with tokens [T, H], their experts [T, K] and their
weights [T, K], as Hugging Face's are. Its own code computes, on this rank's experts alone.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.utils.stateless import _reparametrize_module

from ...configs.comm import CommConfig, name_codecs
from ...configs.engine.plans import EPPlanConfig
from .all_to_all import Route, start_all_to_all, wait_for
from .parallel_dims import Layout
from .steps import Planning, outermost

Dispatcher = str | Callable[..., Any]
_OVERLAPPED_CHUNKS = 2


def plan_experts(planning: Planning) -> list[str]:
    """Returns the modules that belong to the expert mesh."""
    plan, sizes, traffic = planning.config.ep_plan, planning.sizes, planning.config.comm_plan.experts
    if traffic and (sizes.ep == 1 or callable(plan.dispatcher)):
        reason = "expert_parallel_size is 1" if sizes.ep == 1 else "ep_plan.dispatcher sends the tokens by itself"
        planning.no_effect("comm_plan.experts", reason)
        traffic = None
    if not sizes.has_expert_mesh:
        reason = "expert_parallel_size and expert_fully_shard_parallel_size are 1"
        if plan != EPPlanConfig():
            planning.no_effect("ep_plan", reason)
        if planning.config.expert_data_parallel_size > 1:
            planning.no_effect("expert_data_parallel_size", reason)
        return []
    names = outermost(planning.matching("ep_plan.apply_modules", plan.apply_modules))
    sharded = outermost(planning.matching("ep_plan.apply_efsdp_modules", plan.apply_efsdp_modules))
    if not (names := names or sharded):
        raise ValueError("ep_plan.apply_modules must name the modules that hold the experts")
    if sharded and (odd := set(names) ^ set(sharded)):
        raise ValueError(f"ep_plan.apply_efsdp_modules must match what apply_modules does, and differs on {min(odd)}")
    if sizes.ep == 1 and plan.dispatcher != "eager":
        planning.no_effect("ep_plan.dispatcher", "expert_parallel_size is 1")
    for name in names:
        count = _count_experts(planning, name)
        if sizes.ep > 1:
            _require_dispatchable(name, planning.modules[name], plan.dispatcher)
            own, label = count // sizes.ep, getattr(plan.dispatcher, "__name__", plan.dispatcher)
            description = f"{own} of {count} experts over ep, dispatcher {label}"
            if traffic:
                description += f", sent as {name_codecs(traffic)}"
            planning.add(name, description, _spread, plan.dispatcher, own, traffic)
    return names


def _count_experts(planning: Planning, name: str) -> int:
    module, sizes = planning.modules[name], planning.sizes
    shapes = [each.shape for each in module.parameters()]
    if planning.children(name) or not shapes or any(len(shape) < 2 or shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(
            f"ep_plan.apply_modules: {name} must hold every expert's parameters itself, stacked along dim 0"
        )
    if shapes[0][0] % sizes.ep:
        raise ValueError(f"expert_parallel_size={sizes.ep} does not divide the {shapes[0][0]} experts of {name}")
    for shape in shapes:
        if shape[1] % sizes.efsdp:
            raise ValueError(
                f"expert_fully_shard_parallel_size={sizes.efsdp} does not divide dim 1 of {tuple(shape)} in {name}"
            )
    return shapes[0][0]


def _require_dispatchable(name: str, module: nn.Module, dispatcher: Dispatcher) -> None:
    if not callable(dispatcher) and len(inspect.signature(type(module).forward).parameters) != 4:
        raise ValueError(
            f"ep_plan.dispatcher: {name} must take tokens, their experts and their weights; else give a function"
        )
    if dispatcher == "fused" and not hasattr(module, "is_transposed"):
        raise ValueError(f"ep_plan.dispatcher: fused needs Hugging Face's experts, whose weights it knows, not {name}")


def _spread(module: Any, dispatcher: Dispatcher, own_experts: int, traffic: CommConfig | None, layout: Layout) -> None:
    for name, whole in list(module.named_parameters()):
        part = distribute_tensor(whole.detach(), layout.axis("ep"), [Shard(0)], src_data_rank=None)
        module.register_parameter(name, nn.Parameter(part, whole.requires_grad))
    if hasattr(module, "num_experts"):
        module.num_experts = own_experts
    route = Route(layout.axis("ep"), layout.communicator("ep", traffic))
    module.forward = functools.partial(_on_own_experts, module, dispatcher, route)


def _on_own_experts(module: Any, dispatcher: Dispatcher, route: Route, /, *args: Any, **kwargs: Any) -> Any:
    with _reparametrize_module(module, {name: each.to_local() for name, each in module.named_parameters()}):
        if callable(dispatcher):
            return dispatcher(route.group, module, *args, **kwargs)
        compute = type(module).forward
        if kwargs:
            args = inspect.signature(compute).bind(module, *args, **kwargs).args[1:]
        if dispatcher == "eager":
            compute = inspect.unwrap(compute)  # Hugging Face's wrapper would choose a grouped matmul.
        elif dispatcher == "fused":
            from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

            compute = ALL_EXPERTS_FUNCTIONS["grouped_mm"]
        return _dispatch(compute, _OVERLAPPED_CHUNKS if dispatcher == "mc2" else 1, route, module, *args)


def _dispatch(
    compute: Callable[..., torch.Tensor],
    chunks: int,
    route: Route,
    module: nn.Module,
    tokens: torch.Tensor,
    choices: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """With several chunks of tokens, one chunk's exchanges overlap with another's matmuls."""
    ranks, own, top_k = route.mesh.size(), len(next(module.parameters())), choices.shape[-1]
    rows = tokens.reshape(-1, tokens.shape[-1]).tensor_split(chunks)
    wanted = [part.flatten() for part in choices.reshape(-1, top_k).tensor_split(chunks)]
    orders = [part.argsort(stable=True) for part in wanted]
    counts = torch.stack([part.bincount(minlength=ranks * own).view(ranks, own) for part in wanted], 1)
    incoming = wait_for(start_all_to_all(counts, route))  # Both are [ranks, chunks, experts of a rank].
    sent, received = counts.sum(2).T.tolist(), incoming.sum(2).T.tolist()

    outbound = [start_all_to_all(rows[at][orders[at] // top_k], route, sent[at], received[at]) for at in range(chunks)]
    inbound = []
    for at, started in enumerate(outbound):
        experts = torch.arange(own, device=tokens.device).repeat(ranks).repeat_interleave(incoming[:, at].flatten())
        # One blank token keeps a rank that got none in the graph, whose exchanges its peers wait for.
        arrived, experts = F.pad(wait_for(started), (0, 0, 0, 1)), F.pad(experts, (0, 1))[:, None]
        results = compute(module, arrived, experts, torch.ones_like(experts, dtype=weights.dtype))[:-1]
        inbound.append(start_all_to_all(results, route, received[at], sent[at]))
    returned = torch.cat([wait_for(started)[order.argsort()] for started, order in zip(inbound, orders, strict=True)])
    weighted = returned.view(-1, top_k, tokens.shape[-1]) * weights.reshape(-1, top_k, 1)
    return weighted.sum(1).to(tokens.dtype).view_as(tokens)
