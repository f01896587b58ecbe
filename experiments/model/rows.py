"""The model's times as rows of results."""

from typing import Any

import torch

from ...configs.comm import name_of
from ...configs.formats.results import Row, bandwidths, make_row, rounded
from ..harness.config_cells import codec_cells
from .cost import Estimate, baseline_us, count_nodes
from .systems import System

# What fit.py finds against FlashInfer's table. A test keeps it true.
KNOWN_ERROR = "The model is off by up to 18% on 5 published H200 times, and is untested against these kernels."


def baseline_row(system: System, ranks: int, size_bytes: int, dtype: torch.dtype) -> Row:
    name = "nccl" if system.device_type == "cuda" else "gloo"
    return point_row(system, ranks, size_bytes, dtype, baseline_us(system, ranks, size_bytes), implementation=name)


def our_row(system: System, ranks: int, size_bytes: int, dtype: torch.dtype, estimate: Estimate) -> Row:
    config = estimate.plan.config
    cells = {name: getattr(config, name) for name in ("transport", "group_size", "chunk_bytes", "num_sm")}
    cells |= codec_cells(config) | {"algorithm": name_of(config.algorithm), "implementation": "thinreduce"}
    cells |= {"wire_bytes": estimate.plan.wire_bytes, "note": f"bound by {estimate.bound_by}"}
    return point_row(system, ranks, size_bytes, dtype, estimate.time_us, **cells)


def point_row(
    system: System, ranks: int, size_bytes: int, dtype: torch.dtype, time_us: float | None, **cells: Any
) -> Row:
    """Without a time, the point is skipped."""
    nodes = count_nodes(system, ranks)
    network = f", on {nodes} machines with {system.network_gbps:.3g} GB/s per rank" if nodes > 1 else ""
    cells |= {"experiment": "size", "source": "modelled", "collective": "all_reduce", "op": "sum"}
    cells |= {"size_bytes": size_bytes, "count": size_bytes // dtype.itemsize}
    cells |= {"dtype": str(dtype).removeprefix("torch."), "status": "skipped" if time_us is None else "ok"}
    cells |= {"ranks": ranks, "device": system.device_type, "hardware": f"{ranks} x {system.name}{network}"}
    if system.device_type == "cuda":
        cells["versions"] = KNOWN_ERROR
    if time_us is not None:
        speed = time_us, *bandwidths(size_bytes, time_us, ranks)
        cells |= dict(zip(("time_us", "algbw_gbps", "busbw_gbps"), map(rounded, speed), strict=True))
    return make_row(**cells)
