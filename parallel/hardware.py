"""Names the hardware that ranks run on, for results and for the tuning table."""

import os

import torch

from ..kernels.plan import Resources
from ..toolchain.host.build import cpu_info
from .teams import Team, ThreadTeam


def processor_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_info("model name", "Model")


def describe_hardware(team: Team, device: torch.device, resources: Resources) -> str:
    name, threads = processor_name(device), isinstance(team, ThreadTeam)
    machines = f", on {resources.machines} machines" * (resources.machines > 1)
    if device.type == "cuda":
        return f"one {name}, ranks as streams" if threads else f"{team.size} x {name}{machines}"
    cores = len(os.sched_getaffinity(0))
    return f"CPU: {name}, {cores} cores, ranks as {'threads' if threads else 'processes'}{machines}"
