"""`thinreduce.parallelize`."""

import functools
import hashlib
import itertools
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ...configs.engine.config import ParallelEngineConfig
from ..errors import CallMismatchError
from ..transport.rendezvous import ProcessRendezvous, all_or_none
from ..transport.topology import resolve_device
from .compute import plan_mxfp8, plan_recomputation
from .context_parallel import plan_context_parallel
from .copying import prepare_for_copies
from .data_parallel import plan_data_parallel
from .expert_parallel import plan_experts
from .parallel_dims import Layout, fit_sizes
from .replicas import (
    copy_weights_at_first_call,
    copy_weights_from_first_rank,
    keep_random_state_shared,
    share_random_state,
)
from .saving import gather_when_saved
from .state import STATE_ATTRIBUTE, ParallelState
from .steps import Planning
from .tensor_parallel import plan_tensor_parallel

_Model = TypeVar("_Model", bound=nn.Module)


def parallelize(
    model: _Model,
    config: ParallelEngineConfig,
    *,
    device: torch.device | str | None = None,
    verbose: bool = False,
    example_inputs: Any = None,
    guard: bool = True,
) -> _Model:
    """Spreads `model` over the default process group, in place, and returns it. Make the optimizer afterwards.

    It is collective, and all ranks get rank 0's weights. A config that cannot work is refused before anything changes.
    `device` is by default the GPU that was set, or else that of LOCAL_RANK, or the CPU if there is none. With
    `verbose`, rank 0 prints `parallel_state(model)`.

    Tensor parallelism keeps activations split only where a trial run shows that this is right. If the model takes
    more than tokens or features, give small `example_inputs`: its argument, a tuple of them, or a mapping of keywords.

    At every call, a guard raises if code mixes split activations, and gives dropout on them independent masks.
    `guard=False` does neither, which lets `torch.compile` take that code, and lets your own kernels take them.
    """
    world = ProcessRendezvous(None)
    planning = _plan_alike(world, lambda: plan_model(model, config, world.size, device, example_inputs, guard))
    for warning in planning.warnings:
        warnings.warn(warning, stacklevel=2)

    if planning.device.type == "cuda":
        torch.cuda.set_device(planning.device)  # The meshes and FSDP take the current one.
    layout = Layout(planning.sizes, planning.device)
    layout.connect(planning.config.comm_plan)
    is_meta = any(each.is_meta for each in model.parameters())
    copy_weights_from_first_rank(model, planning.device)
    share_random_state(layout)
    if guard:
        keep_random_state_shared(model, layout)
    for step in planning.steps:
        step.apply(layout)
    # Sharding has placed its own tensors, so the device never holds the whole model.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not (tensor.is_meta or isinstance(tensor, DTensor)):
            tensor.data = tensor.data.to(planning.device)
    if is_meta:
        copy_weights_at_first_call(model, layout)
    prepare_for_copies(model)
    gather_when_saved(model, planning.device)
    state = ParallelState(model, layout, planning.steps)
    setattr(model, STATE_ATTRIBUTE, state)
    if verbose and world.rank == 0:
        print(state)
    return model


def plan_model(
    model: nn.Module,
    config: ParallelEngineConfig,
    world_size: int,
    device: torch.device | str | None,
    example_inputs: Any = None,
    guard: bool = True,
) -> Planning:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(config, ParallelEngineConfig):
        raise TypeError(f"config must be a ParallelEngineConfig, not {type(config).__name__}")
    if not isinstance(guard, bool):
        raise TypeError(f"guard must be True or False, not {guard!r}")
    if hasattr(model, STATE_ATTRIBUTE) or any(isinstance(each, DTensor) for each in model.parameters()):
        raise ValueError("this model is already parallelized")
    config = replace(config)  # Checks what was assigned since it was made.
    place = resolve_device(device, _own_device())
    modules = dict(model.named_modules())
    planning = Planning(modules, config, fit_sizes(config, world_size), place, example_inputs, guard)
    plan_tensor_parallel(planning)
    experts = plan_experts(planning)
    plan_context_parallel(planning)
    plan_mxfp8(planning)
    plan_recomputation(planning)
    plan_data_parallel(planning, experts)
    _require_quantizable(planning)
    return planning


def _require_quantizable(planning: Planning) -> None:
    plan, unused = planning.config.fsdp_plan, " ".join(planning.warnings)
    is_double = {each.dtype for each in planning.modules[""].parameters()} == {torch.float64}
    for field in ("activations", "gradients", "experts", "context"):
        dtype = (plan.reduce_dtype if field == "gradients" else None) or plan.param_dtype
        is_used = getattr(planning.config.comm_plan, field) and f"comm_plan.{field}" not in unused
        if is_used and (dtype == "fp64" or (is_double and dtype is None)):
            raise ValueError(f"comm_plan.{field} cannot quantize float64, which this model would send")


def _own_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    return f"cuda:{torch.cuda.current_device() or int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"


def _plan_alike(world: ProcessRendezvous, plan: Callable[[], Planning]) -> Planning:
    """Ranks that plan differently would wait for each other in vain."""
    plan_once = functools.cache(plan)

    def digest() -> str:
        planning = plan_once()
        parameters = planning.modules[""].named_parameters()
        tensors = [(name, each.shape, each.dtype, each.is_meta) for name, each in parameters]
        steps = [(step.name, step.description) for step in planning.steps]
        return hashlib.sha256(repr((planning.sizes, planning.is_guarded, tensors, steps)).encode()).hexdigest()

    digests = all_or_none(world, digest, world.default_timeout_s, "refused its config")
    for rank, other in enumerate(digests):
        if other != digests[0]:
            raise CallMismatchError(f"ranks 0 and {rank} have different models or configs")
    return plan_once()
