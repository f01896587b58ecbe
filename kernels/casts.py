"""Casts between fp32 and FP8 or FP4 codes that round once, to nearest even, and saturate, on every GPU.

Below sm_90, Triton's casts to FP8 are missing or truncate through fp16, so there the bits are worked out.
"""

import torch
import triton
import triton.language as tl

from ..toolchain.intrinsics import compute_capability


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    if compute_capability() >= 90:
        return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        return to_e4m3_portable(values)


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    if compute_capability() >= 89:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        return from_e4m3_portable(codes)


@triton.jit
def to_e5m2(values: tl.tensor) -> tl.tensor:
    if compute_capability() >= 90:
        return values.to(tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        return to_e5m2_portable(values)


@triton.jit
def from_e5m2(codes: tl.tensor) -> tl.tensor:
    return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def to_e2m1(values: tl.tensor) -> tl.tensor:
    """It has no code for NaN, so a group's scale must carry that."""
    codes = _narrow(values, MANTISSA=1, BIAS=1, LARGEST_BITS=0x40C00000)
    return (codes & 7) | ((codes >> 7) << 3)


@triton.jit
def from_e2m1(codes: tl.tensor) -> tl.tensor:
    # Moved into an fp16's fields, a code is its value over 2^14.
    bits = codes.to(tl.uint16)
    return (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


def reference_to_e2m1(values: torch.Tensor) -> torch.Tensor:
    magnitude = values.abs().nan_to_num(6.0).clamp(max=6.0)
    # The steps are 1/2 up to 2, then 1 up to 4, and then 2.
    codes = torch.where(magnitude < 2, 2 * magnitude, torch.where(magnitude < 4, magnitude, magnitude / 2)).round()
    return (codes + 2 * (magnitude >= 2) + 2 * (magnitude >= 4) + 8 * values.signbit()).to(torch.uint8)


def reference_from_e2m1(codes: torch.Tensor) -> torch.Tensor:
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.long()]


@triton.jit
def to_e4m3_portable(values: tl.tensor) -> tl.tensor:
    return _narrow(values, MANTISSA=3, BIAS=7, LARGEST_BITS=0x43E00000)


@triton.jit
def to_e5m2_portable(values: tl.tensor) -> tl.tensor:
    return _narrow(values, MANTISSA=2, BIAS=15, LARGEST_BITS=0x47600000)


@triton.jit
def from_e4m3_portable(codes: tl.tensor) -> tl.tensor:
    # Moved into an fp16's fields, a code is its value over 256, subnormals included.
    bits = codes.to(tl.uint16)
    half = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
    values = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), values)


@triton.jit
def _narrow(values: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST_BITS: tl.constexpr) -> tl.tensor:
    smallest_normal: tl.constexpr = (128 - BIAS) << 23
    bits = values.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, LARGEST_BITS)
    binade = tl.maximum(magnitude & 0x7F800000, smallest_normal)
    # The anchor's last bit is one step of the format, so adding it rounds, and leaves the steps in the low bits.
    anchor = binade + ((23 - MANTISSA) << 23)
    rounded = magnitude.to(tl.float32, bitcast=True) + anchor.to(tl.float32, bitcast=True)
    code = rounded.to(tl.int32, bitcast=True) - anchor + ((binade - smallest_normal) >> (23 - MANTISSA))
    return (tl.where(values != values, 0x7F, code) | ((bits >> 24) & 0x80)).to(tl.uint8)
