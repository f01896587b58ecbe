"""The example codecs, and one that uses every part of the contract at once."""

import torch
import triton
import triton.language as tl

import thinreduce as tr
from thinreduce.examples.codecs.asymmetric import ASYMMETRIC
from thinreduce.examples.codecs.nvfp4 import NVFP4
from thinreduce.examples.codecs.outlier_reserving import OUTLIER_RESERVING
from thinreduce.examples.codecs.stochastic import STOCHASTIC
from thinreduce.kernels.noise import reference_uniform, uniform
from thinreduce.kernels.scaling import normalize, reference_normalize

EXAMPLES = [ASYMMETRIC, OUTLIER_RESERVING, STOCHASTIC, NVFP4]


@triton.jit
def encode(values, context):
    scaled, scales = normalize(values, 60.0)
    return tl.floor(scaled + uniform(context)) + context.bias, scales, (tl.min(context.positions, 1) % 3).to(tl.int8)


@triton.jit
def decode(codes, scales, picks, context):
    steps = codes.to(tl.float32) - context.bias - uniform(context) + context.half
    return steps * (scales * tl.load(context.gains + picks))[:, None]


def reference_encode(values, context):
    scaled, scales = reference_normalize(values, 60.0)
    return (scaled + reference_uniform(context)).floor() + context.bias, scales, context.positions[:, 0] % 3


def reference_decode(codes, scales, picks, context):
    steps = codes.float() - context.bias - reference_uniform(context) + context.half
    return steps * (scales * context.gains[picks.long()])[:, None]


# The receiver subtracts the sender's noise, so a wrong seed or position on either side changes the result.
DITHERED = tr.Codec(
    name="dithered",
    bits=7,
    group_size=32,
    rotated=True,
    group_values={"scales": torch.float32, "picks": torch.int8},
    parameters={"bias": 64, "half": 0.5, "gains": torch.tensor([1.0, 1.001, 0.999])},
    encode=encode,
    decode=decode,
    reference_encode=reference_encode,
    reference_decode=reference_decode,
)
