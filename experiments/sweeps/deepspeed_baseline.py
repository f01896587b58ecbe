"""DeepSpeed's shared-memory all-reduce, the fastest that we know of on a CPU. It is unquantized, and works in place."""

import functools
import importlib.util
import os
import secrets
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

from ...parallel.communicator import Communicator, gather_values
from ..harness.timer import Timed
from .baselines import Baseline

_BUILD = """
from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder
print(ShareMemCommBuilder().load(verbose=False).__file__)
"""
_BUILD_TIMEOUT_S = 900


def build_deepspeed() -> Path | str:
    """Its compiled extension, or the reason why it cannot run here. The first build takes a minute or two."""
    if not importlib.util.find_spec("deepspeed"):
        return 'it is not installed: pip install ".[deepspeed]"'
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return "its bf16 kernel needs AVX-512"
    # In a process of its own, so that importing DeepSpeed changes nothing in the ones that are timed.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])  # For ninja.
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _BUILD],
            env={**os.environ, "PATH": path, "DS_ACCELERATOR": "cpu"},
            capture_output=True,
            text=True,
            timeout=_BUILD_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return f"its extension did not build within {_BUILD_TIMEOUT_S} s"
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        return f"its extension did not build: {last_line or f'exit status {done.returncode}'}"
    return Path(done.stdout.splitlines()[-1])


def deepspeed_baseline(comm: Communicator, x: torch.Tensor, extension: Path | str) -> Baseline | str:
    """`extension` is from `build_deepspeed`. The ranks must be processes on one node."""
    if isinstance(extension, str):
        return extension
    _connect(comm, extension)
    buffer, all_reduce = torch.empty_like(x), torch.ops.deepspeed.inference_all_reduce_.default
    return Baseline(Timed(lambda: all_reduce(buffer), lambda: buffer.copy_(x)), buffer)


@functools.cache
def _connect(comm: Communicator, extension: Path) -> None:
    spec = importlib.util.spec_from_file_location(extension.stem, extension)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # It opens no socket. The address and the port only name its files, which it never removes.
    name = gather_values(comm, f"thinreduce{secrets.token_hex(8)}")[0]
    try:
        with mock.patch.dict(os.environ, LOCAL_SIZE=str(comm.world_size), MASTER_ADDR=name, MASTER_PORT="0"):
            module.initialize(comm.world_size, comm.rank)
        gather_values(comm, None)
    finally:
        for file in Path("/dev/shm").glob(f"deepspeed_*_{name}_*"):
            file.unlink(missing_ok=True)
