"""A linear layer whose three matmuls take MXFP8 operands: FP8, with a power of two for each 32 values of a sum."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ...configs.units import cdiv

_BLOCK, _EXPONENT_BIAS = 32, 127
_E4M3 = torch.float8_e4m3fn


def is_native(device: torch.device, gradient_format: torch.dtype = _E4M3) -> bool:
    """Whether tensor cores multiply this format, as they do E4M3 from sm_100 on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (10, 0) and gradient_format == _E4M3


def mxfp8_linear(x: torch.Tensor, weight: torch.Tensor, gradient_format: torch.dtype = _E4M3) -> torch.Tensor:
    """`x @ weight.T`."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, gradient_format).view(*x.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, gradient_format: torch.dtype) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.gradient_format = gradient_format
        return _multiply(x, weight, _E4M3)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = _multiply(grad, weight.T, ctx.gradient_format) if needs_x else None
        return grad_x, _multiply(grad.T, x.T, ctx.gradient_format) if needs_weight else None, None


def _multiply(a: torch.Tensor, b: torch.Tensor, a_format: torch.dtype) -> torch.Tensor:
    """`a @ b.T`, with each quantized along the sum."""
    (a_codes, a_exponents), (b_codes, b_exponents) = _encode(a, a_format), _encode(b, _E4M3)
    if is_native(a.device, a_format) and a.dtype == torch.bfloat16 and len(b) % 16 == 0 and a.numel():
        scales = _swizzled(a_exponents), _swizzled(b_exponents)
        return torch._scaled_mm(a_codes.flatten(1), b_codes.flatten(1).T, *scales, out_dtype=a.dtype)
    # bf16 holds every such value exactly, but fp16 lacks the range.
    dtype = torch.bfloat16 if a.dtype == torch.bfloat16 else torch.float32
    with torch.autocast(a.device.type, enabled=False):
        return (_decode(a_codes, a_exponents).to(dtype) @ _decode(b_codes, b_exponents).to(dtype).T).to(a.dtype)


def _encode(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes as [rows, blocks, 32], and each block's exponent. That is rounded up, so that no value is clipped."""
    blocks = F.pad(x.float(), (0, -x.shape[1] % _BLOCK)).contiguous().view(len(x), cdiv(x.shape[1], _BLOCK), _BLOCK)
    peaks = blocks.abs().amax(-1)
    fractions, exponents = torch.frexp(peaks / torch.finfo(dtype).max)
    exponents = (exponents - (fractions == 0.5).int()).clamp(1 - _EXPONENT_BIAS, _EXPONENT_BIAS)
    # Some casts to FP8 saturate an infinity, which would hide an overflow from a loss scaler.
    factors = torch.where(peaks.isfinite(), torch.exp2(-exponents.float()), torch.nan)
    return (blocks * factors[..., None]).to(dtype), exponents


def _decode(codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    return (codes.float() * torch.exp2(exponents.float())[..., None]).flatten(1)


def _swizzled(exponents: torch.Tensor) -> torch.Tensor:
    """cuBLAS's layout of scales: tiles of 128 rows by 4 blocks, in which rows 32 apart are neighbours."""
    rows, blocks = exponents.shape
    padded = F.pad((exponents + _EXPONENT_BIAS).to(torch.uint8), (0, -blocks % 4, 0, -rows % 128))
    tiles = padded.view(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().view(torch.float8_e8m0fnu)
