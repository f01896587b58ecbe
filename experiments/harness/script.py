"""The command line of a benchmark script."""

import argparse
import sys
from collections.abc import Callable
from typing import NoReturn

from ...__main__ import run_command
from .arguments import require_samples


class Script(argparse.ArgumentParser):
    def __init__(self, docstring: str | None, iterations: int | None = None) -> None:
        """With a default number of `iterations`, it takes -n."""
        super().__init__(description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter)
        if iterations:
            self.add_argument("-n", "--iterations", type=int, default=iterations)

    def run(self, benchmark: Callable[..., int | None]) -> NoReturn:
        """Passes the flags by name, and exits. Errors and signals are handled as in the `thinreduce` command."""

        def command() -> int | None:
            flags = vars(self.parse_args())
            require_samples(flags.get("iterations", 1), warmup=0)
            return benchmark(**flags)

        sys.exit(run_command(self.prog, command))
