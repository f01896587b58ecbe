"""One fp32 scale per group, from its largest magnitude."""

import torch
import triton
import triton.language as tl

# Smaller groups are scaled as if they were this large, so that neither the scale nor its inverse leaves fp32's range.
SMALLEST_PEAK = 2.0**-110
_SMALLEST_PEAK_BITS = tl.constexpr((127 - 110) << 23)
# Covers the fp32 roundings of the scale, its inverse and the two products, relative to a value's magnitude.
SCALING_ERROR = 2.0**-21


@triton.jit
def group_peak(values: tl.tensor) -> tl.tensor:
    """Each group's largest magnitude, or NaN if it holds a NaN or an infinity."""
    # A float maximum would skip NaN. As integers, magnitudes keep their order and NaN is the largest.
    bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1)
    bits = tl.where(bits < 0x7F800000, tl.maximum(bits, _SMALLEST_PEAK_BITS), 0x7FC00000)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def normalize(values: tl.tensor, LARGEST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Stretches each group so that its peak is `LARGEST`, and returns it with the scale that undoes this."""
    peak = group_peak(values)
    largest = tl.full(peak.shape, LARGEST, tl.float32)
    # A plain division is approximate on a GPU.
    return values * tl.div_rn(largest, peak)[:, None], tl.div_rn(peak, largest)


def reference_group_peak(values: torch.Tensor) -> torch.Tensor:
    peak = values.abs().amax(dim=1)
    return torch.where(peak.isfinite(), peak.clamp(min=SMALLEST_PEAK), torch.nan)


def reference_normalize(values: torch.Tensor, largest: float) -> tuple[torch.Tensor, torch.Tensor]:
    peak = reference_group_peak(values)
    # With a Python number on either side, PyTorch may multiply by a reciprocal instead.
    limit = torch.full_like(peak, largest)
    return values * (limit / peak)[:, None], peak / limit
