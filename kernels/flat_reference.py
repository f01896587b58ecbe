"""The flat all-reduce in plain PyTorch: quantize every rank, add in rank order, quantize the sum."""

from collections.abc import Sequence
from typing import Any

import torch

_FP32_ROUNDING = 2.0**-24


def to_groups(x: torch.Tensor, group_size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A tensor as [groups, group_size], with zeros after its end."""
    flat = x.detach().reshape(-1).to(dtype)
    return torch.nn.functional.pad(flat, (0, -flat.numel() % group_size)).view(-1, group_size)


def from_groups(groups: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return groups.reshape(-1)[: shape.numel()].view(shape)


def flat_reference(inputs: Sequence[torch.Tensor], config: Any, op: str) -> torch.Tensor:
    codec, dtype = config.codec, inputs[0].dtype
    total = codec.round_trip(to_groups(inputs[0], config.group_size), dtype)
    for x in inputs[1:]:
        total = total + codec.round_trip(to_groups(x, config.group_size), dtype)
    if op == "avg":
        total = total / torch.full_like(total, len(inputs))
    return from_groups(codec.round_trip(total, dtype), inputs[0].shape).to(dtype)


def flat_error_bound(inputs: Sequence[torch.Tensor], config: Any, op: str) -> torch.Tensor:
    codec_error = config.codec.error
    if codec_error is None:
        raise ValueError(f"{config.codec} has no `error` function, so its error cannot be bounded")
    exact, magnitude, error = (torch.zeros((), dtype=torch.float64, device=inputs[0].device),) * 3
    for x in inputs:
        values = to_groups(x, config.group_size, torch.float64)
        exact, magnitude, error = exact + values, magnitude + values.abs(), error + codec_error(values.abs())
    # One fp32 rounding for each addition and for the division, and one to spare for their compounding.
    error = error + (len(inputs) + 1) * _FP32_ROUNDING * (magnitude + error)
    if op == "avg":
        exact, error = exact / len(inputs), error / len(inputs) + 2.0**-150
    error = error + codec_error(exact.abs() + error)
    limits = torch.finfo(inputs[0].dtype)
    error = error + limits.eps / 2 * (exact.abs() + error).clamp(min=limits.smallest_normal)
    return from_groups(error.nan_to_num(nan=torch.inf, posinf=torch.inf), inputs[0].shape)
