"""The time of an all-reduce, NCCL's and ours.

Ours is a latency, and then stages that work on different chunks at once: the links, the SMs and the host. The slowest
stage takes its whole time, and each of the others adds only what it spends on one chunk.
"""

import math
from typing import NamedTuple

import torch

from ...configs.comm import CommConfig
from ...kernels.layout import MAX_PROGRAMS
from ...kernels.plan import Plan, Resources, plan_call
from ...parallel.topology import DEFAULT_SM
from .curves import bus_bytes
from .systems import System

_HOPS = {"one_shot": 1, "two_shot": 2, "hierarchical": 4}
_ROTATION_COST = 2.0  # In the audit, and on a CPU, rotated codecs do about this much more work.


class Estimate(NamedTuple):
    time_us: float
    bound_by: str
    plan: Plan


def count_machines(system: System, ranks: int) -> int:
    if ranks > system.machine_size and ranks % system.machine_size:
        raise ValueError(f"ranks={ranks} does not fill machines of {system.machine_size}")
    return -(-ranks // system.machine_size)


def baseline_us(system: System, ranks: int, size_bytes: int) -> float:
    """Between machines it is a tree of machines, and each rank's network link carries its share of the message."""
    if ranks in system.logged:
        return float(system.logged[ranks].time_us(bus_bytes(size_bytes, ranks)))
    machines = count_machines(system, ranks)
    inside = ranks // machines
    curve = system.nccl_curve(inside) if inside > 1 else None
    inside_us = float(curve.time_us(bus_bytes(size_bytes, inside))) if curve else 0
    network_us = bus_bytes(size_bytes / inside, machines) / system.network_gbps / 1e3
    latency_us = 2 * math.ceil(math.log2(machines)) * system.network_latency_us
    return latency_us + max(inside_us, (curve.latency_us if curve else 0) + network_us)


def estimate(system: System, ranks: int, size_bytes: int, dtype: torch.dtype, config: CommConfig) -> Estimate:
    machines = count_machines(system, ranks)
    plan = plan_call(config, size_bytes // dtype.itemsize, dtype, _resources(system, ranks, machines))
    wire, algorithm, programs = plan._wire, plan._algorithm.name, plan.config.num_sm
    encoded = size_bytes * wire.PACKET_BYTES / (wire.TILE * dtype.itemsize)
    sent = (ranks - 1) * encoded if algorithm == "one_shot" else bus_bytes(encoded, ranks)

    def leaving(size: int) -> float:
        """What one rank sends out of its group of `size` consecutive ranks."""
        if algorithm == "hierarchical" and size % (plan.config.ranks_per_numa or 1) == 0:
            return 2 * encoded / (plan.config.ranks_per_numa or 1) * (ranks - size) / ranks
        return sent * (ranks - size) / (ranks - 1)

    inside, stages = ranks // machines, {}
    if inside > 1:
        stages["links"] = (sent - leaving(inside)) / system.link_gbps
    if system.island_size and inside > system.island_size:
        island = system.island_size
        stages["the link between islands"] = island * (leaving(island) - leaving(inside)) / system.between_islands_gbps
    if machines > 1:
        stages["network"] = leaving(inside) / system.network_gbps
    # The input is read and the output written. What is sent, and this rank's own packets, are written and read again.
    moved = (2 * size_bytes + 2 * (sent + encoded * 2 / ranks)) * (_ROTATION_COST if wire.ROTATED else 1)
    all_programs = programs or (math.inf if system.device_type == "cuda" else 1)
    stages["SMs"] = moved / min(all_programs * system.sm_gbps, system.memory_gbps)
    stages = {name: nanoseconds / 1e3 for name, nanoseconds in stages.items()}

    chunks = math.ceil(size_bytes / (plan.config.chunk_bytes or 1) / (programs or 1))
    latency_us = (1 + _HOPS[algorithm]) * system.signal_us
    if not programs:
        # Over a process group the ranks first compare their calls, and then make two exchanges.
        latency_us += baseline_us(system, ranks, 0) + 2 * system.network_latency_us * (machines > 1)
        stages["host"] = chunks * (system.host_us + (machines - 1) * system.peer_us)
        if system.device_type == "cpu":
            stages["SMs"] += stages.pop("host")  # One core does both.
    slowest = max(stages, key=stages.__getitem__)
    time_us = latency_us + stages[slowest] + (sum(stages.values()) - stages[slowest]) / chunks
    return Estimate(time_us, "latency" if latency_us > stages[slowest] else slowest, plan)


def _resources(system: System, ranks: int, machines: int) -> Resources:
    transport = "symmetric_memory" if machines == 1 else "process_group"
    island_size = system.machine_size if machines > 1 and system.machine_size > 1 else None
    sms = DEFAULT_SM[system.device_type], MAX_PROGRAMS.value
    return Resources(system.device_type, ranks, *sms, None, transport, "", island_size, system.island_size, machines)
