"""Gives kernels the contiguous tensors that they need, whatever the caller's strides and overlaps."""

from collections.abc import Callable

import torch

from ..kernels.arguments import require_tensor


def require_output(out: torch.Tensor, x: torch.Tensor, shape: torch.Size) -> None:
    require_tensor("out", out)
    if out.shape != shape or out.dtype != x.dtype or out.device != x.device:
        raise ValueError(
            f"out must be {x.dtype} {tuple(shape)} on {x.device}, not {out.dtype} {tuple(out.shape)} on {out.device}"
        )
    if not out.is_contiguous() and any(size > 1 and not step for size, step in zip(shape, out.stride(), strict=True)):
        raise ValueError("out has several elements at one address, as an expanded tensor does")


def run_staged(kernel: Callable[[torch.Tensor, torch.Tensor], None], x: torch.Tensor, out: torch.Tensor) -> None:
    """Runs `kernel(source, target)`, in which the two are either the same memory or apart."""
    source = x if x.is_contiguous() else x.detach().contiguous()
    if not out.is_contiguous():
        target = torch.empty_like(out, memory_format=torch.contiguous_format)
        try:
            kernel(source, target)
        finally:
            # After a failure this passes the NaNs on, as with a contiguous output.
            out.detach().copy_(target)
        return
    distance = out.data_ptr() - source.data_ptr()
    if -out.nbytes < distance < source.nbytes and (distance or out.nbytes != source.nbytes):
        source = source.detach().clone()
    kernel(source, out)


def dense(x: torch.Tensor) -> torch.Tensor:
    """`x`, or a copy if it is not contiguous and aligned."""
    if x.is_contiguous() and not x.data_ptr() % 16:
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)
