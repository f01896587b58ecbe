"""`thinreduce.predict`: would quantizing pay on this system?"""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch

from ...configs.checks import require_choice, require_positive_int
from ...configs.comm import CommConfig, config_or_default, name_of
from ...configs.results import PathLike, Row, bandwidths, make_row, rounded
from ...configs.units import parse_bytes
from ..job import as_list, message_sizes, parse_dtype
from .cost import baseline_us, count_machines, estimate
from .systems import SYSTEMS, System, system_for_gpu, system_from_log


def predict(
    system: str | None = None,
    *,
    log: PathLike | None = None,
    ranks: Any = None,
    codec: Any = ("fp8_e4m3", "int8_hadamard", "int4"),
    config: CommConfig | None = None,
    dtype: torch.dtype | str = "bf16",
    min_bytes: int | str = "16K",
    max_bytes: int | str | None = None,
    factor: int = 4,
    ranks_per_machine: int | None = None,
    network_gbps: float | None = None,
    network_latency_us: float | None = None,
) -> list[Row]:
    """Modelled rows for the baseline's all-reduce and for ours. Each of ours has in `note` what bounds it.

    `system` names a profile: by default this machine's GPU's, or else "h100_sxm". With `log`, the output of nccl-tests'
    all_reduce_perf, the profile is fitted to that. `ranks` and `codec` take one value or a list. `network_gbps` is in
    GB/s per rank. docs/tuning.md has the model and its error.
    """
    profile, logged_ranks = _profile(system, log)
    profile = _with_changes(profile, ranks_per_machine, network_gbps, network_latency_us)
    config, element = config_or_default(config), parse_dtype(dtype)
    configs = [replace(config, codec=each) for each in as_list("codec", codec)]
    if not isinstance(config.algorithm, str):
        raise ValueError("the model knows only the built-in algorithms")
    largest = max(parse_bytes(min_bytes), 1 << 30) if max_bytes is None else max_bytes
    sizes = [
        size for size in message_sizes("size", "cuda", min_bytes, largest, factor, None) if size >= element.itemsize
    ]
    if not sizes:
        raise ValueError(f"max_bytes={max_bytes} is less than one element")
    rows = []
    for count in as_list("ranks", logged_ranks or max(2, profile.machine_size) if ranks is None else ranks):
        require_positive_int("ranks", count)
        if count < 2:
            raise ValueError("ranks must be 2 or more")
        rows += [row for size in sizes for row in _rows(profile, count, size, element, configs)]
    return rows


def _profile(name: str | None, log: PathLike | None) -> tuple[System, int | None]:
    if name is not None:
        require_choice("system", name, [key for key, each in SYSTEMS.items() if each.nccl or not log])
    if log:
        return system_from_log(log, SYSTEMS[name] if name else None)
    if name or not torch.cuda.is_available():
        return SYSTEMS[name or "h100_sxm"], None
    if (own := system_for_gpu(gpu := torch.cuda.get_device_name())) is None:
        warnings.warn(f"{gpu} has no profile, so this is for h100_sxm: give an nccl-tests log instead", stacklevel=3)
    return own or SYSTEMS["h100_sxm"], None


def _with_changes(system: System, machine_size: int | None, gbps: float | None, latency_us: float | None) -> System:
    changes: dict[str, Any] = {"network_gbps": gbps, "network_latency_us": latency_us}
    for name, value in changes.items():
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"{name} must be a positive number, not {value!r}")
    if machine_size is not None:
        require_positive_int("ranks_per_machine", machine_size)
        if machine_size > (most := 16 if system.nccl else 1):
            raise ValueError(f"ranks_per_machine must be at most {most} on this system, not {machine_size}")
    changes["machine_size"] = machine_size
    changes = {name: value for name, value in changes.items() if value}
    return replace(system, **changes, logged={}) if changes else system


def _rows(system: System, ranks: int, size: int, dtype: torch.dtype, configs: list[CommConfig]) -> list[Row]:
    machines = count_machines(system, ranks)
    network = f", on {machines} machines with {system.network_gbps:.3g} GB/s per rank" * (machines > 1)
    common = {"experiment": "size", "status": "ok", "source": "modelled", "collective": "all_reduce", "op": "sum"}
    point = {"size_bytes": size, "count": size // dtype.itemsize, "dtype": str(dtype).removeprefix("torch.")}
    place = {"ranks": ranks, "device": system.device_type, "hardware": f"{ranks} x {system.name}{network}"}

    def row(time_us: float, **cells: Any) -> Row:
        speed = zip(("time_us", "algbw_gbps", "busbw_gbps"), (time_us, *bandwidths(size, time_us, ranks)), strict=True)
        return make_row(**common, **point, **place, **{name: rounded(value) for name, value in speed}, **cells)

    rows = [row(baseline_us(system, ranks, size), implementation="nccl" if system.device_type == "cuda" else "gloo")]
    for config in configs:
        # On a machine with islands, a user would set them.
        has_choice = config.algorithm == "auto" and not config.ranks_per_numa and machines == 1 and system.island_size
        choices = [config, *[replace(config, algorithm="hierarchical")] * bool(has_choice and ranks % has_choice == 0)]
        time_us, bound_by, plan = min(
            (estimate(system, ranks, size, dtype, each) for each in choices), key=lambda each: each[0]
        )
        settings = {
            name: getattr(plan.config, name)
            for name in ("algorithm", "transport", "group_size", "chunk_bytes", "num_sm")
        }
        cells = {"codec": name_of(config.codec), "wire_bytes": plan.wire_bytes, "note": f"bound by {bound_by}"}
        rows.append(row(time_us, implementation="thinreduce", **settings, **cells))
    return rows
