"""A fixed random rotation of each group: signs, then a Hadamard butterfly.

It spreads an outlier over its group, so that the other values keep their precision. It is linear, so sums stay rotated
until the last stage. The forward direction is not normalized, and the inverse divides by the group size, exactly.
"""

import torch
import triton
import triton.language as tl

# Odd multipliers of a small integer hash. Changing them would change every result.
_FIRST_MIX = tl.constexpr(0x2C1B3C6D)
_SECOND_MIX = tl.constexpr(0x297A2D39)


@triton.jit
def rotate(values: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    if WIRE.ROTATED:
        values = _butterflies(values * _signs(WIRE, 1.0), WIRE)
    return values


@triton.jit
def unrotate(values: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    if WIRE.ROTATED:
        values = _butterflies(values, WIRE) * _signs(WIRE, 1.0 / WIRE.GROUP)
    return values


@triton.jit
def _signs(WIRE: tl.constexpr, MAGNITUDE: tl.constexpr) -> tl.tensor:
    return tl.where(is_negated(tl.arange(0, WIRE.GROUP)), -MAGNITUDE, MAGNITUDE)[None, :]


@triton.jit
def is_negated(positions: tl.tensor) -> tl.tensor:
    mixed = (positions + 1).to(tl.uint32) * _FIRST_MIX
    return ((mixed ^ (mixed >> 15)) * _SECOND_MIX) >> 31 != 0


@triton.jit
def _butterflies(values: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    signs = tl.where(tl.arange(0, 2)[None, :, None] == 0, 1.0, -1.0)
    for level in tl.static_range(tl.constexpr(WIRE.GROUP_LOG2)):
        values = tl.reshape(values, (values.numel >> (level + 1), 2, 1 << level))
        # On a GPU this finds each value's partner with a shuffle at most. A split would go through shared memory.
        bits = values.to(tl.int32, bitcast=True)
        partner = (bits ^ tl.xor_sum(bits, 1, keep_dims=True)).to(tl.float32, bitcast=True)
        values = tl.fma(values, signs, partner)  # The product is exact, so this rounds as a plain sum does.
    return tl.reshape(values, (values.numel // WIRE.GROUP, WIRE.GROUP))


def reference_rotate(groups: torch.Tensor) -> torch.Tensor:
    return _reference_butterflies(groups * _reference_signs(groups))


def reference_unrotate(groups: torch.Tensor) -> torch.Tensor:
    return _reference_butterflies(groups) * (1 / groups.shape[1]) * _reference_signs(groups)


def _reference_signs(groups: torch.Tensor) -> torch.Tensor:
    mixed = (torch.arange(groups.shape[1], device=groups.device) + 1) * _FIRST_MIX.value % 2**32
    return (1 - 2 * ((mixed ^ (mixed >> 15)) * _SECOND_MIX.value % 2**32 >> 31)).to(groups.dtype)


def _reference_butterflies(groups: torch.Tensor) -> torch.Tensor:
    values = groups
    for level in range(groups.shape[1].bit_length() - 1):
        first, second = values.reshape(-1, 2, 1 << level).unbind(1)
        values = torch.stack([first + second, first - second], dim=1)
    return values.reshape(groups.shape)
