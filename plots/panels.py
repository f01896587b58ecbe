"""Draws one panel: curves with their spread, or a heat map of chunk size by SM count."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from ..configs.formats.results import Row
from ..configs.units import cdiv, format_bytes
from .selection import HEAT_AXES, describe, distinct, is_timed, name_of_row, series_of, split
from .speedup import BASELINE, SPEEDUP
from .style import AXIS_LABELS, Styles

_MOST_MARKERS = 12
_KERNEL_COLUMNS = ("requested_algorithm", "algorithm", "code_digest")


def draw_curves(axes: Axes, rows: Sequence[Row], x: str, y: str, by: Sequence[str], styles: Styles) -> None:
    """One curve per implementation and value of `by`. A series that has no `x` is a horizontal line."""
    rows = [row for row in rows if row.get(y) is not None]
    for series, columns in series_of(rows, by, [x, "input"], y):
        name, variant = name_of_row(series[0]), describe(series[0], columns)
        label = ", ".join(filter(None, [name, variant]))
        if len(distinct(rows, "source")) > 1 and series[0]["source"] != "measured":
            label += f" ({series[0]['source']})"
        kernel = describe(series[0], [column for column in columns if column in _KERNEL_COLUMNS])
        style = styles.of(name, kernel, label.removeprefix(name), is_baseline=series[0]["codec"] is None)
        points = sorted(split([row for row in series if row.get(x) is not None], [x]), key=lambda point: point[0][x])
        if points:
            xs, (middle, low, high) = [point[0][x] for point in points], np.transpose([_summary(p, y) for p in points])
            axes.plot(xs, middle, label=label, markevery=math.ceil(len(xs) / _MOST_MARKERS), **style)
            axes.fill_between(xs, low, high, color=style["color"], alpha=0.15, linewidth=0)
        else:
            level, bottom, top = _summary(series, y)
            axes.axhline(level, label=label, **style)
            axes.axhspan(bottom, top, color=style["color"], alpha=0.1, linewidth=0)
    if y == SPEEDUP:
        axes.axhspan(1, 1, edgecolor="black", linewidth=0.8)
    axes.set(xlabel=AXIS_LABELS.get(x, x), ylabel=_label_of(y, rows))
    axes.grid(True)


def draw_heat_map(
    axes: Axes, rows: Sequence[Row], y: str, limits: tuple[float, float], marks: Mapping[str | None, str]
) -> None:
    """`rows` include the skipped ones, whose reasons have `marks`. A cell without a result says why."""
    chunks, programs = (sorted(distinct(rows, column)) for column in HEAT_AXES)
    points = {tuple(point[0][column] for column in HEAT_AXES): point for point in split(rows, HEAT_AXES)}
    cells = np.full((len(chunks), len(programs)), np.nan)
    for line, column in np.ndindex(cells.shape):
        point = points.get((chunks[line], programs[column]), [])
        if timed := list(filter(ran_as_asked, point)):
            cells[line, column] = value = _summary(timed, y)[0]
            color = "black" if value > 0.4 * limits[0] + 0.6 * limits[1] else "white"
            axes.text(column, line, f"{value:.3g}", ha="center", va="center", color=color, fontsize=8)
        else:
            axes.text(
                column, line, _why_empty(point, y, marks), ha="center", va="center", color="#555555", fontsize=6.5
            )
    colors = colormaps["viridis"].with_extremes(bad="#EEEEEE")
    image = axes.imshow(cells, origin="lower", aspect="auto", cmap=colors, vmin=limits[0], vmax=limits[1])
    # A chunk is rounded to whole tiles, and its tick has the size that ran.
    ran = [distinct([row for row in rows if row[HEAT_AXES[0]] == size], "chunk_bytes") or [size] for size in chunks]
    axes.set_xticks(range(len(programs)), [str(count) for count in programs])
    axes.set_yticks(range(len(chunks)), [format_bytes(sizes[0]) for sizes in ran])
    axes.set(xlabel=AXIS_LABELS["num_sm"], ylabel=AXIS_LABELS["chunk_bytes"])
    axes.figure.colorbar(image, ax=axes, label=_label_of(y, rows))


def ran_as_asked(row: Row) -> bool:
    return is_timed(row) and row["num_sm"] == row["requested_num_sm"]


def _why_empty(point: Sequence[Row], y: str, marks: Mapping[str | None, str]) -> str:
    if not point:
        return "not\nswept"
    if not (timed := list(filter(is_timed, point))):
        return f"skipped\n{marks.get(point[0]['note'], '')}"
    programs, result = timed[0]["num_sm"], f"({_summary(timed, y)[0]:.3g})"
    if programs is None:
        return f"num_sm\nunused\n{result}"
    if cdiv(timed[0]["size_bytes"], timed[0]["chunk_bytes"]) <= programs:
        return f"only {programs}\nchunk{'s' if programs > 1 else ''}\n{result}"
    return f"only {programs}\nSMs fit\n{result}"


def _label_of(y: str, rows: Sequence[Row]) -> str:
    if baselines := distinct(rows, BASELINE):
        return f"Speedup vs. {' or '.join(baselines)}"
    return AXIS_LABELS.get(y, y)


def _summary(rows: Sequence[Row], y: str) -> tuple[float, float, float]:
    """The median over repeated rows, and the widest of their ranges from the 10th to the 90th percentile."""
    spread = [row[y] for row in rows]
    if rows[0]["experiment"] == "accuracy":
        return (statistics.fmean(spread),) * 3  # Over the texts.
    for row in rows:
        for time_us in filter(None, (row["time_p10_us"], row["time_p90_us"])):
            if y == "time_us":
                spread.append(time_us)
            elif (y in ("algbw_gbps", "busbw_gbps") or BASELINE in row) and row["time_us"]:
                spread.append(row[y] * row["time_us"] / time_us)
    return statistics.median(row[y] for row in rows), min(spread), max(spread)
