"""What the model knows of common systems, and how a user's own nccl-tests log replaces that."""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ...configs.nccl_log import read_nccl_log
from ...configs.results import PathLike
from .curves import Curve, bus_bytes, fit_curve


@dataclass(frozen=True)
class System:
    """Bandwidths are in GB/s, each way.

    Attributes:
        nccl: NCCL's curve inside one machine, by the number of ranks.
        signal_us: One signal and the wait for it. A launch costs as much.
        sm_gbps: The loads and stores that one program gets through.
        memory_gbps: Those that all programs together do.
        network_gbps: Per rank.
        island_size: Ranks whose links to each other are faster than the one link to the machine's other ranks.
        host_us: The host's work for one chunk over a process group.
        peer_us: What each other machine adds to that.
        fastest_link_gbps: A limit on the bandwidth of our kernels, where `nccl` may come from adding in the switch.
        logged: NCCL's curve over several machines, by the number of ranks, where a log gave it.
    """

    name: str
    nccl: Mapping[int, Curve]
    signal_us: float
    sm_gbps: float
    memory_gbps: float
    network_gbps: float
    network_latency_us: float = 10.0
    machine_size: int = 8
    island_size: int | None = None
    host_us: float = 500.0
    peer_us: float = 4.0
    device_type: str = "cuda"
    fastest_link_gbps: float = math.inf
    logged: Mapping[int, Curve] = field(default_factory=dict)

    def nccl_curve(self, ranks: int) -> Curve:
        """Latency grows with the steps of a ring. Bandwidth is that of the slowest link that the ranks cross."""
        counts = sorted(self.nccl)
        curve = Curve(
            *(
                float(np.interp(ranks, counts, values))
                for values in zip(*map(self.nccl.__getitem__, counts), strict=True)
            )
        )
        if self.island_size is None:
            return curve
        alike = self.nccl[counts[0] if ranks <= self.island_size else counts[-1]]
        return curve._replace(quick_gbps=alike.quick_gbps, bulk_gbps=alike.bulk_gbps)

    @property
    def link_gbps(self) -> float:
        """From the fewest ranks, since with more NCCL may add inside the switch, which our kernels cannot."""
        return min(self.nccl[min(self.nccl)].bulk_gbps, self.fastest_link_gbps)

    @property
    def between_islands_gbps(self) -> float:
        return self.nccl[max(self.nccl)].bulk_gbps


# Fitted by fit.py to NVIDIA's timings of NCCL 2.27 and 2.29, in ai-dynamo/aiconfigurator (Apache-2.0).
_NCCL: dict[str, dict[int, Curve]] = {
    "a100_sxm": {2: Curve(10.1, 35.4, 36.4, 189), 8: Curve(23.6, 121, 85, 227)},
    "h100_sxm": {2: Curve(6.48, 107, 19.9, 306), 8: Curve(15.8, 196, 56.9, 454)},
    "h200_sxm": {2: Curve(6.66, 128, 17.4, 296), 8: Curve(17.7, 207, 75, 479)},
    "b200_sxm": {2: Curve(10.3, 236, 22.9, 545), 8: Curve(25.4, 330, 91.5, 763)},
    "rtx_pro_6000_server": {2: Curve(6.29, 19.8, 16.5, 37.1), 8: Curve(24.5, 10.5, 64, 24.2)},
}
# The signal is half the base latency in NCCL 2.30's model of its symmetric kernels, and the rate per SM is that
# model's too. Memory is at 85% of its data sheet. The networks and the islands are assumptions: usual for such a host.
SYSTEMS = {
    "a100_sxm": System("A100-SXM4-80GB", _NCCL["a100_sxm"], 3.9, 70, 1730, 25),
    "h100_sxm": System("H100 80GB HBM3", _NCCL["h100_sxm"], 3.9, 70, 2850, 50),
    "h200_sxm": System("H200", _NCCL["h200_sxm"], 3.9, 70, 4080, 50),
    "b200_sxm": System("B200", _NCCL["b200_sxm"], 9.75, 59, 6800, 50),
    "rtx_pro_6000_server": System(
        "RTX PRO 6000 on PCIe", _NCCL["rtx_pro_6000_server"], 9.75, 59, 1360, 6.25, island_size=4
    ),
    # One core per machine, with Gloo as the baseline. Its rate is about int8's in shared memory.
    "cpu_1gbit": System("CPU core", {}, 0, 8, math.inf, 0.125, 100, machine_size=1, device_type="cpu"),
}
_FALLBACK = "h100_sxm"
# The same chip on PCIe, or with an NVLink bridge, is another system.
_GPU_NAMES = {
    "a100_sxm": r"\bA100-SXM",
    "h100_sxm": r"\bH100 80GB HBM3",
    "h200_sxm": r"\bH200\b(?! NVL)",
    "b200_sxm": r"\bB200\b",
    "rtx_pro_6000_server": r"\bRTX PRO 6000\b",
}


def system_for_gpu(name: str) -> System | None:
    return next((SYSTEMS[key] for key, pattern in _GPU_NAMES.items() if re.search(pattern, name)), None)


def system_from_log(path: PathLike, base: System | None) -> tuple[System, int]:
    """The system, and the log's number of ranks. What the log cannot show is from `base`, or its GPU's profile."""
    rows = [row for row in read_nccl_log(path) if row["collective"] == "all_reduce"]
    if len({row["hardware"] for row in rows}) != 1:
        raise ValueError(f"{path} must hold all_reduce_perf's output for one set of GPUs")
    ranks, described = rows[0]["ranks"], re.fullmatch(r"\d+ x (.*?)(?:, on (\d+) machines)?", rows[0]["hardware"])
    assert described
    name, machines = described[1], int(described[2] or 1)
    if (base := base or system_for_gpu(name)) is None:
        warnings.warn(f"{name} has no profile, so what {path} cannot show is {_FALLBACK}'s", stacklevel=3)
        base = SYSTEMS[_FALLBACK]
    try:
        curve = fit_curve([row["size_bytes"] for row in rows], [row["time_us"] for row in rows], ranks)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if machines == 1:
        # Ranks inside one island are missing from a log that spans several.
        inner = {min(base.nccl): base.nccl[min(base.nccl)]} if ranks > (base.island_size or ranks) else {}
        # The profile's pair is faster than the log where the links are slow, and slower where the switch adds.
        base = replace(base, fastest_link_gbps=base.link_gbps)
        return replace(base, name=name, nccl=inner | {ranks: curve}, machine_size=max(ranks, base.machine_size)), ranks
    size = -(-ranks // machines)
    inside_us = base.nccl_curve(size).latency_us if size > 1 else 0
    latency = max(curve.latency_us - inside_us, 1) / (2 * math.ceil(math.log2(machines)))
    share = bus_bytes(1 / size, machines) / bus_bytes(1, ranks)
    network = {"network_gbps": curve.bulk_gbps * share, "network_latency_us": latency}
    return replace(base, name=name, machine_size=size, logged={ranks: curve}, **network), ranks
