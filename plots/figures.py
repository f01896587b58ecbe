"""`thinreduce.plot`: chooses the panels that a set of rows calls for, and lays them out."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..configs.formats.results import PathLike, Row
from .caption import note_marks, origins, skip_notes
from .selection import (
    CONDITIONS,
    FILE,
    HEAT_AXES,
    SERIES,
    SETTINGS,
    as_it_ran,
    describe,
    distinct,
    filter_rows,
    gather_rows,
    is_timed,
    name_of_row,
    require_column,
    series_of,
    split,
    varying,
)
from .speedup import SPEEDUP, with_speedups

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from .style import ResultFigure

_X_OF_EXPERIMENT = {"chunk": "chunk_bytes", "sm": "num_sm"}
_ACCURACY_AXES = (("bits_per_value", "kl_divergence"), ("layer", "relative_error"), ("layer", "kl_divergence"))
_TEXTS = "texts"  # A column that accuracy rows get: all that their series was measured on.
_PANEL_INCHES, _LINE_INCHES = (4.6, 3.3), 0.14
_BANDED = ("time_us", "algbw_gbps", "busbw_gbps", SPEEDUP)
_MOST_PANELS = 24
_MOST_KEYS_INSIDE = 4


@dataclass(frozen=True)
class _Panel:
    rows: list[Row]
    title: str
    y: str
    x: str | None = None  # None for a heat map, and for timelines.
    by: Sequence[str] = ()  # What tells its curves apart, or a heat map from the others.

    @property
    def has_named_points(self) -> bool:
        return (self.x, self.y) == _ACCURACY_AXES[0]


def plot(
    rows: Any,
    *,
    x: str | None = None,
    y: str | None = None,
    by: str | None = None,
    facet: str | None = None,
    where: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    baseline: str | None = None,
) -> "Figure":
    """Draws rows, result files or nccl-tests logs, and saves the figure to `out` if that is given.

    By default it shows bus bandwidth against what the sweep varied, a heat map where both chunk size and SM count
    did, the error too for a user's own input, and the timelines of an overlap sweep. Rows that differ in any setting
    never share a curve: `by` and `facet` choose whether a column makes curves or panels. `where` maps columns to the
    value or values to keep. `y="speedup"` compares each row with the baseline of its own run, or with `baseline`: the
    name of an implementation, a codec, an algorithm or a file.
    """
    # Importing matplotlib takes longer than most ranks, which never plot, should wait.
    import matplotlib

    from .style import RC

    if baseline is not None and (y := y or SPEEDUP) != SPEEDUP:
        raise ValueError(f"baseline goes with y='speedup', not with y={y!r}")
    everything = gather_rows(rows, [column for column in (x, y) if isinstance(column, str)])
    matching = filter_rows(everything, where)
    selected, skipped = list(filter(is_timed, matching)), [row for row in matching if not is_timed(row)]
    caption = origins(selected)
    if y == SPEEDUP and (baseline is not None or not distinct(selected, SPEEDUP)):
        selected, used, left_out = with_speedups(selected, list(filter(is_timed, everything)), baseline)
        caption = origins([*selected, *used])
        if left_out:
            names = ", ".join(dict.fromkeys(map(name_of_row, left_out)))
            caption.append(f"Left out, for lack of a single baseline: {len(left_out)} point(s) of {names}.")
    selected = list(map(as_it_ran, selected))
    x, y, by, facet = (_column(selected, *each) for each in {"x": x, "y": y, "by": by, "facet": facet}.items())
    experiments = [selected] if x else [part for rows in split(selected, ["experiment"]) for part in _apart(rows)]
    panels = [panel for experiment in experiments for panel in _panels(experiment, x, y, by, facet)]
    if not (panels := [panel for panel in panels if panel.y == "timeline" or distinct(panel.rows, panel.y)]):
        raise ValueError("these rows have nothing to draw by default: choose columns with `x` and `y`")
    if len(panels) > _MOST_PANELS:
        raise ValueError(f"these rows make {len(panels)} panels: narrow them with `where`")
    if any(panel.x and panel.y in _BANDED for panel in panels) and distinct(selected, "time_p10_us"):
        caption.append("Bands: 10th to 90th percentile.")
    with matplotlib.rc_context(RC):
        figure = _draw(panels, skipped, " ".join(caption))
        if out is not None:
            figure.save(Path(out))
    return figure


def _column(rows: Sequence[Row], role: str, column: str | None) -> str | None:
    if column is not None:
        column = require_column(rows, role, column, numeric=role in "xy", extra=[SPEEDUP] if role == "y" else [])
        if not distinct(rows, column):
            raise ValueError(f"no row has a value in {column}")
    return column


def _apart(rows: list[Row]) -> list[list[Row]]:
    """Separates a grid of chunk sizes and SM counts from rows that left either of them open."""
    grid = [row for row in rows if all(row[column] for column in HEAT_AXES)]
    others = [row for row in rows if not all(row[column] for column in HEAT_AXES)]
    if varying(grid, HEAT_AXES) == HEAT_AXES and any(row["codec"] for row in others):
        return [others, grid]
    return [rows]


def _panels(rows: list[Row], x: str | None, y: str | None, by: str | None, facet: str | None) -> list[_Panel]:
    accuracy_axes = [pair for pair in _ACCURACY_AXES if x in (None, pair[0]) and y in (None, pair[1])]
    if rows[0]["experiment"] == "accuracy" and accuracy_axes:
        return _accuracy_panels(rows, accuracy_axes, by, facet)
    if "layer" not in (x, by, facet):  # The whole model's row already has the mean over its layers.
        rows = [row for row in rows if row["layer"] is None] or rows
    if rows[0]["experiment"] == "training" and not (x or y):
        shown = ["input", "ranks", *varying(rows, ["hardware"])]
        return [
            _Panel(group, describe(group[0], shown), "loss", x, varying(group, ["collective"]))
            for group in split(rows, shown)
            for x in ("step", "sent_bytes")
        ]
    if rows[0]["experiment"] == "overlap" and not (x or y):
        settings = ["overlap_config", "hardware", "dtype", "requested_group_size", "requested_chunk_bytes"]
        shown = ["gemm", "shape", "ranks", *varying(rows, [*settings, "code_digest"])]
        return [
            _Panel(group, f"{describe(group[0], shown)}, {name_of_row(group[0])}", "timeline")
            for group in split(rows, [*shown, "codec", "gather_codec", FILE])
        ]
    is_heat_map = not x and not by and all(len(distinct(rows, column)) > 1 for column in HEAT_AXES)
    x = x or _X_OF_EXPERIMENT.get(rows[0]["experiment"], "size_bytes")
    on_axes = HEAT_AXES if is_heat_map else [x, f"requested_{x}"]
    conditions = [column for column in CONDITIONS if column not in (*on_axes, by)]
    settings = [column for column in SETTINGS if column not in on_axes and column not in (f"requested_{by}", by)]
    if "ranks" in (x, by) and len({re.sub(r"^\d+ x ", "", str(row["hardware"])) for row in rows}) == 1:
        conditions = [column for column in conditions if column != "hardware"]  # It only counts the GPUs.
    files = split(rows, [FILE])
    if is_overlay := len(files) > 1 and not is_heat_map and facet != FILE:
        # What differs only from file to file tells curves apart, and not panels.
        per_file = [name for name in varying(rows, conditions) if not any(varying(each, [name]) for each in files)]
        conditions = [name for name in conditions if name not in per_file or name == "collective"]
    facets = [*([facet] if facet else []), *varying(rows, conditions)]
    shown = list(dict.fromkeys([*(name for name in ("ranks", "dtype", "size_bytes") if name in conditions), *facets]))

    if is_heat_map:
        facets += ["codec", "gather_codec", *varying(rows, [*settings, FILE])]
        y, matched = y or "busbw_gbps", ["experiment", *conditions, *settings, "codec", "gather_codec", FILE]
        grid = [row for row in rows if all(map(row.get, HEAT_AXES)) and row.get(y) is not None]
        return [
            _Panel(group, describe(group[0], dict.fromkeys(shown + columns)), y, by=matched)
            for group, columns in series_of(grid, facets, HEAT_AXES, y)
        ]

    panels = []
    for group in split(rows, facets):
        curves = [
            *([by] if by and by not in ("codec", "gather_codec", "implementation") else []),
            *varying(group, settings),
        ]
        curves = list(dict.fromkeys([*curves, FILE] if is_overlay else curves))
        own_input = group[0]["input"] not in ("gaussian", None)
        title = describe(group[0], dict.fromkeys([*shown, "input"] if own_input else shown))
        if len(algorithms := distinct(group, "requested_algorithm")) == 1 and algorithms != ["auto"]:
            title += f", {algorithms[0]}"
        if distinct(group, "source") == ["modelled"] and "source" not in shown:
            title += ", modelled"
        for column in [y] if y else ["busbw_gbps", "relative_error"] if own_input else ["busbw_gbps"]:
            panels.append(_Panel(group, title, column, x, curves))
    return panels


def _accuracy_panels(
    rows: list[Row], pairs: Sequence[tuple[str, str]], by: str | None, facet: str | None
) -> list[_Panel]:
    """A point is a mean over texts, so only series of the same texts share a panel."""
    for series in split(rows, [FILE, "model", "ranks", "dtype", "tokens", "code_digest", *SERIES, *SETTINGS]):
        texts = " + ".join(sorted(distinct(series, "input")))
        for row in series:
            row[_TEXTS] = texts
    others = varying(rows, ["hardware", "tokens", _TEXTS])
    shown = list(dict.fromkeys(["model", "ranks", "dtype", *([facet] if facet else []), *others]))
    panels = []
    for group in split(rows, shown):
        for x, y in pairs:
            part = [row for row in group if row[x] is not None and row[y] and name_of_row(row) != "none"]
            if x == "layer":  # Carrying changes no layer's rounding: it cancels errors between layers.
                part = [row for row in part if not row["carry"]] or part
            else:
                part = [row for row in part if row["layer"] is None]
            note = ", one layer quantized at a time" if (x, y) == _ACCURACY_AXES[2] else ""
            curves = varying(part, dict.fromkeys([*SETTINGS, *([by] if by and by not in SERIES else [])]))
            panels.append(_Panel(part, describe(group[0], shown) + note, y, x, curves))
    return panels


def _draw(panels: Sequence[_Panel], skipped: Sequence[Row], caption: str) -> "ResultFigure":
    from .accuracy_points import draw_points, name_points, variant_keys
    from .panels import draw_curves, draw_heat_map, ran_as_asked
    from .style import ResultFigure, Styles
    from .timelines import TIMELINE_KEYS, draw_timelines

    columns = 2 if len(panels) == 4 else min(3, len(panels))
    lines = math.ceil(len(panels) / columns)
    text = [line for part in (caption, *skip_notes(skipped)) for line in textwrap.wrap(part, 80 * columns)]
    figure, styles = ResultFigure(layout="constrained"), Styles()
    heat_maps = [panel for panel in panels if panel.x is None and panel.y != "timeline"]
    heat = [row[panel.y] for panel in heat_maps for row in panel.rows if ran_as_asked(row)] or [0, 1]
    all_axes = [figure.add_subplot(lines, columns, position + 1) for position in range(len(panels))]
    for axes, panel in zip(all_axes, panels, strict=True):
        axes.set_title(_wrapped(panel.title, 32 if panel.y == "timeline" else 50))
        if panel.y == "timeline":
            draw_timelines(axes, panel.rows)
        elif panel.has_named_points:
            draw_points(axes, panel.rows, panel.by, styles)
        elif panel.x is None:
            own = [row for row in skipped if all(row.get(name) == panel.rows[0].get(name) for name in panel.by)]
            own = [row for row in own if all(map(row.get, HEAT_AXES))]
            draw_heat_map(axes, panel.rows + own, panel.y, (min(heat), max(heat)), note_marks(skipped))
        else:
            draw_curves(axes, panel.rows, panel.x, panel.y, panel.by, styles)
    _share_axes(dict(zip(all_axes, panels, strict=True)))
    named = [axes for axes, panel in zip(all_axes, panels, strict=True) if panel.has_named_points]
    with_curves = [axes for axes in all_axes if axes not in named]
    keys = {str(line.get_label()): line for axes in with_curves for line in axes.lines}
    has_timelines = any(panel.y == "timeline" for panel in panels)
    # A legend tries to avoid curves, but not the line at a speedup of 1, and curves by layer may leave it no room.
    if len(keys) <= _MOST_KEYS_INSIDE and all(panel.y != SPEEDUP and panel.x != "layer" for panel in panels):
        for axes in with_curves:
            if axes.lines:
                axes.legend()
        keys = {}
    variants = variant_keys([row for panel in panels if panel.has_named_points for row in panel.rows])
    key_lines = _add_legend(figure, [*variants, *keys.values(), *(TIMELINE_KEYS if has_timelines else [])], columns)
    figure.supxlabel("\n".join(text), fontsize=7.5, color="#444444")
    height = _PANEL_INCHES[1] * lines + _LINE_INCHES * (len(text) + 1.3 * key_lines)
    figure.set_size_inches(_PANEL_INCHES[0] * columns, height)
    if named:
        name_points(named)
    return figure


def _wrapped(title: str, width: int) -> str:
    """It breaks lines at commas, so that a number stays with its unit."""
    lines: list[str] = []
    for part in title.split(", "):
        if lines and len(lines[-1]) + len(part) + 2 <= width:
            lines[-1] += f", {part}"
        else:
            lines.append(part)
    return ",\n".join(textwrap.fill(line, width) for line in lines)


def _add_legend(figure: "Figure", keys: Sequence[Any], columns: int) -> int:
    """One for all panels, above them, where it hides no curve. Returns its number of lines."""
    if not keys:
        return 0
    per_line = max(1, 72 * columns // (10 + max(len(key.get_label()) for key in keys)))
    figure.legend(keys, [key.get_label() for key in keys], loc="outside upper center", ncols=per_line)
    return math.ceil(len(keys) / per_line)


def _share_axes(panels: Mapping["Axes", _Panel]) -> None:
    """Panels of one quantity get one scale and one range."""
    from .scales import scale_x, scale_y

    quantities: dict[tuple[Any, ...], list[Axes]] = {}
    for axes, panel in panels.items():
        if panel.x:
            quantities.setdefault(("x", panel.x), []).append(axes)
            quantities.setdefault(("y", panel.y, panel.x == "layer"), []).append(axes)
        elif panel.y == "timeline":  # A whole layer takes many times as long as one of its GEMMs.
            quantities.setdefault(("time", panel.rows[0]["gemm"] == "layer"), []).append(axes)
    for (role, column, *_), (first, *others) in quantities.items():
        rows = [row for axes in (first, *others) for row in panels[axes].rows]
        for axes in others:
            (axes.sharey if role == "y" else axes.sharex)(first)
        first.autoscale(axis="y" if role == "y" else "x")
        if role == "time":
            first.set_xlim(left=0)
        else:
            (scale_y if role == "y" else scale_x)(first, rows, column)
