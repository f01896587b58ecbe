"""Draws when the GEMMs and the collectives of an overlap sweep ran."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from ..configs.formats.results import Row, Span, spans_from_text
from .selection import split

_GEMM, _COLLECTIVE, _FUSED, _OTHER = "#0072B2", "#E69F00", "#009E73", "#DDDDDD"
_KEYS = {_GEMM: "GEMM", _COLLECTIVE: "collective", _FUSED: "both in one launch", _OTHER: "other work, or waiting"}
TIMELINE_KEYS = [Patch(color=color, label=label) for color, label in _KEYS.items()]
_CLOSE_ENOUGH = 0.03


class _Band(NamedTuple):
    label: str
    spans: Sequence[Span]
    length_us: float = 0


def draw_timelines(axes: Axes, rows: Sequence[Row]) -> None:
    """For each collective: it and the GEMM alone, to which the labels compare, then each method's runs.

    Those are its fastest, and the one with the settings that were given.
    """
    bands = []
    for group in split(rows, ["collective"]):
        if group[0]["collective"] and group[0]["gemm_us"] and group[0]["collective_us"]:
            bands.append(_each_alone(group[0]))
        for method in split(group, ["method", "atomic_gemm"]):
            fastest = min(method, key=lambda row: row["time_us"])
            bands += [_run(row) for row in method if row is fastest or row["note"] == "as given"]
    for position, band in enumerate(bands):
        axes.broken_barh([(0, band.length_us / 1e3)], (position - 0.36, 0.72), facecolor=_OTHER, linewidth=0)
        for name, start, end in band.spans:
            top, height, color = (-0.36, 0.72, _FUSED) if "matmul" in name else (0, 0.36, _COLLECTIVE)
            top, color = (-0.36, _GEMM) if name == "gemm" else (top, color)
            bar = [(start / 1e3, (end - start) / 1e3)]
            axes.broken_barh(bar, (position + top, height), facecolor=color, edgecolor="white", linewidth=0.3)
    axes.set_yticks(range(len(bands)), [band.label for band in bands], fontsize=7.5)
    axes.set(ylim=(max(len(bands), 4) - 0.5, -0.5), xlabel="Time on the slowest rank (ms)")
    axes.grid(True, axis="x")


def _each_alone(row: Row) -> _Band:
    label = f"GEMM alone: {_ms(row['gemm_us'])}\n{row['collective']} alone: {_ms(row['collective_us'])}"
    return _Band(label, [Span("gemm", 0, row["gemm_us"]), Span(row["collective"], 0, row["collective_us"])])


def _run(row: Row) -> _Band:
    spans = spans_from_text(row["timeline"] or "")
    length_us = row["timeline_us"] or max((span.end_us for span in spans), default=row["time_us"])
    if row["method"] == "none":
        lines = [f"no overlap: {_ms(row['time_us'])}"]
    else:
        method = "atomic_gemm" if row["atomic_gemm"] else row["method"]
        splits = f" of {row['num_splits']}" if row["num_splits"] else ""
        programs = f", {row['num_sm']} SM" if row["num_sm"] else " settings"
        slowdown = f", GEMM {row['gemm_slowdown']:.2f}x" if row["gemm_slowdown"] else ""
        lines = [f"{method}{splits}{programs}: {_ms(row['time_us'])}", f"{row['hidden_share']:.0%} hidden{slowdown}"]
    if row["note"] == "as given":
        lines[-1] += ", as given"
    if abs(length_us / row["time_us"] - 1) > _CLOSE_ENOUGH:
        lines.append(f"(drawn: another run, of {_ms(length_us)})")
    return _Band("\n".join(lines), spans, length_us)


def _ms(microseconds: float) -> str:
    return f"{microseconds / 1e3:.3g} ms" if microseconds < 1e5 else f"{microseconds / 1e3:.0f} ms"
