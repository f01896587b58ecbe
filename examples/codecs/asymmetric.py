"""4-bit integers with a zero point, so that a group whose values lie to one side wastes no codes.

thinreduce accuracy --codec examples/codecs/asymmetric.py:ASYMMETRIC,int4
"""

import torch
import triton
import triton.language as tl

import thinreduce as tr
from thinreduce.kernels.scaling import group_peak, reference_group_peak


@triton.jit
def encode(values: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # The range includes zero, which then has a code of its own. Dividing first keeps the range finite.
    low, high = tl.minimum(tl.min(values, 1), 0.0) * (1 / 15), tl.maximum(tl.max(values, 1), 0.0) * (1 / 15)
    # The peak gives a group of zeros a step, and makes the step NaN if a value is not finite.
    steps = high - low + group_peak(values) * 2.0**-12
    zero_points = tl.floor(0.5 - tl.div_rn(low * 15.0, steps))
    codes = tl.floor(tl.div_rn(values, steps[:, None]) + 0.5) + zero_points[:, None]
    return tl.clamp(codes, 0.0, 15.0), steps, zero_points


@triton.jit
def decode(codes: tl.tensor, steps: tl.tensor, zero_points: tl.tensor) -> tl.tensor:
    return (codes.to(tl.float32) - zero_points.to(tl.float32)[:, None]) * steps[:, None]


def reference_encode(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    low, high = values.amin(1).clamp(max=0) * (1 / 15), values.amax(1).clamp(min=0) * (1 / 15)
    steps = high - low + reference_group_peak(values) * 2.0**-12
    zero_points = (0.5 - low * 15 / steps).floor()
    return ((values / steps[:, None] + 0.5).floor() + zero_points[:, None]).clamp(0, 15), steps, zero_points


def reference_decode(codes: torch.Tensor, steps: torch.Tensor, zero_points: torch.Tensor) -> torch.Tensor:
    return (codes.float() - zero_points[:, None]) * steps[:, None]


ASYMMETRIC = tr.Codec(
    name="asymmetric_int4",
    bits=4,
    group_size=64,
    group_values={"steps": torch.float32, "zero_points": torch.uint8},
    encode=encode,
    decode=decode,
    reference_encode=reference_encode,
    reference_decode=reference_decode,
)
