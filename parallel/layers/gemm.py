"""Runs the GEMMs that communication overlaps with."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from ..communicator import Communicator
from ..tracing import IssuedCall, observed

_blas_settings_lock = threading.Lock()


@dataclass(frozen=True)
class GemmRunner:
    comm: Communicator
    sm_margin: int = 0  # The SMs that a GEMM leaves to the collective that it overlaps with.

    def __call__(self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        product = a.new_empty(len(a), b.shape[1]) if out is None else out

        def multiply() -> None:
            with _leaving_sms(self.sm_margin) if a.is_cuda else nullcontext():
                torch.mm(a, b, out=product)

        observed(IssuedCall(self.comm, "gemm", (a, b, product)), multiply)()
        return product


@contextmanager
def _leaving_sms(margin: int) -> Iterator[None]:
    """The settings are process-wide, so ranks that are threads launch their GEMMs one at a time, margin or not."""
    with _blas_settings_lock:
        if not margin:
            yield
            return
        # PyTorch passes the margin on only to cuBLASLt.
        before = torch._C._get_sm_carveout_experimental(), torch.backends.cuda.preferred_blas_library()
        try:
            torch._C._set_sm_carveout_experimental(margin)
            torch.backends.cuda.preferred_blas_library("cublaslt")
            yield
        finally:
            torch._C._set_sm_carveout_experimental(before[0])
            torch.backends.cuda.preferred_blas_library(before[1])
