"""Two steps of `gpu_report.py`: describes the environment or, with --input, checks all-reduces of those tensors."""

import contextlib
import subprocess
import sys
from typing import Any

import torch

from ...configs.comm import CommConfig
from ...configs.formats.saved_tensors import load_inputs
from ...parallel.communicator import Communicator
from ...parallel.run_ranks import run_ranks
from ...parallel.transport.topology import processor_name
from ..cli.doctor import node_findings, print_findings
from .checked_calls import CheckedCalls
from .script import Script
from .tolerance import WrongResultError, exact_sum

_CODECS = ("fp8_e4m3", "int8")
_TOOLS = (
    "git describe --always --dirty",
    "nvidia-smi --format=csv --query-gpu=name,driver_version,compute_mode,mig.mode.current,clocks.max.sm,memory.used",
    "nvidia-smi topo -m",
)


def describe_environment(device: str) -> None:
    """Only a missing GPU is fatal. After any other problem, some steps may still work."""
    print_findings(node_findings())
    for tool in _TOOLS:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            output = subprocess.run(tool.split(), capture_output=True, text=True, timeout=10, check=True).stdout
            print(f"$ {tool}\n{output.rstrip()}")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU, so there is nothing to report. `--device cpu` rehearses the report.")


def check_input(files: list[str], device: str) -> bool:
    """Whether every rank gets the bits of the reference, which is computed on the CPU."""
    inputs, name = load_inputs(files)
    if len(inputs) < 2:
        raise ValueError(f"{name} holds one rank's tensor, and a single rank quantizes nothing")
    placed, exact = [x.to(device) for x in inputs], exact_sum(inputs, "sum")
    hardware = f"{device} ({processor_name(placed[0].device)})"
    print(f"{name}: {len(inputs)} ranks of {len(inputs[0])} {inputs[0].dtype} elements, on {hardware}")

    def verdict(comm: Communicator) -> Any:
        try:
            return CheckedCalls(comm).run("all_reduce", inputs, x=placed[comm.rank])
        except WrongResultError as error:
            return error

    all_equal = True
    for codec in _CODECS:
        results = run_ranks(verdict, len(inputs), device, CommConfig(codec))
        if wrong := [f"{codec}: WRONG: {each}" for each in results if isinstance(each, WrongResultError)]:
            print(*wrong, sep="\n")
            all_equal = False
        else:
            error = (exact - results[0]).norm() / exact.norm()
            print(f"{codec}: every rank equals the reference bit for bit; relative error {error:.3%}")
    return all_equal


def run(device: str, input: list[str] | None) -> int:
    if input:
        return 0 if check_input(input, device) else 1
    describe_environment(device)
    return 0


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_argument("--device", choices=("cuda", "cpu"), required=True)
    script.add_argument("--input", nargs="+", metavar="FILE")
    script.run(run)
