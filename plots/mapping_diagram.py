"""Draws a mapping: ranks in a row under their nodes and islands, and each group as a line through its members."""

import bisect
import itertools
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..configs.mapping.rank_axis import Placement, RankAxis
from .style import RC, ResultFigure

_MOST_RANKS = 64
_MOST_LANES = 8
_GAP = 2  # The columns that stand for a stretch of ranks left out.
_LOOKS: dict[str | None, dict[str, Any]] = {
    None: {"color": "#009E73", "linestyle": "-", "marker": "o", "label": "stays inside"},
    "island": {"color": "#0072B2", "linestyle": "--", "marker": "s", "label": "crosses islands"},
    "node": {"color": "#D55E00", "linestyle": ":", "marker": "D", "label": "crosses nodes"},
}
_RING: dict[str, Any] = {"color": "black", "marker": "o", "markersize": 10, "fillstyle": "none", "linestyle": "none"}


def draw_layout(axes: Mapping[str, RankAxis], placement: Placement, rank: int, title: str, out: Path) -> Figure:
    """Saves one band per axis to `out`. Of a large world it shows the parts that explain the groups of `rank`."""
    columns = _Columns(axes, placement, rank)
    lanes = {name: _lanes(axis, columns.ranks, rank) for name, axis in axes.items()}
    heights = [max(2, len(each)) + 0.6 for each in lanes.values()]
    with matplotlib.rc_context(RC):
        width = max(5.5, 1.5 + 0.2 * columns.width)
        figure = ResultFigure((width, 1.9 + 0.17 * sum(heights) + 0.1 * len(axes)), layout="constrained")
        bands = figure.subplots(len(axes), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for band, (name, axis) in zip(bands, axes.items(), strict=True):
            _draw_hardware(band, columns, placement, labelled=band is bands[0])
            _draw_groups(band, name, axis, lanes[name], columns, placement, rank)
        bands[-1].set_xticks(list(columns.x.values()), map(str, columns.ranks), fontsize=7)
        bands[-1].tick_params(labelrotation=90 * (columns.ranks[-1] > 99))
        bands[-1].set(xlim=(-0.5, columns.width - 0.5), xlabel="Rank")
        used = {placement.widest_crossing(group) for each in lanes.values() for lane in each for group in lane}
        keys = [Line2D([], [], **look) for crossing, look in _LOOKS.items() if crossing in used]
        keys.append(Line2D([], [], **_RING, label=f"rank {rank}"))
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), handlelength=3.5)
        figure.suptitle(textwrap.fill(title, int(13 * width)), fontsize=RC["axes.titlesize"])
        figure.save(out)
    return figure


class _Columns:
    """The ranks on show, and where each stands."""

    def __init__(self, axes: Mapping[str, RankAxis], placement: Placement, rank: int) -> None:
        world = range(next(iter(axes.values())).world_size)
        shown = set(world[:_MOST_RANKS])
        if len(world) > _MOST_RANKS:
            # The neighbourhood of the rank, then of the ends and the second member of each of its groups.
            block = placement.node_size if 4 <= placement.node_size <= 16 else 8
            groups = [axis.group(rank) for axis in axes.values()]
            wanted = [rank, *(member for group in groups for member in (*group[:2], group[-1])), world[-1], 0]
            firsts = list(dict.fromkeys(member // block * block for member in wanted))[: _MOST_RANKS // block]
            shown = {member for first in firsts for member in world[first : first + block]}
        self.ranks = sorted(shown)
        self.x: dict[int, int] = {}
        self.gaps: list[float] = []
        self.width = 0
        for before, after in itertools.pairwise([-1, *self.ranks, len(world)]):
            if after > before + 1:
                self.gaps.append(self.width + (_GAP - 1) / 2)
                self.width += _GAP
            if after in world:
                self.x[after] = self.width
                self.width += 1

    def span(self, group: range) -> tuple[float, float]:
        """An end that is left out reaches a little way into its gap."""
        first = self.ranks[bisect.bisect_left(self.ranks, group[0])]
        last = self.ranks[bisect.bisect_right(self.ranks, group[-1]) - 1]
        return self.x[first] - (first != group[0]), self.x[last] + (last != group[-1])


def _lanes(axis: RankAxis, shown: list[int], rank: int) -> list[list[range]]:
    """The groups with a member on show. Those whose first ranks are equal modulo the stride never overlap."""
    lanes: dict[int, list[range]] = {}
    for group in dict.fromkeys(axis.group(member) for member in (rank, *shown)):
        lanes.setdefault(group[0] % axis.stride if axis.size > 1 else 0, []).append(group)
    nearest = sorted(lanes, key=lambda lane: abs(lane // _MOST_LANES - rank % axis.stride // _MOST_LANES))
    return [lanes[lane] for lane in sorted(nearest[:_MOST_LANES])]


def _draw_hardware(band: Axes, columns: _Columns, placement: Placement, labelled: bool) -> None:
    def stretches(size: int) -> list[tuple[int, float, float]]:
        runs = itertools.groupby(columns.ranks, lambda rank: (rank // size, columns.x[rank] - rank))
        spans = [(number, [columns.x[rank] for rank in run]) for (number, _), run in runs]
        return [(number, xs[0] - 0.5, xs[-1] + 0.5) for number, xs in spans]

    def label(text: str, x: float, lift: float, size: float) -> None:
        band.annotate(text, (x, 1), (0, lift), ("data", "axes fraction"), "offset points", ha="center", fontsize=size)

    zoom = max(1, 20 / columns.width)  # A few ranks are spread over the figure's least width.
    has_islands = placement.island_size < placement.node_size
    for number, left, right in stretches(placement.island_size):
        band.axvspan(left, right, color="#e9e9e9" if number % 2 else "#f6f6f6", linewidth=0)
        if labelled and has_islands:
            label(_fitted("island", number, zoom * (right - left)), (left + right) / 2, 3, 7)
    for number, left, right in stretches(placement.node_size):
        if labelled:
            label(_fitted("node", number, zoom * (right - left)), (left + right) / 2, 3 + 10 * has_islands, 8)
    for rank, column in columns.x.items():
        for side in (0, 1):
            if (rank + side) % placement.node_size == 0:
                band.axvline(column + side - 0.5, color="#777777", linewidth=0.8, clip_on=False)
    for x in columns.gaps if labelled else []:
        label("…", x, 3, 9)


def _fitted(kind: str, number: int, columns: float) -> str:
    """The longest label that fits over that many columns."""
    return next((text for text in (f"{kind} {number}", f"{kind[0]}{number}") if len(text) <= 3 * columns), "")


def _draw_groups(
    band: Axes, name: str, axis: RankAxis, lanes: list[list[range]], columns: _Columns, placement: Placement, rank: int
) -> None:
    for y, lane in enumerate(lanes):
        for group in lane:
            look = _LOOKS[placement.widest_crossing(group)]
            members = [x for member, x in columns.x.items() if member in group]
            band.plot(columns.span(group), [y, y], color=look["color"], linestyle=look["linestyle"], linewidth=1.2)
            band.plot(members, [y] * len(members), color=look["color"], marker=look["marker"], linestyle="none")
            if rank in group:
                band.plot(columns.x[rank], y, **_RING)
    count, drawn = axis.world_size // axis.size, sum(map(len, lanes))
    caption = f"{name}\n{f'{drawn} of ' if drawn < count else ''}{count:,} {'groups' if count > 1 else 'group'}"
    band.set_ylabel(caption, rotation=0, ha="right", va="center")
    margin = 0.8 + 0.5 * (len(lanes) == 1)
    band.set(yticks=[], ylim=(len(lanes) - 1 + margin, -margin))
    band.tick_params(length=0)
    band.spines[:].set_visible(False)
