"""`thinreduce.parallelize`."""

import hashlib
import itertools
import os
import warnings
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ...configs.engine import ParallelEngineConfig
from ..errors import CallMismatchError
from ..teams import ProcessTeam
from ..topology import resolve_device
from .compute import plan_mxfp8, plan_recomputation
from .context import plan_context_parallel
from .data import plan_data_parallel
from .experts import plan_experts
from .layout import Layout, fit_sizes
from .replicas import copy_weights_at_first_call, copy_weights_from_first_rank, share_random_state
from .state import STATE_ATTRIBUTE, ParallelState
from .steps import Planning
from .tensor import plan_tensor_parallel

_Model = TypeVar("_Model", bound=nn.Module)


def parallelize(
    model: _Model, config: ParallelEngineConfig, *, device: torch.device | str | None = None, verbose: bool = False
) -> _Model:
    """Spreads `model` over the default process group, in place, and returns it. Make the optimizer afterwards.

    It is collective, and all ranks get rank 0's weights. A config that cannot work is refused before anything changes.
    `device` is by default the GPU that was set, or else that of LOCAL_RANK, or the CPU if there is none. With
    `verbose`, rank 0 prints `parallel_state(model)`.
    """
    world = ProcessTeam(None)
    try:
        planning = plan_model(model, config, world.size, device)
    except Exception as error:
        world.gather({"refusal": str(error)}, world.default_timeout_s)
        raise
    _require_agreement(world, planning)
    for warning in planning.warnings:
        warnings.warn(warning, stacklevel=2)

    if planning.device.type == "cuda":
        torch.cuda.set_device(planning.device)  # The meshes and FSDP take the current one.
    layout = Layout(planning.sizes, planning.device)
    is_meta = any(each.is_meta for each in model.parameters())
    copy_weights_from_first_rank(model, planning.device)
    share_random_state(layout)
    for step in planning.steps:
        step.apply(layout)
    # Sharding has placed its own tensors, so the device never holds the whole model.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not (tensor.is_meta or isinstance(tensor, DTensor)):
            tensor.data = tensor.data.to(planning.device)
    if is_meta:
        copy_weights_at_first_call(model, layout)
    state = ParallelState(model, layout, planning.steps)
    setattr(model, STATE_ATTRIBUTE, state)
    if verbose and world.rank == 0:
        print(state)
    return model


def plan_model(
    model: nn.Module, config: ParallelEngineConfig, world_size: int, device: torch.device | str | None
) -> Planning:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(config, ParallelEngineConfig):
        raise TypeError(f"config must be a ParallelEngineConfig, not {type(config).__name__}")
    if hasattr(model, STATE_ATTRIBUTE) or any(isinstance(each, DTensor) for each in model.parameters()):
        raise ValueError("this model is already parallelized")
    config = replace(config)  # Checks what was assigned since it was made.
    place = resolve_device(device, _own_device())
    planning = Planning(dict(model.named_modules()), config, fit_sizes(config, world_size), place)
    plan_tensor_parallel(planning)
    experts = plan_experts(planning)
    plan_context_parallel(planning)
    plan_mxfp8(planning)
    plan_recomputation(planning)
    plan_data_parallel(planning, experts)
    return planning


def _own_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    return f"cuda:{torch.cuda.current_device() or int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"


def _require_agreement(world: ProcessTeam, planning: Planning) -> None:
    """Ranks that plan differently would wait for each other in vain."""
    tensors = [(name, each.shape, each.dtype, each.is_meta) for name, each in planning.modules[""].named_parameters()]
    steps = [(step.name, step.description) for step in planning.steps]
    digest = hashlib.sha256(repr((planning.sizes, tensors, steps)).encode()).hexdigest()
    reports = world.gather({"plan": digest}, world.default_timeout_s)
    for rank, report in enumerate(reports):
        if "refusal" in report:
            raise CallMismatchError(f"rank {rank} refused its config: {report['refusal']}")
    for rank, report in enumerate(reports):
        if report != reports[0]:
            raise CallMismatchError(f"ranks 0 and {rank} have different models or configs")
