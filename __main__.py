"""The `thinreduce` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from .experiments import (
    accuracy_command,
    audit_command,
    check_command,
    doctor_command,
    mapping_command,
    predict_command,
    sweep_command,
    tune_command,
)
from .plots import plot_command

_COMMANDS = {
    "sweep": (sweep_command, "measure bandwidth against message size, chunk size or SM count"),
    "plot": (plot_command, "draw result files and nccl-tests logs"),
    "tune": (tune_command, "find the fastest settings for this machine, and save them for auto to use"),
    "predict": (predict_command, "model whether quantizing would pay on a system"),
    "check": (check_command, "look for races and deadlocks, without a GPU"),
    "audit": (audit_command, "inspect the code that GPUs would run, without a GPU"),
    "accuracy": (accuracy_command, "measure what each codec costs a language model"),
    "mapping": (mapping_command, "show which ranks form each group, and which groups cross islands or machines"),
    "doctor": (doctor_command, "describe this machine, and run a short self-test"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="thinreduce", description="Quantized collectives in Triton.")
    parser.add_argument("--version", action="version", version=version("thinreduce"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    options = vars(parser.parse_args(arguments))
    if (command := options.pop("command")) is None:
        parser.print_help()
        return 0
    try:
        return _COMMANDS[command][0].run(**options) or 0
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except (ValueError, OSError, RuntimeError) as error:
        print(f"thinreduce {command}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
