"""Checks on the tensors and ops that callers pass."""

from typing import Any

import torch

from ..configs.checks import require_choice
from .wire import DTYPES

OPS = ("sum", "avg")


def require_op(op: Any) -> None:
    require_choice("op", op, OPS)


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


def shard_shape(x: torch.Tensor, world_size: int) -> torch.Size:
    if not x.dim() or x.shape[0] % world_size:
        raise ValueError(f"a tensor of shape {tuple(x.shape)} cannot be scattered along dim 0 over {world_size} ranks")
    return torch.Size((x.shape[0] // world_size, *x.shape[1:]))


def gathered_shape(x: torch.Tensor, world_size: int) -> torch.Size:
    return torch.Size(((x.shape[0] if x.dim() else 1) * world_size, *x.shape[1:]))
