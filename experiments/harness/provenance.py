"""Names the hardware and software behind a figure."""

import datetime
import functools
import re
import tomllib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import triton

from ...configs.formats.results import Row, make_row
from ...parallel.communicator import Communicator, dispatcher_of
from ...parallel.transport.topology import describe_hardware
from ...toolchain.host.build import compiler_version


def measured_row(comm: Communicator, experiment: str, **cells: Any) -> Row:
    hardware = describe_hardware(dispatcher_of(comm).rendezvous, comm.device, dispatcher_of(comm).resources)
    return row_measured_on(comm.device, experiment, ranks=comm.world_size, hardware=hardware, **cells)


def row_measured_on(device: torch.device, experiment: str, **cells: Any) -> Row:
    date = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    origin = {"source": "measured", "device": device.type, "versions": describe_versions(device), "date": date}
    return make_row(experiment=experiment, status="ok", **origin, **cells)


@functools.cache
def package_version() -> str:
    """A checkout need not be installed, and then has no metadata."""
    project = Path(__file__).parents[2] / "pyproject.toml"
    return tomllib.loads(project.read_text())["project"]["version"] if project.exists() else version("thinreduce")


def describe_versions(device: torch.device) -> str:
    compiler = f"CUDA {torch.version.cuda}" if device.type == "cuda" else re.sub(r" \(.*?\)", "", compiler_version())
    return f"thinreduce {package_version()}, torch {torch.__version__}, triton {triton.__version__}, {compiler}"
