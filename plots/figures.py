"""`thinreduce.plot`: chooses the panels that a set of rows calls for, and lays them out."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..configs.results import PathLike, Row
from .selection import CONDITIONS, FILE, SETTINGS, describe, distinct, gather_rows, require_column, split, varying

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_X_OF_EXPERIMENT = {"chunk": "chunk_bytes", "sm": "num_sm"}
_HEAT_AXES = ["requested_chunk_bytes", "requested_num_sm"]
_PANEL_INCHES = (4.6, 3.3)
_MOST_PANELS = 24


@dataclass(frozen=True)
class _Panel:
    rows: list[Row]
    title: str
    y: str
    x: str | None = None  # None for a heat map, and for timelines.
    by: Sequence[str] = ()


def plot(
    rows: Any,
    *,
    x: str | None = None,
    y: str | None = None,
    by: str | None = None,
    facet: str | None = None,
    where: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
) -> "Figure":
    """Draws rows, result files or nccl-tests logs, and saves the figure to `out` if that is given.

    By default it shows bus bandwidth against what the sweep varied, a heat map where both chunk size and SM count
    did, the error too for a user's own input, and the timelines of an overlap sweep. Rows that differ in any setting
    never share a curve: `by` and `facet` choose whether a column makes curves or panels. `where` maps columns to the
    value or values to keep.
    """
    # Importing matplotlib takes longer than most ranks, which never plot, should wait.
    import matplotlib

    from .style import RC

    selected = gather_rows(rows, where)
    for role, column in {"x": x, "y": y, "by": by, "facet": facet}.items():
        if column is not None:
            require_column(selected, role, column, numeric=role in "xy")
            if not distinct(selected, column):
                raise ValueError(f"no row has a value in {column}")
    experiments = [selected] if x else [part for rows in split(selected, ["experiment"]) for part in _apart(rows)]
    panels = [panel for experiment in experiments for panel in _panels(experiment, x, y, by, facet)]
    if len(panels) > _MOST_PANELS:
        raise ValueError(f"these rows make {len(panels)} panels: narrow them with `where`")
    with matplotlib.rc_context(RC):
        figure = _draw(panels, selected)
        if out is not None:
            if Path(out).suffix.lower() not in (".png", ".pdf", ".svg"):
                raise ValueError(f"{out} must end in .png, .pdf or .svg")
            Path(out).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(out)
    return figure


def _apart(rows: list[Row]) -> list[list[Row]]:
    """Separates a grid of chunk sizes and SM counts from rows that left either of them open."""
    grid = [row for row in rows if all(row[column] for column in _HEAT_AXES)]
    others = [row for row in rows if not all(row[column] for column in _HEAT_AXES)]
    if varying(grid, _HEAT_AXES) == _HEAT_AXES and any(row["codec"] for row in others):
        return [others, grid]
    return [rows]


def _panels(rows: list[Row], x: str | None, y: str | None, by: str | None, facet: str | None) -> list[_Panel]:
    if rows[0]["experiment"] == "accuracy" and not (x or y):
        return [
            _Panel(part, describe(group[0], ["model", "ranks", "dtype"]), y, x, varying(part, SETTINGS))
            for group in split(rows, [facet or "model", "model", "ranks", "dtype", "hardware"])
            for x, y in (("bits_per_value", "kl_divergence"), ("layer", "relative_error"))
            if (part := [row for row in group if row[x] is not None and row[y] and row["codec"] != "none"])
        ]
    if rows[0]["experiment"] == "training" and not (x or y):
        shown = ["input", "ranks", *varying(rows, ["hardware"])]
        return [
            _Panel(group, describe(group[0], shown), "loss", x, varying(group, ["collective"]))
            for group in split(rows, shown)
            for x in ("step", "sent_bytes")
        ]
    if rows[0]["experiment"] == "overlap" and not (x or y):
        shown = ["gemm", "shape", *varying(rows, ["overlap_config", "hardware", "ranks", "dtype"])]
        return [_Panel(group, describe(group[0], shown), "timeline") for group in split(rows, shown)]
    is_heat_map = not x and not by and all(len(distinct(rows, column)) > 1 for column in _HEAT_AXES)
    x = x or _X_OF_EXPERIMENT.get(rows[0]["experiment"], "size_bytes")
    on_axes = _HEAT_AXES if is_heat_map else [x, f"requested_{x}"]
    conditions = [column for column in CONDITIONS if column not in (*on_axes, by)]
    settings = [column for column in SETTINGS if column not in on_axes and column not in (f"requested_{by}", by)]
    files = split(rows, [FILE])
    if is_overlay := len(files) > 1 and not is_heat_map and facet != FILE:
        # What differs only from file to file tells curves apart, and not panels.
        per_file = [name for name in varying(rows, conditions) if not any(varying(each, [name]) for each in files)]
        conditions = [name for name in conditions if name not in per_file or name == "collective"]
    facets = [*([facet] if facet else []), *varying(rows, conditions)]
    shown = list(dict.fromkeys([*(name for name in ("ranks", "dtype", "size_bytes") if name in conditions), *facets]))

    if is_heat_map:
        facets += ["codec", *varying(rows, [*settings, FILE])]
        groups = split([row for row in rows if row["chunk_bytes"] and row["num_sm"]], facets)
        return [_Panel(group, describe(group[0], dict.fromkeys(shown + facets)), y or "busbw_gbps") for group in groups]

    panels = []
    for group in split(rows, facets):
        curves = [*([by] if by and by not in ("codec", "implementation") else []), *varying(group, settings)]
        curves = list(dict.fromkeys([*curves, *[FILE] * is_overlay]))
        own_input = group[0]["input"] not in ("gaussian", None)
        title = describe(group[0], dict.fromkeys([*shown, *["input"] * own_input]))
        if distinct(group, "source") == ["modelled"] and "source" not in shown:
            title += ", modelled"
        for column in [y] if y else ["busbw_gbps", *["relative_error"] * own_input]:
            panels.append(_Panel(group, title, column, x, curves))
    return panels


def _draw(panels: Sequence[_Panel], rows: Sequence[Row]) -> "Figure":
    from .panels import draw_curves, draw_heat_map
    from .style import ResultFigure, Styles
    from .timelines import KEYS, draw_timelines

    columns = 2 if len(panels) == 4 else min(3, len(panels))
    lines = math.ceil(len(panels) / columns)
    figure = ResultFigure((_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * lines + 0.3), layout="constrained")
    styles = Styles()
    heat = [row[panel.y] for panel in panels if panel.x is None and panel.y != "timeline" for row in panel.rows]
    for position, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(lines, columns, position)
        axes.set_title(textwrap.fill(panel.title, 60))
        if panel.y == "timeline":
            draw_timelines(axes, panel.rows)
        elif panel.x is None:
            draw_heat_map(axes, panel.rows, panel.y, (min(heat), max(heat)))
        else:
            draw_curves(axes, panel.rows, panel.x, panel.y, panel.by, styles)
            if len(axes.lines) > 6:
                axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
            else:
                axes.legend(ncols=2)
    if any(panel.y == "timeline" for panel in panels):
        figure.legend(handles=KEYS, loc="outside upper center", ncols=len(KEYS))
    origins = _origins(rows)
    if any(panel.x for panel in panels) and distinct(rows, "time_p10_us"):
        origins.append("Bands: 10th to 90th percentile.")
    figure.supxlabel(textwrap.fill(" ".join(origins), 80 * columns), fontsize=7.5, color="#444444")
    return figure


def _origins(rows: Sequence[Row]) -> list[str]:
    def origin(row: Row) -> str:
        source = str(row["source"])
        place = f"{ {'imported': 'from', 'modelled': 'for'}.get(source, 'on') } {row['hardware']}"
        if not has_files or not row.get(FILE):
            return f"{source.capitalize()} {place}."
        return f"{row[FILE]}: {describe(row, ['ranks', 'dtype'])}, {source} {place}."

    has_files = len(distinct(rows, FILE)) > 1
    return list(dict.fromkeys(map(origin, rows)))
