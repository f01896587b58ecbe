"""What the collectives return, and how far an all-reduce can be from the exact result, in plain PyTorch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from ..configs.comm import CommConfig, config_or_default
from .arguments import require_alike, require_factors, require_op, require_tensor, shard_shape
from .catalog import algorithm_of, codec_of, group_size_of
from .reference_sums import quantized_sum


def reference_all_reduce(
    inputs: Iterable[torch.Tensor], config: CommConfig | None = None, op: str = "sum"
) -> torch.Tensor:
    """The bits that every rank gets when rank r passes `inputs[r]`. Only the payloads of NaNs may differ."""
    tensors, config = _checked(inputs, config, op)
    if len(tensors) == 1 or not tensors[0].numel():
        return tensors[0].detach().clone()
    return algorithm_of(config, len(tensors)).reference(tensors, config, op)


def error_bound(inputs: Iterable[torch.Tensor], config: CommConfig | None = None, op: str = "sum") -> torch.Tensor:
    """An fp64 bound on each element's distance from the exact result. It is infinite where an input is not finite."""
    tensors, config = _checked(inputs, config, op)
    if len(tensors) == 1 or not tensors[0].numel():
        return torch.zeros_like(tensors[0], dtype=torch.float64)
    algorithm = algorithm_of(config, len(tensors))
    if algorithm.error_bound is None:
        raise ValueError(f"{algorithm} has no `error_bound` function")
    return algorithm.error_bound(tensors, config, op)


def reference_reduce_scatter(
    inputs: Iterable[torch.Tensor], config: CommConfig | None = None, op: str = "sum"
) -> list[torch.Tensor]:
    """Each rank's result, in rank order."""
    tensors, config = _checked(inputs, config, op)
    shape = shard_shape(tensors[0], len(tensors))
    if len(tensors) == 1 or not shape.numel():
        return [x.detach().reshape(shape).clone() for x in tensors]
    shards = zip(*(x.chunk(len(tensors)) for x in tensors), strict=True)
    return [quantized_sum(parts, config, op, requantize=False) for parts in shards]


def reference_all_gather(inputs: Iterable[torch.Tensor], config: CommConfig | None = None) -> torch.Tensor:
    """What every rank gets."""
    tensors, config = _checked(inputs, config, "sum")
    if len(tensors) > 1 and tensors[0].numel():
        tensors = [quantized_sum([x], config, "sum", requantize=False) for x in tensors]
    return torch.cat([torch.atleast_1d(x.detach()) for x in tensors])


def reference_permute(inputs: Iterable[torch.Tensor], targets: Sequence[int], config: CommConfig) -> list[torch.Tensor]:
    """Each rank's result, when rank r sends to `targets[r]`."""
    tensors, config = _checked(inputs, config, "sum")
    return [
        quantized_sum([tensors[targets.index(rank)]], config, "sum", requantize=False) for rank in range(len(tensors))
    ]


def reference_all_reduce_rmsnorm(
    inputs: Iterable[torch.Tensor],
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    config: CommConfig | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The normalized rows, which the kernel matches up to the order of its fp32 sum, and the exact new residual."""
    residual = (reference_all_reduce(inputs, config).float() + residual.detach().float()).to(residual.dtype)
    values = residual.double()
    normalized = values * (values.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.detach().double()
    return normalized.to(residual.dtype), residual


def reference_matmul_all_reduce(
    a: Iterable[torch.Tensor], b: Iterable[torch.Tensor], config: CommConfig | None = None
) -> torch.Tensor:
    """From each rank's two factors. The kernel matches it up to the order of the fp32 sums inside each product."""
    products = []
    for left, right in zip(a, b, strict=True):
        require_tensor("a", left)
        require_factors(left, right)
        products.append((left.detach().double() @ right.detach().double()).to(left.dtype))
    return reference_all_reduce(products, config)


def _checked(
    inputs: Iterable[torch.Tensor], config: CommConfig | None, op: str
) -> tuple[list[torch.Tensor], CommConfig]:
    tensors, config = list(inputs), config_or_default(config)
    require_op(op)
    if not tensors:
        raise ValueError("inputs must hold one tensor per rank, and is empty")
    for rank, x in enumerate(tensors):
        require_tensor(f"inputs[{rank}]", x)
        require_alike(f"inputs[{rank}]", x, "inputs[0]", tensors[0])
    return tensors, replace(config, codec=codec_of(config), group_size=group_size_of(config))
