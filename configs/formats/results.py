"""The results format: one CSV row per measured point, for every experiment. docs/sweeps.md explains the columns."""

import csv
import functools
import io
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

from .atomic_write import append_whole, replace_file
from .csv_tables import MAX_BYTES, Table, decimal_mark, parse_number
from .text_files import read_text

SOURCES = ("measured", "imported", "modelled")
STATUSES = ("ok", "skipped")

Row = dict[str, Any]
PathLike = str | os.PathLike[str]

_VERSION_1_CONFIG: dict[str, type] = {
    "codec": str,
    "algorithm": str,
    "transport": str,
    "group_size": int,
    "chunk_bytes": int,
    "num_sm": int,
    "ranks_per_numa": int,
    "timeout_s": float,
}
CONFIG_COLUMNS: dict[str, type] = {**_VERSION_1_CONFIG, "gather_codec": str}
_VERSION_1: dict[str, type] = {
    "format_version": int,
    **dict.fromkeys(("experiment", "status", "collective", "implementation"), str),
    **dict.fromkeys(("size_bytes", "count", "ranks"), int),
    **dict.fromkeys(("dtype", "op", "device", "launch", "input"), str),
    **_VERSION_1_CONFIG,
    **{f"requested_{name}": kind for name, kind in _VERSION_1_CONFIG.items()},
    **dict.fromkeys(("time_us", "time_p10_us", "time_p90_us", "algbw_gbps", "busbw_gbps", "relative_error"), float),
    **dict.fromkeys(("wire_bytes", "iterations"), int),
    "model": str,
    "layer": int,
    **dict.fromkeys(("bits_per_value", "kl_divergence", "perplexity", "top1_agreement"), float),
    **dict.fromkeys(("note", "hardware", "versions", "date", "source"), str),
}
_VERSION_2: dict[str, type] = {
    **_VERSION_1,
    **dict.fromkeys(("overlap_config", "gemm", "shape", "method"), str),
    **dict.fromkeys(("num_splits", "cga_size", "set_sm_margin", "aggregate", "fp8_buf", "atomic_gemm"), int),
    **dict.fromkeys(("gemm_us", "collective_us", "hidden_share", "gemm_slowdown"), float),
    "timeline": str,
    "step": int,
    "loss": float,
    "sent_bytes": int,
}
_VERSION_3: dict[str, type] = {
    **_VERSION_2,
    **dict.fromkeys(("gather_codec", "requested_gather_codec", "check"), str),
    "timeline_us": float,
    "channel_scales": str,
}
_VERSION_4: dict[str, type] = {
    **_VERSION_3,
    **dict.fromkeys(("layer_name", "layer_configs", "calibration"), str),
    **dict.fromkeys(("carry", "tokens"), int),
    "code_digest": str,
}
# A new version only adds columns, at the end, so that every column keeps its position and its meaning.
_VERSIONS = (_VERSION_1, _VERSION_2, _VERSION_3, _VERSION_4)
FORMAT_VERSION, COLUMNS = len(_VERSIONS), _VERSIONS[-1]
_REQUIRED = ("format_version", "size_bytes", "hardware", "source")
# A spreadsheet would run or convert such a label, or a reader would change its white space.
_NOT_TEXT = re.compile(r"^[\s=+\-@'\uff1d\uff0b\uff0d\uff20]|^[\d.,/: eE+-]+$|\xa0|\s$")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # A spreadsheet may split at each, and run what follows.


def bandwidths(size_bytes: int, time_us: float, ranks: int, collective: str = "all_reduce") -> tuple[float, float]:
    """algbw and busbw in decimal GB/s, as nccl-tests defines them. The size is that of the larger tensor."""
    algbw = size_bytes / time_us / 1e3
    return algbw, algbw * (2 if collective.startswith("all_reduce") else 1) * (ranks - 1) / ranks


def rounded(figure: float) -> float:
    """To more digits than any measurement has, and few enough to read."""
    return float(f"{figure:.6g}")


def make_row(**values: Any) -> Row:
    if unknown := values.keys() - COLUMNS.keys():
        raise ValueError(f"the results format has no column {min(unknown)}")
    return {**dict.fromkeys(COLUMNS), "format_version": FORMAT_VERSION, **values}


def read_results(path: PathLike) -> list[Row]:
    """The rows of a results file, with None for empty cells. Columns that someone added come along as text."""
    return read_with_numbers(path, [])


def read_with_numbers(path: PathLike, added: Iterable[str]) -> list[Row]:
    """Also reads these added columns as numbers, with the decimal mark of the rest of the file."""
    table, kinds = Table(Path(path), _REQUIRED), dict.fromkeys(added, float) | COLUMNS
    numeric = [name for name in table.columns if kinds.get(name, str) is not str]
    # Any other row raises below, so the search need not go through what follows it.
    results = itertools.takewhile(lambda row: row[1].get("source", "").strip("'") in SOURCES, table)
    mark = decimal_mark(cells[name] for _, cells in results for name in numeric if name in cells)

    @functools.lru_cache(4096)  # Most cells repeat, and the rows then share them.
    def parse(name: str, text: str) -> Any:
        try:
            return _parse_cell(text, kinds.get(name, str), mark)
        except ValueError as error:
            raise ValueError(f"{name} {text!r:.60} {error}") from None

    blank, rows = dict.fromkeys([*COLUMNS, *table.columns]), []
    for line, cells in table:
        row = blank.copy()
        try:
            row.update(zip(cells, map(parse, cells, cells.values()), strict=True))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        _require_whole(row, f"{path}, line {line}")
        rows.append(row)
    return rows


def _parse_cell(text: str, kind: type, mark: str | None) -> Any:
    if kind is str:
        return text.removeprefix("'")
    number = parse_number(text.removeprefix("'").strip(), mark)
    if kind is int and (not number.is_integer() or "e" in text.lower()):
        raise ValueError("is not a whole number written in full")
    return kind(number)


def _require_whole(row: Mapping[str, Any], place: str) -> None:
    if (row["format_version"] or 0) > FORMAT_VERSION:
        raise ValueError(f"{place}: format version {row['format_version']} needs a newer thinreduce")
    if missing := [name for name in _REQUIRED if row[name] is None]:
        raise ValueError(f"{place}: the row has no {missing[0]}; it is cut short, or is not a result")
    for name, allowed in (("source", SOURCES), ("status", STATUSES)):
        if row[name] not in (*allowed, None):
            raise ValueError(f"{place}: {name} must be one of {', '.join(allowed)}, not {row[name]!r:.60}")


class ResultsFile:
    """Saves each row as it arrives. Nothing is created, replaced or upgraded before the first one.

    A write that fails leaves the earlier rows readable. A caller that offers neither mode leaves both None.
    """

    def __init__(self, path: PathLike, append: bool | None = None, overwrite: bool | None = None) -> None:
        self.path = Path(path)
        if append and overwrite:
            raise ValueError("choose one of append and overwrite")
        if self.path.is_dir():
            raise IsADirectoryError(f"{path} is a folder: name a .csv file")
        exists = self.path.exists()
        if exists and not (append or overwrite):
            other = "remove it" if append is None else "pass --append or --overwrite (in Python, append or overwrite)"
            raise FileExistsError(f"{path} exists: choose another name, or {other}")
        self._has_header = append and exists and self.path.stat().st_size > 0
        if self._has_header:
            read_results(path)
            _version_of(self.path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path if exists else self.path.parent, os.W_OK):  # Say so before anything is measured.
            raise PermissionError(f"{path} cannot be written: it, its folder or its file system is read-only")
        self._mode = "a" if append or overwrite else "x"
        self._replaces = overwrite and self.path.is_file()
        self._file: io.FileIO | None = None

    def write(self, row: Mapping[str, Any]) -> None:
        line = _csv_line(_format_cell(row.get(name)) for name in COLUMNS)
        if self._file:
            append_whole(self._file, line)
        elif self._replaces:
            replace_file(target := self.path.resolve(), _csv_line(COLUMNS) + line)
            self._file = io.FileIO(target, "a")
        else:
            start = _csv_line(COLUMNS)
            if self._has_header:
                if _version_of(self.path) < FORMAT_VERSION:
                    _upgrade(self.path)
                start = b"" if self.path.read_bytes().endswith(b"\n") else b"\n"
            with ExitStack() as undo:
                file = undo.enter_context(io.FileIO(self.path, self._mode))
                if self._mode == "x":
                    undo.callback(self.path.unlink)  # An empty file would block the next attempt.
                append_whole(file, start + line)
                undo.pop_all()
            self._file = file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._file:
            self._file.close()


def _csv_line(cells: Iterable[str]) -> bytes:
    quoted = ('"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell for cell in cells)
    return (",".join(quoted) + "\n").encode(errors="replace")  # A file's name, as a label, need not be valid Unicode.


def _version_of(path: Path) -> int:
    """Of a file that rows can be appended to."""
    with path.open("rb") as file:
        header = file.readline().splitlines()[0]
    for version, columns in enumerate(_VERSIONS, start=1):
        if header == ",".join(columns).encode():
            return version
    raise ValueError(f"{path} has other columns or separators than ours: use a new file, and plot both")


def _upgrade(path: Path) -> None:
    """Adds the newer columns, empty, and keeps every cell's text. A crash leaves the old file or the new one."""
    lines = io.StringIO(read_text(path, MAX_BYTES), newline="").readlines()
    header, reader = lines[0].rstrip().split(","), csv.reader(lines.copy(), skipinitialspace=True)
    for cells in reader:
        added = list(COLUMNS)[len(cells) :] if cells == header else [""] * (len(COLUMNS) - len(cells))
        last = reader.line_num - 1  # A quoted cell may span lines.
        lines[last] = ",".join([lines[last].rstrip("\r\n"), *added * bool(cells)]) + "\n"
    replace_file(path, "".join(lines).encode())


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        # A leading apostrophe keeps it text. A spreadsheet may skip an invisible character before a formula.
        return f"'{value}" if _NOT_TEXT.search(value) or not value[:1].isprintable() else value
    return "" if value is None else repr(value)


class Span(NamedTuple):
    """One entry of the `timeline` column."""

    name: str  # "gemm", or the communicator's call.
    start_us: float
    end_us: float


def spans_as_text(spans: list[Span]) -> str:
    return " | ".join(f"{name} {start:.1f} {end:.1f}" for name, start, end in spans)


def spans_from_text(text: str) -> list[Span]:
    try:
        entries = map(str.split, re.split("[|;]", text) if text else [])
        return [Span(name, float(start), float(end)) for name, start, end in entries]
    except ValueError:
        raise ValueError(f"a timeline is 'name start end', repeated with | between, not {text[:60]!r}") from None
