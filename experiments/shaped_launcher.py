"""An unchanged DDP script on a slow link, through the launcher vs. on plain Gloo.

    sudo .venv/bin/python experiments/shaped_launcher.py [--rate 1gbit]

Like shaped_link.py, it needs root and iproute2.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from thinreduce.configs.meanings import DEFAULT_CODECS, GRADIENTS
from thinreduce.experiments.shaped_link import run_script, shaped_pair
from thinreduce.parallel.transport.topology import processor_name

_SCRIPT = Path(__file__).parent.parent / "examples" / "launcher" / "train_ddp.py"
_TIMEOUT_S = 600


def step_ms(launcher: Sequence[str], rate: str, steps: int) -> float:
    """The median that the script itself prints."""
    with ExitStack() as cleanup:
        ranks = []
        for rank, prefix in enumerate(cleanup.enter_context(shaped_pair(rate))):
            place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
            environment = {**os.environ, **place, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            command = [*prefix, sys.executable, *launcher, str(_SCRIPT), str(steps)]
            ranks.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
            cleanup.callback(ranks[-1].wait)
            cleanup.callback(ranks[-1].kill)
        output = ranks[0].communicate(timeout=_TIMEOUT_S)[0]
        if not (found := re.search(r"median step (\S+) ms", output)):
            raise RuntimeError(f"{_SCRIPT.name} failed with exit status {ranks[0].returncode}")
        ranks[1].wait(_TIMEOUT_S)
        return float(found[1])


def compare(options: argparse.Namespace) -> None:
    baseline = step_ms([], options.rate, options.iterations)
    print(f"Measured on {processor_name(torch.device('cpu'))}, {options.rate} link shaped by tc")
    print(f"{'gloo':<16}{baseline:6.1f} ms per step")
    for codec in options.codec.split(","):
        # Both ends are on one node, where the default transport would go around the link through shared memory.
        launcher = ["-m", "thinreduce.run", "--codec", codec, "--transport", "process_group"]
        step = step_ms(launcher, options.rate, options.iterations)
        print(f"{codec:<16}{step:6.1f} ms per step  {baseline / step:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", default="1gbit", help="in tc's units")
    parser.add_argument("-n", "--iterations", type=int, default=20)
    parser.add_argument("--codec", default=DEFAULT_CODECS[GRADIENTS])
    run_script(compare, parser)


if __name__ == "__main__":
    main()
