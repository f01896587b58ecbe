"""NCCL's all-reduce time against message size, as the faster of two straight lines, and their fit to measurements.

NCCL has a protocol with little latency and part of the bandwidth, and another with the reverse.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Curve(NamedTuple):
    """Bandwidths are bus bandwidths, in GB/s."""

    latency_us: float
    quick_gbps: float
    bulk_latency_us: float
    bulk_gbps: float

    def time_us(self, bus_bytes: Any) -> Any:
        quick = self.latency_us + bus_bytes / self.quick_gbps / 1e3
        return np.minimum(quick, self.bulk_latency_us + bus_bytes / self.bulk_gbps / 1e3)


def bus_bytes(size_bytes: Any, ranks: int) -> Any:
    """What each rank sends in an all-reduce that is made of a reduce-scatter and an all-gather."""
    return 2 * (ranks - 1) / ranks * size_bytes


def fit_curve(sizes: Sequence[int], times_us: Sequence[float], ranks: int) -> Curve:
    """The least mean error of the logarithm, on a grid. That is robust to the odd slow point."""
    sent, times = bus_bytes(np.array(sizes, dtype=float), ranks), np.array(times_us)
    if len(set(sizes)) < 4 or times.max() < 8 * times.min():
        raise ValueError("the sizes must reach from bound by latency to bound by bandwidth: run with -b 1K -e 1G -f 2")
    latency, share, longer, bulk = np.meshgrid(
        times.min() * np.geomspace(0.7, 1.6, 10),
        np.geomspace(0.1, 1, 12),
        np.geomspace(1, 40, 24),
        (sent / times / 1e3).max() * np.geomspace(0.85, 1.3, 22),
        indexing="ij",
    )
    grid = np.stack([latency, share * bulk, longer * latency, bulk]).reshape(4, -1)
    errors = sum(np.abs(np.log(Curve(*grid).time_us(size) / time)) for size, time in zip(sent, times, strict=True))
    return Curve(*(float(f"{value:.3g}") for value in grid[:, np.argmin(errors)]))
