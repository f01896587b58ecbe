"""The `thinreduce` command."""

import argparse
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from triton.errors import TritonError

from .experiments.cli import (
    accuracy,
    audit,
    calibrate,
    check,
    doctor,
    emulate,
    mapping,
    plot,
    predict,
    sweep,
    trace,
    tune,
)
from .experiments.cli.flags import describe_error, place_in_users_file
from .experiments.harness.provenance import package_version
from .experiments.harness.ranks import is_launched_rank

_EXPECTED_ERRORS = (ValueError, TypeError, OSError, RuntimeError, MemoryError, OverflowError, TritonError)
_COMMANDS = {
    "sweep": (sweep, "measure bandwidth against message size, chunk size or SM count"),
    "plot": (plot, "draw result files and nccl-tests logs"),
    "trace": (trace, "show where a kernel's programs spend their time"),
    "tune": (tune, "find the fastest settings for this node, and save them for auto to use"),
    "predict": (predict, "model whether quantizing would pay on a system"),
    "check": (check, "look for races and deadlocks, without a GPU"),
    "emulate": (emulate, "execute the code that GPUs would run, without a GPU"),
    "audit": (audit, "inspect the code that GPUs would run, without a GPU"),
    "accuracy": (accuracy, "measure what each codec costs a language model"),
    "calibrate": (calibrate, "write a language model's channel scales, codecs and carry to a file"),
    "mapping": (mapping, "show which ranks form each group, and which groups cross islands or nodes"),
    "doctor": (doctor, "describe this node, and run a short self-test"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="thinreduce", description="Quantized collectives in Triton.")
    parser.add_argument("--version", action="version", version=package_version())
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    options = vars(parser.parse_args(arguments))
    if (command := options.pop("command")) is None:
        parser.print_help()
        return 0
    return run_command(f"thinreduce {command}", lambda: _COMMANDS[command][0].run(**options))


class _Terminated(KeyboardInterrupt):
    """Whatever cleans up after Ctrl-C does so after SIGTERM and SIGHUP too."""


def run_command(name: str, command: Callable[[], int | None]) -> int:
    """Returns the exit status. Bad input and a fault in the user's own file get a message, and not a traceback."""

    def terminate(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second signal does not wait for the cleanup.
        raise _Terminated(number)

    with ExitStack() as cleanup:
        cleanup.callback(setattr, warnings, "formatwarning", warnings.formatwarning)
        vars(warnings)["formatwarning"] = lambda message, *place: f"{name}: warning: {message}\n"
        # torchrun's ranks must die at once: they have nothing to clean up, and may be blocked in a collective.
        if threading.current_thread() is threading.main_thread() and not is_launched_rank():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:
                    cleanup.callback(signal.signal, number, signal.signal(number, terminate))
        try:
            return command() or 0
        except KeyboardInterrupt as interrupt:
            print("Interrupted.", file=sys.stderr)
            return 128 + (interrupt.args[0] if isinstance(interrupt, _Terminated) else signal.SIGINT)
        except Exception as error:
            if not place_in_users_file(error) and not isinstance(error, _EXPECTED_ERRORS):
                raise  # Our own bug.
            print(f"{name}: {describe_error(error)}", file=sys.stderr)
            return 1


if __name__ == "__main__":
    sys.exit(main())
