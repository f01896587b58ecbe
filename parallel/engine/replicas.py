"""Makes the ranks that hold copies of something agree on it: weights, and random numbers."""

import functools
import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ..transport.streams import is_capturing
from .parallel_dims import Layout
from .randomness import generators_for


def copy_weights_from_first_rank(model: nn.Module, device: torch.device) -> None:
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not tensor.is_meta:
            _broadcast(tensor, dist.group.WORLD, device)


def copy_weights_at_first_call(model: nn.Module, layout: Layout) -> None:
    """For a model on the meta device, which each rank will initialize by itself."""
    model.register_forward_pre_hook(_CopyOnce(layout), prepend=True)  # Before FSDP gathers them.


class _CopyOnce:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._is_done = layout, False

    def __call__(self, model: nn.Module, _: Any) -> None:
        if self._is_done:
            return
        layout, self._is_done = self._layout, True
        for parameter in model.parameters():
            mesh, local, split = layout.mesh, parameter.detach(), set()
            if isinstance(local, DTensor):
                names = local.device_mesh.mesh_dim_names or ()
                split = {name for name, each in zip(names, local.placements, strict=True) if not each.is_replicate()}
                mesh, local = layout.expert_mesh if "efsdp" in names and layout.expert_mesh else mesh, local.to_local()
            for name in mesh.mesh_dim_names or ():
                if name not in split:
                    _broadcast(local, layout.group(name), layout.device)


def share_random_state(layout: Layout) -> None:
    """Ranks that take the same batch hold copies of some activations, so they must drop out, and sample, alike."""
    generators = generators_for(layout.device)
    states = [each.get_state() for each in generators]
    joined = torch.cat(states)
    for axis in ("tp", "cp"):
        if getattr(layout.sizes, axis) > 1:
            _broadcast(joined, layout.group(axis), layout.device)
    for generator, state in zip(generators, joined.split(list(map(len, states))), strict=True):
        generator.set_state(state.clone())


def keep_random_state_shared(model: nn.Module, layout: Layout) -> None:
    """Between calls, a program may seed each rank anew, or draw numbers on one rank only."""
    if layout.sizes.tp * layout.sizes.cp > 1:
        model.register_forward_pre_hook(functools.partial(_share_if_training, layout), prepend=True)


@torch.compiler.disable(reason="thinreduce shares the random state, unless parallelize has guard=False")
def _share_if_training(layout: Layout, model: nn.Module, _: Any) -> None:
    if any(each.training for each in model.modules()) and not is_capturing(layout.device):
        share_random_state(layout)


@torch.no_grad()
def _broadcast(tensor: torch.Tensor, group: Any, device: torch.device) -> None:
    if group.size() > 1 and tensor.numel():
        values = tensor.detach().to(device).contiguous()
        dist.broadcast(values.view(-1).view(torch.uint8), group=group, group_src=0)
        tensor.copy_(values)
