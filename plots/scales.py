"""Chooses the scale and the ticks of an axis, from the rows of all the panels that share it."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from ..configs.formats.results import COLUMNS, Row
from ..configs.units import format_bytes
from .selection import distinct, split
from .speedup import SPEEDUP

_MOST_TICKS = 6
_WIDE = 30  # Values that differ by a larger factor need a logarithmic axis.
_COUNTED_EVENLY = ("layer", "step")


def scale_x(axes: Axes, rows: Sequence[Row], x: str) -> None:
    values = sorted(distinct(rows, x))
    if not values:
        return
    is_wide = values[0] > 0 and values[-1] > _WIDE * values[0]
    is_setting = COLUMNS.get(x) is int and values[0] > 0
    if not _are_integers(x, values):
        if is_wide:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _log_label(value)))
    elif (is_setting or is_wide) and x not in _COUNTED_EVENLY:
        axes.set_xscale("log", base=2)
        ticks = list(map(int, values))
        if x == "sent_bytes":  # These are no round numbers.
            ticks = [2**power for power in range(ticks[0].bit_length() - 1, ticks[-1].bit_length() + 1)]
        ticks = _spaced(ticks)
        axes.set_xticks(ticks, [format_bytes(tick) if x.endswith("_bytes") else f"{tick:,}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        _tick_integers(axes.xaxis)


def scale_y(axes: Axes, rows: Sequence[Row], y: str) -> None:
    if not (values := distinct(rows, y)):
        return
    peaks = [max(each) for group in split(rows, ["hardware"]) if (each := distinct(group, y))]
    peaks = [*values, 1] if y == SPEEDUP else peaks
    is_wide = min(peaks) > 0 and max(peaks) > _WIDE * min(peaks)  # As when a CPU's curve lies under a GPU's.
    spans_decades = y in COLUMNS and y.startswith(("time", "relative_error", "wire", "kl"))
    if (is_wide or spans_decades) and max(values) > 0 <= min(values):
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _log_label(value)))
        axes.yaxis.set_minor_formatter(FuncFormatter(lambda value, _: _minor_label(axes, value)))
        return
    if y != "loss" and min(values) >= 0:
        axes.set_ylim(bottom=0)
    if y != SPEEDUP and _are_integers(y, values):
        _tick_integers(axes.yaxis)


def _are_integers(column: str, values: Sequence[float]) -> bool:
    return COLUMNS[column] is int if column in COLUMNS else all(float(value).is_integer() for value in values)


def _tick_integers(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def _spaced(ticks: Sequence[int]) -> list[int]:
    """Drops the ticks whose labels would touch on a logarithmic axis."""
    closest = (ticks[-1] / ticks[0]) ** (1 / _MOST_TICKS)
    kept = [ticks[0]]
    for tick in ticks[1:]:
        if tick >= kept[-1] * closest:
            kept.append(tick)
    return kept


def _log_label(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e10 else f"{value:g}"


def _minor_label(axes: Axes, value: float) -> str:
    low, high = axes.get_ylim()
    return _log_label(value) if high < 3 * low or (high < 50 * low and f"{value:e}"[0] in "25") else ""
