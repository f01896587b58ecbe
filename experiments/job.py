"""What a sweep measures: its defaults, and the points that its lists multiply into."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..configs.checks import require_choice, require_positive_int
from ..configs.comm import CommConfig
from ..configs.units import parse_bytes

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_reduce_rmsnorm", "all_reduce_feedback")
KINDS = ("size", "chunk", "sm")
_DTYPE_NAMES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}
_DEFAULT_CODECS = ("fp8_e4m3", "int8")
_LARGEST_BATCH = 12  # Each point of a batch holds a workspace and an output.
_SMALLEST_BYTES = 16 << 10
_LARGEST_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
_DEFAULT_AXES = {
    ("chunk", "cpu"): ("chunk_bytes", [4 << 10 << 2 * step for step in range(6)]),
    ("chunk", "cuda"): ("chunk_bytes", [32 << 10 << step for step in range(7)]),
    ("sm", "cpu"): ("num_sm", [1, 2, 4, 8, 16]),
    ("sm", "cuda"): ("num_sm", [4, 8, 16, 32, 64, 128]),
}


@dataclass(frozen=True)
class Batch:
    """Points that are timed in turn, so that a drifting machine treats them alike."""

    size_bytes: int
    dtype: torch.dtype
    configs: tuple[CommConfig, ...]
    with_baselines: bool
    collective: str = "all_reduce"


@dataclass(frozen=True)
class Job:
    experiment: str
    batches: tuple[Batch, ...]
    op: str
    iterations: int
    warmup: int
    graph: bool
    inputs: list[torch.Tensor] | None  # Flat, one per rank. None: Gaussian values.
    input_name: str

    @property
    def is_portable(self) -> bool:
        return all(config._is_portable for batch in self.batches for config in batch.configs)


def as_list(name: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not values:
        raise ValueError(f"{name} is an empty list")
    return list(dict.fromkeys(values))


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    require_choice("dtype", name, _DTYPE_NAMES)
    return _DTYPE_NAMES[name]


def message_sizes(
    kind: str, device_type: str, smallest: int | str | None, largest: int | str | None, factor: int, limit: int | None
) -> list[int]:
    """`limit` is the size of the user's input, which is also where a sweep over it ends by default."""
    first, last = (None if size is None else parse_bytes(size) for size in (smallest, largest))
    default_last = limit or _LARGEST_BYTES[device_type]
    if last is None:
        last = default_last if first is None else max(first, default_last) if kind == "size" else first
    if first is None:
        first = min(_SMALLEST_BYTES, last) if kind == "size" else last
    for name, value in (("min_bytes", first), ("max_bytes", last), ("factor", factor)):
        require_positive_int(name, value)
    if first > last or factor < 2:
        raise ValueError(f"sizes must rise from min_bytes to max_bytes by 2 or more, not {first} to {last} by {factor}")
    sizes = list(itertools.takewhile(lambda size: size <= last, (first * factor**step for step in itertools.count())))
    return [*sizes, last] if last == limit and last not in sizes else sizes


def make_batches(
    kind: str,
    device_type: str,
    sizes: Mapping[torch.dtype, list[int]],
    fields: Mapping[str, Any],
    collectives: list[str],
) -> tuple[Batch, ...]:
    for collective in collectives:
        require_choice("collective", collective, COLLECTIVES)
    axes = {name: as_list(name, value) for name, value in fields.items() if value is not None}
    if kind != "size":
        axes.setdefault(*_DEFAULT_AXES[kind, device_type])
    if "chunk_bytes" in axes:
        axes["chunk_bytes"] = [size and parse_bytes(size) for size in axes["chunk_bytes"]]
    # Our own unquantized kernel is the baseline that shows what quantizing itself gains.
    codecs = as_list("codec", [*axes.pop("codec", _DEFAULT_CODECS), "none"])
    settings = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    grid = [[CommConfig(codec=codec, **setting) for setting in settings] for codec in codecs]
    # A size sweep compares codecs, and the other sweeps compare settings. What is compared is timed together.
    lines = list(zip(*grid, strict=True)) if kind == "size" else grid
    groups = [line[at : at + _LARGEST_BATCH] for line in lines for at in range(0, len(line), _LARGEST_BATCH)]
    return tuple(
        Batch(size, dtype, tuple(configs), index == 0, collective)
        for collective in collectives
        for dtype, dtype_sizes in sizes.items()
        for size in dtype_sizes
        for index, configs in enumerate(groups)
    )
