"""What an all-reduce returns, and how far that can be from the exact result, in plain PyTorch."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from ..configs.comm import CommConfig, config_or_default
from .arguments import require_alike, require_op, require_tensor
from .catalog import algorithm_of, codec_of, group_size_of


def reference_all_reduce(
    inputs: Iterable[torch.Tensor], config: CommConfig | None = None, op: str = "sum"
) -> torch.Tensor:
    """The bits that every rank gets when rank r passes `inputs[r]`. Only the payloads of NaNs may differ."""
    tensors, config = _checked(inputs, config, op)
    if len(tensors) == 1 or not tensors[0].numel():
        return tensors[0].detach().clone()
    return algorithm_of(config).reference(tensors, config, op)


def error_bound(inputs: Iterable[torch.Tensor], config: CommConfig | None = None, op: str = "sum") -> torch.Tensor:
    """An fp64 bound on each element's distance from the exact result. It is infinite where an input is not finite."""
    tensors, config = _checked(inputs, config, op)
    if len(tensors) == 1 or not tensors[0].numel():
        return torch.zeros_like(tensors[0], dtype=torch.float64)
    algorithm = algorithm_of(config)
    if algorithm.error_bound is None:
        raise ValueError(f"{algorithm} has no `error_bound` function")
    return algorithm.error_bound(tensors, config, op)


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
