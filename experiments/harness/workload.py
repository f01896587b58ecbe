"""The values of a sweep's point, its call, and the check that precedes its timing."""

import functools
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from ...configs.comm import CommConfig, name_codecs, name_of
from ...kernels.launch.catalog import algorithm_of
from ...kernels.launch.collectives import REDUCE_SCATTER
from ...kernels.launch.plan import Plan
from ...parallel.communicator import Communicator, gather_values
from ...parallel.error_feedback import ErrorFeedback
from . import timer
from .arguments import require_quantization
from .collectives import Call, Tensors
from .tolerance import WrongResultError, describe_difference, exact_sum, uses_context

# Values are made and checked a block at a time, so that no rank holds every rank's message. Groups divide a block.
_BLOCK = 1 << 18
_HIDDEN = 4096


class _Comparison(NamedTuple):
    found: torch.Tensor
    exact: torch.Tensor  # In fp64.
    error: str | None


def needs_whole_tensors(config: CommConfig) -> bool:
    """What a user's algorithm, or a codec with a context, does to a value may depend on its position."""
    return not isinstance(config.algorithm, str) or uses_context(config)


class Workload:
    def __init__(self, comm: Communicator, count: int, dtype: torch.dtype, saved: list[torch.Tensor] | None) -> None:
        self._comm, self._count, self._dtype, self._saved = comm, count, dtype, saved
        self._verified: dict[tuple[tuple[int, ...], str, CommConfig], float] = {}
        self.x = self._whole(comm.rank)

    def make_call(self, comm: Communicator, collective: str, op: str) -> tuple[Call, Plan]:
        """Raises ValueError, on every rank and before any call, if the point is impossible."""
        x = self._operand(collective, self.x)
        if collective == "all_reduce_rmsnorm":
            if op != "sum":
                raise ValueError("the fused RMSNorm takes only sums")
            call = Call(collective, comm, x, residual=torch.zeros_like(x), weight=torch.ones_like(x[0]))
            return call, comm.explain(x)
        out = torch.full_like(self._shard(x) if collective == "reduce_scatter" else self.x, torch.nan)
        if collective != "all_reduce_feedback":
            return Call(collective, comm, x, op=op, out=out), comm.explain(x, collective=collective)
        plan = comm.explain(x, feedback=ErrorFeedback())
        require_quantization(plan.config)
        return Call(collective, comm, x, op=op, out=out, feedback=ErrorFeedback()), plan

    def verify(self, call: Call, plan: Plan, graph: bool = False) -> tuple[float, str]:
        """Collective. Makes the call, and returns its relative L2 error and how it was checked.

        With a context or feedback, it must be the communicator's first call. Otherwise `graph` checks a replay too.
        """
        found = call.run()
        call.comm.synchronize()
        planned, label = replace(call, config=plan.config, shards=plan.shards), _label_of(plan.config)
        if call.collective == "all_reduce":
            error = self._verify_all_reduce(label, planned, found)
        else:
            error = self._compare(label, [_against_table(planned, found, self._inputs_of(call.collective))])
        if graph and planned.is_exact and not uses_context(plan.config) and call.feedback is None:
            self._compare(f"a graph's replay of {label}", _against_replay(call))
        return error, "exact" if planned.is_exact else "tolerance"

    def verify_baseline(self, name: str, found: torch.Tensor, collective: str, op: str) -> float:
        """Collective. A baseline may round after every addition."""

        def against(found: torch.Tensor, terms: Tensors) -> _Comparison:
            exact, limits = exact_sum(terms, op), torch.finfo(self._dtype)
            magnitude = exact_sum([x.abs() for x in terms], "sum") + limits.tiny
            tolerance = torch.where(magnitude < limits.max, len(terms) * limits.eps * magnitude, math.inf)
            difference = describe_difference(found, exact, tolerance)
            return _Comparison(found, exact, difference and f"is outside its tolerance: {difference}")

        if collective.startswith("all_reduce"):
            return self._compare(name, (against(found[block], inputs) for block, inputs in self._blocks()))
        parts = Call(collective, self._comm, self.x).terms(self._inputs_of(collective))
        return self._compare(name, map(against, found.chunk(len(parts)), parts))

    def _verify_all_reduce(self, label: str, call: Call, found: torch.Tensor) -> float:
        checksums = gather_values(self._comm, zlib.crc32(found.view(torch.uint8).cpu().numpy().data))
        others = [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]
        if others and algorithm_of(call.config, self._comm.world_size).reference:
            raise WrongResultError(f"{label} is wrong at {self.x.nbytes} bytes: ranks 0 and {others[0]} differ")
        # Other chunk sizes and SM counts mostly give the same bits, which need no second reference.
        key = (tuple(checksums), call.op, replace(call.config, chunk_bytes=None, num_sm=None))
        if key not in self._verified:
            self._verified[key] = self._compare(label, self._all_reduce_parts(call, found, ranks_agree=not others))
        return self._verified[key]

    def _all_reduce_parts(self, call: Call, found: torch.Tensor, ranks_agree: bool) -> Iterator[_Comparison]:
        """Ranks that have the same result share out the work."""
        if not (call.is_exact and needs_whole_tensors(call.config)):
            for block, inputs in self._blocks(shared_out=ranks_agree):
                yield _against_table(call, found[block], inputs, f" in the block at element {block.start}")
        elif self._comm.rank == 0:
            inputs = [self.x, *map(self._whole, range(1, self._comm.world_size))]
            error = call.describe_error(found, inputs, signed_zeros=False)
            for part, *terms in zip(*(each.split(_BLOCK) for each in (found, *inputs)), strict=True):
                yield _Comparison(part, call.exact(terms), error)

    def _compare(self, name: str, parts: Iterable[_Comparison]) -> float:
        """Collective. Returns the relative L2 error of all ranks' parts, over their finite elements."""
        squared_error = squared_norm = 0.0
        first_error = None
        for found, exact, error in parts:
            first_error = first_error or error
            finite = exact.isfinite() & found.isfinite()
            squared_error += torch.where(finite, found - exact, 0).square().sum().item()
            squared_norm += torch.where(finite, exact, 0).square().sum().item()
        errors, squared_errors, norms = zip(
            *gather_values(self._comm, [first_error, squared_error, squared_norm]), strict=True
        )
        for rank, error in enumerate(errors):
            if error:
                raise WrongResultError(f"{name} is wrong at {self.x.nbytes} bytes on rank {rank}: it {error}")
        return math.sqrt(sum(squared_errors) / sum(norms)) if sum(norms) else 0.0

    def _operand(self, collective: str, x: torch.Tensor) -> torch.Tensor:
        """The message's size is that of the input or the output, whichever is larger."""
        if collective == "all_reduce_rmsnorm":
            return x.view(-1, math.gcd(len(x), _HIDDEN))
        return self._shard(x) if collective == "all_gather" else x

    def _shard(self, x: torch.Tensor) -> torch.Tensor:
        return x[: REDUCE_SCATTER.output_shape(x, self._comm.world_size)[0]]

    def _inputs_of(self, collective: str) -> Tensors:
        return [self._operand(collective, x) for x in self._all_inputs]

    @functools.cached_property
    def _all_inputs(self) -> list[torch.Tensor]:
        """For the collectives whose groups or rows do not line up with blocks."""
        return [self._whole(rank) for rank in range(self._comm.world_size)]

    def _whole(self, rank: int) -> torch.Tensor:
        whole = torch.empty(self._count, dtype=self._dtype, device=self._comm.device)
        for start in range(0, self._count, _BLOCK):
            whole[start : start + _BLOCK] = self._block(rank, start)
        return whole

    def _blocks(self, shared_out: bool = True) -> Iterator[tuple[slice, list[torch.Tensor]]]:
        ranks, starts = self._comm.world_size, range(0, self._count, _BLOCK)
        for start in starts[self._comm.rank :: ranks] if shared_out else starts:
            yield slice(start, start + _BLOCK), [self._block(rank, start) for rank in range(ranks)]

    def _block(self, rank: int, start: int) -> torch.Tensor:
        device, length = self._comm.device, min(_BLOCK, self._count - start)
        if self._saved is not None:
            return self._saved[rank][start : start + length].to(device, self._dtype)
        generator = torch.Generator(device).manual_seed(start // _BLOCK * self._comm.world_size + rank)
        return torch.randn(length, generator=generator, device=device).to(self._dtype)


def _against_table(call: Call, found: Any, inputs: Tensors, where: str = "") -> _Comparison:
    error = call.describe_error(found, inputs, signed_zeros=False)
    return _Comparison(tree_leaves(found)[0], call.exact(inputs), error and error + where)


def _against_replay(call: Call) -> list[_Comparison]:
    """Collective. A graph's replay must have the bits of the call that was verified."""
    expected, found = [each.clone() for each in tree_leaves(call.run())], list[torch.Tensor]()

    def run() -> None:
        found[:] = tree_leaves(call.run())

    replay = timer.as_graph(call.comm, run, 1)
    for each in found:
        each.fill_(torch.nan)
    call.comm.barrier()
    replay()
    call.comm.synchronize()
    differences = filter(None, map(describe_difference, found, expected))
    return [_Comparison(call.x[:0], call.x[:0], f"differs from the plain call: {each}") for each in differences]


def _label_of(config: CommConfig) -> str:
    return name_codecs(config) + ("" if isinstance(config.algorithm, str) else f" over {name_of(config.algorithm)}")
