"""Symmetric integer codes."""

import torch
import triton
import triton.language as tl

from ..configs.codec import Codec
from .scaling import SCALING_ERROR, normalize, reference_group_peak, reference_normalize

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
