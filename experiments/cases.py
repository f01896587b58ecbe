"""Each collective as a sweep runs it, with its check."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..configs.comm import name_of
from ..kernels.arguments import shard_shape
from ..kernels.plan import Plan
from ..kernels.reference import reference_all_gather, reference_all_reduce_rmsnorm, reference_reduce_scatter
from ..parallel.communicator import Communicator
from ..parallel.feedback import ErrorFeedback
from .workload import Comparison, Workload, exact_sum

_HIDDEN = 4096


@dataclass(frozen=True)
class Case:
    plan: Plan
    run: Callable[[], object]
    verify: Callable[[], float]  # Collective. It makes the first call, and returns the relative error.


def make_case(comm: Communicator, workload: Workload, collective: str, op: str) -> Case:
    """Raises ValueError, on every rank and before any call, if the point is impossible."""
    x, ranks, name = workload.x, comm.world_size, name_of(comm.config.codec)
    out = torch.full_like(x, torch.nan)

    def case(plan: Plan, run: Callable[[], torch.Tensor], expect: Callable[[torch.Tensor], Comparison]) -> Case:
        def verify() -> float:
            result = run()
            comm.synchronize()
            return workload.compare(name, [expect(result)])

        return Case(plan, run, verify)

    if collective == "all_reduce":
        plan = comm.explain(x)

        def verify() -> float:
            comm.all_reduce(x, op, out)
            comm.synchronize()
            return workload.verify_all_reduce(name, out, op, plan.config)

        return Case(plan, lambda: comm.all_reduce(x, op, out), verify)

    inputs = workload.all_inputs
    if collective == "all_reduce_rmsnorm":
        if op != "sum":
            raise ValueError("the fused RMSNorm takes only sums")
        rows, plan = x.view(-1, math.gcd(len(x), _HIDDEN)), comm.explain(x)
        residual, weight = torch.zeros_like(rows), torch.ones_like(rows[0])

        def normalized(result: torch.Tensor) -> Comparison:
            expected, _ = reference_all_reduce_rmsnorm(
                [x.view_as(rows) for x in inputs], residual, weight, 1e-6, plan.config
            )
            exact = torch.nn.functional.rms_norm(exact_sum(inputs, op).view_as(rows), weight.shape, eps=1e-6)
            limits = torch.finfo(x.dtype)
            return result, expected, exact, max(limits.eps, 2.0**-19) * expected.abs().clamp(min=limits.tiny).double()

        return case(plan, lambda: comm.all_reduce_rmsnorm(rows, residual, weight)[0], normalized)

    length = shard_shape(x, ranks)[0]
    if collective == "all_gather":
        plan, shards = comm.explain(x[:length], collective=collective), [x[:length] for x in inputs]
        return case(
            plan,
            lambda: comm.all_gather(x[:length], out),
            lambda result: (result, reference_all_gather(shards, plan.config), torch.cat(shards).double(), 0.0),
        )

    plan, exact = comm.explain(x, collective="reduce_scatter"), exact_sum(inputs, op)
    if collective == "reduce_scatter":
        own = slice(comm.rank * length, (comm.rank + 1) * length)
        return case(
            plan,
            lambda: comm.reduce_scatter(x, op, out[own]),
            lambda result: (result, reference_reduce_scatter(inputs, plan.config, op)[comm.rank], exact[own], 0.0),
        )

    if length % plan._wire.GROUP or plan._wire.codec.bits is None:
        raise ValueError("the sweep measures feedback only for codecs that quantize, on shards of whole groups")
    feedback = ErrorFeedback()

    def first_call(result: torch.Tensor) -> Comparison:
        halves = reference_reduce_scatter([x.float() for x in inputs], plan.config, op)
        return result, reference_all_gather(halves, plan.config).to(x.dtype), exact, 0.0

    both_halves = replace(plan, wire_bytes=2 * plan.wire_bytes)
    return case(both_halves, lambda: comm.all_reduce(x, op, out, feedback=feedback), first_call)
