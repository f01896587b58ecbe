"""The values that a point reduces, and the check that precedes its timing."""

import functools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ...configs.codec import Codec, has_context
from ...configs.comm import CommConfig, name_codecs, name_of
from ...kernels.launch.catalog import algorithm_of
from ...kernels.launch.plan import Plan
from ...kernels.reference import reference_all_reduce
from ...parallel.communicator import Communicator, gather_values
from .tolerance import all_reduce_is_exact, describe_excess, exact_sum

# Values are made and checked a block at a time, so that no rank holds every rank's message. Groups divide a block.
_BLOCK = 1 << 18


class WrongResultError(RuntimeError):
    """An all-reduce gave another result than it should, so its speed means nothing."""


class Comparison(NamedTuple):
    found: torch.Tensor
    exact: torch.Tensor  # In fp64.
    problem: str | None


def against_reference(
    found: torch.Tensor, expected: torch.Tensor, exact: torch.Tensor, tolerance: torch.Tensor | float = 0.0
) -> Comparison:
    same = (found == expected) | (found.isnan() & expected.isnan())
    wrong = ~same & ~((found.double() - expected).abs().nan_to_num(math.inf, math.inf) <= tolerance)
    problem = f"an element is {found[wrong][0].item()}, not {expected[wrong][0].item()}" if wrong.any() else None
    return Comparison(found, exact, problem)


def against_tolerance(found: torch.Tensor, inputs: Sequence[torch.Tensor], op: str, config: CommConfig) -> Comparison:
    return Comparison(found, exact_sum(inputs, op), describe_excess(found, inputs, op, config))


def uses_context(config: CommConfig) -> bool:
    return any(has_context(each) for each in (config.codec, config.gather_codec) if isinstance(each, Codec))


def needs_whole_tensors(config: CommConfig) -> bool:
    """What a user's algorithm, or a codec with a context, does to a value may depend on its position."""
    return not isinstance(config.algorithm, str) or uses_context(config)


class Workload:
    def __init__(self, comm: Communicator, count: int, dtype: torch.dtype, saved: list[torch.Tensor] | None) -> None:
        self._comm, self._count, self._dtype, self._saved = comm, count, dtype, saved
        self._verified: dict[tuple[tuple[int, ...], str, CommConfig], float] = {}
        self.x = self._whole(comm.rank)

    def verify_all_reduce(self, result: torch.Tensor, op: str, plan: Plan) -> float:
        """Collective. Checks every rank's result, and returns the relative L2 error against the exact one."""
        config, checksums = plan.config, gather_values(self._comm, _checksum(result))
        others = [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]
        if others and algorithm_of(config, self._comm.world_size).reference:
            raise WrongResultError(
                f"{label_of(config)} is wrong at {self.x.nbytes} bytes: ranks 0 and {others[0]} differ"
            )
        # Other chunk sizes and SM counts mostly give the same bits, which need no second reference.
        key = (tuple(checksums), op, replace(config, chunk_bytes=None, num_sm=None))
        if key not in self._verified:
            self._verified[key] = self.compare(label_of(config), self._parts(result, op, plan, ranks_agree=not others))
        return self._verified[key]

    def _parts(self, result: torch.Tensor, op: str, plan: Plan, ranks_agree: bool) -> Iterator[Comparison]:
        """Ranks that have the same result share out the work."""
        config, ranks = plan.config, range(self._comm.world_size)
        if not all_reduce_is_exact(config, len(ranks)):
            for block, inputs in self._blocks(shared_out=ranks_agree):
                yield against_tolerance(result[block], inputs, op, config)
        elif not needs_whole_tensors(config):
            for block, inputs in self._blocks():
                yield against_reference(result[block], reference_all_reduce(inputs, config, op), exact_sum(inputs, op))
        elif self._comm.rank == 0:
            expected = reference_all_reduce(map(self._whole, ranks), config, op, shards=plan.shards)
            if not isinstance(expected, torch.Tensor) or expected.shape != result.shape:
                raise ValueError(f"the reference of {config.algorithm} must return a tensor of the inputs' shape")
            for block, inputs in self._blocks(shared_out=False):
                yield against_reference(result[block], expected[block], exact_sum(inputs, op))

    def verify_baseline(self, name: str, result: torch.Tensor, op: str, collective: str) -> float:
        """A baseline may round after every addition."""

        def part(found: torch.Tensor, inputs: list[torch.Tensor]) -> Comparison:
            exact, limits = exact_sum(inputs, op), torch.finfo(self._dtype)
            magnitude = exact_sum([x.abs() for x in inputs], "sum") + limits.tiny
            tolerance = torch.where(magnitude < limits.max, len(inputs) * limits.eps * magnitude, math.inf)
            return against_reference(found, exact, exact, tolerance)

        ranks = self._comm.world_size
        if collective == "reduce_scatter":
            return self.compare(name, [part(result, [x.chunk(ranks)[self._comm.rank] for x in self.all_inputs])])
        if collective in ("all_gather", "all_to_all"):
            index = self._comm.rank if collective == "all_to_all" else 0
            return self.compare(name, [part(result, [torch.cat([x.chunk(ranks)[index] for x in self.all_inputs])])])
        return self.compare(name, (part(result[block], inputs) for block, inputs in self._blocks()))

    def compare(self, name: str, parts: Iterable[Comparison]) -> float:
        """Collective. Returns the relative L2 error of all ranks' parts, over their finite elements."""
        squared_error = squared_norm = 0.0
        first_problem = None
        for found, exact, problem in parts:
            first_problem = first_problem or problem
            finite = exact.isfinite() & found.isfinite()
            squared_error += torch.where(finite, found - exact, 0).square().sum().item()
            squared_norm += torch.where(finite, exact, 0).square().sum().item()
        reports = gather_values(self._comm, [first_problem, squared_error, squared_norm])
        for rank, (problem, _, _) in enumerate(reports):
            if problem:
                raise WrongResultError(f"{name} is wrong at {self.x.nbytes} bytes on rank {rank}: {problem}")
        error, norm = (sum(report[index] for report in reports) for index in (1, 2))
        return math.sqrt(error / norm) if norm else 0.0

    @functools.cached_property
    def all_inputs(self) -> list[torch.Tensor]:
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


def label_of(config: CommConfig) -> str:
    return name_codecs(config) + ("" if isinstance(config.algorithm, str) else f" over {name_of(config.algorithm)}")


def describe_difference(found: torch.Tensor, expected: torch.Tensor) -> str | None:
    """The sign of zero counts, and the payload of a NaN does not."""
    found, expected = found.flatten(), expected.flatten()
    same = (found == expected) & (found.signbit() == expected.signbit()) | (found.isnan() & expected.isnan())
    if same.all():
        return None
    wrong = (~same).nonzero()
    first = int(wrong[0])
    return f"{len(wrong)} elements differ; element {first} is {found[first].item()}, not {expected[first].item()}"


def rmsnorm(x: torch.Tensor) -> torch.Tensor:
    """In fp64, without weights, and with the fused kernel's default epsilon."""
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], eps=1e-6)


def rmsnorm_tolerance(expected: torch.Tensor) -> torch.Tensor:
    """What the order of the fused RMSNorm's one sum can change."""
    limits = torch.finfo(expected.dtype)
    return max(limits.eps, 2.0**-19) * expected.abs().clamp(min=limits.tiny).double()


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.view(torch.uint8).cpu().numpy().data)
