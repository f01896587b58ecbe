"""Reads the arguments that experiments share, and rejects a job that is too large before it starts."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ...configs.checks import require_choice, require_positive_int
from ...configs.comm import CommConfig
from ...configs.units import format_bytes, parse_bytes
from ...kernels.launch.catalog import codecs_of
from ...kernels.launch.plan import workspace_for
from ...kernels.launch.resources import Resources
from ...kernels.workspace_layout import MAX_PROGRAMS
from .ranks import is_launched_rank

Size = int | str | None  # Such as 4096 or "16K". None is the default.

MOST_POINTS = 100_000
MOST_SAMPLES = 1_000_000
_DTYPE_NAMES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}
_CGROUP_LIMITS = ("/sys/fs/cgroup/{}/memory.max", "/sys/fs/cgroup/memory/{}/memory.limit_in_bytes")
_SMALLEST_BYTES = 16 << 10
_LARGEST_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}


def as_list(name: str, value: Any) -> list[Any]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    values = list(itertools.islice(value, MOST_POINTS + 1)) if is_list else [value]
    if len(values) > MOST_POINTS:
        raise ValueError(f"{name} lists more than {MOST_POINTS:,} values")
    if not values:
        raise ValueError(f"{name} is an empty list")
    return list(dict.fromkeys(values))


def require_few_points(*lengths: int) -> None:
    if (points := math.prod(lengths)) > MOST_POINTS:
        raise ValueError(f"the lists multiply into {points:,} points, and the limit is {MOST_POINTS:,}: shorten them")


def combinations(axes: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    require_few_points(*map(len, axes.values()))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def require_samples(iterations: int, warmup: int) -> None:
    require_positive_int("iterations", iterations)
    if warmup != 0:
        require_positive_int("warmup", warmup)
    if max(iterations, warmup) > MOST_SAMPLES:
        raise ValueError(f"iterations and warmup must each be at most {MOST_SAMPLES:,}, not {max(iterations, warmup)}")


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    require_choice("dtype", name, _DTYPE_NAMES)
    return _DTYPE_NAMES[name]


def message_sizes(kind: str, device: str, smallest: Size, largest: Size, factor: int, limit: int | None) -> list[int]:
    """`limit` is the size of the user's input, which is also where a sweep over it ends by default."""
    first, last = (None if size is None else parse_bytes(size) for size in (smallest, largest))
    default_last = limit or _LARGEST_BYTES[device]
    if last is None:
        last = default_last if first is None else max(first, default_last) if kind == "size" else first
    if first is None:
        first = min(_SMALLEST_BYTES, last) if kind == "size" else last
    for name, value in (("min_bytes", first), ("max_bytes", last), ("factor", factor)):
        require_positive_int(name, value)
    if max(first, last) >= 2**63:
        raise ValueError("min_bytes and max_bytes must fit in 63 bits")
    if first > last or factor < 2:
        raise ValueError(f"sizes must rise from min_bytes to max_bytes by 2 or more, not {first} to {last} by {factor}")
    sizes = list(itertools.takewhile(lambda size: size <= last, (first * factor**step for step in itertools.count())))
    return [*sizes, last] if last == limit and last not in sizes else sizes


def usable_sizes(device: str, smallest: Size, largest: Size, factor: int, dtype: torch.dtype) -> list[int]:
    """Those of a size sweep that hold at least one element."""
    sizes = message_sizes("size", device, smallest, largest, factor, None)
    if sizes[-1] < dtype.itemsize:
        raise ValueError(f"max_bytes={largest} is less than one element")
    return [size for size in sizes if size >= dtype.itemsize]


def workspace_bytes(config: CommConfig, ranks: int, device: torch.device) -> int:
    """The least that each rank allocates for a communicator with this config."""
    with suppress(ValueError):  # The communicator will say why it is impossible.
        if config.transport != "process_group" and _ranks_on_this_node(ranks) == ranks:
            return workspace_for(config, Resources(device.type, ranks, default_sm=1, max_sm=MAX_PROGRAMS.value))
    return 0


def require_memory(bytes_per_rank: int, ranks: int, device: torch.device, what: str) -> None:
    """Linux would grant the allocations, and kill some process once they are filled. `what` names what to lower."""
    ranks = _ranks_on_this_node(ranks)
    if device.type == "cuda":
        sharing = 1 if ranks <= torch.cuda.device_count() else ranks  # Ranks that are threads all use one GPU.
        place, room = "a GPU", torch.cuda.get_device_properties(device).total_memory
    else:
        sharing, place, room = ranks, "this node", _host_memory()
    if (needed := bytes_per_rank * sharing) > room:
        amount = f"about {format_bytes(needed)}" if needed < 2**43 else "over 8 TiB"
        raise ValueError(f"that needs {amount} of memory, and {place} offers {format_bytes(room)}: lower {what}")


def _ranks_on_this_node(ranks: int) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_launched_rank() else ranks


def _host_memory() -> int:
    """Within the limits of a container or a batch job. Ranks that decide separately must see the same number."""
    field = "MemTotal" if is_launched_rank() else "MemAvailable"
    limits = [int(size) << 10 for size in re.findall(rf"{field}: *(\d+)", Path("/proc/meminfo").read_text())]
    with suppress(OSError):
        for group in map(Path, re.findall(r"^\d+:(?:memory)?:(.*)", Path("/proc/self/cgroup").read_text(), re.M)):
            for folder, file in itertools.product([group, *group.parents], _CGROUP_LIMITS):
                with suppress(OSError, ValueError):  # It says "max" if there is no limit.
                    limits.append(int(Path(file.format(folder)).read_text()))
    return min(limits, default=2**63)


def require_quantization(config: CommConfig) -> None:
    """For an experiment with error feedback."""
    if config.codec != "auto" and not any(codec.bits for codec in codecs_of(config)):
        raise ValueError("feedback changes nothing where nothing is quantized")
