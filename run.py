"""Runs an unchanged PyTorch program with its gradients and row-parallel outputs quantized, and reports on that.

torchrun --nproc-per-node 8 -m thinreduce.run [FLAGS] script.py [ARGS]
torchrun --nproc-per-node 8 -m thinreduce.run [FLAGS] -m package.module [ARGS]
"""

import argparse
import builtins
import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from .configs.backend import MIN_BYTES, SUMS, Policy, parse_floor
from .configs.checks import require_positive_int
from .configs.comm import TRANSPORT_NAMES, CommConfig
from .configs.meanings import DEFAULT_CODECS, PARAMETERS
from .experiments.cli.flags import codec_flag
from .parallel.integrations.backend.registration import apply_to_all_groups, backend_report
from .parallel.integrations.recognition.calibrated import CalibrationFile


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "thinreduce.run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    defaults = ", ".join(f"{codec} for {meaning}" for meaning, codec in DEFAULT_CODECS.items())
    add("--codec", type=codec_flag, metavar="NAME", help=f"a name, or FILE.py:NAME (default: {defaults})")
    add(
        "--calibration",
        metavar="FILE",
        help="scales, codecs and carry for row-parallel layers: see thinreduce calibrate",
    )
    add("--min-bytes", default=MIN_BYTES, metavar="SIZE", help="the smallest message that is quantized (default: 1M)")
    add("--all-gather", action="store_true", help="also quantize the parameters that FSDP2 gathers for a pass")
    add("--every-sum", action="store_true", help="also quantize every other large sum of floats, whatever it means")
    add("--all-to-all", action="store_true", help="also quantize every large all-to-all of floats, whatever it means")
    add("--num-sm", type=int, metavar="N", help="the SMs that a call takes (default: at most 32 if it overlaps)")
    add("--ranks-per-numa", type=int, metavar="N", help="consecutive ranks in an island; 1 is flat (default: detected)")
    add("--transport", choices=TRANSPORT_NAMES, default="auto", help="use it even where NCCL or Gloo would be faster")
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("program", nargs=argparse.REMAINDER, help="the script and its own arguments")
    return parser


def _run(program: list[str], is_module: bool) -> None:
    """The program sees the `sys.argv`, `sys.path` and `__main__` that `python` would give it."""
    # It outlives the program's last line, for its threads and exit hooks. runpy's public functions would remove it.
    sys.argv, main = program, ModuleType("__main__")
    sys.modules["__main__"], vars(main)["__builtins__"] = main, builtins
    if is_module:
        runpy._run_module_as_main(program[0])  # type: ignore[attr-defined]
        return
    script = Path(program[0]).absolute()
    main.__file__ = str(script)
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)
    exec(compile(script.read_bytes(), script, "exec"), vars(main))


def _policy(flags: argparse.Namespace) -> Policy:
    asked = {PARAMETERS: flags.all_gather, "all_to_all": flags.all_to_all, **dict.fromkeys(SUMS, flags.every_sum)}
    config = CommConfig(flags.codec or "none", transport=flags.transport, num_sm=flags.num_sm)
    if flags.ranks_per_numa is not None:
        require_positive_int("--ranks-per-numa", flags.ranks_per_numa)
    policy = Policy.of(filter(asked.get, asked), config, bool(flags.codec), parse_floor(flags.min_bytes))
    return replace(policy, ranks_per_numa=flags.ranks_per_numa)


def _main() -> None:
    parser = _parser()
    flags = parser.parse_args()
    program = flags.program[1:] if flags.program[:1] == ["--"] else flags.program
    if not program:
        parser.error("name the script to run")
    if not flags.is_module and not os.path.isfile(program[0]):
        parser.error(f"{program[0]} is not a file")
    try:
        apply_to_all_groups(_policy(flags), None if flags.calibration is None else CalibrationFile(flags.calibration))
    except (ValueError, OSError) as error:
        parser.error(str(error))
    launched, is_first_rank = os.getpid(), os.environ.get("RANK", "0") == "0"
    try:
        _run(program, flags.is_module)
    finally:
        if is_first_rank and os.getpid() == launched:  # A child of `os.fork` comes through here too.
            print(report := backend_report(), file=sys.stderr, flush=True)  # The standard output is the program's.
            if flags.calibration and not report.calibrated:
                print(f"{flags.calibration} had no effect: none of its layers' sums was quantized", file=sys.stderr)


if __name__ == "__main__":
    _main()
