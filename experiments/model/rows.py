"""The model's times as rows of results."""

from ...configs.comm import CommConfig
from ...configs.formats.results import Row, make_row
from ..harness.cells import config_cells, requested_cells, short_digest, speed_cells
from .cost import Estimate, baseline_us, count_nodes
from .systems import SYSTEMS, System

# What fit.py finds against FlashInfer's table. A test keeps it true.
KNOWN_ERROR = "The model is off by up to 23% on 5 published H200 times, and is untested against these kernels."


def modelled_row(system: System, ranks: int) -> Row:
    """It lacks a message and a time."""
    nodes = count_nodes(system, ranks)
    network = f", on {nodes} machines with {system.network_gbps:.3g} GB/s per rank" if nodes > 1 else ""
    origin = {"source": "modelled", "device": system.device_type, "hardware": f"{ranks} x {system.name}{network}"}
    # Two systems of one name must not share a curve.
    origin |= {} if system in SYSTEMS.values() else {"code_digest": short_digest(system)}
    versions = KNOWN_ERROR if system.device_type == "cuda" else None
    return make_row(
        experiment="size", status="ok", collective="all_reduce", op="sum", ranks=ranks, versions=versions, **origin
    )


def requested_row(blank: Row, config: CommConfig) -> Row:
    cells = requested_cells(config)
    digests = filter(None, (blank["code_digest"], cells["code_digest"]))
    return blank | cells | {"code_digest": "-".join(digests) or None}


def baseline_row(blank: Row, system: System) -> Row:
    name = "nccl" if system.device_type == "cuda" else "gloo"
    time_us = baseline_us(system, blank["ranks"], blank["size_bytes"])
    return blank | speed_cells(blank, time_us) | {"implementation": name}


def our_row(blank: Row, estimate: Estimate) -> Row:
    plan, note = estimate.plan, f"bound by {estimate.bound_by}"
    cells = {"implementation": "thinreduce", "wire_bytes": plan.wire_bytes, "note": note}
    return blank | config_cells(plan.config) | speed_cells(blank, estimate.time_us) | cells
