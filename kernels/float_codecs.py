"""FP8 codes, and the codec that does not quantize."""

import torch
import triton
import triton.language as tl

from ..configs.codec import Codec
from .fp8_casts import from_e4m3, to_e4m3
from .scaling import SCALING_ERROR, normalize, reference_group_peak, reference_normalize


@triton.jit
def encode_e4m3(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scaled, scales = normalize(values, 448.0)
    return to_e4m3(scaled), scales


@triton.jit
def decode_e4m3(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return from_e4m3(codes) * scales[:, None]


def _reference_encode(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scaled, scales = reference_normalize(values, 448.0)
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _reference_decode(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return codes.view(torch.float8_e4m3fn).float() * scales[:, None]


def _error(magnitudes: torch.Tensor) -> torch.Tensor:
    subnormal_step = reference_group_peak(magnitudes)[:, None] / 448 * 2.0**-9
    return torch.maximum(magnitudes / 16, subnormal_step / 2) + SCALING_ERROR * (magnitudes + subnormal_step)


FP8_E4M3 = Codec(
    name="fp8_e4m3",
    bits=8,
    encode=encode_e4m3,
    decode=decode_e4m3,
    reference_encode=_reference_encode,
    reference_decode=_reference_decode,
    error=_error,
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
