"""The all-reduce's arithmetic in plain PyTorch, and a bound on its error that follows the same steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from .rotation import reference_rotate, reference_unrotate

_FP32_ROUNDING, _FP32_UNDERFLOW = 2.0**-24, 2.0**-150
Value = TypeVar("Value")


def to_groups(x: torch.Tensor, group_size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A tensor as [groups, group_size], with zeros after its end."""
    flat = x.detach().reshape(-1).to(dtype)
    return torch.nn.functional.pad(flat, (0, -flat.numel() % group_size)).view(-1, group_size)


def from_groups(groups: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return groups.reshape(-1)[: shape.numel()].view(shape)


def quantized_sum(
    inputs: Sequence[torch.Tensor], config: Any, op: str, island_size: int | None = None, requantize: bool = True
) -> torch.Tensor:
    codec, dtype = config.codec, inputs[0].dtype
    groups = [to_groups(x, config.group_size) for x in inputs]
    groups = [reference_rotate(values) for values in groups] if codec.rotated else groups
    total = _sum_of_sent(groups, lambda values: codec.round_trip(values, dtype), torch.add, island_size)
    if op == "avg":
        total = total / torch.full_like(total, len(inputs))
    if requantize:
        total = codec.round_trip(total, dtype)
    return from_groups(reference_unrotate(total) if codec.rotated else total, inputs[0].shape).to(dtype)


def _sum_of_sent(
    values: Sequence[Value],
    send: Callable[[Value], Value],
    add: Callable[[Value, Value], Value],
    island_size: int | None,
) -> Value:
    if island_size:
        islands = [values[start : start + island_size] for start in range(0, len(values), island_size)]
        values = [_sum_of_sent(island, send, add, None) for island in islands]
    total = send(values[0])
    for value in values[1:]:
        total = add(total, send(value))
    return total


class _Bounded(NamedTuple):
    exact: torch.Tensor
    error: torch.Tensor

    @property
    def magnitude(self) -> torch.Tensor:
        return self.exact.abs() + self.error

    def plus_error(self, error: torch.Tensor) -> "_Bounded":
        return _Bounded(self.exact, self.error + error)

    def in_fp32(self) -> "_Bounded":
        return self.plus_error(_FP32_ROUNDING * self.magnitude + _FP32_UNDERFLOW)


def sum_error_bound(
    inputs: Sequence[torch.Tensor], config: Any, op: str, island_size: int | None = None
) -> torch.Tensor:
    codec, size, limits = config.codec, config.group_size, torch.finfo(inputs[0].dtype)
    if codec.error is None:
        raise ValueError(f"{codec} has no `error` function, so its error cannot be bounded")

    def butterfly_error(magnitude: torch.Tensor) -> torch.Tensor:
        """Every output passes all of its group through one rounding per level."""
        return (size.bit_length() * _FP32_ROUNDING * magnitude.sum(1, keepdim=True)).expand_as(magnitude)

    def rounding_to_dtype(magnitude: torch.Tensor) -> torch.Tensor:
        return limits.eps / 2 * magnitude.clamp(min=limits.smallest_normal)

    def loaded(x: torch.Tensor) -> _Bounded:
        values = to_groups(x, size, torch.float64)
        if codec.rotated:
            return _Bounded(reference_rotate(values), butterfly_error(values.abs()))
        return _Bounded(values, torch.zeros_like(values))

    def send(value: _Bounded) -> _Bounded:
        magnitude = value.magnitude
        error = codec.error(magnitude)
        if codec.bits is None:
            # An input is exact in its own dtype. A sum is rounded to it, and may not fit.
            rounding = torch.where(magnitude > limits.max, torch.inf, rounding_to_dtype(magnitude))
            error = error + torch.where(value.error > 0, rounding, 0)
        return value.plus_error(error)

    def add(first: _Bounded, second: _Bounded) -> _Bounded:
        return _Bounded(first.exact + second.exact, first.error + second.error).in_fp32()

    total = _sum_of_sent([loaded(x) for x in inputs], send, add, island_size)
    if op == "avg":
        total = _Bounded(total.exact / len(inputs), total.error / len(inputs)).in_fp32()
    total = send(total)
    if codec.rotated:
        spread = total.error.sum(1, keepdim=True) + butterfly_error(total.magnitude)
        total = _Bounded(reference_unrotate(total.exact), spread / size + _FP32_UNDERFLOW)
    if codec.bits:
        total = total.plus_error(rounding_to_dtype(total.magnitude))
    return from_groups(total.error.nan_to_num(nan=torch.inf, posinf=torch.inf), inputs[0].shape)


def flat_reference(inputs: Sequence[torch.Tensor], config: Any, op: str) -> torch.Tensor:
    return quantized_sum(inputs, config, op)


def flat_error_bound(inputs: Sequence[torch.Tensor], config: Any, op: str) -> torch.Tensor:
    return sum_error_bound(inputs, config, op)


def hierarchical_reference(inputs: Sequence[torch.Tensor], config: Any, op: str) -> torch.Tensor:
    return quantized_sum(inputs, config, op, config.ranks_per_numa)


def hierarchical_error_bound(inputs: Sequence[torch.Tensor], config: Any, op: str) -> torch.Tensor:
    return sum_error_bound(inputs, config, op, config.ranks_per_numa)
