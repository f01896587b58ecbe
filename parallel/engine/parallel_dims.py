"""How the ranks are laid out: the sizes, and the meshes and communicators made from them."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ...configs.comm import CommConfig, overlapped
from ...configs.engine.config import ParallelEngineConfig
from ...configs.engine.plans import CommPlanConfig
from ...configs.formats.config_files import errors_in
from ..communicator import Communicator, end_process_on_failure

# For each field of `comm_plan`, the axes on which it travels, and its main collective.
_TRAFFIC = {
    "activations": (("tp",), "all_reduce"),
    "gradients": (("fsdp", "dp", "efsdp", "edp"), "all_reduce"),
    "parameters": (("fsdp", "efsdp"), "all_gather"),
    "experts": (("ep",), "all_to_all"),
    "context": (("cp",), "all_to_all"),
}


@dataclass(frozen=True)
class Sizes:
    dp: int
    fsdp: int
    tp: int
    cp: int
    edp: int
    efsdp: int
    ep: int

    @property
    def has_expert_mesh(self) -> bool:
        return self.ep * self.efsdp > 1

    def __str__(self) -> str:
        experts = f"; experts on edp {self.edp} x efsdp {self.efsdp} x ep {self.ep}" * self.has_expert_mesh
        return f"dp {self.dp} x fsdp {self.fsdp} x tp {self.tp}" + f", with cp {self.cp}" * (self.cp > 1) + experts


def fit_sizes(config: ParallelEngineConfig, world_size: int) -> Sizes:
    def replicas(outer: str, *inner: str) -> int:
        given, (first, second) = getattr(config, outer), (getattr(config, name) for name in inner)
        if world_size % (first * second) or given not in (1, world_size // (first * second)):
            named = " x ".join(f"{name}={getattr(config, name)}" for name in ([outer] * (given > 1) + list(inner)))
            raise ValueError(f"{named} does not fit a world of {world_size} ranks")
        return world_size // (first * second)

    dp = replicas("data_parallel_size", "fully_shard_parallel_size", "tensor_parallel_size")
    edp = replicas("expert_data_parallel_size", "expert_fully_shard_parallel_size", "expert_parallel_size")
    fsdp, tp, cp = config.fully_shard_parallel_size, config.tensor_parallel_size, config.context_parallel_size
    if dp * fsdp % cp:
        raise ValueError(f"context_parallel_size={cp} does not divide the {dp * fsdp} data and FSDP ranks")
    return Sizes(dp, fsdp, tp, cp, edp, config.expert_fully_shard_parallel_size, config.expert_parallel_size)


class Layout:
    """Making one is collective, and so is the first use of each communicator."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        def mesh(**dims: int) -> DeviceMesh:
            return init_device_mesh(device.type, tuple(dims.values()), mesh_dim_names=tuple(dims))

        self.sizes, self.device = sizes, device
        self.mesh = mesh(dp=sizes.dp, fsdp=sizes.fsdp, tp=sizes.tp)
        self.expert_mesh = mesh(edp=sizes.edp, efsdp=sizes.efsdp, ep=sizes.ep) if sizes.has_expert_mesh else None
        context = mesh(batch=sizes.dp * sizes.fsdp // sizes.cp, cp=sizes.cp, tp=sizes.tp) if sizes.cp > 1 else None
        self._meshes = {
            name: each for each in (context, self.expert_mesh, self.mesh) if each for name in each.mesh_dim_names or ()
        }
        self.communicators: dict[tuple[str, CommConfig], Communicator] = {}

    def axis(self, name: str) -> DeviceMesh:
        return self._meshes[name][name]

    def group(self, name: str) -> dist.ProcessGroup:
        return self._meshes[name].get_group(name)

    def connect(self, plan: CommPlanConfig) -> None:
        """Makes the plan's communicators now, so that a config they cannot run raises before the model is changed."""
        sample = torch.empty(dist.get_world_size(), dtype=torch.float32, device=self.device)
        for field, (axes, collective) in _TRAFFIC.items():
            for axis in filter(self._meshes.__contains__, axes):
                with errors_in(f"comm_plan.{field}"):
                    if comm := self.communicator(axis, getattr(plan, field)):
                        comm.explain(sample, collective=collective)

    def communicator(self, name: str, config: CommConfig | None) -> Communicator | None:
        """None where nothing is to be quantized."""
        if config is None or self.group(name).size() == 1:
            return None
        if (name, config) not in self.communicators:
            self.communicators[name, config] = comm = Communicator(self.group(name), self.device, overlapped(config))
            end_process_on_failure(comm)
        return self.communicators[name, config]
