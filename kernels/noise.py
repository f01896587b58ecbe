"""Random numbers for a codec with a context. They depend only on its seed and on a value's position."""

from typing import Any

import torch
import triton
import triton.language as tl

# A seed differs between the phases of an all-reduce: the ranks' inputs, the islands' sums, and the final sums. The last
# has one sender, 0, because every rank of a one-shot must round a sum as its owner in a two-shot does.
INPUT_PHASE = tl.constexpr(0)
ISLAND_PHASE = tl.constexpr(1)
GATHER_PHASE = tl.constexpr(2)

# Chris Wellons's lowbias32 hash has these multipliers. Changing any constant here would change every seeded result.
_FIRST_MIX = tl.constexpr(0x7FEB352D)
_SECOND_MIX = tl.constexpr(0x846CA68B)
_STEP = tl.constexpr(0x9E3779B9)
_WORD = 2**32 - 1


@triton.jit
def uniform(context: tl.tuple) -> tl.tensor:
    """An fp32 number in [0, 1) for each value. It is one short hash, where `tl.rand` is ten rounds of Philox."""
    bits = _mix(context.positions.to(tl.uint32) * _STEP + context.seed.to(tl.uint32))
    return ((bits >> 9) | 0x3F800000).to(tl.float32, bitcast=True) - 1.0


def reference_uniform(context: Any) -> torch.Tensor:
    bits = _reference_mix((context.positions & _WORD) * _STEP.value + context.seed)
    return (bits >> 9).float() * 2.0**-23


@triton.jit
def derive_seed(seed: tl.tensor, call: tl.tensor, phase: tl.tensor, sender: tl.tensor) -> tl.tensor:
    mixed = _mix(_mix(seed.to(tl.uint32) + _STEP) + call.to(tl.uint32))
    return (_mix(_mix(mixed + tl.cast(phase, tl.uint32)) + tl.cast(sender, tl.uint32)) >> 1).to(tl.int32)


def reference_derive_seed(seed: int, call: int, phase: int, sender: int) -> int:
    mixed = _reference_mix(_reference_mix(seed + _STEP.value) + call)
    return int(_reference_mix(_reference_mix(mixed + phase) + sender) >> 1)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MIX
    bits = (bits ^ (bits >> 15)) * _SECOND_MIX
    return bits ^ (bits >> 16)


def _reference_mix(bits: Any) -> Any:
    bits = bits & _WORD
    bits = (bits ^ (bits >> 16)) * _FIRST_MIX.value & _WORD
    bits = (bits ^ (bits >> 15)) * _SECOND_MIX.value & _WORD
    return bits ^ (bits >> 16)
