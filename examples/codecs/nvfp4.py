"""NVIDIA's NVFP4: 4-bit floats in blocks of 16, each block under an E4M3 scale, and those under an fp32 scale.

thinreduce accuracy --codec examples/codecs/nvfp4.py:NVFP4,mxfp4

NVFP4 has one fp32 scale per tensor, which would take a pass over the tensor first. Here each group of 128 has its own.
"""

import torch
import triton
import triton.language as tl

import thinreduce as tr
from thinreduce.kernels.casts import from_e2m1, from_e4m3, reference_from_e2m1, reference_to_e2m1, to_e2m1, to_e4m3
from thinreduce.kernels.scaling import normalize, reference_normalize


@triton.jit
def encode(values: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    scaled, scales = normalize(values, 6.0 * 448.0)  # The largest E2M1 times the largest E4M3.
    blocks = tl.reshape(scaled, (values.shape[0], 8, 16))
    block_scales = to_e4m3(tl.maximum(tl.max(tl.abs(blocks), 2) * (1 / 6), 2.0**-9))
    inverses = tl.div_rn(tl.full(block_scales.shape, 1.0, tl.float32), from_e4m3(block_scales))
    return tl.reshape(to_e2m1(blocks * inverses[:, :, None]), values.shape), scales, block_scales


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor, block_scales: tl.tensor) -> tl.tensor:
    blocks = tl.reshape(from_e2m1(codes), (codes.shape[0], 8, 16))
    return tl.reshape(blocks * (from_e4m3(block_scales) * scales[:, None])[:, :, None], codes.shape)


def reference_encode(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    scaled, scales = reference_normalize(values, 6.0 * 448.0)
    blocks = scaled.view(-1, 8, 16)
    block_scales = (blocks.abs().amax(2) * (1 / 6)).clamp(2.0**-9, 448).to(torch.float8_e4m3fn)
    codes = reference_to_e2m1(blocks * block_scales.float().reciprocal()[:, :, None])
    return codes.view(values.shape), scales, block_scales.view(torch.uint8)


def reference_decode(codes: torch.Tensor, scales: torch.Tensor, block_scales: torch.Tensor) -> torch.Tensor:
    products = block_scales.view(torch.float8_e4m3fn).float() * scales[:, None]
    return (reference_from_e2m1(codes).view(-1, 8, 16) * products[:, :, None]).view(codes.shape)


NVFP4 = tr.Codec(
    name="nvfp4",
    bits=4,
    group_sizes=(128,),
    group_values={"scales": torch.float32, "block_scales": (torch.uint8, 8)},
    encode=encode,
    decode=decode,
    reference_encode=reference_encode,
    reference_decode=reference_decode,
)
