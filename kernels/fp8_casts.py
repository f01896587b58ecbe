"""Casts between fp32 and FP8 bytes that round once, to nearest even, and saturate, on every GPU.

Below sm_90, Triton's casts to FP8 are missing or truncate through fp16, so there the bits are worked out.
"""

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
    # The anchor's last bit weighs one FP8 step, so adding it rounds, and leaves the count of steps in the low bits.
    anchor = binade + ((23 - MANTISSA) << 23)
    rounded = magnitude.to(tl.float32, bitcast=True) + anchor.to(tl.float32, bitcast=True)
    code = rounded.to(tl.int32, bitcast=True) - anchor + ((binade - smallest_normal) >> (23 - MANTISSA))
    return (tl.where(values != values, 0x7F, code) | ((bits >> 24) & 0x80)).to(tl.uint8)
