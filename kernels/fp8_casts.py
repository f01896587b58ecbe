"""Casts between fp32 and E4M3 bytes that round once, to nearest even, and saturate, on every GPU.

sm_80 has no E4M3 cast, and on sm_89 Triton's truncates through fp16. Below sm_90 the bits are therefore worked out.
"""

import triton
import triton.language as tl

from ..toolchain.intrinsics import compute_capability

_LARGEST_BITS = tl.constexpr(0x43E00000)  # 448
_SMALLEST_NORMAL_BITS = tl.constexpr(0x3C800000)  # 2^-6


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
def to_e4m3_portable(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, _LARGEST_BITS)
    binade = tl.maximum(magnitude & 0x7F800000, _SMALLEST_NORMAL_BITS)
    # The anchor's last bit weighs one E4M3 step, so adding it rounds, and leaves the count of steps in the low bits.
    anchor = binade + (20 << 23)
    rounded = magnitude.to(tl.float32, bitcast=True) + anchor.to(tl.float32, bitcast=True)
    code = rounded.to(tl.int32, bitcast=True) - anchor + ((binade - _SMALLEST_NORMAL_BITS) >> 20)
    return (tl.where(values != values, 0x7F, code) | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def from_e4m3_portable(codes: tl.tensor) -> tl.tensor:
    # Moved into an fp16's fields, a code is its value over 256, subnormals included.
    bits = codes.to(tl.uint16)
    half = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
    values = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), values)
