"""Reads CSV files as spreadsheets save them: any common encoding and separator, with titles and blank rows."""

import csv
import io
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from .text_files import read_text

MAX_BYTES = 64 << 20
_SEPARATORS = ",;\t|"
_GROUPING = r"[ '\u202f\u2019]"


def read_table(path: Path, required: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """The rows, with their line numbers, under the first line that names all `required` columns."""
    text = read_text(path, MAX_BYTES).replace("\u00a0", " ")
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}: not a CSV file ({error})") from None
        for position, (_, cells) in enumerate(lines):
            if set(required) <= set(header := _column_names(cells)):
                return _rows(path, header, lines[position + 1 :])
    raise ValueError(f"{path} is not a results file: no line names the columns {', '.join(required)}")


def decimal_mark(numbers: Iterable[str]) -> str | None:
    """The mark that these numbers use, or None if none of them settles it, as 1,234 does not."""
    for text in numbers:
        valid = [mark for mark in ".," if _digits(text, mark)]
        if len(valid) == 1:
            return valid[0]
    return None


def parse_number(text: str, mark: str | None) -> float:
    readings = {digits for candidate in mark or ".," if (digits := _digits(text, candidate))}
    if len(readings) > 1:
        raise ValueError("could have a decimal mark or a thousands separator: save it without thousands separators")
    if not readings:
        raise ValueError("is not a number" + (f" with the decimal mark {mark!r}, which the file uses" if mark else ""))
    return float(readings.pop())


def _digits(text: str, mark: str) -> str | None:
    """The number in Python's syntax, if it is one when `mark` is the decimal mark."""
    if text.lower() in ("nan", "inf"):
        return text
    group = rf"(?:{_GROUPING}|{re.escape(',' if mark == '.' else '.')})"
    whole = rf"\d*|[1-9]\d{{0,2}}(?:{group}\d{{3}})+"
    match = re.fullmatch(rf"([+-]?)({whole})(?:{re.escape(mark)}(\d*))?([eE][+-]?\d+)?", text)
    if match is None or not (match[2] or match[3]):
        return None
    return f"{match[1]}{re.sub(group, '', match[2])}.{match[3] or ''}{match[4] or ''}"


def column_name(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.lower())


def _column_names(cells: list[str]) -> list[str]:
    return list(map(column_name, cells))


def _rows(path: Path, header: list[str], lines: list[tuple[int, list[str]]]) -> list[tuple[int, dict[str, str]]]:
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise ValueError(f"{path}: the column {min(repeated)} appears twice")
    rows = []
    for number, cells in lines:
        if not any(cells) or cells[0].startswith("#") or _column_names(cells) == header:
            continue
        if any(cells[len(header) :]):
            raise ValueError(f"{path}, line {number}: {len(cells)} cells under {len(header)} columns")
        rows.append((number, {name: cell for name, cell in zip(header, cells, strict=False) if name}))
    return rows
