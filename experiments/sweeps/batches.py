"""The points of a sweep, in the groups that are compared with each other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...configs.checks import require_choice
from ...configs.comm import ALGORITHM_NAMES, CommConfig, name_of
from ...configs.formats.results import Row
from ...configs.units import parse_bytes
from ..harness import collectives
from ..harness.arguments import as_list, combinations, require_few_points
from ..harness.cells import gather_name, message_cells, requested_cells, require_distinct_names, skipped

COLLECTIVES = [name for name in collectives.COLLECTIVES if name != "ring_hop"]  # The overlap sweep times that one.
_DEFAULT_CODECS = ("fp8_e4m3", "int8")
_LARGEST_BATCH = 12  # Each point of a batch holds a workspace and an output.
_DEFAULT_AXES = {
    ("chunk", "cpu"): ("chunk_bytes", [4 << 10 << 2 * step for step in range(6)]),
    ("chunk", "cuda"): ("chunk_bytes", [32 << 10 << step for step in range(7)]),
    ("sm", "cpu"): ("num_sm", [1, 2, 4, 8, 16]),
    ("sm", "cuda"): ("num_sm", [4, 8, 16, 32, 64, 128]),
    # A modelled point costs nothing, so these reach both ends of each curve.
    ("chunk", "model"): ("chunk_bytes", [8 << 10 << step for step in range(11)]),
    ("sm", "model"): ("num_sm", [1, 2, 4, 8, 16, 32, 64, 128]),
}


@dataclass(frozen=True)
class Batch:
    """Points that are timed round-robin, so that a drift in speed affects them alike."""

    size_bytes: int
    dtype: torch.dtype
    configs: tuple[CommConfig, ...]
    with_baselines: bool
    collective: str = "all_reduce"

    @property
    def count(self) -> int:
        return self.size_bytes // self.dtype.itemsize


@dataclass(frozen=True)
class Job:
    experiment: str
    batches: tuple[Batch, ...]
    op: str = "sum"
    iterations: int = 20
    warmup: int = 3
    graph: bool = False
    inputs: list[torch.Tensor] | None = None  # Flat, one per rank. None: Gaussian values.
    input_name: str = "gaussian"

    def reason_to_skip(self, batch: Batch) -> str | None:
        if not batch.count:
            return "that is less than one element"
        return "the input is smaller than that" if self.inputs and batch.count > self.inputs[0].numel() else None

    def rows(self, origin: Callable[[], Row], timed: Callable[[Batch, Row], list[Row]]) -> Iterator[list[Row]]:
        """Each batch's, from a source of times. `timed` completes a row that describes the `origin` and the message."""
        for batch in self.batches:
            blank = origin() | message_cells(batch.count, batch.dtype)
            blank |= {"experiment": self.experiment, "collective": batch.collective, "op": self.op}
            if reason := self.reason_to_skip(batch):
                yield [skipped(blank | requested_cells(config), reason) for config in batch.configs]
            else:
                yield timed(batch, blank)


def make_batches(
    kind: str,
    target: str,
    sizes: Mapping[torch.dtype, list[int]],
    fields: Mapping[str, Any],
    names: list[str],
) -> tuple[Batch, ...]:
    """`target` is "cpu", "cuda" or "model", and `names` are those of collectives."""
    for collective in names:
        require_choice("collective", collective, COLLECTIVES)
    axes = {name: as_list(name, value) for name, value in fields.items() if value is not None}
    if kind != "size":
        axes.setdefault(*_DEFAULT_AXES[kind, target])
    if "chunk_bytes" in axes:
        axes["chunk_bytes"] = [size and parse_bytes(size) for size in axes["chunk_bytes"]]
    codecs = _codec_pairs(axes.pop("codec", _DEFAULT_CODECS), axes.pop("gather_codec", [None]))
    require_few_points(len(names), sum(map(len, sizes.values())), len(codecs), *map(len, axes.values()))
    require_distinct_names([*codecs, *(CommConfig(algorithm=each) for each in axes.get("algorithm", []))])

    def groups(collective: str) -> list[Sequence[CommConfig]]:
        # A collective of one phase has one codec, so several pairs may be the same point.
        pairs = dict.fromkeys(map(collectives.COLLECTIVES[collective].used_config, codecs))
        settings = combinations(axes if collective.startswith("all_reduce") else _without_built_in_algorithms(axes))
        grid = [[replace(pair, **setting) for setting in settings] for pair in pairs]
        # A size sweep compares codecs, and the other sweeps compare settings. What is compared is timed together.
        lines = list(zip(*grid, strict=True)) if kind == "size" else grid
        return [line[at : at + _LARGEST_BATCH] for line in lines for at in range(0, len(line), _LARGEST_BATCH)]

    return tuple(
        Batch(size, dtype, tuple(configs), index == 0, collective)
        for collective in names
        for dtype, dtype_sizes in sizes.items()
        for size in dtype_sizes
        for index, configs in enumerate(groups(collective))
    )


def _without_built_in_algorithms(axes: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """They are all-reduces. Any other collective has one kernel, which would be timed under each of their names."""
    algorithms = ["auto" if name_of(each) in ALGORITHM_NAMES else each for each in axes.get("algorithm", ["auto"])]
    return {**axes, "algorithm": list(dict.fromkeys(algorithms))}


def _codec_pairs(codec: Sequence[Any], gather_codec: Sequence[Any]) -> list[CommConfig]:
    """Our own unquantized kernel comes along, as the baseline that shows what quantizing itself gains."""
    pairs = [CommConfig(**pair) for pair in combinations({"codec": codec, "gather_codec": gather_codec})]
    pairs = [pair if gather_name(pair) else CommConfig(pair.codec) for pair in pairs]
    return list(dict.fromkeys([*pairs, CommConfig("none")]))
