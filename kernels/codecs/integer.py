"""Symmetric integer codes."""

from typing import Any

import torch
import triton
import triton.language as tl

from ...configs.codec import Codec
from ..scaling import SCALING_ERROR, group_peak, normalize, reference_group_peak, reference_normalize
from .hadamard_dot import dequantize_by_dot

# Adding 1.5 * 2^23 rounds to the nearest even integer, and leaves it in the low bits in two's complement.
_ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def encode_int8(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scaled, scales = normalize(values, 127.0)
    return (scaled + _ROUNDER).to(tl.int32, bitcast=True).to(tl.uint8), scales


@triton.jit
def decode_int8(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return codes.to(tl.int8, bitcast=True).to(tl.float32) * scales[:, None]


def _reference_encode(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scaled, scales = reference_normalize(values, 127.0)
    return scaled.nan_to_num().round().to(torch.int8).view(torch.uint8), scales


def _reference_decode(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return codes.view(torch.int8).float() * scales[:, None]


def _error(magnitudes: torch.Tensor) -> torch.Tensor:
    step = reference_group_peak(magnitudes)[:, None] / 127
    return step / 2 + SCALING_ERROR * (magnitudes + step)


INT8 = Codec(
    name="int8",
    bits=8,
    encode=encode_int8,
    decode=decode_int8,
    reference_encode=_reference_encode,
    reference_decode=_reference_decode,
    error=_error,
)


@triton.jit
def _encode_biased(values: tl.tensor, LARGEST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Codes from 1 to 2 * LARGEST + 1, under a bf16 scale that is rounded up, so that no value is clipped."""
    peak = group_peak(values)
    bits = tl.div_rn(peak, tl.full(peak.shape, LARGEST, tl.float32)).to(tl.int32, bitcast=True)
    scales = tl.where(peak == peak, ((bits + 0xFFFF) >> 16 << 16).to(tl.float32, bitcast=True), peak)
    scaled = values * tl.div_rn(tl.full(peak.shape, 1.0, tl.float32), scales)[:, None]
    return (scaled + (_ROUNDER + LARGEST + 1)).to(tl.int32, bitcast=True).to(tl.uint8), scales


@triton.jit
def _decode_biased(codes: tl.tensor, scales: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    # Placing a code in the mantissa of 2^23 converts it without the GPU's slow integer-to-float unit.
    steps = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + LARGEST + 1)
    return steps * scales.to(tl.float32)[:, None]


@triton.jit
def encode_int8_hadamard(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return _encode_biased(values, 127.0)


@triton.jit
def decode_int8_hadamard(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return _decode_biased(codes, scales, 127.0)


@triton.jit
def encode_int6(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return _encode_biased(values, 31.0)


@triton.jit
def decode_int6(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return _decode_biased(codes, scales, 31.0)


@triton.jit
def encode_int5(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return _encode_biased(values, 15.0)


@triton.jit
def decode_int5(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return _decode_biased(codes, scales, 15.0)


@triton.jit
def encode_int4(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return _encode_biased(values, 7.0)


@triton.jit
def decode_int4(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return _decode_biased(codes, scales, 7.0)


@triton.jit
def encode_int3(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return _encode_biased(values, 3.0)


@triton.jit
def decode_int3(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return _decode_biased(codes, scales, 3.0)


def _rotated_codec(name: str, bits: int, group_size: int, encode: Any, decode: Any) -> Codec:
    largest = 2 ** (bits - 1) - 1

    def reference_encode(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        peak = reference_group_peak(values)
        exact = peak / torch.full_like(peak, largest)
        nearest = exact.bfloat16()
        scales = (nearest.view(torch.int16) + (nearest.float() < exact)).view(torch.bfloat16).float()
        scaled = values * (torch.ones_like(scales) / scales)[:, None]
        return scaled.nan_to_num().round() + largest + 1, scales

    def error(magnitudes: torch.Tensor) -> torch.Tensor:
        step = reference_group_peak(magnitudes)[:, None] / largest * (1 + 2.0**-7)
        return step / 2 + SCALING_ERROR * (magnitudes + step)

    return Codec(
        name=name,
        bits=bits,
        encode=encode,
        decode=decode,
        reference_encode=reference_encode,
        reference_decode=lambda codes, scales: (codes.float() - largest - 1) * scales.float()[:, None],
        error=error,
        group_size=group_size,
        scale_dtype=torch.bfloat16,
        rotated=True,
    )


# With a bf16 scale, groups of 64 cost what groups of 128 do with an fp32 one.
INT8_HADAMARD = _rotated_codec("int8_hadamard", 8, 64, encode_int8_hadamard, decode_int8_hadamard)
object.__setattr__(INT8_HADAMARD, "shortcut", dequantize_by_dot)
INT6 = _rotated_codec("int6", 6, 64, encode_int6, decode_int6)
INT5 = _rotated_codec("int5", 5, 64, encode_int5, decode_int5)
INT4 = _rotated_codec("int4", 4, 32, encode_int4, decode_int4)
INT3 = _rotated_codec("int3", 3, 32, encode_int3, decode_int3)
