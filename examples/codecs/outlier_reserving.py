"""6-bit integers, with each group's largest value sent apart, so that the scale only has to cover the rest.

thinreduce accuracy --codec examples/codecs/outlier_reserving.py:OUTLIER_RESERVING,int6

The idea is the spike reserving of FlashCommunication V2 (Li et al., 2025).
"""

import torch
import triton
import triton.language as tl

import thinreduce as tr
from thinreduce.kernels.scaling import normalize, reference_normalize


@triton.jit
def encode(values: tl.tensor) -> tuple[tl.tensor, ...]:
    columns = tl.arange(0, values.shape[1])[None, :]
    magnitudes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # As integers, NaN is the largest.
    places = tl.min(tl.where(magnitudes == tl.max(magnitudes, 1)[:, None], columns, values.shape[1]), 1)
    is_outlier = columns == places[:, None]
    scaled, scales = normalize(tl.where(is_outlier, 0.0, values), 31.0)
    return tl.floor(scaled + 32.5), scales, tl.sum(tl.where(is_outlier, values, 0.0), 1) + 0.0, places


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor, outliers: tl.tensor, places: tl.tensor) -> tl.tensor:
    is_outlier = tl.arange(0, codes.shape[1])[None, :] == places.to(tl.int32)[:, None]
    return tl.where(is_outlier, outliers[:, None], (codes.to(tl.float32) - 32.0) * scales[:, None])


def reference_encode(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    places = values.abs().argmax(1, keepdim=True)
    scaled, scales = reference_normalize(values.scatter(1, places, 0.0), 31.0)
    return (scaled + 32.5).floor(), scales, values.gather(1, places)[:, 0] + 0.0, places[:, 0]


def reference_decode(
    codes: torch.Tensor, scales: torch.Tensor, outliers: torch.Tensor, places: torch.Tensor
) -> torch.Tensor:
    return ((codes.float() - 32) * scales[:, None]).scatter(1, places.long()[:, None], outliers[:, None])


OUTLIER_RESERVING = tr.Codec(
    name="outlier_reserving_int6",
    bits=6,
    group_values={"scales": torch.float32, "outliers": torch.float32, "places": torch.uint8},
    encode=encode,
    decode=decode,
    reference_encode=reference_encode,
    reference_decode=reference_decode,
)
