"""Names the hardware and software behind a figure."""

import datetime
import re
from importlib.metadata import version
from typing import Any

import torch
import triton

from ..configs.results import Row, make_row
from ..parallel.communicator import Communicator
from ..parallel.hardware import describe_hardware
from ..toolchain.host.build import compiler_version


def measured_row(comm: Communicator, experiment: str, **cells: Any) -> Row:
    return make_row(
        experiment=experiment,
        status="ok",
        ranks=comm.world_size,
        device=comm.device.type,
        hardware=describe_hardware(comm._team, comm.device, comm._resources),
        versions=describe_versions(comm.device),
        date=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        source="measured",
        **cells,
    )


def describe_versions(device: torch.device) -> str:
    compiler = f"CUDA {torch.version.cuda}" if device.type == "cuda" else re.sub(r" \(.*?\)", "", compiler_version())
    return f"thinreduce {version('thinreduce')}, torch {torch.__version__}, triton {triton.__version__}, {compiler}"
