"""Draws accuracy against bits: a named point for each config, and more where it has channel scales or carries."""

import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.text import Annotation, Text

from ..configs.formats.results import Row
from .selection import describe, name_of_row, series_of, split
from .style import AXIS_LABELS, Styles

_X, _Y = "bits_per_value", "kl_divergence"
_VARIANTS = ["channel_scales", "carry"]
_KEYS = {(False, False): "plain", (True, False): "channel scales", (False, True): "error carried"}
_KEYS[True, True] = "channel scales, error carried"
_ROOM_FOR_NAMES, _NAME_CHARACTERS = 0.4, 24
# In points: the room kept around a marker's centre, half the least gap between names, and the grid of places tried.
_MARKER_ROOM, _NAME_ROOM, _STEP = 5.0, 0.75, 2.0


def variant_keys(rows: Sequence[Row]) -> list[Line2D]:
    present = set(map(_variant, rows))
    keys = [(variant, label) for variant, label in _KEYS.items() if variant in present and present != {(False, False)}]
    return [
        Line2D([], [], color="#444444", linestyle="", label=label, marker=marker, markerfacecolor=fill)
        for variant, label in keys
        for marker, fill in [_look(variant, "#444444")]
    ]


def draw_points(axes: Axes, rows: Sequence[Row], by: Sequence[str], styles: Styles) -> None:
    """Each point is the mean over the texts. A baseline also gets a line across the panel."""
    settings = [column for column in by if column not in _VARIANTS]
    for group, columns in series_of(rows, settings, [*_VARIANTS, "input"], _Y):
        name, variant = name_of_row(group[0]), describe(group[0], columns)
        color = styles.of(name, variant, variant, is_baseline=group[0]["codec"] is None)["color"]
        points = sorted(split(group, _VARIANTS), key=lambda point: _variant(point[0]))
        xs, ys = ([statistics.mean(row[column] for row in point) for point in points] for column in (_X, _Y))
        axes.plot(xs, ys, color=color, linewidth=0.8, label=", ".join(filter(None, [name, variant])))
        for point, x, y in zip(points, xs, ys, strict=True):
            marker, fill = _look(_variant(point[0]), color)
            axes.scatter(x, y, s=22, marker=marker, facecolors=fill, edgecolors=color, zorder=3 + (marker == "v"))
        if group[0]["codec"] is None:
            axes.axhspan(ys[0], ys[0], edgecolor=color, linewidth=0.7, linestyle=(0, (4, 3)))
    axes.set(xlabel=AXIS_LABELS[_X], ylabel=AXIS_LABELS[_Y])
    axes.grid(True)


def _variant(row: Row) -> tuple[bool, bool]:
    return bool(row["channel_scales"]), bool(row["carry"])


def _look(variant: tuple[bool, bool], color: str) -> tuple[Any, str]:
    has_scales, carries = variant
    return "v" if carries else "o", color if has_scales else "white"


def name_points(all_axes: Sequence[Axes]) -> None:
    """For panels that share their final scales, in a figure of its final size. A line joins each name to its point."""
    low, high = all_axes[0].get_xlim()
    all_axes[0].set_xlim(low, high + _ROOM_FOR_NAMES * (high - low))
    figure: Any = all_axes[0].figure
    figure.draw_without_rendering()  # It settles the layout and the limits.
    in_points = 72 / figure.dpi
    for axes in all_axes:
        series = [axes.transData.transform(line.get_xydata()) * in_points for line in axes.lines]
        # Boxes to keep clear of, each with the cost of covering it. A point of distance costs 1.
        obstacles = [(*(xy - _MARKER_ROOM), *(xy + _MARKER_ROOM), 1e7) for xy in np.concatenate(series)]
        obstacles += [(*(xys.min(0) - 1), *(xys.max(0) + 1), 40) for xys in series]
        names = [_add_name(axes, line) for line in axes.lines]
        for name, xys in sorted(zip(names, series, strict=True), key=lambda pair: pair[1][-1, 1]):
            name.set_position((0, 0))
            size = Text.get_window_extent(name).size * in_points + 2 * _NAME_ROOM
            corner = _best_corner(xys[-1], size, obstacles, axes.bbox.extents * in_points)
            obstacles.append((*corner, *(corner + size), 1e4))
            name.set_position(corner + _NAME_ROOM - xys[-1])


def _add_name(axes: Axes, line: Line2D) -> Annotation:
    return axes.annotate(
        textwrap.fill(str(line.get_label()), _NAME_CHARACTERS, break_on_hyphens=False),
        tuple(np.asarray(line.get_xydata())[-1]),
        (0, 0),
        textcoords="offset points",
        arrowprops={"arrowstyle": "-", "color": line.get_color(), "linewidth": 0.5, "shrinkA": 1},
        bbox={"facecolor": "white", "linewidth": 0, "pad": 0.4},
        fontsize=7.5,
        va="bottom",
        zorder=2.5,
        in_layout=False,
    )


def _best_corner(point: np.ndarray, size: np.ndarray, obstacles: list[Any], panel: np.ndarray) -> np.ndarray:
    """The lower left corner of the cheapest place in the panel. Level with the point, and to its right, is best."""
    xs, ys = (np.arange(panel[i], max(panel[i] + 1, panel[i + 2] - size[i]), _STEP) for i in (0, 1))
    left, bottom = np.meshgrid(xs, ys)
    across = np.minimum(abs(left - point[0] - 8), abs(left + size[0] - point[0] + 8) + 4)
    cost = np.hypot(across, 1.5 * (bottom + size[1] / 2 - point[1]))
    for x0, y0, x1, y1, price in obstacles:
        cost += price * ((left < x1) & (left + size[0] > x0) & (bottom < y1) & (bottom + size[1] > y0))
    return np.array([left.flat[cost.argmin()], bottom.flat[cost.argmin()]])
