"""The values that a point reduces, and the check that precedes its timing."""

import functools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from ..configs.comm import CommConfig
from ..kernels.reference import reference_all_reduce
from ..parallel.communicator import Communicator

# Values are made and checked a block at a time, so that no rank holds every rank's message. Groups divide a block.
_BLOCK = 1 << 18
# What was found, what it should be, the exact result, and how far the first two may differ.
Comparison = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | float]


class WrongResultError(RuntimeError):
    """An all-reduce gave another result than it should, so its speed means nothing."""


class Workload:
    def __init__(self, comm: Communicator, count: int, dtype: torch.dtype, saved: list[torch.Tensor] | None) -> None:
        self._comm, self._count, self._dtype, self._saved = comm, count, dtype, saved
        self._verified: dict[tuple[int, str, CommConfig], float] = {}
        self.x = self._whole(comm.rank)

    def verify_all_reduce(self, name: str, result: torch.Tensor, op: str, config: CommConfig) -> float:
        """Requires the reference's bits on every rank, and returns the relative L2 error against the exact result.

        The ranks share out the blocks, and compare checksums to cover the rest.
        """
        checksums = self._comm._gather(_checksum(result))
        if others := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
            raise WrongResultError(f"{name} is wrong at {self.x.nbytes} bytes: ranks 0 and {others[0]} differ")
        # Chunk size and SM count change no bits, so a repeat of a verified result needs no second reference.
        key = (checksums[0], op, replace(config, chunk_bytes=None, num_sm=None))
        if key not in self._verified:
            parts = (
                (result[part], reference_all_reduce(inputs, config, op), exact_sum(inputs, op), 0.0)
                for part, inputs in self._own_blocks()
            )
            self._verified[key] = self.compare(name, parts)
        return self._verified[key]

    def verify_baseline(self, name: str, result: torch.Tensor, op: str, collective: str) -> float:
        """A baseline may round after every addition."""

        def part(found: torch.Tensor, inputs: list[torch.Tensor]) -> Comparison:
            exact, limits = exact_sum(inputs, op), torch.finfo(self._dtype)
            magnitude = exact_sum([x.abs() for x in inputs], "sum") + limits.tiny
            return (
                found,
                exact,
                exact,
                torch.where(magnitude < limits.max, len(inputs) * limits.eps * magnitude, math.inf),
            )

        ranks = self._comm.world_size
        if collective == "reduce_scatter":
            return self.compare(name, [part(result, [x.chunk(ranks)[self._comm.rank] for x in self.all_inputs])])
        if collective == "all_gather":
            return self.compare(name, [part(result, [torch.cat([x.chunk(ranks)[0] for x in self.all_inputs])])])
        return self.compare(name, (part(result[block], inputs) for block, inputs in self._own_blocks()))

    def compare(self, name: str, parts: Iterable[Comparison]) -> float:
        """Collective. Returns the relative L2 error of all ranks' parts, over their finite elements."""
        squared_error = squared_norm = 0.0
        problem = None
        for found, expected, exact, tolerance in parts:
            same = (found == expected) | (found.isnan() & expected.isnan())
            wrong = ~same & ~((found.double() - expected).abs().nan_to_num(math.inf, math.inf) <= tolerance)
            if problem is None and wrong.any():
                problem = f"an element is {found[wrong][0].item()}, not {expected[wrong][0].item()}"
            finite = exact.isfinite() & found.isfinite()
            squared_error += torch.where(finite, found - exact, 0).square().sum().item()
            squared_norm += torch.where(finite, exact, 0).square().sum().item()
        reports = self._comm._gather([problem, squared_error, squared_norm])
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
        return torch.cat([self._block(rank, start) for start in range(0, self._count, _BLOCK)])

    def _own_blocks(self) -> Iterator[tuple[slice, list[torch.Tensor]]]:
        ranks = self._comm.world_size
        for start in range(self._comm.rank * _BLOCK, self._count, ranks * _BLOCK):
            yield slice(start, start + _BLOCK), [self._block(rank, start) for rank in range(ranks)]

    def _block(self, rank: int, start: int) -> torch.Tensor:
        device, length = self._comm.device, min(_BLOCK, self._count - start)
        if self._saved is not None:
            return self._saved[rank][start : start + length].to(device, self._dtype)
        generator = torch.Generator(device).manual_seed(start // _BLOCK * self._comm.world_size + rank)
        return torch.randn(length, generator=generator, device=device).to(self._dtype)


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.view(torch.uint8).cpu().numpy().data)


def exact_sum(inputs: Sequence[torch.Tensor], op: str) -> torch.Tensor:
    total = functools.reduce(torch.add, (x.double() for x in inputs))
    return total / len(inputs) if op == "avg" else total
