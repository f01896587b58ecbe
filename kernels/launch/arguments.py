"""Checks on the tensors and ops that callers pass, and the copies that make them fit for a kernel."""

import math
from typing import Any

import torch

from ...configs.checks import require_choice
from ..wire import DTYPES

OPS = ("sum", "avg")


def require_op(op: Any) -> None:
    require_choice("op", op, OPS)


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, int) or not 0 <= value < 2**31:
        raise ValueError(f"{name} must be an integer from 0 to 2^31 - 1, not {value!r}")


def require_tensor(name: str, x: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in DTYPES:
        raise TypeError(f"{name} has dtype {x.dtype}; only float32, float16 and bfloat16 are supported")
    # Sparse, meta and wrapper tensors have no memory that a kernel could address.
    if x.layout is not torch.strided or x.is_nested or (not x.data_ptr() and x.numel()):
        raise TypeError(f"{name} must be a dense tensor with storage of its own, not this {type(x).__name__}")


def require_alike(name: str, x: torch.Tensor, model_name: str, model: torch.Tensor) -> None:
    for attribute in ("shape", "dtype", "device"):
        if (found := getattr(x, attribute)) != (wanted := getattr(model, attribute)):
            raise ValueError(f"{name} has {attribute} {found}, but {model_name} has {wanted}")


def require_factors(a: torch.Tensor, b: Any) -> None:
    require_tensor("b", b)
    if not a.dim() or b.dim() != 2 or a.shape[-1] != len(b) or a.dtype != b.dtype or a.device != b.device:
        found = (f"{x.dtype} {tuple(x.shape)} on {x.device}" for x in (a, b))
        raise ValueError("a [..., k] and b [k, n] must agree in k, dtype and device, and are {} and {}".format(*found))


def require_output(out: Any, x: torch.Tensor, shape: torch.Size) -> None:
    require_tensor("out", out)
    if out.shape != shape or out.dtype != x.dtype or out.device != x.device:
        raise ValueError(
            f"out must be {x.dtype} {tuple(shape)} on {x.device}, not {out.dtype} {tuple(out.shape)} on {out.device}"
        )
    if not out.is_contiguous() and _overlaps_itself(out):
        raise ValueError("out has several elements at one address, as an expanded or unfolded tensor does")


def require_norm(x: torch.Tensor, residual: Any, weight: Any, eps: Any) -> None:
    require_tensor("residual", residual)
    require_alike("residual", residual, "x", x)
    require_tensor("weight", weight)
    if not x.dim() or not x.shape[-1] or weight.shape != x.shape[-1:] or weight.device != x.device:
        raise ValueError(
            f"weight must be a vector on {x.device} as long as x's last dimension, which cannot be empty; "
            f"x is {tuple(x.shape)}, and weight is {tuple(weight.shape)} on {weight.device}"
        )
    if not isinstance(eps, int | float) or not 0 <= eps < math.inf:
        raise ValueError(f"eps must be a finite number, zero or more, not {eps!r}")


def is_plain(x: torch.Tensor) -> bool:
    """Whether a kernel finds the values in order in memory. A view may have strides, or negate them lazily."""
    return x.is_contiguous() and not x.is_neg()


def plain(x: torch.Tensor) -> torch.Tensor:
    return x if is_plain(x) else x.detach().clone(memory_format=torch.contiguous_format)


def aligned_and_plain(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format) if x.data_ptr() % 16 else plain(x)


def _overlaps_itself(x: torch.Tensor) -> bool:
    extent, are_nested = 1, True
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        are_nested &= size == 1 or stride >= extent
        extent += (size - 1) * stride
    if are_nested:
        return False
    # Dimensions can interleave without colliding, so count the addresses.
    is_used = torch.zeros(extent, dtype=torch.bool, device="cpu")
    is_used.as_strided(x.shape, x.stride()).fill_(True)
    return int(is_used.count_nonzero()) < x.numel()
