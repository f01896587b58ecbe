"""What `accuracy` compares: the baseline's all-reduce, and ours with a config for each layer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import torch

from ...configs.codec import has_context
from ...configs.comm import CommConfig
from ...configs.formats.results import Row
from ...kernels.launch.catalog import CODECS, algorithm_of, bits_per_value, codecs_of, gather_config_of, require_stages
from ...kernels.launch.packed import stage_wire
from ...kernels.launch.plan import Plan
from ...kernels.reference_sums import quantized_sum
from ...parallel.communicator import Communicator
from ...parallel.error_feedback import ErrorFeedback
from ...parallel.run_ranks import run_ranks
from ..harness.cells import (
    code_digest,
    config_cells,
    describe_config,
    gather_name,
    requested_cells,
    require_requested_algorithm,
)

BASELINE = "tensorrt_llm_format"
_BASELINE_GROUP, _BASELINE_BYTES = 496, 512

# From a layer's number and each rank's partial sum to their sum, and the cells that say what ran.
Sum = Callable[[int, Sequence[torch.Tensor]], tuple[torch.Tensor, Row]]


class Candidate(NamedTuple):
    cells: Row  # Of all its rows.
    start_pass: Callable[[], Sum]


def baseline() -> Candidate:
    wire = SimpleNamespace(codec=CODECS["fp8_e4m3"], group_size=_BASELINE_GROUP)
    ran = {"group_size": _BASELINE_GROUP, "bits_per_value": 8 * _BASELINE_BYTES / _BASELINE_GROUP}
    return Candidate({"implementation": BASELINE}, lambda: lambda _, parts: (quantized_sum(parts, wire, "sum"), ran))


def require_possible(config: CommConfig, ranks: int, dtype: torch.dtype, device: torch.device, scaled: bool) -> None:
    stage_wire(config, dtype, device.type)
    require_requested_algorithm(config, algorithm := algorithm_of(config, ranks))
    require_stages(algorithm, config, scaled and _takes_scales(config))


def variants(
    configs: Sequence[CommConfig], ranks: int, scales: Mapping[int, torch.Tensor], calibration: str | None, carry: bool
) -> Iterator[Candidate]:
    """Of one config for each layer: plain, then with any channel scales, and then with the error carried as well."""
    cells = shared_cells(list(map(requested_cells, configs)))
    cells |= {"code_digest": code_digest(configs), "layer_configs": describe_layers(configs), "carry": 0}
    yield Candidate(cells, _with_kernels(configs, ranks, {}, False))
    if scales := {layer: each for layer, each in scales.items() if _takes_scales(configs[layer])}:
        cells = cells | {"channel_scales": "calibrated", "calibration": calibration}
        yield Candidate(cells, _with_kernels(configs, ranks, scales, False))
    if carry and any(codec.bits for config in configs for codec in codecs_of(config)):
        yield Candidate(cells | {"carry": 1}, _with_kernels(configs, ranks, scales, True))


def shared_cells(layers: Sequence[Row]) -> Row:
    """Those in which all layers agree. Only a baseline has no codec, so codecs that differ are "mixed"."""
    shared = {name: value for name, value in layers[0].items() if all(each[name] == value for each in layers)}
    return {"codec": "mixed"} | shared if "codec" in layers[0] else shared


def describe_layers(configs: Sequence[CommConfig]) -> str | None:
    """Such as "int8 in 0-3; int4 in 4,6..22; int6 in 5,7..23", or None if all layers have the same."""
    numbers: dict[str, list[int]] = {}
    for number, config in enumerate(configs):
        numbers.setdefault(describe_config(config), []).append(number)
    parts = [f"{name} in {','.join(_ranges(each))}" for name, each in numbers.items()]
    return "; ".join(parts) if len(parts) > 1 else None


def _ranges(numbers: list[int]) -> Iterator[str]:
    while numbers:
        first, count = numbers[0], 1
        step = numbers[1] - first if len(numbers) > 1 else 1
        while count < len(numbers) and numbers[count] == first + count * step:
            count += 1
        if count < (2 if step == 1 else 4):
            count = 1
            yield str(first)
        else:
            yield f"{first}-{numbers[count - 1]}" if step == 1 else f"{first},{first + step}..{numbers[count - 1]}"
        numbers = numbers[count:]


def _takes_scales(config: CommConfig) -> bool:
    return codecs_of(config)[0].bits is not None


def _with_kernels(
    configs: Sequence[CommConfig], ranks: int, scales: Mapping[int, torch.Tensor], carries: bool
) -> Callable[[], Sum]:
    def start_pass() -> Sum:
        feedbacks = [ErrorFeedback() if carries else None for _ in range(ranks)]

        def all_reduce(layer: int, partials: Sequence[torch.Tensor]) -> tuple[torch.Tensor, Row]:
            def on_rank(comm: Communicator) -> tuple[torch.Tensor, Plan]:
                x, own, feedback = partials[comm.rank], scales.get(layer), feedbacks[comm.rank]
                plan = comm.explain(x, channel_scales=own, feedback=feedback)
                return comm.all_reduce(x, channel_scales=own, feedback=feedback), plan

            total, plan = run_ranks(on_rank, ranks, partials[0].device, _reseeded(configs[layer], layer))[0]
            ran = config_cells(plan.config) | {"wire_bytes": plan.wire_bytes}
            return total, ran | {"bits_per_value": _bits_per_value(plan.config, ranks, total.dtype)}

        return all_reduce

    return start_pass


def _bits_per_value(planned: CommConfig, ranks: int, dtype: torch.dtype) -> float:
    """The mean of the two phases. A one-shot sends only its first codec, but `ranks / 2` times as many values.

    With one codec it has the two-shot's result, and is chosen only for speed, so it counts as a two-shot.
    """
    first, second = (bits_per_value(each, dtype) for each in (planned, gather_config_of(planned)))
    if gather_name(planned) is None or algorithm_of(planned, ranks).sharded:
        return (first + second) / 2
    return first * ranks / 2


def _reseeded(config: CommConfig, layer: int) -> CommConfig:
    """Each layer has a new communicator, whose first call would draw the same noise as every other layer's."""
    codecs = codecs_of(config)
    new = {each: replace(each, seed=(each.seed + layer) % 2**32) if has_context(each) else each for each in codecs}
    return replace(config, codec=new[codecs[0]], gather_codec=config.gather_codec and new[codecs[1]])
