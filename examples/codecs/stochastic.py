"""4-bit integers that round up or down at random, so that the errors of many calls average out.

thinreduce sweep size --codec examples/codecs/stochastic.py:STOCHASTIC,int4

The noise differs by rank, call and phase. It derives from the codec's `seed`, so a run repeats exactly.
"""

from typing import Any

import torch
import triton
import triton.language as tl

import thinreduce as tr
from thinreduce.kernels.noise import reference_uniform, uniform
from thinreduce.kernels.scaling import normalize, reference_normalize


@triton.jit
def encode(values: tl.tensor, context: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    scaled, scales = normalize(values, 7.0)
    # The sum's own rounding could take a value that is at the peak one step past it.
    return tl.clamp(tl.floor(scaled + uniform(context)), -7.0, 7.0) + 8.0, scales


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return (codes.to(tl.float32) - 8.0) * scales[:, None]


def reference_encode(values: torch.Tensor, context: Any) -> tuple[torch.Tensor, torch.Tensor]:
    scaled, scales = reference_normalize(values, 7.0)
    return (scaled + reference_uniform(context)).floor().clamp(-7, 7) + 8, scales


def reference_decode(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (codes.float() - 8) * scales[:, None]


STOCHASTIC = tr.Codec(
    name="stochastic_int4",
    bits=4,
    group_size=64,
    seed=0,
    encode=encode,
    decode=decode,
    reference_encode=reference_encode,
    reference_decode=reference_decode,
)
