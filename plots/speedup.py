"""Finds each row's baseline, and divides their times."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ..configs.checks import require_choice
from ..configs.formats.results import Row
from .selection import CONDITIONS, DETAILS, FILE, SERIES, SETTINGS, SUBJECTS, distinct, require_column, split, typed

SPEEDUP, BASELINE = "speedup", "_baseline"  # The columns that rows get here. The second is a name.
_NAMING_COLUMNS = ("implementation", "codec", "algorithm", "method", FILE)
_SAME_WORK = ("collective", "ranks", "dtype", "size_bytes", "gemm", "shape")
_IDENTITY = [*(name for name in SERIES if name != "source"), *SETTINGS]
_RUN = "_run"
_FOLLOWS = {"codec": "gather_codec"}  # Rows that differ in a key may differ in its value too.


def with_speedups(
    shown: Sequence[Row], rows: Sequence[Row], baseline: str | None
) -> tuple[list[Row], list[Row], list[Row]]:
    """Those of `shown` that have a baseline among `rows`, with their speedups, then the baselines, then the rest."""
    wanted = None if baseline is None else _parse(baseline, rows)
    work = [column for column in _SAME_WORK if column not in (wanted or ())]
    _number_runs(rows)
    peers = {_cells(group[0], work): group for group in split([row for row in rows if row["time_us"]], work)}
    compared, used, left_out = [], [], []
    for row in shown:
        same_work = peers[_cells(row, work)] if row["time_us"] else []
        name, found = _named(row, same_work, wanted, str(baseline)) if wanted else _of_its_run(row, same_work)
        if found:
            used += found
            speedup = statistics.median(each["time_us"] for each in found) / row["time_us"]
            compared.append((row | {SPEEDUP: speedup, BASELINE: name}, any(each is row for each in found)))
        else:
            left_out.append(row)
    # A series that is its own baseline throughout would only repeat the line at 1.
    columns = [FILE, *_IDENTITY, *(wanted or ())]
    informative = {_cells(row, columns) for row, is_its_own in compared if not is_its_own}
    if not informative:
        raise ValueError(
            f"no other row has exactly one {baseline!r} of its size, dtype and ranks: "
            "name one series, as in baseline='none,two_shot'"
            if baseline
            else "no row has a baseline in its own run: name one with `baseline`"
        )
    return [row for row, _ in compared if _cells(row, columns) in informative], used, left_out


def _parse(baseline: str, rows: Sequence[Row]) -> dict[str, Any]:
    if not isinstance(baseline, str):
        raise TypeError(f"baseline must be a name such as 'gloo', or 'COLUMN=VALUE', not {baseline!r}")
    columns = {name: column for column in reversed(_NAMING_COLUMNS) for name in distinct(rows, column)}
    wanted = {}
    for part in [baseline] if baseline in columns else map(str.strip, baseline.split(",")):
        column, equals, value = part.partition("=")
        if part in columns or not equals:
            require_choice("baseline", part, columns)
            wanted[columns[part]] = part
        else:
            column = require_column(rows, "baseline", column)
            wanted[column] = typed(rows, column, value)
    return wanted


def _number_runs(rows: Sequence[Row]) -> None:
    """A file may hold several runs. Rows that were timed together share a date, and a repeat starts the next run."""
    for point in split(rows, [FILE, "experiment", *CONDITIONS]):
        run, seen = 0, set[tuple[Any, ...]]()
        for batch in split(point, ["date"]):
            identities = {_cells(row, _IDENTITY) for row in batch}
            run, seen = (run + 1, identities) if seen & identities else (run, seen | identities)
            for row in batch:
                row[_RUN] = (run, *_cells(row, [FILE, "experiment", *CONDITIONS]))


def _of_its_run(row: Row, peers: list[Row]) -> tuple[str, list[Row]]:
    """The fastest library, or else our kernel without quantization, or in an overlap sweep without overlap."""
    peers = [each for each in peers if each[_RUN] == row[_RUN]]
    if row["experiment"] == "overlap":
        return _named(row, peers, {"method": "none"}, "no overlap")
    libraries = [each for each in peers if each["codec"] is None]
    if not libraries:
        return _named(row, peers, {"codec": "none"}, "none")
    names, fastest = distinct(libraries, "implementation"), min(libraries, key=lambda each: each["time_us"])
    name = names[0] if len(names) == 1 else "the fastest library"
    return name, [each for each in libraries if each["implementation"] == fastest["implementation"]]


def _named(row: Row, peers: list[Row], wanted: Mapping[str, Any], name: str) -> tuple[str, list[Row]]:
    """From the row's run if it is there. Among several series, the one whose other settings are the row's."""
    named = [each for each in peers if all(each.get(column) == value for column, value in wanted.items())]
    for column in (_RUN, "experiment", *CONDITIONS):
        named = [each for each in named if each.get(column) == row.get(column)] or named
    free = {*wanted, *(f"requested_{column}" for column in wanted), *map(_FOLLOWS.get, wanted)}
    settings = [column for column in _IDENTITY if column not in free]
    named = [each for each in named if _cells(each, settings) == _cells(row, settings)] or named
    return name, named if len(split(named, [FILE, *CONDITIONS, *_IDENTITY, *SUBJECTS, *DETAILS])) == 1 else []


def _cells(row: Row, columns: Sequence[str]) -> tuple[Any, ...]:
    return tuple(row.get(column) for column in columns)
