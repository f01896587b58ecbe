"""One look for all figures, readable in print and to colour-blind readers."""

import io
import itertools
import operator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..configs.formats.atomic_write import replace_file

RC: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "legend.handlelength": 3.4,  # Long enough to show the dashes.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    "text.parse_math": False,  # Labels come from users, and may hold a dollar sign.
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
}

AXIS_LABELS = {
    "size_bytes": "Message size",
    "chunk_bytes": "Chunk size",
    "num_sm": "Programs per rank (num_sm)",
    "busbw_gbps": "Bus bandwidth (GB/s)",
    "algbw_gbps": "Algorithm bandwidth (GB/s)",
    "time_us": "Time (µs)",
    "relative_error": "Relative L2 error",
    "bits_per_value": "Bits per value on the wire",
    "kl_divergence": "KL divergence vs. unquantized",
    "ranks": "Ranks",
    "hidden_share": "Share of the collective that is hidden",
    "layer": "Row-parallel layer",
    "step": "Step",
    "loss": "Held-out loss",
    "sent_bytes": "Bytes sent per rank, so far",
    "wire_bytes": "Bytes sent per rank",
}

# From the palettes of Okabe and Ito, Tol and Brewer. The usual series keep their look from figure to figure.
_COLORS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933", "#332288", "#8C510A"]
_COLORS += ["#E31A1C", "#6A3D9A", "#44AA99", "#F781BF", "#1B5E20", "#708090"]
_MARKERS = ["o", "s", "^", "D", "v", "P", "X", "<", ">", "p"]
_USUAL = ("fp8_e4m3", "int8", "none")
_DASHES = ["-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (4, 1, 1, 1, 1, 1)), (0, (9, 2))]
_GREYS, _BASELINE_MARKERS = ["#222222", "#888888"], ["x", "+", "1", "*", "|"]


class ResultFigure(Figure):
    """Shows itself in a notebook, although it was made without pyplot's global state."""

    def save(self, path: Path) -> None:
        """Unlike `savefig`, it leaves an older figure intact if drawing or writing fails."""
        if (kind := path.suffix.lower()[1:]) not in ("png", "pdf", "svg"):
            raise ValueError(f"{path} must end in .png, .pdf or .svg")
        self.savefig(image := io.BytesIO(), format=kind)
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, image.getvalue())

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


class Styles:
    """Gives each series of a figure a look: colour by name and kernel, and dashes by variant.

    Any two differ in at least two of colour, dashes and marker, for as long as there are such looks.
    """

    def __init__(self) -> None:
        self._hues = {False: list(_USUAL), True: list[str]()}
        self._first_kernels: dict[str, str] = {}
        self._variants: list[str] = []
        self._looks: dict[tuple[str, str], tuple[Any, ...]] = {}

    def of(self, name: str, kernel: str, variant: str, is_baseline: bool) -> dict[str, Any]:
        if (name, variant) not in self._looks:
            hue = name if self._first_kernels.setdefault(name, kernel) == kernel else f"{name}, {kernel}"
            self._looks[name, variant] = self._new_look(hue, variant, is_baseline)
        return dict(zip(("color", "linestyle", "marker"), self._looks[name, variant], strict=True))

    def _new_look(self, hue: str, variant: str, is_baseline: bool) -> tuple[Any, ...]:
        index = _position(self._hues[is_baseline], hue)
        if is_baseline:
            choices = _from(_GREYS, index), _from(_DASHES[1:], index), _from(_BASELINE_MARKERS, index)
        else:
            step = _position(self._variants, variant)
            choices = _from(_COLORS, index), _from(_DASHES, step), _from(_MARKERS, index + len(_USUAL) * step)
        for most_shared in (1, 2):
            for look in itertools.product(*choices):
                if all(sum(map(operator.eq, look, used)) <= most_shared for used in self._looks.values()):
                    return look
        raise ValueError("these rows make too many curves to tell apart: narrow them with `where`")


def _position(seen: list[str], name: str) -> int:
    if name not in seen:
        seen.append(name)
    return seen.index(name)


def _from(choices: list[Any], first: int) -> list[Any]:
    return choices[first % len(choices) :] + choices[: first % len(choices)]
