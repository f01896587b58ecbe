"""Checks and benchmarks on whatever GPUs there are, and writes one report to send to the maintainers.

    python experiments/gpu_report.py [--out FOLDER]

Every step runs in a process of its own with a time limit, so a failure or a hang costs only that step.
"""

import argparse
import datetime
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

_ROOT = Path(__file__).resolve().parent.parent
_STEP_LIMIT_S = 1800


def steps(device: str, folder: Path) -> dict[str, list[str]]:
    command = ["-m", "thinreduce"]
    sweep = [*command, "sweep", "--device", device, *["--graph"] * (device == "cuda")]
    grid = ["--codec", "int8", "--chunk-bytes", "64K,256K,1M", "--num-sm", "8,16,32,64", "-n", "10"]
    tests = ["-m", "gpus"] if device == "cuda" else ["-k", "test_small_and_empty_shapes"]
    return {
        "Machine": [*command, "doctor"],
        "Tests: exact results, graph replay, timeouts": [
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            *tests,
            str(_ROOT / "tests"),
        ],
        "Stages beside a device copy": [str(_ROOT / "experiments" / "stages.py"), "--device", device],
        "Message size": [*sweep, "size", "--out", str(folder / "size.csv")],
        "Overlap": [
            *command,
            "sweep",
            "overlap",
            "--device",
            device,
            "--gemm",
            "fc1_fprop,fc2_fprop",
            "--out",
            str(folder / "overlap.csv"),
        ],
        "Chunk size by SM count": [*sweep, "sm", *grid, "--out", str(folder / "chunk_by_sm.csv")],
    }


def run_step(arguments: list[str]) -> tuple[str, str]:
    """Its verdict and its output."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as step:
        try:
            output, _ = step.communicate(timeout=_STEP_LIMIT_S)
        except BaseException as error:
            os.killpg(step.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            return "TIMED OUT", step.communicate()[0]
    return "passed" if step.returncode == 0 else "FAILED", output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("results", f"gpu-{datetime.datetime.now():%Y%m%d-%H%M%S}"))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the report itself")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU, so there is nothing to report. `thinreduce doctor` says why.")
    options.out.mkdir(parents=True, exist_ok=True)
    path, verdicts = options.out / "report.md", []
    if path.exists():
        sys.exit(f"{path} exists: choose another --out.")
    with path.open("x") as report:
        report.write(f"# thinreduce on {options.device}, {datetime.date.today()}\n")
        for title, arguments in steps(options.device, options.out).items():
            print(f"{title}: ", end="", flush=True)
            started = time.monotonic()
            verdict, output = run_step(arguments)
            verdicts.append(verdict)
            print(f"{verdict} in {time.monotonic() - started:.0f} s")
            section = f"\n## {title}: {verdict}\n\n```\n$ python {shlex.join(arguments)}\n{output}```\n"
            report.write(section.replace(str(_ROOT), ".").replace(str(Path.home()), "~"))
            report.flush()
    print(f"The report is {path}. Please read it, and send us its folder.")
    return 0 if set(verdicts) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
