"""The all-reduce's arithmetic in plain PyTorch, and a bound on its error that follows the same steps."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from ..configs.codec import Codec
from ..configs.comm import CommConfig
from .codecs.hadamard import reference_rotate, reference_unrotate
from .noise import GATHER_PHASE, INPUT_PHASE, ISLAND_PHASE, reference_derive_seed
from .residuals import GRANULE

_FP32_ROUNDING, _FP32_UNDERFLOW = 2.0**-24, 2.0**-150
Value = TypeVar("Value")


def to_groups(x: torch.Tensor, group_size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A tensor as [groups, group_size], with zeros after its end."""
    flat = x.detach().reshape(-1).to(dtype)
    return torch.nn.functional.pad(flat, (0, -flat.numel() % group_size)).view(-1, group_size)


def from_groups(groups: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return groups.reshape(-1)[: shape.numel()].view(shape)


@dataclass
class Feedback:
    """The twin of `residuals.py`, for whole tensors. Its residuals are by phase and by sender."""

    before: dict[tuple[int, int], torch.Tensor]
    numel: int
    scales: torch.Tensor  # Of the channels, or a single 1.
    after: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)

    def share_out_sums(self, ranks: int, op: str) -> None:
        """A call that does not round its sums cannot add their residual to them, so each input takes a share."""
        if (sums := self.before.pop((GATHER_PHASE.value, 0), None)) is not None:
            for key in ((INPUT_PHASE.value, rank) for rank in range(ranks)):
                self.before[key] = self.before.get(key, 0) + sums * (1 if op == "avg" else 1 / ranks)

    def take(self, like: torch.Tensor, phase: int, sender: int) -> torch.Tensor:
        residual = self.before.get((phase, sender), like.new_zeros(0))
        padded = torch.nn.functional.pad(residual, (0, like.numel() - len(residual)))
        return (padded * (1 / self._scales(like.numel()))).view_as(like)

    def keep(self, error: torch.Tensor, phase: int, sender: int) -> None:
        kept = error.flatten()[: self.numel + -self.numel % GRANULE.value]
        self.after[phase, sender] = (kept * self._scales(len(kept))).nan_to_num(0.0, 0.0, 0.0)

    def _scales(self, length: int) -> torch.Tensor:
        return self.scales.float().repeat(length // len(self.scales) + 1)[:length]


@dataclass(frozen=True)
class ReferenceConfig(CommConfig):
    """What a reference gets: `Codec` objects, a group size, and what a codec's context needs."""

    call: int = 0
    feedback: Feedback | None = None


def round_trip(
    groups: torch.Tensor, dtype: torch.dtype, config: Any, phase: int, sender: int, start: int = 0
) -> torch.Tensor:
    """What a peer decodes of a packet from `sender` in `phase`, whose first value is at `start` in the tensor."""
    codec = _gather_format(config)[0] if phase == GATHER_PHASE.value else config.codec
    seed = reference_derive_seed(codec.seed, getattr(config, "call", 0), phase, sender)
    return codec.round_trip(groups, dtype, seed, start)


def quantized_sum(
    inputs: Sequence[torch.Tensor],
    config: Any,
    op: str,
    island_size: int | None = None,
    requantize: bool = True,
    start: int = 0,
) -> torch.Tensor:
    dtype, feedback = inputs[0].dtype, getattr(config, "feedback", None)
    send = functools.partial(_sent, dtype=dtype, config=config, start=start, feedback=feedback)
    values = [_in_groups(x, config) for x in inputs]
    if feedback and not _gather_format(config)[0].bits:
        feedback.share_out_sums(len(inputs), op)
    if feedback and config.codec.bits:
        values = [each + feedback.take(each, INPUT_PHASE.value, rank) for rank, each in enumerate(values)]
    total = _sum_of_sent([_rotated(each, config.codec) for each in values], send, torch.add, island_size)
    if op == "avg":
        total = total / torch.full_like(total, len(inputs))
    total = gathered(total, dtype, config, start, feedback) if requantize else _unrotated(total, config.codec)
    return from_groups(total, inputs[0].shape).to(dtype)


def loaded(x: torch.Tensor, config: Any) -> torch.Tensor:
    """The twin of `load_tile`."""
    return _rotated(_in_groups(x, config), config.codec)


def gathered(
    total: torch.Tensor, dtype: torch.dtype, config: Any, start: int = 0, feedback: Feedback | None = None
) -> torch.Tensor:
    """What every rank decodes of final sums, no longer rotated."""
    total = _for_gather(total, config, reference_unrotate, lambda values, size: values.view(-1, size), reference_rotate)
    return _unrotated(_sent(total, dtype, config, GATHER_PHASE.value, 0, start, feedback), _gather_format(config)[0])


def as_received(x: torch.Tensor, config: Any, phase: int, sender: int, start: int = 0) -> torch.Tensor:
    """A tensor that is quantized once and not added to any other."""
    groups = round_trip(loaded(x, config), x.dtype, config, phase, sender, start)
    return from_groups(_unrotated(groups, config.codec), x.shape).to(x.dtype)


def _sent(
    groups: torch.Tensor,
    dtype: torch.dtype,
    config: Any,
    phase: int,
    sender: int,
    start: int,
    feedback: Feedback | None,
) -> torch.Tensor:
    """The twin of `encode_tile` and then `decode_tile`."""
    codec = _gather_format(config)[0] if phase == GATHER_PHASE.value else config.codec
    if not (feedback and codec.bits):
        return round_trip(groups, dtype, config, phase, sender, start)
    if phase != INPUT_PHASE.value:
        groups = groups + _rotated(feedback.take(groups, phase, sender), codec)
    decoded = round_trip(groups, dtype, config, phase, sender, start)
    feedback.keep(_unrotated(groups - decoded, codec), phase, sender)
    return decoded


def _rotated(groups: torch.Tensor, codec: Codec) -> torch.Tensor:
    return reference_rotate(groups) if codec.rotated else groups


def _unrotated(groups: torch.Tensor, codec: Codec) -> torch.Tensor:
    return reference_unrotate(groups) if codec.rotated else groups


def _gather_format(config: Any) -> tuple[Codec, int]:
    codec = getattr(config, "gather_codec", None) or config.codec
    return codec, config.group_size if codec is config.codec else codec.group_size


def _in_groups(x: torch.Tensor, config: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Padded to whole groups of both phases."""
    return to_groups(x, max(config.group_size, _gather_format(config)[1]), dtype).view(-1, config.group_size)


def _for_gather(
    total: Value,
    config: Any,
    unrotate: Callable[[Value], Value],
    regroup: Callable[[Value, int], Value],
    rotate: Callable[[Value], Value],
) -> Value:
    first, (second, size) = config.codec, _gather_format(config)
    if first.rotated and second.rotated and size == config.group_size:
        return total
    total = regroup(unrotate(total) if first.rotated else total, size)
    return rotate(total) if second.rotated else total


def _sum_of_sent(
    values: Sequence[Value], send: Callable[..., Value], add: Callable[[Value, Value], Value], island_size: int | None
) -> Value:
    sent = (send(value, phase=INPUT_PHASE.value, sender=rank) for rank, value in enumerate(values))
    if not island_size:
        return functools.reduce(add, sent)
    sums = [functools.reduce(add, itertools.islice(sent, island_size)) for _ in values[::island_size]]
    return functools.reduce(
        add, (send(each, phase=ISLAND_PHASE.value, sender=island) for island, each in enumerate(sums))
    )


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

    def regrouped(self, size: int) -> "_Bounded":
        return _Bounded(self.exact.reshape(-1, size), self.error.reshape(-1, size))

    def rotated(self) -> "_Bounded":
        return _Bounded(reference_rotate(self.exact), self._spread())

    def unrotated(self) -> "_Bounded":
        return _Bounded(reference_unrotate(self.exact), self._spread() / self.exact.shape[1] + _FP32_UNDERFLOW)

    def _spread(self) -> torch.Tensor:
        """Every output of the butterflies takes in all of its group, through one rounding per level."""
        rounding = self.exact.shape[1].bit_length() * _FP32_ROUNDING * self.magnitude.sum(1, keepdim=True)
        return (self.error.sum(1, keepdim=True) + rounding).expand_as(self.error)


def sum_error_bound(
    inputs: Sequence[torch.Tensor], config: Any, op: str, island_size: int | None = None
) -> torch.Tensor:
    first, last, limits = config.codec, _gather_format(config)[0], torch.finfo(inputs[0].dtype)
    for codec in (first, last):
        if codec.error is None:
            raise ValueError(f"{codec} has no `error` function, so its error cannot be bounded")

    def exact(x: torch.Tensor) -> _Bounded:
        values = _in_groups(x, config, torch.float64)
        bounded = _Bounded(values, torch.zeros_like(values))
        return bounded.rotated() if first.rotated else bounded

    def send(value: _Bounded, phase: int, sender: int) -> _Bounded:
        codec, magnitude = last if phase == GATHER_PHASE.value else first, value.magnitude
        assert codec.error
        error = codec.error(magnitude)
        if codec.bits is None:
            # An input is exact in its own dtype. A sum is rounded to it, and may not fit.
            rounding = torch.where(magnitude > limits.max, torch.inf, _rounding(magnitude, limits))
            error = error + torch.where(value.error > 0, rounding, 0)
        return value.plus_error(error)

    def add(left: _Bounded, right: _Bounded) -> _Bounded:
        return _Bounded(left.exact + right.exact, left.error + right.error).in_fp32()

    total = _sum_of_sent([exact(x) for x in inputs], send, add, island_size)
    if op == "avg":
        total = _Bounded(total.exact / len(inputs), total.error / len(inputs)).in_fp32()
    total = _for_gather(total, config, _Bounded.unrotated, _Bounded.regrouped, _Bounded.rotated)
    total = send(total, GATHER_PHASE.value, 0)
    total = total.unrotated() if last.rotated else total
    if last.bits:
        total = total.plus_error(_rounding(total.magnitude, limits))
    return from_groups(total.error.nan_to_num(nan=torch.inf, posinf=torch.inf), inputs[0].shape)


def scaled_error_bound(
    bound: torch.Tensor, scales: torch.Tensor, inputs: Sequence[torch.Tensor], op: str
) -> torch.Tensor:
    """From a bound on the all-reduce of the inputs over their channel scales, in the dtype of `scales`."""
    underflow = torch.finfo(scales.dtype).smallest_normal  # More than a division or a product by a scale can lose.
    bound = (bound + len(inputs) * underflow) * scales + underflow
    if scales.dtype != inputs[0].dtype:
        exact = torch.stack([x.detach().double() for x in inputs]).sum(0) / (len(inputs) if op == "avg" else 1)
        bound = bound + _rounding(exact.abs() + bound, torch.finfo(inputs[0].dtype))
    return bound.nan_to_num(nan=torch.inf, posinf=torch.inf)


def _rounding(magnitude: torch.Tensor, limits: torch.finfo) -> torch.Tensor:
    return limits.eps / 2 * magnitude.clamp(min=limits.smallest_normal)


def flat_reference(inputs: Sequence[torch.Tensor], config: Any, op: str) -> torch.Tensor:
    return quantized_sum(inputs, config, op)


def flat_error_bound(inputs: Sequence[torch.Tensor], config: Any, op: str) -> torch.Tensor:
    return sum_error_bound(inputs, config, op)


def hierarchical_reference(inputs: Sequence[torch.Tensor], config: Any, op: str) -> torch.Tensor:
    return quantized_sum(inputs, config, op, config.ranks_per_numa)


def hierarchical_error_bound(inputs: Sequence[torch.Tensor], config: Any, op: str) -> torch.Tensor:
    return sum_error_bound(inputs, config, op, config.ranks_per_numa)
