"""Draws an overlap sweep: for each GEMM, when it and its collective ran, with no overlap and by each method."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from ..configs.results import Row
from ..parallel.timeline import spans_from_text
from .selection import split

_GEMM, _COLLECTIVE, _FUSED = "#0072B2", "#E69F00", "#009E73"
KEYS = [
    Patch(color=color, label=label)
    for color, label in ((_GEMM, "GEMM"), (_COLLECTIVE, "collective"), (_FUSED, "both in one launch"))
]


def draw_timelines(axes: Axes, rows: Sequence[Row]) -> None:
    """One band for the fastest setting of each method."""
    groups = split(rows, ["collective", "method", "atomic_gemm"])
    shown = [min(group, key=lambda row: row["time_us"]) for group in groups]
    for band, row in enumerate(shown):
        spans = spans_from_text(row["timeline"] or "")
        origin = min((span.start_us for span in spans), default=0)
        for name, start, end in spans:
            top, height, color = (-0.36, 0.72, _FUSED) if "matmul" in name else (0, 0.36, _COLLECTIVE)
            top, color = (-0.36, _GEMM) if name == "gemm" else (top, color)
            bar = [((start - origin) / 1e3, (end - start) / 1e3)]
            axes.broken_barh(bar, (band + top, height), facecolor=color, edgecolor="white", linewidth=0.5)
    axes.set_yticks(range(len(shown)), map(_label, shown), fontsize=7.5)
    axes.set(ylim=(max(len(shown), 3) - 0.5, -0.5), xlim=(0, None), xlabel="Time on rank 0 (ms)")
    axes.grid(True, axis="x")
    axes.set_axisbelow(True)


def _label(row: Row) -> str:
    if row["method"] == "none":
        return f"no overlap\n{row['collective']}"
    method = "atomic_gemm" if row["atomic_gemm"] else row["method"]
    splits = f" of {row['num_splits']}" if row["num_splits"] else ""
    slowdown = f", GEMM {row['gemm_slowdown']:.2f}x" if row["gemm_slowdown"] else ""
    return f"{method}{splits}, {row['num_sm']} SM\n{row['hidden_share']:.0%} hidden{slowdown}"
