"""Picks rows, and splits them into the series and panels of a figure."""

import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..configs.checks import require_choice
from ..configs.formats.csv_tables import column_name, decimal_mark, parse_number
from ..configs.formats.nccl_log import is_nccl_log, read_nccl_log
from ..configs.formats.results import COLUMNS, CONFIG_COLUMNS, Row, read_with_numbers
from ..configs.units import format_bytes, parse_bytes

FILE = "file"  # A column that rows get from the file that they were read from.
SERIES = ["implementation", "codec", "gather_codec", "source"]  # Rows that differ in these never share a curve.
# What makes two rows different points. Resolved settings are left out: they follow from these.
SETTINGS = [f"requested_{name}" for name in CONFIG_COLUMNS if name not in SERIES]
SETTINGS += ["method", "num_splits", "atomic_gemm", "channel_scales", "calibration", "carry"]
# These too set rows apart, but a label names them only where rows would otherwise be averaged.
DETAILS = [*(name for name in CONFIG_COLUMNS if name not in SERIES), "cga_size", "set_sm_margin", "aggregate"]
DETAILS += ["fp8_buf", "layer", "step", "count"]
SUBJECTS = ["code_digest", "model", "tokens"]  # Rows that differ in these share no curve, even at different points.
CONDITIONS = ["hardware", "source", "collective", "ranks", "dtype", "op", "launch", "input", "size_bytes"]
CONDITIONS += ["overlap_config", "gemm", "shape"]
HEAT_AXES = ["requested_chunk_bytes", "requested_num_sm"]


def gather_rows(source: Any, on_axes: Sequence[str]) -> list[Row]:
    """Copies of the rows of some files or lists of rows. Added columns that go `on_axes` hold numbers."""
    items = [source] if isinstance(source, str | os.PathLike) else list(source)
    rows: list[Row] = []
    names = _file_names([item for item in items if isinstance(item, str | os.PathLike)])
    for item in items:
        if not isinstance(item, str | os.PathLike | Mapping):
            raise TypeError(f"plot takes result rows or the paths of result files, not {type(item).__name__}")
        if isinstance(item, Mapping):
            rows.append({**dict.fromkeys(COLUMNS), **item})
        else:
            read = read_nccl_log(item) if is_nccl_log(item) else read_with_numbers(item, map(column_name, on_axes))
            rows += [row | {FILE: names[item]} for row in read]
    for column in {*on_axes, *map(column_name, on_axes)} - COLUMNS.keys():
        _convert_to_numbers([row for row in rows if row.get(column) is not None], column)
    # It is one series, whichever codec it took at each size.
    return [row | {"codec": "auto"} if row["requested_codec"] == "auto" else row for row in rows]


def as_it_ran(row: Row) -> Row:
    """With the cells that name its series. A plan may run another algorithm than the one that was asked for."""
    row = row | {"carry": row["carry"] or None}
    if row["layer_configs"]:  # It names all that differs between the layers.
        return row | {"codec": row["layer_configs"], "gather_codec": None}
    if row["requested_algorithm"] not in (None, "auto") and is_timed(row):
        is_all_reduce = (row["collective"] or "all_reduce").startswith("all_reduce")
        row["requested_algorithm"] = (row["algorithm"] or row["requested_algorithm"]) if is_all_reduce else "auto"
    return row


def _convert_to_numbers(rows: list[Row], column: str) -> None:
    mark = decimal_mark(row[column] for row in rows if isinstance(row[column], str))
    for row in rows:
        try:
            value = row[column]
            # A lone point is a decimal point, as it is in Python.
            number = parse_number(value, mark or (None if "," in value else ".")) if isinstance(value, str) else value
            row[column] = float(number) if math.isfinite(number) else None
        except (TypeError, ValueError):
            raise ValueError(f"an axis needs numbers, and {column} holds {value!r}") from None


def is_timed(row: Row) -> bool:
    return row["status"] in ("ok", None)


def filter_rows(rows: list[Row], where: Mapping[str, Any] | None) -> list[Row]:
    """It keeps the skipped rows that match too, and raises if no others do."""
    if not any(map(is_timed, rows)):
        raise ValueError("there are no timed rows to plot")
    for column, wanted in (where or {}).items():
        column = require_column(rows, "where", column)
        values = [
            typed(rows, column, each) for each in (wanted if isinstance(wanted, list | tuple | set) else [wanted])
        ]
        present = distinct(filter(is_timed, rows), column)
        rows = [row for row in rows if row.get(column) in values]
        if not any(map(is_timed, rows)):
            raise ValueError(f"no row has {column}={wanted}; there are {', '.join(map(str, present))}")
    return rows


def _file_names(paths: Sequence[Any]) -> dict[Any, str]:
    are_distinct = len({Path(path).stem for path in paths}) == len(set(paths))
    return {path: Path(path).stem if are_distinct else str(path) for path in paths}


def require_column(
    rows: Sequence[Row], role: str, column: str, numeric: bool = False, extra: Iterable[str] = ()
) -> str:
    """Returns its name in the rows, where a file's title "Power W" has become power_w."""
    names = [
        name for name in {name: None for row in rows for name in row} if not numeric or COLUMNS.get(name) is not str
    ]
    column = column_name(column) if column not in names and column_name(str(column)) in names else column
    require_choice(role, column, [*names, *extra])
    return column


def distinct(rows: Iterable[Row], column: str) -> list[Any]:
    return list(dict.fromkeys(row[column] for row in rows if row.get(column) is not None))


def varying(rows: Sequence[Row], columns: Iterable[str]) -> list[str]:
    """The columns in which the rows differ. A baseline has no settings, which is not a difference."""
    ours = [row for row in rows if row["codec"] is not None]
    among = dict.fromkeys(SETTINGS, ours) | {"calibration": [row for row in ours if row["channel_scales"]]}
    return [name for name in columns if len({row.get(name) for row in among.get(name, rows)}) > 1]


def split(rows: Iterable[Row], columns: Sequence[str]) -> list[list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(column) for column in columns), []).append(row)
    return list(groups.values())


def series_of(
    rows: Iterable[Row], by: Sequence[str], point: Sequence[str], y: str
) -> Iterator[tuple[list[Row], list[str]]]:
    """Each series, with the columns that its label needs. Its rows that agree in `point` are repeats of each other."""
    for group in split(rows, [*SERIES, *by]):
        added = [column for column in varying(group, SUBJECTS) if column not in point]
        # Accuracy is deterministic, so two runs with other results had other settings, even if no column says which.
        runs = [FILE, "date"] if group[0]["experiment"] == "accuracy" else [FILE]
        for column in (*DETAILS, *runs):
            points = [each for each in split(group, [*point, *added]) if column in DETAILS or varying(each, [y])]
            if any(varying(each, [column]) for each in points):
                added.append(column)
        yield from ((series, [*by, *added]) for series in split(group, added))


def name_of_row(row: Row) -> str:
    name = str(row["codec"] or row["implementation"])
    if name == "none" and row["experiment"] == "overlap" and not row["gather_codec"]:
        return "unquantized"  # There, "none" is also the method without overlap.
    return f"{name} then {row['gather_codec']}" if row["gather_codec"] else name


def describe(row: Row, columns: Iterable[str]) -> str:
    """Such as "4 ranks, 16 MiB, num_sm 8"."""
    parts = []
    for column in columns:
        value, name = row.get(column), column.removeprefix("requested_")
        if value is None:
            continue
        if column not in (*COLUMNS, FILE):
            parts.append(f"{column} {value:g}" if isinstance(value, float) else f"{column} {value}")
        elif name.endswith("_bytes"):
            parts.append(format_bytes(value) + ("" if name == "size_bytes" else f" {name.removesuffix('_bytes')}"))
        elif name in ("ranks", "tokens"):
            parts.append(f"{value} {name}")
        elif name == "carry":
            parts.append("carried" if value else "not carried")
        elif name == "gather_codec":
            parts.append(f"gathered in {value}")
        else:
            parts.append(value if isinstance(value, str) else f"{name} {value:g}")
    return ", ".join(parts)


def typed(rows: Sequence[Row], column: str, value: Any) -> Any:
    """A value from the command line, as the column holds it."""
    holds_numbers = any(isinstance(row.get(column), numbers.Real) for row in rows)
    kind = COLUMNS.get(column, float if holds_numbers else str)
    try:
        return parse_bytes(value) if kind is int and column.endswith("_bytes") else kind(value)
    except ValueError:
        raise ValueError(f"{column} holds numbers, so it cannot equal {value!r}") from None
