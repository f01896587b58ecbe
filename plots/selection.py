"""Picks rows, and splits them into the series and panels of a figure."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..configs.checks import require_choice
from ..configs.nccl_log import is_nccl_log, read_nccl_log
from ..configs.results import COLUMNS, CONFIG_COLUMNS, Row, read_results
from ..configs.units import format_bytes, parse_bytes

FILE = "file"  # A column that rows get from the file that they were read from.
# What makes two rows different points. Resolved settings are left out: they follow from these.
SETTINGS = [f"requested_{name}" for name in CONFIG_COLUMNS if name != "codec"]
SETTINGS += ["method", "num_splits", "atomic_gemm"]
CONDITIONS = ["hardware", "source", "collective", "ranks", "dtype", "op", "launch", "input", "size_bytes"]
CONDITIONS += ["overlap_config", "gemm", "shape"]


def gather_rows(source: Any, where: Mapping[str, Any] | None) -> list[Row]:
    """The timed rows of some files or lists of rows that match `where`."""
    items = [source] if isinstance(source, str | os.PathLike) else list(source)
    rows: list[Row] = []
    names = _file_names([item for item in items if isinstance(item, str | os.PathLike)])
    for item in items:
        if not isinstance(item, str | os.PathLike | Mapping):
            raise TypeError(f"plot takes result rows or the paths of result files, not {type(item).__name__}")
        if isinstance(item, Mapping):
            rows.append({**dict.fromkeys(COLUMNS), **item})
        else:
            rows += [row | {FILE: names[item]} for row in (read_nccl_log if is_nccl_log(item) else read_results)(item)]
    # It is one series, whichever codec it took at each size.
    rows = [row | {"codec": "auto"} if row["requested_codec"] == "auto" else row for row in rows]
    rows = [row for row in rows if row["status"] in ("ok", None)]
    if not rows:
        raise ValueError("there are no timed rows to plot")
    for column, wanted in (where or {}).items():
        require_column(rows, "where", column)
        values = [_typed(column, value) for value in (wanted if isinstance(wanted, list | tuple | set) else [wanted])]
        present = distinct(rows, column)
        rows = [row for row in rows if row.get(column) in values]
        if not rows:
            raise ValueError(f"no row has {column}={wanted}; there are {', '.join(map(str, present))}")
    return rows


def _file_names(paths: Sequence[Any]) -> dict[Any, str]:
    are_distinct = len({Path(path).stem for path in paths}) == len(set(paths))
    return {path: Path(path).stem if are_distinct else str(path) for path in paths}


def require_column(rows: Sequence[Row], role: str, column: str, numeric: bool = False) -> None:
    names = {name: None for row in rows for name in row if not numeric or COLUMNS.get(name) in (int, float)}
    require_choice(role, column, names)


def distinct(rows: Iterable[Row], column: str) -> list[Any]:
    return list(dict.fromkeys(row[column] for row in rows if row.get(column) is not None))


def varying(rows: Sequence[Row], columns: Iterable[str]) -> list[str]:
    """The columns in which the rows differ. A baseline has no settings, which is not a difference."""
    ours = [row for row in rows if row["codec"] is not None]
    return [name for name in columns if len({row.get(name) for row in (ours if name in SETTINGS else rows)}) > 1]


def split(rows: Iterable[Row], columns: Sequence[str]) -> list[list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(column) for column in columns), []).append(row)
    return list(groups.values())


def name_of_row(row: Row) -> str:
    return str(row["codec"] or row["implementation"])


def describe(row: Row, columns: Iterable[str]) -> str:
    """Such as "4 ranks, 16 MiB, num_sm 8"."""
    parts = []
    for column in columns:
        value, name = row.get(column), column.removeprefix("requested_")
        if value is None:
            continue
        if name.endswith("_bytes"):
            parts.append(format_bytes(value) + ("" if name == "size_bytes" else f" {name.removesuffix('_bytes')}"))
        elif name == "ranks":
            parts.append(f"{value} ranks")
        else:
            parts.append(value if isinstance(value, str) else f"{name} {value:g}")
    return ", ".join(parts)


def _typed(column: str, value: Any) -> Any:
    kind = COLUMNS.get(column, str)
    try:
        return parse_bytes(value) if column.endswith("_bytes") else kind(value)
    except ValueError:
        raise ValueError(f"{column} holds numbers, so it cannot equal {value!r}") from None
