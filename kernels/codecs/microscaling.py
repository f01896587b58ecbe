"""The OCP's microscaling formats: 32 floats under a scale that is a power of two."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ...configs.codec import Codec
from ..casts import from_e2m1, from_e4m3, reference_from_e2m1, reference_to_e2m1, to_e2m1, to_e4m3
from ..scaling import group_peak, reference_group_peak
from .fp8 import reference_to_fp8, rounding_error


@triton.jit
def _normalize(values: tl.tensor, EXPONENT: tl.constexpr, MANTISSA_BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """By the smallest power of two that brings the peak within the format's largest value, given by its fp32 fields.

    Rounding the scale down, as the specification does, would clip values.
    """
    peak = group_peak(values)
    exponents = ((peak.to(tl.int32, bitcast=True) + (0x7FFFFF - MANTISSA_BITS)) >> 23) - EXPONENT
    inverse = ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    return values * inverse[:, None], tl.where(peak == peak, exponents, 255)


@triton.jit
def _to_scales(exponents: tl.tensor) -> tl.tensor:
    return tl.where(exponents == 255, 0x7FC00000, exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def encode_mxfp8(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scaled, exponents = _normalize(values, 8, 0x600000)  # 448 is 1.75 * 2^8.
    return to_e4m3(scaled), exponents


@triton.jit
def decode_mxfp8(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    scales = _to_scales(exponents)
    return from_e4m3(codes) * scales[:, None]


@triton.jit
def encode_mxfp4(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scaled, exponents = _normalize(values, 2, 0x400000)  # 6 is 1.5 * 2^2.
    return to_e2m1(scaled), exponents


@triton.jit
def decode_mxfp4(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    return from_e2m1(codes) * _to_scales(exponents)[:, None]


def _reference_encoder(
    largest: float, cast: Callable[[torch.Tensor], torch.Tensor]
) -> Callable[..., tuple[torch.Tensor, ...]]:
    top_fraction, top_exponent = math.frexp(largest)

    def encode(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        peak = reference_group_peak(values)
        fraction, exponent = peak.nan_to_num(1.0).frexp()
        exponents = exponent - top_exponent + (fraction > top_fraction) + 127
        return cast(values / _power_of_two(exponents)), torch.where(peak.isnan(), 255, exponents)

    return encode


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return torch.where(exponents == 255, torch.nan, (exponents.int() << 23).view(torch.float32))[:, None]


MXFP8 = Codec(
    name="mxfp8",
    bits=8,
    encode=encode_mxfp8,
    decode=decode_mxfp8,
    reference_encode=_reference_encoder(448.0, lambda scaled: reference_to_fp8(scaled, torch.float8_e4m3fn)),
    reference_decode=lambda codes, exponents: codes.view(torch.float8_e4m3fn).float() * _power_of_two(exponents),
    error=lambda magnitudes: rounding_error(magnitudes, reference_group_peak(magnitudes) / 224, torch.float8_e4m3fn),
    group_size=32,
    group_sizes=(32,),
    scale_dtype=torch.uint8,
)
MXFP4 = Codec(
    name="mxfp4",
    bits=4,
    encode=encode_mxfp4,
    decode=decode_mxfp4,
    reference_encode=_reference_encoder(6.0, reference_to_e2m1),
    reference_decode=lambda codes, exponents: reference_from_e2m1(codes) * _power_of_two(exponents),
    # The scale, which is also the smallest normal value, is below a third of the peak.
    error=lambda magnitudes: torch.maximum(magnitudes, reference_group_peak(magnitudes)[:, None] / 3) / 4,
    group_size=32,
    group_sizes=(32,),
    scale_dtype=torch.uint8,
)
