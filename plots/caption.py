"""The text under a figure: where its rows come from, and why some points are missing."""

import string
import textwrap
from collections.abc import Sequence

from ..configs.formats.results import Row
from .selection import FILE, describe, distinct, name_of_row, split

_MOST_NOTES, _LONGEST_NOTE = 12, 220


def origins(rows: Sequence[Row]) -> list[str]:
    def origin(row: Row) -> str:
        source = str(row["source"])
        place = f"{ {'imported': 'from', 'modelled': 'for'}.get(source, 'on') } {row['hardware']}"
        if not has_files or not row.get(FILE):
            return f"{source.capitalize()} {place}."
        return f"{row[FILE]}: {describe(row, ['ranks', 'dtype'])}, {source} {place}."

    has_files = len(distinct(rows, FILE)) > 1
    # A modelled row's versions say how far to trust it.
    caveats = [row["versions"] for row in rows if row["source"] == "modelled" and row["versions"]]
    return list(dict.fromkeys([*map(origin, rows), *caveats]))


def note_marks(skipped: Sequence[Row]) -> dict[str | None, str]:
    """A letter for each reason, by which a heat map's cell refers to it."""
    reasons = dict.fromkeys(row["note"] for row in skipped)
    return dict(zip(reasons, (f"({letter})" for letter in string.ascii_lowercase[:_MOST_NOTES]), strict=False))


def skip_notes(skipped: Sequence[Row]) -> list[str]:
    marks, notes = note_marks(skipped), list[str]()
    for group in split(skipped, ["note"]):
        if (reason := group[0]["note"]) not in marks:
            return [*notes, "The note column has the reasons for the other skipped points."]
        names = ", ".join(dict.fromkeys(map(name_of_row, group)))
        text = textwrap.shorten(reason or "no reason was saved", _LONGEST_NOTE, placeholder=" ...")
        notes.append(f"{marks[reason]} Skipped {len(group)} point(s) of {names}: {text}")
    return notes
