"""Names the hardware and software behind a figure."""

import datetime
import os
import re
from importlib.metadata import version
from typing import Any

import torch
import triton

from ..configs.results import Row, make_row
from ..parallel.communicator import Communicator
from ..parallel.teams import ThreadTeam
from ..toolchain.host.build import compiler_version, cpu_info


def measured_row(comm: Communicator, experiment: str, **cells: Any) -> Row:
    return make_row(
        experiment=experiment,
        status="ok",
        ranks=comm.world_size,
        device=comm.device.type,
        hardware=describe_hardware(comm),
        versions=describe_versions(comm.device),
        date=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        source="measured",
        **cells,
    )


def describe_hardware(comm: Communicator) -> str:
    threads = isinstance(comm._team, ThreadTeam)
    if comm.device.type == "cuda":
        gpu = torch.cuda.get_device_name(comm.device)
        return f"one {gpu}, ranks as streams" if threads else f"{comm.world_size} x {gpu}"
    cores = len(os.sched_getaffinity(0))
    return f"CPU: {cpu_info('model name', 'Model')}, {cores} cores, ranks as {'threads' if threads else 'processes'}"


def describe_versions(device: torch.device) -> str:
    compiler = f"CUDA {torch.version.cuda}" if device.type == "cuda" else re.sub(r" \(.*?\)", "", compiler_version())
    return f"thinreduce {version('thinreduce')}, torch {torch.__version__}, triton {triton.__version__}, {compiler}"
