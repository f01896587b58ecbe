"""`thinreduce doctor`: what this node has, and whether an all-reduce works on it."""

import argparse
import os
import platform
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import triton

from ...configs.comm import CODEC_NAMES, CommConfig
from ...parallel.communicator import Communicator
from ...parallel.run_ranks import run_ranks
from ...parallel.transport.topology import gpu_islands
from ...toolchain.errors import ToolchainError
from ...toolchain.host.build import compiler_version, cpu_info, find_compiler
from ..harness.checked_calls import CheckedCalls
from ..harness.processes import on_processes
from ..harness.provenance import package_version

Findings = list[tuple[str, Callable[[], str]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run() -> int:
    gpus, findings = torch.cuda.device_count(), node_findings()
    findings.append(("2 CPU processes", lambda: "".join(on_processes(self_test, 2, "cpu"))))
    if gpus:
        findings.append(("2 streams of a GPU", lambda: "".join(run_ranks(lambda c: list(self_test(c)), 2, "cuda")[0])))
    if gpus > 1:
        findings.append((f"{gpus} GPU processes", lambda: "".join(on_processes(self_test, gpus, "cuda"))))
    return 0 if print_findings(findings) else 1


def node_findings() -> Findings:
    """Those that run no kernel."""
    return [
        ("versions", _versions),
        ("C compiler", lambda: f"{find_compiler()[0]}, {compiler_version()}"),
        ("CPU", lambda: f"{cpu_info('model name', 'Model')}, {len(os.sched_getaffinity(0))} cores"),
        ("GPUs", _gpus),
        ("peer access", _peer_access),
        ("islands", _islands),
    ]


def print_findings(findings: Findings) -> bool:
    """Returns whether there was no problem."""
    healthy = True
    for topic, find in findings:
        try:
            finding = find()
        except Exception as error:  # Whatever goes wrong is the finding.
            finding, healthy = f"PROBLEM: {error}", False
        print(f"{topic:<19}" + finding.replace("\n", "\n" + " " * 19), flush=True)
        if topic == "C compiler" and not healthy:
            break  # Nothing can run.
    return healthy


def self_test(comm: Communicator) -> Iterator[str]:
    inputs = torch.randn(comm.world_size, 300_001, generator=torch.Generator().manual_seed(0)).bfloat16()
    x, codecs = inputs[comm.rank].to(comm.device), CODEC_NAMES[:2]
    for codec in codecs:
        CheckedCalls(comm).run("all_reduce", list(inputs), CommConfig(codec), x=x)
    yield f"transport {comm.explain(x).config.transport}; {' and '.join(codecs)} equal the reference bit for bit"


def _versions() -> str:
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return f"thinreduce {package_version()}, torch {torch.__version__}, triton {triton.__version__}, {system}"


def _gpus() -> str:
    if not torch.cuda.is_available():
        cause = "no CUDA device is visible" if torch.version.cuda else "this PyTorch is a CPU build"
        return f"none ({cause}), so kernels run natively on the CPU"
    if torch.version.hip:
        raise ToolchainError("Only NVIDIA GPUs are supported: pass device='cpu' on this node.")
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        raise ToolchainError(
            "Triton needs Python's headers to launch on a GPU: install them (`apt install python3-dev`)."
        )
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    if old := [gpu.name for gpu in gpus if gpu.major < 8]:
        raise ToolchainError(f"The {old[0]} is older than sm_80: hide it with CUDA_VISIBLE_DEVICES, or use the CPU.")
    return "\n".join(
        f"{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, {gpu.total_memory >> 30} GiB"
        for index, gpu in enumerate(gpus)
    )


def _peer_access() -> str:
    gpus = range(torch.cuda.device_count())
    missing = [f"{a}-{b}" for a in gpus for b in gpus if a < b and not torch.cuda.can_device_access_peer(a, b)]
    if len(gpus) < 2:
        return "does not apply"
    return f"missing between {', '.join(missing)}" if missing else "between all GPUs"


def _islands() -> str:
    if islands := gpu_islands():
        return "; ".join(f"NUMA node {node}: GPUs {', '.join(map(str, gpus))}" for node, gpus in islands.items())
    return f"{max(1, len(list(Path('/sys/devices/system/node').glob('node[0-9]*'))))} NUMA node(s)"
