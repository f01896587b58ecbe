"""What the collectives return, and how far an all-reduce can be from the exact result, in plain PyTorch."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

import torch

from ..configs.algorithm import takes_shards
from ..configs.comm import CommConfig, config_or_default
from .context import scaling_dtype
from .launch.arguments import require_alike, require_count, require_factors, require_op, require_tensor
from .launch.catalog import algorithm_of, codec_of, codecs_of, gather_config_of, group_size_of
from .launch.channel_tables import applies_scales, require_channels, tables_of
from .launch.collectives import REDUCE_SCATTER
from .launch.plan import plan_call
from .launch.resources import Resources
from .launch.splits import SplitSizes, input_sizes, row_length_of
from .noise import GATHER_PHASE, INPUT_PHASE
from .reference_sums import Feedback, ReferenceConfig, as_received, quantized_sum, scaled_error_bound
from .residuals import GRANULE


def reference_all_reduce(
    inputs: Iterable[torch.Tensor],
    config: CommConfig | None = None,
    op: str = "sum",
    *,
    shards: Sequence[slice] | None = None,
    channel_scales: torch.Tensor | None = None,
    call: int = 0,
    residuals: dict[Any, torch.Tensor] | None = None,
) -> torch.Tensor:
    """The bits that every rank gets when rank r passes `inputs[r]`. Only the payloads of NaNs may differ.

    `shards` matters only to an algorithm whose reference takes it. It is `comm.explain(x).shards`, and by default what
    a communicator on the inputs' device would choose. `call` matters only to a codec with a context. It is the
    number of calls with such a codec that the communicator has made before. `residuals` stands for every rank's
    `ErrorFeedback`: a dict that starts empty, and that each call updates.
    """
    tensors, config = _checked(inputs, config, op, call)
    scales = _scales_for(tensors[0], config, channel_scales)
    if len(tensors) == 1 or not tensors[0].numel():
        return tensors[0].detach().clone()
    if residuals is not None and any(codec.bits for codec in codecs_of(config)):
        config = replace(config, feedback=_feedback(residuals, tensors[0], scales))
    result = _restored(_evaluate("reference", tensors, config, op, shards, scales), scales, tensors[0].dtype)
    if config.feedback:
        if not config.feedback.after:
            raise ValueError(f"the reference of {config.algorithm} does not follow residuals")
        config.feedback.before.update(config.feedback.after)
    return result


def error_bound(
    inputs: Iterable[torch.Tensor],
    config: CommConfig | None = None,
    op: str = "sum",
    *,
    shards: Sequence[slice] | None = None,
    channel_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """An fp64 bound on each element's distance from the exact result. It is infinite where an input is not finite."""
    tensors, config = _checked(inputs, config, op)
    scales = _scales_for(tensors[0], config, channel_scales)
    if len(tensors) == 1 or not tensors[0].numel():
        return torch.zeros_like(tensors[0], dtype=torch.float64)
    bound = _evaluate("error_bound", tensors, config, op, shards, scales)
    return bound if scales is None else scaled_error_bound(bound, scales, tensors, op)


def reference_reduce_scatter(
    inputs: Iterable[torch.Tensor],
    config: CommConfig | None = None,
    op: str = "sum",
    *,
    channel_scales: torch.Tensor | None = None,
    call: int = 0,
) -> list[torch.Tensor]:
    """Each rank's result, in rank order."""
    tensors, config = _checked(inputs, replace(config_or_default(config), gather_codec=None), op, call)
    scales = _scales_for(tensors[0], config, channel_scales)
    shape = REDUCE_SCATTER.output_shape(tensors[0], len(tensors))
    if len(tensors) == 1 or not shape.numel():
        return [x.detach().reshape(shape).clone() for x in tensors]
    shards = zip(*(x.chunk(len(tensors)) for x in _scaled(tensors, scales)), strict=True)
    sums = [
        quantized_sum(parts, config, op, requantize=False, start=rank * shape.numel())
        for rank, parts in enumerate(shards)
    ]
    return list(_restored(torch.cat(sums), scales, tensors[0].dtype).chunk(len(tensors)))


def reference_all_gather(
    inputs: Iterable[torch.Tensor], config: CommConfig | None = None, *, call: int = 0
) -> torch.Tensor:
    """What every rank gets."""
    tensors, config = _checked(inputs, gather_config_of(config_or_default(config)), "sum", call)
    if len(tensors) > 1 and tensors[0].numel():
        tensors = [as_received(x, config, GATHER_PHASE.value, 0, rank * x.numel()) for rank, x in enumerate(tensors)]
    return torch.cat([torch.atleast_1d(x.detach()) for x in tensors])


def reference_all_to_all(
    inputs: Iterable[torch.Tensor],
    config: CommConfig | None = None,
    input_split_sizes: Sequence[SplitSizes] | None = None,
    *,
    call: int = 0,
) -> list[torch.Tensor]:
    """Each rank's result, in rank order, when rank r passes `inputs[r]` and `input_split_sizes[r]`."""
    tensors = list(inputs)
    for rank, x in enumerate(tensors):
        require_tensor(f"inputs[{rank}]", x)
        row_length_of(x, f"inputs[{rank}]")
    _, config = _checked([x[:0] for x in tensors], replace(config_or_default(config), gather_codec=None), "sum", call)
    ranks = len(tensors)
    sizes = [None] * ranks if input_split_sizes is None else input_split_sizes
    if len(sizes) != ranks:
        raise ValueError(f"input_split_sizes must have a list for each of {ranks} ranks, and has {len(sizes)}")

    def arrived(part: torch.Tensor, pair: int) -> torch.Tensor:
        return as_received(part, config, INPUT_PHASE.value, pair) if ranks > 1 and part.numel() else part

    parts = [
        x.detach().split(input_sizes(sizes[rank], len(x), ranks, f"input_split_sizes[{rank}]"))
        for rank, x in enumerate(tensors)
    ]
    return [
        torch.cat([arrived(parts[sender][receiver], sender * ranks + receiver) for sender in range(ranks)])
        for receiver in range(ranks)
    ]


def reference_permute(
    inputs: Iterable[torch.Tensor], targets: Sequence[int], config: CommConfig, call: int = 0
) -> list[torch.Tensor]:
    """Each rank's result, when rank r sends to `targets[r]`."""
    tensors, config = _checked(inputs, config, "sum", call)
    if len(tensors) == 1 or not tensors[0].numel():
        return [x.detach().clone() for x in tensors]
    return [as_received(tensors[targets.index(rank)], config, INPUT_PHASE.value, rank) for rank in range(len(tensors))]


def reference_all_reduce_rmsnorm(
    inputs: Iterable[torch.Tensor],
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    config: CommConfig | None = None,
    *,
    channel_scales: torch.Tensor | None = None,
    call: int = 0,
    residuals: dict[Any, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The normalized rows, which the kernel matches up to the order of its fp32 sum, and the exact new residual."""
    tensors, config = _checked(inputs, config, "sum")
    if len(tensors) > 1 and takes_shards((algorithm := algorithm_of(config, len(tensors))).reference):
        raise ValueError(f"the bits of {algorithm} depend on its shards, and each program of this call cuts its own")
    total = reference_all_reduce(tensors, config, channel_scales=channel_scales, call=call, residuals=residuals)
    residual = (total.float() + residual.detach().float()).to(residual.dtype)
    values = residual.double()
    normalized = values * (values.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.detach().double()
    return normalized.to(residual.dtype), residual


def reference_matmul_all_reduce(
    a: Iterable[torch.Tensor],
    b: Iterable[torch.Tensor],
    config: CommConfig | None = None,
    *,
    channel_scales: torch.Tensor | None = None,
    call: int = 0,
) -> torch.Tensor:
    """From each rank's two factors. The kernel matches it up to the order of the fp32 sums inside each product."""
    products = []
    for left, right in zip(a, b, strict=True):
        require_tensor("a", left)
        require_factors(left, right)
        products.append((left.detach().double() @ right.detach().double()).to(left.dtype))
    return reference_all_reduce(products, config, channel_scales=channel_scales, call=call)


def _evaluate(
    field: str,
    tensors: list[torch.Tensor],
    config: CommConfig,
    op: str,
    shards: Sequence[slice] | None,
    scales: torch.Tensor | None,
) -> torch.Tensor:
    """Calls the algorithm's `reference` or `error_bound`, on the values as they are after any channel scales."""
    algorithm, x = algorithm_of(config, len(tensors)), tensors[0]
    if (function := getattr(algorithm, field)) is None:
        raise ValueError(f"{algorithm} has no `{field}` function")
    tensors = _scaled(tensors, scales)
    if takes_shards(function):
        cut = _default_shards(x, config, len(tensors)) if shards is None else _checked_shards(shards, x.numel())
        return function(tensors, config, op, shards=cut)
    return function(tensors, config, op)


def _feedback(residuals: Any, x: torch.Tensor, scales: torch.Tensor | None) -> Feedback:
    if not isinstance(residuals, dict):
        raise TypeError(f"residuals must be a dict, at first an empty one, not {type(residuals).__name__}")
    if any(len(each) - x.numel() not in range(GRANULE.value) for each in residuals.values()):
        raise ValueError(f"these residuals are not those of a tensor with {x.numel()} elements")
    return Feedback(residuals, x.numel(), x.new_ones(1) if scales is None else scales)


def _scales_for(x: torch.Tensor, config: CommConfig, channel_scales: torch.Tensor | None) -> torch.Tensor | None:
    """None unless the kernels apply them."""
    tables = tables_of(channel_scales)
    require_channels(tables, x.shape)
    return tables.scales.to(x.device, scaling_dtype(x.dtype)) if tables and applies_scales(config) else None


def _scaled(tensors: list[torch.Tensor], scales: torch.Tensor | None) -> list[torch.Tensor]:
    return tensors if scales is None else [x.detach().to(scales.dtype) / scales for x in tensors]


def _restored(result: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    return result if scales is None else (result * scales).to(dtype)


def _default_shards(x: torch.Tensor, config: CommConfig, world_size: int) -> list[slice]:
    if x.is_cuda and config.chunk_bytes is None:
        raise ValueError("on a GPU the shards depend on the number of SMs: pass shards=comm.explain(x).shards")
    # The tile settles the shards, and here the number of programs does not change the tile.
    resources = Resources("cuda" if x.is_cuda else "cpu", world_size, default_sm=1, max_sm=1)
    return plan_call(config, x.numel(), x.dtype, resources).shards(x.numel())


def _checked_shards(shards: Sequence[slice], numel: int) -> list[slice]:
    if not isinstance(shards, Sequence) or not all(isinstance(shard, slice) for shard in shards):
        raise TypeError(f"shards must be a list of slices, as `comm.explain(x).shards` is, not {shards!r:.60}")
    if [*(shard.start for shard in shards), numel] != [0, *(shard.stop for shard in shards)]:
        raise ValueError(f"shards must cover the inputs' {numel} elements in order, not {shards!r:.80}")
    return list(shards)


def _checked(
    inputs: Iterable[torch.Tensor], config: CommConfig | None, op: str, call: int = 0
) -> tuple[list[torch.Tensor], ReferenceConfig]:
    tensors, config = list(inputs), config_or_default(config)
    require_op(op)
    require_count("call", call)
    if not tensors:
        raise ValueError("inputs must hold one tensor per rank, and is empty")
    for rank, x in enumerate(tensors):
        require_tensor(f"inputs[{rank}]", x)
        require_alike(f"inputs[{rank}]", x, "inputs[0]", tensors[0])
    settings = {each.name: getattr(config, each.name) for each in fields(CommConfig)}
    settings |= {"codec": codec_of(config), "group_size": group_size_of(config)}
    settings |= {"gather_codec": config.gather_codec and codecs_of(config)[1]}
    return tensors, ReferenceConfig(**settings, call=call)
