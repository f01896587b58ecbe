"""Turns the arguments of a GEMM with a collective into a function that launches both, as one kernel if it can."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..configs.comm import CommConfig, config_or_default
from ..kernels.gemm_plan import GemmPlan, plan_gather_gemm, plan_gemm_reduce
from ..kernels.specializations import gemm_call, specialize_call
from ..toolchain.specialization import stand_in
from .calls import Calls, Kernel
from .clusters import fit_clusters
from .link import Link
from .staging import dense

COLLECTIVE_OF = {
    "matmul_all_reduce": "all_reduce",
    "matmul_reduce_scatter": "reduce_scatter",
    "all_gather_matmul": "all_gather",
}


class GemmCalls(Calls):
    def gemm_plan(self, name: str, shape: torch.Size, dtype: torch.dtype, config: CommConfig | None) -> GemmPlan:
        """`shape` is that of the collective's input."""
        config, reasons = self.resolve(config, shape.numel() * dtype.itemsize, dtype)
        arguments = config, math.prod(shape[:-1]), shape[-1], dtype, self._resources
        is_gather = name == "all_gather_matmul"
        plan = plan_gather_gemm(*arguments) if is_gather else plan_gemm_reduce(*arguments, COLLECTIVE_OF[name])
        return replace(plan, reasons=(*plan.reasons, *reasons))

    def gemm(
        self, name: str, a: torch.Tensor, b: torch.Tensor, config: CommConfig | None, outputs: list[torch.Tensor]
    ) -> Callable[[], None]:
        """The outputs are new tensors: the product and, after an all-gather, its result."""
        transposed = not b.is_contiguous() and b.T.is_contiguous()
        rows, (depth, columns) = math.prod(a.shape[:-1]), b.shape
        key = name, rows, depth, columns, transposed, a.dtype, config and config_or_default(config), a.device
        kernel = self._cached(GemmCalls._bind_gemm, *key)
        b = b.detach().T if transposed else b.detach()
        return lambda: kernel(dense(a.detach()).view(rows, depth), dense(b), *outputs)

    def _bind_gemm(
        self,
        name: str,
        rows: int,
        depth: int,
        columns: int,
        transposed: bool,
        dtype: torch.dtype,
        config: CommConfig | None,
        device: torch.device,
    ) -> Kernel:
        shape = torch.Size((rows, depth if name == "all_gather_matmul" else columns))
        plan, transport = self.gemm_plan(name, shape, dtype, config), self._transport
        signature = self._signature(name, shape.numel(), dtype, "sum", plan, str(shape))
        if not plan._programs:
            return self._bind_apart(plan, signature, transposed)
        assert isinstance(transport, Link) and plan.config.timeout_s

        def call(*tensors: torch.Tensor) -> tuple[Any, tuple[Any, ...]]:
            return gemm_call(plan, self._resources.world_size, (rows, depth, columns), transposed, *tensors)

        specialization = specialize_call(*call(*[stand_in(dtype)] * 4), plan._warps)
        cluster, _ = fit_clusters(plan.config, plan._programs, device)
        launch = transport.bind(specialization, signature, plan._programs, plan.config.timeout_s, cluster)
        return lambda *tensors: launch(call(*tensors)[1])

    def _bind_apart(self, plan: GemmPlan, signature: tuple[int, ...], transposed: bool) -> Kernel:
        collective = self._bind_plan(plan, "sum", (True, True), signature)

        def run(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, gathered: torch.Tensor | None = None) -> None:
            b = b.T if transposed else b
            if gathered is not None:
                collective(a, gathered)
                torch.mm(gathered, b, out=out)
            else:
                # Writing to a given tensor also keeps autocast from changing the dtype.
                collective(torch.mm(a, b, out=a.new_empty(len(a), b.shape[1])), out)

        return run
