"""Draws accuracy against bits: a named point for each codec, and a second where it has channel scales."""

import statistics
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ..configs.formats.results import Row
from .selection import SERIES, describe, name_of_row, split
from .style import AXIS_LABELS, Styles

_X, _Y = "bits_per_value", "kl_divergence"
SCALE_KEYS = [
    Line2D([], [], color="#444444", marker="o", linestyle="", markerfacecolor=fill, label=label)
    for fill, label in (("white", "without channel scales"), ("#444444", "with channel scales"))
]
# As shares of the panel: the room for one name, and how far it stands from its point.
_NAME_WIDTH, _NAME_HEIGHT, _NAME_OFFSET = 0.2, 0.048, 0.035


def draw_points(axes: Axes, rows: Sequence[Row], by: Sequence[str], styles: Styles) -> None:
    """Each point is the mean over the texts. A baseline also gets a line across the panel."""
    settings = [column for column in by if column != "channel_scales"]
    for series in split(rows, [*SERIES, *settings, _X]):
        name, variant = name_of_row(series[0]), describe(series[0], settings)
        color = styles.of(name, variant, is_baseline=series[0]["codec"] is None)["color"]
        points = sorted(split(series, ["channel_scales"]), key=lambda point: bool(point[0]["channel_scales"]))
        x, ys = series[0][_X], [statistics.fmean(row[_Y] for row in point) for point in points]
        axes.plot([x] * len(ys), ys, color=color, linewidth=0.8, label=", ".join(filter(None, [name, variant])))
        fills = [color if point[0]["channel_scales"] else "white" for point in points]
        axes.scatter([x] * len(ys), ys, s=22, facecolors=fills, edgecolors=color, zorder=3)
        if series[0]["codec"] is None:
            axes.axhspan(ys[0], ys[0], edgecolor=color, linewidth=0.7, linestyle=(0, (4, 3)))
    axes.set(xlabel=AXIS_LABELS[_X], ylabel=AXIS_LABELS[_Y])
    axes.grid(True)


def name_points(all_axes: Sequence[Axes]) -> None:
    """For panels that share their final scales. Names that would collide move up, and keep a line to their point."""
    low, high = all_axes[0].get_xlim()
    all_axes[0].set_xlim(low, high + 2 * _NAME_WIDTH * (high - low))
    for axes in all_axes:
        to_share = axes.transData + axes.transAxes.inverted()
        axes.get_ylim()  # It settles the automatic limits, which the transform depends on.
        placed: list[tuple[float, float]] = []
        points = {line: tuple(np.asarray(line.get_xydata())[-1]) for line in axes.lines}
        for line, point in sorted(points.items(), key=lambda item: item[1][1]):
            x, y = to_share.transform(point)
            y = max([y, *(below + _NAME_HEIGHT for left, below in placed if abs(left - x) < _NAME_WIDTH / 2)])
            placed.append((x, y))
            axes.annotate(
                str(line.get_label()),
                point,
                (x + _NAME_OFFSET, y),
                textcoords="axes fraction",
                arrowprops={"arrowstyle": "-", "color": line.get_color(), "linewidth": 0.5, "relpos": (0, 0.5)},
                bbox={"facecolor": "white", "linewidth": 0, "pad": 0.4},
                fontsize=7.5,
                va="center",
            )
