"""One look for all figures, readable in print and to colour-blind readers."""

import io
import itertools
from typing import Any

from matplotlib.figure import Figure

RC: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    "text.parse_math": False,  # Labels come from users, and may hold a dollar sign.
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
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
    "kl_divergence": "KL divergence from the unquantized model",
    "layer": "Row-parallel layer",
    "step": "Step",
    "loss": "Held-out loss",
    "sent_bytes": "Bytes sent per rank, so far",
    "wire_bytes": "Bytes sent per rank",
}

# The palette of Okabe and Ito. The usual series keep their colour from figure to figure.
_FIXED = {"fp8_e4m3": ("#D55E00", "o"), "int8": ("#0072B2", "s"), "none": ("#009E73", "^")}
_OTHERS = [("#CC79A7", "D"), ("#E69F00", "v"), ("#56B4E9", "P"), ("#882255", "X"), ("#999933", "<"), ("#332288", ">")]
_BASELINES = [("#333333", "x"), ("#777777", "+"), ("#999999", "1"), ("#555555", "*")]
_DASHES = ["-", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2))]


class ResultFigure(Figure):
    """Shows itself in a notebook, although it was made without pyplot's global state."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


class Styles:
    """Gives each series of a figure a look: colour by name, and dashes for its variants."""

    def __init__(self) -> None:
        self._looks = dict(_FIXED)
        self._spare = {False: itertools.cycle(_OTHERS), True: itertools.cycle(_BASELINES)}
        self._variants: dict[str, list[str]] = {}

    def of(self, name: str, variant: str, is_baseline: bool) -> dict[str, Any]:
        if name not in self._looks:
            self._looks[name] = next(self._spare[is_baseline])
        variants = self._variants.setdefault(name, [])
        if variant not in variants:
            variants.append(variant)
        position = variants.index(variant)
        color, marker = self._looks[name]
        dashes = "--" if is_baseline and not position else _DASHES[position % len(_DASHES)]
        return {"color": color, "marker": marker, "linestyle": dashes}
