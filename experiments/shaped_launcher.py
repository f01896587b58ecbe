"""An unchanged DDP script on a slow link, through the launcher vs. on plain Gloo.

    sudo .venv/bin/python experiments/shaped_launcher.py [--rate 1gbit]

Like shaped_link.py, it needs root and iproute2.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from thinreduce.configs.meanings import DEFAULT_CODECS, GRADIENTS
from thinreduce.experiments.harness.processes import run_program
from thinreduce.experiments.harness.script import Script
from thinreduce.experiments.shaped_link import shaped_pair
from thinreduce.parallel.transport.topology import processor_name

_SCRIPT = Path(__file__).parent.parent / "examples" / "launcher" / "train_ddp.py"
_TIMEOUT_S = 600


def step_ms(launcher_flags: Sequence[str] | None, rate: str, steps: int) -> float:
    """The median that the script itself prints."""
    with shaped_pair(rate) as ends:
        prefixes = [[*end, "env", "OMP_NUM_THREADS=1", "CUDA_VISIBLE_DEVICES="] for end in ends]
        output = run_program([str(_SCRIPT), str(steps)], 2, launcher_flags, prefixes, "10.0.0.1", _TIMEOUT_S)
    return float(re.findall(r"median step (\S+) ms", output)[0])


def compare(rate: str, iterations: int, codec: str) -> None:
    baseline = step_ms(None, rate, iterations)
    print(f"Measured on {processor_name(torch.device('cpu'))}, {rate} link shaped by tc")
    print(f"{'gloo':<16}{baseline:6.1f} ms per step")
    for name in codec.split(","):
        # Both ends are on one node, where the default transport would go around the link through shared memory.
        step = step_ms(["--codec", name, "--transport", "process_group"], rate, iterations)
        print(f"{name:<16}{step:6.1f} ms per step  {baseline / step:.2f}x")


if __name__ == "__main__":
    script = Script(__doc__, iterations=20)
    script.add_argument("--rate", default="1gbit", help="in tc's units")
    script.add_argument("--codec", default=DEFAULT_CODECS[GRADIENTS])
    script.run(compare)
