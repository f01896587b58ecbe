"""Sequence parallelism: between the tensor-parallel parts of a block, each rank keeps only its part of dim 1.

A block is an entry of a ModuleList. Its listed children work on that part. Its other children gather their input, and
scatter their output. A listed module that is in no block splits its input, and gathers its output.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate

from ...configs.comm import CommConfig
from ..communicator import Communicator
from ..integrations.dtensor_styles import local_result
from .guard.borders import Held, Trusted, across, restore_marks
from .guard.parts import Guard
from .hooks import change_input, change_output
from .parallel_dims import Layout
from .placement import SEQUENCE, distribute, moved
from .steps import Planning, parent_of
from .trial.split_activations import NEEDS_INPUTS, Pairs, most_that_pass
from .trial.split_check import Cut, SplitCheck, SplitError


def plan_sequence_parallel(
    planning: Planning, norms: list[str], check: SplitCheck, pairs: Pairs, guard: Guard | None
) -> list[str]:
    """Returns the modules whose row-wise layers must scatter their output."""
    if not norms:
        return []
    modules, traffic = planning.modules, planning.config.comm_plan.activations
    for name in norms:
        if planning.children(name) or isinstance(modules[name], nn.Embedding):
            raise ValueError(f"tp_plan.sequence_parallel: {name} is a {type(modules[name]).__name__}, not a norm")
    parents = dict.fromkeys(map(parent_of, norms))
    blocks = [name for name in parents if name and isinstance(modules[parent_of(name)], nn.ModuleList)]
    for block in blocks:
        if next(modules[block].parameters(recurse=False), None) is not None:
            raise ValueError(f"tp_plan.sequence_parallel: {block} has parameters of its own, outside its children")
    try:
        scattering = _verified_scattering(planning, norms, blocks, check, pairs)
    except SplitError as error:
        planning.no_effect("tp_plan.sequence_parallel", f"it is not shown to be right here: {error}")
        return []

    def add_moves(side: Any) -> None:
        for cut in _cuts(planning, norms, blocks, scattering):
            if cut.side is side:
                description = "splits the sequence" if cut.leaves is Held.SEQUENCE else "gathers the sequence"
                planning.add(cut.name, description, _move_at, cut, traffic, guard)

    # A norm must get its part before it makes a DTensor of it, and make a tensor of its result before that is gathered.
    add_moves(change_input)
    for name in norms:
        trusted = Trusted(name, guard, Held.SEQUENCE, Held.SEQUENCE, draws=True)
        planning.add(name, "sequence-parallel over tp", _work_on_part, trusted=trusted)
    for name in blocks if guard else ():
        planning.add(name, "", restore_marks, guard)
    add_moves(change_output)
    return scattering


def _cuts(planning: Planning, norms: list[str], blocks: list[str], scattering: Collection[str]) -> list[Cut]:
    def splits(name: str, side: Any) -> Cut:
        return Cut(name, side, Held.WHOLE, Held.SEQUENCE)

    def gathers(name: str, side: Any) -> Cut:
        return Cut(name, side, Held.SEQUENCE, Held.WHOLE)

    cuts = []
    for name in norms:
        if parent_of(name) not in blocks:
            cuts += [splits(name, change_input), gathers(name, change_output)]
    for block in blocks:
        stack, _, position = block.rpartition(".")
        if f"{stack}.{int(position) - 1}" not in blocks:
            cuts.append(splits(block, change_input))
        if f"{stack}.{int(position) + 1}" not in blocks:
            cuts.append(gathers(block, change_output))
        for child in planning.children(block):
            if child in scattering:
                cuts.append(Cut(child, change_input, Held.SEQUENCE, Held.DISTRIBUTED))
            elif child not in norms:
                cuts += [gathers(child, change_input), splits(child, change_output)]
    return cuts


def _verified_scattering(
    planning: Planning, norms: list[str], blocks: list[str], check: SplitCheck, pairs: Pairs
) -> list[str]:
    if check.problem:
        raise SplitError(f"the model cannot be tried ({check.problem}). {NEEDS_INPUTS}")
    if unused := [name for name in blocks if not check.reaches(name)]:
        raise SplitError(f"no trial run uses {unused[0]}. {NEEDS_INPUTS}")
    for name, fault in check.unsplittable_norms.items():
        raise SplitError(f"{name} {fault}")

    def verify(scattering: list[str]) -> list[str]:
        cuts = pairs.cuts(pairs.layers, scattering) + _cuts(planning, norms, blocks, scattering)
        for name, held in check.verify("", cuts).items():
            if name not in (norms if held is Held.SEQUENCE else pairs.summed):
                raise SplitError(f"{name} would get only a part of its gradient")
        return scattering

    wholly_split = [
        name
        for name, layers in pairs.layers.items()
        if parent_of(name) in blocks and check.reaches(name) and {*layers, *pairs.summed} >= {*planning.children(name)}
    ]
    return most_that_pass(wholly_split, verify)[0] or verify([])


def _work_on_part(module: nn.Module, layout: Layout) -> None:
    distribute(module, layout.axis("tp"), {}, SEQUENCE, SEQUENCE, SEQUENCE)


def _move_at(module: nn.Module, cut: Cut, traffic: CommConfig | None, guard: Guard | None, layout: Layout) -> None:
    move = functools.partial(_move, cut.leaves, layout.axis("tp"), layout.communicator("tp", traffic))
    cut.side(module, functools.partial(across, guard, cut.arrives, cut.leaves, cut.place, move) if guard else move)


def _move(target: Held, mesh: DeviceMesh, comm: Communicator | None, x: torch.Tensor) -> torch.Tensor:
    if target is Held.SEQUENCE:
        if x.shape[1] % mesh.size():
            raise ValueError(f"tp_plan.sequence_parallel: {mesh.size()} ranks cannot share {x.shape[1]} positions")
        return local_result(moved(x, Replicate(), SEQUENCE, mesh, comm))
    whole = moved(x, SEQUENCE, Replicate(), mesh, comm)
    # As a DTensor, it lets the column-wise layers' partial gradients add up, and take a single reduce-scatter.
    return whole if target is Held.DISTRIBUTED else local_result(whole)
