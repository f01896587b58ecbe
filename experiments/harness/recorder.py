"""Saves and shows the rows of an experiment as they finish, whether they are measured or modelled."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

from ...configs.formats.results import PathLike, ResultsFile, Row
from .ranks import is_first_rank


class Table(NamedTuple):
    """How the rows appear on the screen."""

    name: str
    batches: int  # For the progress bar.
    header: Callable[[Row], str]  # What follows the hardware and the versions.
    line: Callable[[Row], str]


class Recorder:
    """Collects `rows`, which an exception that leaves the block gets too. Only the first rank writes and prints."""

    def __init__(
        self,
        out: PathLike | None,
        append: bool | None = None,
        overwrite: bool | None = None,
        table: Table | None = None,
    ) -> None:
        self.rows: list[Row] = []
        self._cleanup, self._table = ExitStack(), table if is_first_rank() else None
        self._file = ResultsFile(out, append, overwrite) if out and is_first_rank() else None

    def __enter__(self) -> Self:
        if self._file:
            self._cleanup.enter_context(self._file)
        if self._table:
            from tqdm import tqdm

            # A bar only litters a log file, but a notebook's stream, which is no terminal either, redraws it well.
            hidden = not (sys.stderr.isatty() or "ipykernel" in sys.modules)
            bar = tqdm(total=self._table.batches, desc=self._table.name, leave=False, disable=hidden)
            self._bar = self._cleanup.enter_context(bar)
        return self

    def __exit__(self, kind: object, error: Any, traceback: object) -> None:
        if error is not None:
            error.rows = self.rows
        self._cleanup.close()

    def add(self, batch: list[Row]) -> None:
        first, is_new = batch[0], not self.rows or self.rows[-1]["ranks"] != batch[0]["ranks"]
        self.rows += batch
        try:
            if self._file:
                for row in batch:
                    self._file.write(row)
        finally:  # If saving fails, the screen has the only copy.
            if self._table:
                origin = f"# {first['ranks']} ranks, {first['source']} on {first['hardware']}\n# {first['versions']}"
                header = [origin, self._table.header(first)] if is_new else []
                self._bar.write("\n".join(filter(None, [*header, *map(self._table.line, batch)])))
                sys.stdout.flush()
                self._bar.update()
