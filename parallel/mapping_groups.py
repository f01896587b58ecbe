"""The process groups, meshes and communicators of a mapping's axes."""

import threading
import weakref
from dataclasses import replace
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..configs.checks import require_choice
from ..configs.comm import CommConfig, config_or_default
from ..configs.mapping.rank_axis import RankAxis
from .errors import CallMismatchError
from .transport.rendezvous import ProcessRendezvous, all_or_none
from .transport.topology import equal_runs

# PyTorch keeps a group alive until it is destroyed, and the cache must not hold its sockets open after that.
_groups: weakref.WeakValueDictionary[RankAxis, dist.ProcessGroup] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def process_group_of(axis: RankAxis, rank: int) -> dist.ProcessGroup:
    """This process's group. Axes with the same groups share one, whichever mapping they belong to."""
    if not dist.is_initialized():
        raise RuntimeError("torch.distributed is not initialized: call init_process_group first")
    if axis.size == 1:
        axis = axis._replace(stride=1)
    refusal = None
    if (rank, axis.world_size) != (dist.get_rank(), dist.get_world_size()):
        refusal = (
            f"the mapping is for rank {rank} of {axis.world_size}, "
            f"but this process is rank {dist.get_rank()} of {dist.get_world_size()}"
        )
    with _lock:
        group = _groups.get(axis)
        if group is None or _is_destroyed(group):
            _agree(axis, refusal)
            group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in axis.groups()])
            _groups[axis] = group
    if refusal:
        raise ValueError(refusal)
    return cast(dist.ProcessGroup, group)


def device_mesh_of(axes: dict[str, RankAxis], rank: int, device_type: str | None) -> DeviceMesh:
    """`axes` are all the digits of the rank, outermost first."""
    if device_type is None:
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
    require_choice("device_type", device_type, ("cpu", "cuda"))
    groups = [process_group_of(axis, rank) for axis in axes.values()]
    ranks = torch.arange(dist.get_world_size(), device="cpu").view([axis.size for axis in axes.values()])
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=tuple(axes))


def with_islands(config: CommConfig | None, group: range, ranks_per_numa: int | None) -> CommConfig:
    """A communicator counts only its own ranks: a group of every second rank has islands of half the size."""
    config = config_or_default(config)
    if ranks_per_numa is None or config.ranks_per_numa is not None:
        return config
    return replace(config, ranks_per_numa=equal_runs([rank // ranks_per_numa for rank in group]))


def _is_destroyed(group: dist.ProcessGroup) -> bool:
    try:
        dist.get_backend(group)
    except ValueError:
        return True
    return False


def _agree(axis: RankAxis, refusal: str | None) -> None:
    """Ranks that make different groups would wait for each other in vain, so all of them raise instead."""

    def report() -> str:
        if refusal:
            raise ValueError(refusal)
        return f"{axis.size} ranks, {axis.stride} apart"

    world = ProcessRendezvous(None)
    reports = all_or_none(world, report, world.default_timeout_s, "refused its mapping")
    for rank, groups in enumerate(reports):
        if groups != reports[0]:
            raise CallMismatchError(f"rank 0 asked for groups of {reports[0]}, and rank {rank} of {groups}")
