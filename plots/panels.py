"""Draws one panel: curves with their spread, or a heat map of chunk size by SM count."""

import statistics
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullLocator

from ..configs.results import Row
from ..configs.units import format_bytes
from .selection import describe, distinct, name_of_row, split
from .style import AXIS_LABELS, Styles

_MOST_TICKS = 6
_MOST_MARKERS = 12


def draw_curves(axes: Axes, rows: Sequence[Row], x: str, y: str, by: Sequence[str], styles: Styles) -> None:
    """One curve per implementation and value of `by`. A baseline that has no `x` is a horizontal line."""
    rows = [row for row in rows if row[y] is not None]
    for series in split(rows, ["implementation", "codec", "source", *by]):
        name, variant = name_of_row(series[0]), describe(series[0], by)
        style = styles.of(name, variant, is_baseline=series[0]["codec"] is None)
        label = ", ".join(filter(None, [name, variant]))
        if len(distinct(rows, "source")) > 1 and series[0]["source"] != "measured":
            label += f" ({series[0]['source']})"
        points = sorted(split([row for row in series if row[x] is not None], [x]), key=lambda point: point[0][x])
        if points:
            xs, (middle, low, high) = [point[0][x] for point in points], np.transpose([_summary(p, y) for p in points])
            axes.plot(xs, middle, label=label, markevery=-(-len(xs) // _MOST_MARKERS), **style)
            axes.fill_between(xs, low, high, color=style["color"], alpha=0.15, linewidth=0)
        else:
            level, bottom, top = _summary(series, y)
            axes.axhline(level, label=label, **{**style, "marker": ""})
            axes.axhspan(bottom, top, color=style["color"], alpha=0.1, linewidth=0)

    ticks = sorted(distinct(rows, x))
    if ticks and ticks[0] > 0 and x not in ("bits_per_value", "layer", "step"):
        axes.set_xscale("log", base=2)
        if x == "sent_bytes":  # These are no round numbers.
            ticks = [2**power for power in range(ticks[0].bit_length() - 1, ticks[-1].bit_length() + 1)]
        ticks = _spaced(ticks)
        axes.set_xticks(ticks, [_tick(x, value) for value in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    peaks = [max(row[y] for row in each) for each in split(rows, ["hardware"])]
    is_wide = bool(peaks) and max(peaks) > 30 * min(peaks)  # As when a CPU's curve lies under a GPU's.
    if (is_wide or y.startswith(("time", "relative_error", "wire", "kl"))) and any(row[y] > 0 for row in rows):
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(FuncFormatter(lambda value, _: _minor_label(axes, value)))
    elif y != "loss":
        axes.set_ylim(bottom=0)
    axes.set(xlabel=AXIS_LABELS.get(x, x), ylabel=AXIS_LABELS.get(y, y))
    axes.grid(True)


def draw_heat_map(axes: Axes, rows: Sequence[Row], y: str, limits: tuple[float, float]) -> None:
    """A cell is blank where that chunk size and SM count did not run, as when the message has too few chunks."""
    chunks, programs = sorted(distinct(rows, "chunk_bytes")), sorted(distinct(rows, "num_sm"))
    cells = np.full((len(chunks), len(programs)), np.nan)
    for point in split(rows, ["chunk_bytes", "num_sm"]):
        cells[chunks.index(point[0]["chunk_bytes"]), programs.index(point[0]["num_sm"])] = _summary(point, y)[0]
    image = axes.imshow(cells, origin="lower", aspect="auto", cmap="viridis", vmin=limits[0], vmax=limits[1])
    for (row, column), value in np.ndenumerate(cells):
        if not np.isnan(value):
            color = "black" if value > 0.4 * limits[0] + 0.6 * limits[1] else "white"
            axes.text(column, row, f"{value:.3g}", ha="center", va="center", color=color, fontsize=8)
    axes.set_xticks(range(len(programs)), [str(count) for count in programs])
    axes.set_yticks(range(len(chunks)), [format_bytes(size) for size in chunks])
    axes.set(xlabel=AXIS_LABELS["num_sm"], ylabel=AXIS_LABELS["chunk_bytes"])
    axes.figure.colorbar(image, ax=axes, label=AXIS_LABELS.get(y, y))


def _summary(rows: Sequence[Row], y: str) -> tuple[float, float, float]:
    """The median over repeated rows, and the widest of their ranges from the 10th to the 90th percentile."""
    spread = [row[y] for row in rows]
    if rows[0]["experiment"] == "accuracy":
        return (statistics.fmean(spread),) * 3  # Over the texts.
    for row in rows:
        for time_us in filter(None, (row["time_p10_us"], row["time_p90_us"])):
            if y == "time_us":
                spread.append(time_us)
            elif y.endswith("_gbps") and row["time_us"]:
                spread.append(row[y] * row["time_us"] / time_us)
    return statistics.median(row[y] for row in rows), min(spread), max(spread)


def _spaced(ticks: Sequence[float]) -> list[float]:
    """Drops the ticks whose labels would touch on a logarithmic axis."""
    closest = (ticks[-1] / ticks[0]) ** (1 / _MOST_TICKS)
    kept = [ticks[0]]
    for tick in ticks[1:]:
        if tick >= kept[-1] * closest:
            kept.append(tick)
    return kept


def _tick(column: str, value: float) -> str:
    return format_bytes(value) if column.endswith("_bytes") else f"{value:g}"


def _minor_label(axes: Axes, value: float) -> str:
    low, high = axes.get_ylim()
    return f"{value:g}" if high < 50 * low and f"{value:e}"[0] in "25" else ""
