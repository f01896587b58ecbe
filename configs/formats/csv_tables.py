"""Reads CSV files as spreadsheets save them: any common encoding and separator, with titles and blank rows."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..units import format_bytes
from .text_files import read_text

MAX_BYTES = 64 << 20
MAX_COLUMNS = 16_384  # As in Excel, which may pad every line to that width.
# A row takes far more memory than its text. What a sweep writes reaches MAX_BYTES before either of these.
MAX_LINES = 400_000
MAX_CELLS = 30_000_000
_MAX_LINE = 1 << 20  # Characters.
_MAX_TITLES = 256 << 10  # The characters in which the header is looked for.
_SEPARATORS = ",;\t|"
_GROUPS = {mark: re.compile(rf"[ '\u202f\u2019{other}]") for mark, other in (".,", ",.")}
_NUMBERS = {
    mark: re.compile(rf"([+-]?)(\d*+|[1-9]\d{{0,2}}(?:{group.pattern}\d{{3}})++)(?:[{mark}](\d*+))?([eE][+-]?\d+)?")
    for mark, group in _GROUPS.items()
}
_LINE = re.compile(rf"[^\r\n]{{0,{_MAX_LINE + 1}}}(?:\r\n?|\n)?")


class Table:
    """The rows, with their line numbers, under the first line that names all `required` columns.

    Each iteration parses them anew, so that a caller holds only what it keeps. A row leaves out its empty cells.
    A cell that starts with an apostrophe keeps its white space.
    """

    def __init__(self, path: Path, required: Collection[str]) -> None:
        self._path, self._required = path, set(required)
        self._text = read_text(path, MAX_BYTES, self._find_header)
        self._separator, self._header_line = self._find_header(self._text)
        # Spreadsheets may save a million empty rows after the last one.
        self._end = len(self._text.rstrip(self._separator + " \r\n"))
        lines = 1 + max(self._text.count(ending, 0, self._end) for ending in "\r\n")
        if lines > MAX_LINES:
            raise ValueError(f"{path}: over the limit of {MAX_LINES:,} lines")
        self._header = _column_names(next(self._records())[1])
        self.columns = list(filter(None, self._header))
        if repeated := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise ValueError(f"{path}: the column {min(repeated):.60} appears twice")
        if lines * len(self.columns) > MAX_CELLS:
            raise ValueError(f"{path}: over the limit of {MAX_CELLS:,} cells")

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        header = self._header
        for number, cells in self._records():
            first = cells[0].strip() if cells else ""
            if first.startswith("#") or (column_name(first) == header[0] and _column_names(cells) == header):
                continue
            if "".join(cells[len(header) :]).strip():
                raise ValueError(f"{self._path}, line {number}: {len(cells)} cells under {len(header)} columns")
            row = {
                name: text
                for name, cell in itertools.compress(zip(header, cells, strict=False), cells)
                if (text := cell if cell[0] == "'" else cell.replace("\xa0", " ").strip())
            }
            if row:
                row.pop("", None)
                yield number, row

    def _find_header(self, text: str) -> tuple[str, int]:
        """The separator, and the header's line number."""
        for separator in _SEPARATORS:
            start = io.StringIO(text[:_MAX_TITLES].replace("\xa0", " "), newline="")
            reader = csv.reader(start, delimiter=separator, skipinitialspace=True)
            with suppress(csv.Error):  # With the wrong separator, a whole line is one cell.
                for cells in filter(None, reader):
                    self._require_narrow(cells, reader.line_num)
                    if len(cells) >= len(self._required) and self._required <= set(_column_names(cells)):
                        if start.tell() == _MAX_TITLES < len(text):
                            limit = format_bytes(_MAX_TITLES)
                            raise ValueError(f"{self._path}: the columns' names do not end in its first {limit}")
                        return separator, reader.line_num
        raise ValueError(
            f"{self._path} is not a results file: no line in its first {format_bytes(_MAX_TITLES)} names the columns "
            + ", ".join(sorted(self._required))
        )

    def _lines(self) -> Iterator[str]:
        for number, line in enumerate(_LINE.finditer(self._text), start=1):
            if line.start() >= self._end:
                return
            if len(line[0]) > _MAX_LINE:
                raise ValueError(f"{self._path}, line {number}: longer than the limit of {_MAX_LINE:,} characters")
            yield line[0]

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The header, and all that follows it."""
        reader = csv.reader(self._lines(), delimiter=self._separator, skipinitialspace=True)
        try:
            for cells in reader:
                self._require_narrow(cells, reader.line_num)
                if reader.line_num >= self._header_line:
                    yield reader.line_num, cells
        except csv.Error as error:
            raise ValueError(f"{self._path}, line {reader.line_num}: not a CSV file ({error})") from None

    def _require_narrow(self, cells: list[str], line: int) -> None:
        if len(cells) > MAX_COLUMNS:
            raise ValueError(f"{self._path}, line {line}: over the limit of {MAX_COLUMNS:,} columns")


def decimal_mark(numbers: Iterable[str]) -> str | None:
    """The mark that these numbers use, or None if none of them settles it, as 1,234 does not."""
    for text in numbers:
        valid = [mark for mark in ".," if _digits(text, mark)] if "." in text or "," in text else []
        if len(valid) == 1:
            return valid[0]
    return None


def parse_number(text: str, mark: str | None) -> float:
    if (text.replace(".", "", 1) if mark == "." else text).isdecimal():  # As we write them.
        return float(text)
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
    match = _NUMBERS[mark].fullmatch(text)
    if match is None or not (match[2] or match[3]):
        return None
    return f"{match[1]}{_GROUPS[mark].sub('', match[2])}.{match[3] or ''}{match[4] or ''}"


def column_name(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.lower())


def _column_names(cells: list[str]) -> list[str]:
    return [cell and column_name(cell.strip()) for cell in cells]
