"""What `make sweep` runs: each kind of sweep on this node, and without a GPU, modelled ones for two GPU systems.

    python experiments/sweep_all.py FOLDER [flags of `thinreduce sweep`, for the measured ones]

The sweeps share their processes, so that PyTorch is imported, and each kernel is counted, as few times as possible.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from thinreduce.__main__ import main, run_command

_MEASURED = {
    "size": "size",
    "chunk": "chunk",
    "sm": "sm",
    "chunk_by_sm": "sm --chunk-bytes 32K,128K,512K --num-sm 1,4,16,32 --codec int8 -n 5 -w 1",
}
_MODELLED = {"nvlink": "--system h100_sxm", "pcie": "--system rtx_pro_6000_server --ranks 4"}


def run_sweeps(sweeps: dict[str, str], folder: Path, flags: list[str]) -> None:
    for name, own in sweeps.items():
        arguments = ["sweep", *own.split(), "--out", str(folder / f"{name}.csv"), *flags]
        print("$ thinreduce", *arguments, flush=True)
        if status := main(arguments):
            sys.exit(status)


def model_all(folder: Path) -> int:
    """They time nothing, so each system can have a process of its own."""
    print("Compiling and counting the kernels for the modelled sweeps", flush=True)
    commands = [[sys.executable, __file__, folder, "--modelled", link] for link in _MODELLED]
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda command: subprocess.run(command, stdout=subprocess.PIPE, text=True), commands))
    print(*(run.stdout for run in runs), sep="", end="")
    return int(any(run.returncode for run in runs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--modelled", choices=_MODELLED, help="run only this system's sweeps")
    options, flags = parser.parse_known_args()
    if link := options.modelled:
        kinds = {f"{kind}_{link}": f"{kind} --codec fp8_e4m3 {_MODELLED[link]}" for kind in ("size", "chunk", "sm")}
        run_sweeps(kinds, options.folder, flags)
    else:
        run_sweeps(_MEASURED, options.folder, flags)
        sys.exit(0 if torch.cuda.is_available() else run_command(parser.prog, lambda: model_all(options.folder)))
