"""Draws what each program of each rank did, and when."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from ..configs.formats.chrome_trace import ProgramSpan
from ..configs.formats.results import PathLike
from .style import RC, ResultFigure

_COLORS = {"scatter": "#0072B2", "reduce": "#D55E00", "gather": "#009E73"}
_IDLE = {"signal": "#555555", "wait": "#CCCCCC", "other": "#F0E9D2"}
_MORE_COLORS = ["#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933", "#332288", "#8C510A", "#44AA99"]
_MOST_PROGRAMS = 8  # Of a rank, so that each stays visible.
_LINE_INCHES, _WIDTH_INCHES = 0.075, 9


def draw_traces(traces: Sequence[tuple[Sequence[ProgramSpan], str]], out: PathLike | None) -> ResultFigure:
    """One panel for each list of spans, under its title."""
    names = dict.fromkeys(span.name for spans, _ in traces for span in spans)
    unknown = [name for name in names if name not in _COLORS | _IDLE]
    colors = _COLORS | dict(zip(unknown, itertools.cycle(_MORE_COLORS))) | _IDLE
    with matplotlib.rc_context(RC):
        figure, heights = ResultFigure(layout="constrained"), list[float]()
        panels = figure.subplots(len(traces), sharex=True, squeeze=False)[:, 0]
        for axes, (spans, title) in zip(panels, traces, strict=True):
            heights.append(max(1.2, _LINE_INCHES * _draw_spans(axes, spans, colors)))
            axes.set_title(title)
        panels[0].set_xlim(0, 1.01 * max(span.end_us for spans, _ in traces for span in spans))
        panels[-1].set_xlabel("Time (µs)")
        keys = [Patch(color=color, label=name) for name, color in colors.items() if name in names]
        figure.legend(handles=keys, loc="outside lower center", ncols=min(len(keys), 8))
        figure.set_size_inches(_WIDTH_INCHES, len(traces) * (max(heights) + 0.5) + 0.8)
        if out is not None:
            figure.save(Path(out))
    return figure


def _draw_spans(axes: Axes, spans: Sequence[ProgramSpan], colors: dict[str, str]) -> int:
    """Returns the number of lines. A rank's programs lie below each other, and an empty line parts the ranks."""
    ranks, programs = 1 + max(span.rank for span in spans), 1 + max(span.program for span in spans)
    shown, boxes = min(programs, _MOST_PROGRAMS), defaultdict(list)
    line_of = {line * (programs - 1) // max(1, shown - 1): line for line in range(shown)}
    for rank, program, name, start, end in spans:
        if program in line_of:
            top = rank * (shown + 1) + line_of[program]
            boxes[name].append([(start, top), (end, top), (end, top + 0.85), (start, top + 0.85)])
    for name, corners in boxes.items():
        axes.add_collection(PolyCollection(corners, facecolors=colors[name], linewidths=0))
    axes.set_yticks(
        [rank * (shown + 1) + shown / 2 for rank in range(ranks)], [f"rank {rank}" for rank in range(ranks)]
    )
    axes.set(
        ylim=(ranks * (shown + 1) - 0.5, -0.5),
        ylabel="Programs" if shown == programs else f"{shown} of {programs} programs",
    )
    return ranks * (shown + 1)
