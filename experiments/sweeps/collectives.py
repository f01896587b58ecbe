"""Each collective as a sweep runs it, with its check."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...configs.comm import CommConfig
from ...kernels.launch.catalog import codecs_of, largest_group_of
from ...kernels.launch.collectives import REDUCE_SCATTER
from ...kernels.launch.plan import Plan
from ...kernels.reference import (
    reference_all_gather,
    reference_all_reduce_rmsnorm,
    reference_all_to_all,
    reference_reduce_scatter,
)
from ...parallel.communicator import Communicator
from ...parallel.error_feedback import ErrorFeedback
from ..harness import timer
from ..harness.tolerance import all_reduce_is_exact, codec_is_exact, describe_excess, exact_sum, rmsnorm_is_exact
from ..harness.workload import (
    Comparison,
    Workload,
    against_reference,
    against_tolerance,
    describe_difference,
    label_of,
    rmsnorm,
    rmsnorm_tolerance,
    uses_context,
)

_HIDDEN = 4096


@dataclass(frozen=True)
class Case:
    plan: Plan
    run: Callable[[], object]
    verify: Callable[[], float]  # Collective. It makes the first call, and returns the relative error.
    is_exact: bool  # Whether `verify` has a reference, or only a tolerance.


def make_case(comm: Communicator, workload: Workload, collective: str, op: str) -> Case:
    """Raises ValueError, on every rank and before any call, if the point is impossible."""
    x, ranks = workload.x, comm.world_size
    out = torch.full_like(x, torch.nan)

    def case(plan: Plan, run: Callable[[], Any], expect: Callable[[Any], list[Comparison]], is_exact: bool) -> Case:
        def verify() -> float:
            result = run()
            comm.synchronize()
            return workload.compare(label_of(plan.config), expect(result))

        return Case(plan, run, verify, is_exact)

    if collective == "all_reduce":
        plan = comm.explain(x)

        def verify() -> float:
            comm.all_reduce(x, op, out)
            comm.synchronize()
            return workload.verify_all_reduce(out, op, plan)

        return Case(plan, lambda: comm.all_reduce(x, op, out), verify, all_reduce_is_exact(plan.config, ranks))

    inputs = workload.all_inputs
    if collective == "all_reduce_rmsnorm":
        if op != "sum":
            raise ValueError("the fused RMSNorm takes only sums")
        rows, plan = x.view(-1, math.gcd(len(x), _HIDDEN)), comm.explain(x)
        residual, weight = torch.zeros_like(rows), torch.ones_like(rows[0])
        return case(
            plan,
            lambda: comm.all_reduce_rmsnorm(rows, residual, weight),
            lambda results: [_compare_rmsnorm(results, [x.view_as(rows) for x in inputs], plan.config)],
            rmsnorm_is_exact(plan.config, ranks),
        )

    length = REDUCE_SCATTER.output_shape(x, ranks)[0]
    own = slice(comm.rank * length, (comm.rank + 1) * length)
    plan = _plan_of_hops(comm, x, collective)
    config, is_exact = plan.config, codec_is_exact(plan.config)

    def joined(result: torch.Tensor, shards: list[torch.Tensor], reference: Callable[[], Any]) -> list[Comparison]:
        if is_exact:
            return [against_reference(result, reference(), torch.cat(shards).double())]
        return [
            against_tolerance(part, [x], "sum", config) for part, x in zip(result.chunk(ranks), shards, strict=True)
        ]

    def gathered(result: torch.Tensor) -> list[Comparison]:
        shards = [x[:length] for x in inputs]
        return joined(result, shards, lambda: reference_all_gather(shards, config))

    def exchanged(result: torch.Tensor) -> list[Comparison]:
        # Each rank computes only the parts that come to it.
        shards, sizes = [x[own] for x in inputs], [length if rank == comm.rank else 0 for rank in range(ranks)]
        return joined(result, shards, lambda: reference_all_to_all(shards, config, [sizes] * ranks)[comm.rank])

    def scattered(result: torch.Tensor) -> list[Comparison]:
        shards = [x[own] for x in inputs]
        if is_exact:
            expected = reference_reduce_scatter(inputs, config, op)[comm.rank]
            return [against_reference(result, expected, exact_sum(shards, op))]
        return [against_tolerance(result, shards, op, config)]

    def with_feedback(result: torch.Tensor) -> list[Comparison]:
        if is_exact:
            halves = reference_reduce_scatter([x.float() for x in inputs], config, op)
            return [against_reference(result, reference_all_gather(halves, config).to(x.dtype), exact_sum(inputs, op))]
        return [against_tolerance(result, inputs, op, config)]

    if collective == "all_gather":
        return case(plan, lambda: comm.all_gather(x[:length], out), gathered, is_exact)
    if collective == "all_to_all":
        return case(plan, lambda: comm.all_to_all(x, out=out), exchanged, is_exact)
    if collective == "reduce_scatter":
        return case(plan, lambda: comm.reduce_scatter(x, op, out[own]), scattered, is_exact)
    if length % largest_group_of(config) or not any(codec.bits for codec in codecs_of(config)):
        raise ValueError("the sweep measures feedback only for codecs that quantize, on shards of whole groups")
    if uses_context(config):
        raise ValueError("feedback cannot go with a codec that has a context")
    feedback = ErrorFeedback()
    return case(plan, lambda: comm.all_reduce(x, op, out, feedback=feedback), with_feedback, is_exact)


def verify_replay(comm: Communicator, workload: Workload, case: Case) -> None:
    """Collective. A graph's replay must have the bits of the call that was verified, where calls are all alike."""
    expected, found = [each.clone() for each in tree_leaves(case.run())], list[torch.Tensor]()

    def run() -> None:
        found[:] = tree_leaves(case.run())

    replay = timer.as_graph(comm, run, 1)
    for each in found:
        each.fill_(torch.nan)
    comm.barrier()
    replay()
    comm.synchronize()
    parts = (Comparison(x[:0], x[:0], describe_difference(x, y)) for x, y in zip(found, expected, strict=True))
    workload.compare(f"a graph's replay of {label_of(case.plan.config)}", parts)


def _plan_of_hops(comm: Communicator, x: torch.Tensor, collective: str) -> Plan:
    """Of a collective of one hop. An all-reduce with feedback is a reduce-scatter and an all-gather."""
    if collective == "all_gather":
        return comm.explain(x[: len(x) // comm.world_size], collective=collective)
    if collective in ("reduce_scatter", "all_to_all"):
        return comm.explain(x, collective=collective)
    scatter, gather = (_plan_of_hops(comm, x, half) for half in ("reduce_scatter", "all_gather"))
    config = replace(scatter.config, gather_codec=comm.config.gather_codec)
    return replace(scatter, config=config, wire_bytes=scatter.wire_bytes + gather.wire_bytes)


def _compare_rmsnorm(
    results: tuple[torch.Tensor, torch.Tensor], inputs: list[torch.Tensor], config: CommConfig
) -> Comparison:
    """The residual was zero, and the weights were one."""
    normalized, total = results
    exact, ones = rmsnorm(exact_sum(inputs, "sum")), torch.ones_like(total[0])
    if rmsnorm_is_exact(config, len(inputs)):
        expected, _ = reference_all_reduce_rmsnorm(inputs, torch.zeros_like(total), ones, config=config)
    elif problem := describe_excess(total, inputs, "sum", config):
        return Comparison(normalized, exact, problem)
    else:
        expected = rmsnorm(total).to(total.dtype)
    return against_reference(normalized, expected, exact, rmsnorm_tolerance(expected))
