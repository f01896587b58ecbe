"""FP8 codes, and the codec that does not quantize."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..configs.codec import Codec
from .fp8_casts import from_e4m3, from_e5m2, to_e4m3, to_e5m2
from .scaling import SCALING_ERROR, group_peak, normalize, reference_group_peak, reference_normalize


@triton.jit
def encode_e4m3(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scaled, scales = normalize(values, 448.0)
    return to_e4m3(scaled), scales


@triton.jit
def decode_e4m3(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return from_e4m3(codes) * scales[:, None]


@triton.jit
def encode_e5m2(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scaled, scales = normalize(values, 57344.0)
    return to_e5m2(scaled), scales


@triton.jit
def decode_e5m2(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return from_e5m2(codes) * scales[:, None]


def _to_codes(scaled: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    return scaled.clamp(-largest, largest).to(dtype).view(torch.uint8)


def _rounding_error(magnitudes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    limits = torch.finfo(dtype)
    smallest_normal = scales[:, None] * limits.smallest_normal
    return torch.maximum(magnitudes, smallest_normal) * (limits.eps / 2 + SCALING_ERROR)


def _fp8_codec(name: str, dtype: torch.dtype, encode: Any, decode: Any) -> Codec:
    largest = torch.finfo(dtype).max

    def reference_encode(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scaled, scales = reference_normalize(values, largest)
        return _to_codes(scaled, dtype), scales

    return Codec(
        name=name,
        bits=8,
        encode=encode,
        decode=decode,
        reference_encode=reference_encode,
        reference_decode=lambda codes, scales: codes.view(dtype).float() * scales[:, None],
        error=lambda magnitudes: _rounding_error(magnitudes, reference_group_peak(magnitudes) / largest, dtype),
    )


FP8_E4M3 = _fp8_codec("fp8_e4m3", torch.float8_e4m3fn, encode_e4m3, decode_e4m3)
FP8_E5M2 = _fp8_codec("fp8_e5m2", torch.float8_e5m2, encode_e5m2, decode_e5m2)


@triton.jit
def encode_mxfp8(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    peak = group_peak(values)
    # The smallest power of two that brings the peak within 448 = 1.75 * 2^8. Rounding it down would clip values.
    exponents = ((peak.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    inverse = ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    return to_e4m3(values * inverse[:, None]), tl.where(peak == peak, exponents, 255)


@triton.jit
def decode_mxfp8(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    scales = tl.where(exponents == 255, 0x7FC00000, exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return from_e4m3(codes) * scales[:, None]


def _reference_encode_mxfp8(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    peak = reference_group_peak(values)
    fraction, exponent = peak.nan_to_num(1.0).frexp()
    exponents = exponent - 9 + (fraction > 448 / 512) + 127
    codes = _to_codes(values / _power_of_two(exponents)[:, None], torch.float8_e4m3fn)
    return codes, torch.where(peak.isnan(), 255, exponents)


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return torch.where(exponents == 255, torch.nan, (exponents.int() << 23).view(torch.float32))


MXFP8 = Codec(
    name="mxfp8",
    bits=8,
    encode=encode_mxfp8,
    decode=decode_mxfp8,
    reference_encode=_reference_encode_mxfp8,
    reference_decode=lambda codes, exponents: FP8_E4M3.reference_decode(codes, _power_of_two(exponents)),
    error=lambda magnitudes: _rounding_error(magnitudes, reference_group_peak(magnitudes) / 224, torch.float8_e4m3fn),
    group_size=32,
    group_sizes=(32,),
    scale_dtype=torch.uint8,
)


@triton.jit
def encode_none(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return values, tl.full((values.shape[0],), 1.0, tl.float32)


@triton.jit
def decode_none(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return codes.to(tl.float32)


NONE = Codec(
    name="none",
    bits=None,
    encode=encode_none,
    decode=decode_none,
    reference_encode=lambda values: (values, torch.ones_like(values[:, 0])),
    reference_decode=lambda codes, scales: codes.float(),
    error=torch.zeros_like,
    scale_dtype=None,
)
