"""Turns a collective's arguments into a function that launches it. Whatever can be refused is refused here."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..configs.comm import CommConfig, config_or_default
from ..kernels.arguments import require_alike, require_op, require_tensor
from ..kernels.packed import dequantize, quantize
from ..kernels.plan import Plan, plan_call
from ..kernels.rmsnorm import Norm, all_reduce_rmsnorm_kernel, rmsnorm_kernel, rows_per_program
from ..kernels.specializations import rmsnorm_arguments, specialize_call
from ..toolchain.launcher import launch
from ..toolchain.specialization import source_digest, stand_in
from .feedback import ErrorFeedback, shard_length
from .link import Link
from .signature import make_signature
from .staged import StagedTransport
from .tuning import Tuning

Kernel = Callable[..., None]
_MOST_CACHED = 1024


class Calls:
    def __init__(self, transport: Link | StagedTransport, tuning: Tuning, config: CommConfig, timeout_s: float) -> None:
        self._transport, self._tuning, self._config, self._timeout_s = transport, tuning, config, timeout_s
        self._resources = tuning.resources
        self._kernels: dict[tuple[Any, ...], Kernel] = {}
        self.refusals = 0

    def count_refusal(self) -> None:
        # The peers may have made the call. The count is in every signature, so they cannot pair it with the next one.
        self.refusals += 1
        self.forget()

    def forget(self) -> None:
        self._kernels.clear()

    def resolve(
        self, config: CommConfig | None, size_bytes: int, dtype: torch.dtype
    ) -> tuple[CommConfig, tuple[str, ...]]:
        """With its timeout and its codec settled, and the reason for the latter."""
        config = self._config if config is None else config_or_default(config)
        return self._tuning.with_codec(
            replace(config, timeout_s=config.timeout_s or self._timeout_s), size_bytes, dtype
        )

    def plan(
        self, collective: str, numel: int, dtype: torch.dtype, config: CommConfig | None, tuned: bool = False
    ) -> Plan:
        """Only a plain all-reduce is `tuned`. In the fused RMSNorm, the tile decides the order of a sum."""
        larger = numel * (self._resources.world_size if collective == "all_gather" else 1)
        config, reasons = self.resolve(config, larger * dtype.itemsize, dtype)
        if tuned and collective == "all_reduce":
            plan = self._tuning.all_reduce_plan(config, numel, dtype)
        else:
            plan = plan_call(config, numel, dtype, self._resources, collective)
        return replace(plan, reasons=(*reasons, *plan.reasons))

    def collective(
        self,
        name: str,
        x: torch.Tensor,
        op: str,
        out: torch.Tensor,
        config: CommConfig | None,
        targets: tuple[int, ...] = (),
    ) -> Kernel:
        """`kernel(source, target)`, for contiguous tensors. In a permute, rank r sends to `targets[r]`."""
        if op.__class__ is not str or (config is not None and config.__class__ is not CommConfig):
            require_op(op)
            config_or_default(config)
        # A tensor that gets staged is replaced by an aligned copy.
        aligned = (not x.is_contiguous() or not x.data_ptr() % 16, not out.is_contiguous() or not out.data_ptr() % 16)
        return self._cached(Calls._bind_collective, name, x.numel(), x.dtype, op, config, aligned, targets)

    def with_feedback(
        self, x: torch.Tensor, op: str, config: CommConfig | None, feedback: ErrorFeedback, rank: int
    ) -> Kernel | None:
        """None if this call drops nothing that could be fed back."""
        if not isinstance(feedback, ErrorFeedback):
            raise TypeError(f"feedback must be an ErrorFeedback, not {type(feedback).__name__}")
        require_op(op)
        config, _ = self.resolve(config, x.nbytes, x.dtype)
        wire, ranks = self.plan("all_reduce", x.numel(), x.dtype, config)._wire, self._resources.world_size
        if ranks == 1 or wire.codec.bits is None:
            return None
        shard, alone = shard_length(x.numel(), ranks, wire.GROUP), CommConfig(wire.codec, group_size=wire.GROUP)
        whole, aligned = (x.numel(), x.dtype), (True, True)
        halves = [
            self._cached(Calls._bind_collective, name, numel, torch.float32, half_op, config, aligned, (), whole)
            for name, numel, half_op in (("reduce_scatter", shard * ranks, op), ("all_gather", shard, "sum"))
        ]
        self._cached(Calls._load_round_trip, alone, x.device)
        feedback._attach(x, rank, ranks, wire.GROUP)
        return lambda source, target: feedback._all_reduce(source, target, alone, *halves)

    def rmsnorm(
        self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, config: CommConfig | None
    ) -> Kernel:
        """`kernel(source, target, residual, new_residual, weight)`, for contiguous and aligned tensors."""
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
        key = x.numel(), x.shape[-1], x.dtype, weight.dtype, float(eps), config and config_or_default(config), x.device
        return self._cached(Calls._bind_rmsnorm, *key)

    def barrier(self) -> Kernel:
        return self._cached(Calls._bind_barrier)

    def _cached(self, bind: Callable[..., Kernel], *arguments: Any) -> Kernel:
        kernel = self._kernels.get(key := (bind, *arguments))
        if kernel is None:
            if len(self._kernels) >= _MOST_CACHED:
                self.forget()
            kernel = self._kernels[key] = bind(self, *arguments)
        return kernel

    def _signature(self, name: str, numel: int, dtype: torch.dtype, op: str, plan: Plan, more: str = "") -> Any:
        config, wire = plan.config, plan._wire
        schedule = (
            f"{source_digest(plan._algorithm.kernel)} {config.chunk_bytes} {config.num_sm} {config.ranks_per_numa}"
        )
        return make_signature(name, self.refusals, numel, dtype, op, wire.numerics, f"{schedule} {more}")

    def _bind_barrier(self) -> Kernel:
        return self._transport.bind_meeting(make_signature("barrier", self.refusals), self._timeout_s)

    def _bind_collective(
        self,
        name: str,
        numel: int,
        dtype: torch.dtype,
        op: str,
        config: CommConfig | None,
        aligned: tuple[bool, bool],
        targets: tuple[int, ...],
        fed_back: tuple[int, torch.dtype] | None = None,
    ) -> Kernel:
        """`fed_back` is the length and dtype of the all-reduce with error feedback that this is one half of."""
        require_op(op)
        plan = self.plan(name, numel, dtype, config, tuned=True)
        described = ("all_reduce with feedback", *fed_back) if fed_back else (name, numel, dtype)
        return self._bind_plan(plan, op, aligned, self._signature(*described, op, plan, f"{name} {targets}"), targets)

    def _bind_plan(
        self, plan: Plan, op: str, aligned: tuple[bool, bool], signature: tuple[int, ...], targets: tuple[int, ...] = ()
    ) -> Kernel:
        if self._resources.world_size == 1:
            return _copy
        return self._transport.bind_collective(plan, op, aligned, signature, targets)

    def _load_round_trip(self, config: CommConfig, device: torch.device) -> Kernel:
        with self._transport.compiling():
            dequantize(quantize(torch.empty(0, dtype=torch.float32, device=device), config))
        return _copy

    def _bind_rmsnorm(
        self,
        numel: int,
        hidden: int,
        dtype: torch.dtype,
        weight_dtype: torch.dtype,
        eps: float,
        config: CommConfig | None,
        device: torch.device,
    ) -> Kernel:
        plan, rows = self.plan("all_reduce", numel, dtype, config), numel // hidden
        signature = self._signature("all_reduce_rmsnorm", numel, dtype, "sum", plan, f"{hidden} {eps}")
        transport, resolved = self._transport, plan.config
        if isinstance(transport, Link) and self._resources.world_size > 1:
            assert resolved.num_sm and resolved.timeout_s
            share = rows_per_program(rows, hidden, plan._wire.GROUP, resolved.num_sm)

            def arguments(source: torch.Tensor, target: torch.Tensor, *tensors: torch.Tensor) -> tuple[Any, ...]:
                return source, target, *rmsnorm_arguments(plan, Norm._make((*tensors, eps, hidden)), share)

            examples = arguments(*map(stand_in, (dtype, dtype, dtype, dtype, weight_dtype)))
            specialization = specialize_call(all_reduce_rmsnorm_kernel, examples, plan._wire.num_warps)
            fused = transport.bind(specialization, signature, max(1, -(-rows // share)), resolved.timeout_s)
            return lambda *tensors: fused(arguments(*tensors))

        def normalize(rows: int, target: torch.Tensor, *tensors: torch.Tensor) -> None:
            launch(rmsnorm_kernel, rows, target, Norm._make((*tensors, eps, hidden)))

        with transport.compiling():
            normalize(0, *(torch.empty(1, dtype=each, device=device) for each in (dtype, dtype, dtype, weight_dtype)))
        all_reduce = self._bind_plan(plan, "sum", (True, True), signature)

        def in_two_steps(source: torch.Tensor, target: torch.Tensor, *tensors: torch.Tensor) -> None:
            all_reduce(source, target)
            normalize(rows, target, *tensors)

        return in_two_steps


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    target.detach().view(-1).copy_(source.detach().view(-1))
