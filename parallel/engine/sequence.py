"""Sequence parallelism: between the tensor-parallel parts of a block, each rank keeps only its part of dim 1.

A block is an entry of a ModuleList. Its listed children work on that part. Its other children gather their input, and
scatter their output. A listed module that is in no block splits its input, and gathers its output.
"""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

from ...configs.comm import CommConfig
from ..communicator import Communicator
from ..styles import redistribute
from .layout import Layout
from .steps import Planning, Step, change_input, change_output, parent_of

SEQUENCE = Shard(1)


def plan_sequence_parallel(planning: Planning, norms: list[str], wholly_split: list[str]) -> list[str]:
    """Returns those of the `wholly_split` modules whose row-wise layers must scatter their output."""
    modules, traffic, scattering = planning.modules, planning.config.comm_plan.activations, []

    def add(name: str, description: str, apply: Any, *settings: Any) -> None:
        planning.steps.append(Step(name, description, functools.partial(apply, modules[name], *settings)))

    parents = dict.fromkeys(map(parent_of, norms))
    blocks = [name for name in parents if name and isinstance(modules[parent_of(name)], nn.ModuleList)]
    for name in norms:
        if planning.children(name) or isinstance(modules[name], nn.Embedding):
            raise ValueError(f"tp_plan.sequence_parallel: {name} is a {type(modules[name]).__name__}, not a norm")
        if parent_of(name) not in blocks:
            add(name, "splits the sequence", _split, change_input, traffic)
        add(name, "sequence-parallel over tp", _work_on_part)
        if parent_of(name) not in blocks:
            add(name, "gathers the sequence", _gather, change_output, traffic)
    for block in blocks:
        if next(modules[block].parameters(recurse=False), None) is not None:
            raise ValueError(f"tp_plan.sequence_parallel: {block} has parameters of its own, outside its children")
        stack, _, position = block.rpartition(".")
        if f"{stack}.{int(position) - 1}" not in blocks:
            add(block, "splits the sequence", _split, change_input, traffic)
        if f"{stack}.{int(position) + 1}" not in blocks:
            add(block, "gathers the sequence", _gather, change_output, traffic)
        for child in planning.children(block):
            if child in wholly_split:
                add(child, "gathers the sequence", _gather_for_columns, traffic)
                scattering.append(child)
            elif child not in norms:
                add(child, "gathers the sequence", _gather, change_input, traffic)
                add(child, "splits the sequence", _split, change_output, traffic)
    return scattering


def moved(x: torch.Tensor, source: Placement, target: Placement, mesh: DeviceMesh, comm: Communicator | None) -> Any:
    """This rank's `x` of a tensor that is placed as `source`, as a DTensor that is placed as `target`."""
    return _Move.apply(x, source, target, mesh, comm)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, source: Placement, target: Placement, mesh: DeviceMesh, comm: Any
    ) -> DTensor:
        ctx.source, ctx.comm = source, comm
        return redistribute(DTensor.from_local(x.detach(), mesh, [source], run_check=False), target, comm)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[torch.Tensor | None, ...]:
        return redistribute(grad, ctx.source, ctx.comm).to_local(), None, None, None, None


def _work_on_part(module: nn.Module, layout: Layout) -> None:
    parallelize_module(module, layout.axis("tp"), SequenceParallel(use_local_output=True), src_data_rank=None)


def _split(module: nn.Module, change: Any, traffic: CommConfig | None, layout: Layout) -> None:
    mesh, comm = layout.axis("tp"), layout.communicator("tp", traffic)

    def split(x: torch.Tensor) -> torch.Tensor:
        if x.shape[1] % mesh.size():
            raise ValueError(f"tp_plan.sequence_parallel: {mesh.size()} ranks cannot share {x.shape[1]} positions")
        return moved(x, Replicate(), SEQUENCE, mesh, comm).to_local()

    change(module, split)


def _gather(module: nn.Module, change: Any, traffic: CommConfig | None, layout: Layout) -> None:
    mesh, comm = layout.axis("tp"), layout.communicator("tp", traffic)
    change(module, lambda x: moved(x, SEQUENCE, Replicate(), mesh, comm).to_local())


def _gather_for_columns(module: nn.Module, traffic: CommConfig | None, layout: Layout) -> None:
    """The input stays a DTensor, so its layers' partial gradients add up, and take a single reduce-scatter."""
    mesh, comm = layout.axis("tp"), layout.communicator("tp", traffic)
    change_input(module, lambda x: moved(x, SEQUENCE, Replicate(), mesh, comm))
