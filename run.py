"""Runs an unchanged PyTorch program with its large sums quantized, and then reports what that saved.

torchrun --nproc-per-node 8 -m thinreduce.run [FLAGS] script.py [ARGS]
torchrun --nproc-per-node 8 -m thinreduce.run [FLAGS] -m package.module [ARGS]
"""

import argparse
import builtins
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

from .configs.backend import BackendOptions
from .configs.comm import TRANSPORT_NAMES, CommConfig
from .experiments.cli.flags import codec_flag, given
from .parallel.integrations.backend.group import LEDGERS
from .parallel.integrations.backend.registration import backend_report, wrap_new_groups


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "thinreduce.run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--codec", type=codec_flag, metavar="NAME", help="a name, or FILE.py:NAME (default: int8_hadamard)")
    add("--min-bytes", metavar="SIZE", help="the smallest message that is quantized (default: 1M)")
    add("--all-gather", action="store_true", help="quantize all-gathers too, even those that collect a checkpoint")
    add("--all-to-all", action="store_true", help="quantize all-to-alls too")
    add("--num-sm", type=int, metavar="N", help="the SMs that a call takes (default: at most 32)")
    add("--transport", choices=TRANSPORT_NAMES, default="auto")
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


def _print_report() -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    if LEDGERS:
        print(backend_report(), flush=True)
    else:
        print("thinreduce: this process made no NCCL or Gloo group, so nothing was quantized", flush=True)


def _main() -> None:
    parser = _parser()
    flags = parser.parse_args()
    program = flags.program[1:] if flags.program[:1] == ["--"] else flags.program
    if not program:
        parser.error("name the script to run")
    if not flags.is_module and not os.path.isfile(program[0]):
        parser.error(f"{program[0]} is not a file")
    try:
        codec = flags.codec or BackendOptions().config.codec
        config = CommConfig(codec, transport=flags.transport, num_sm=flags.num_sm)
        choices = given({name: getattr(flags, name) for name in ("min_bytes", "all_gather", "all_to_all")})
        wrap_new_groups(BackendOptions(config, **choices))
    except ValueError as error:
        parser.error(str(error))
    launched = os.getpid()
    try:
        _run(program, flags.is_module)
    finally:
        if os.getpid() == launched:  # A child of `os.fork` comes through here too.
            _print_report()


if __name__ == "__main__":
    _main()
