"""FP8 codes, and the codec that does not quantize."""

from typing import Any

import torch
import triton
import triton.language as tl

from ...configs.codec import Codec
from ..casts import from_e4m3, from_e5m2, to_e4m3, to_e5m2
from ..scaling import SCALING_ERROR, normalize, reference_group_peak, reference_normalize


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


def reference_to_fp8(scaled: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    return scaled.clamp(-largest, largest).to(dtype).view(torch.uint8)


def rounding_error(magnitudes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    limits = torch.finfo(dtype)
    smallest_normal = scales[:, None] * limits.smallest_normal
    return torch.maximum(magnitudes, smallest_normal) * (limits.eps / 2 + SCALING_ERROR)


def _fp8_codec(name: str, dtype: torch.dtype, encode: Any, decode: Any) -> Codec:
    largest = torch.finfo(dtype).max

    def reference_encode(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scaled, scales = reference_normalize(values, largest)
        return reference_to_fp8(scaled, dtype), scales

    return Codec(
        name=name,
        bits=8,
        encode=encode,
        decode=decode,
        reference_encode=reference_encode,
        reference_decode=lambda codes, scales: codes.view(dtype).float() * scales[:, None],
        error=lambda magnitudes: rounding_error(magnitudes, reference_group_peak(magnitudes) / largest, dtype),
    )


FP8_E4M3 = _fp8_codec("fp8_e4m3", torch.float8_e4m3fn, encode_e4m3, decode_e4m3)
FP8_E5M2 = _fp8_codec("fp8_e5m2", torch.float8_e5m2, encode_e5m2, decode_e5m2)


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
