"""The values that a point reduces, and the check that precedes its timing."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..configs.comm import CommConfig
from ..kernels.reference import reference_all_reduce
from ..parallel.communicator import Communicator

# Values are made and checked a block at a time, so that no rank holds every rank's message. Groups divide a block.
_BLOCK = 1 << 18


class WrongResultError(RuntimeError):
    """An all-reduce gave another result than it should, so its speed means nothing."""


class Workload:
    def __init__(self, comm: Communicator, count: int, dtype: torch.dtype, saved: list[torch.Tensor] | None) -> None:
        self._comm, self._count, self._dtype, self._saved = comm, count, dtype, saved
        self._verified: dict[tuple[int, str, CommConfig], float] = {}
        self.x = torch.cat([self._block(comm.rank, start) for start in range(0, count, _BLOCK)])

    def verify(self, name: str, result: torch.Tensor, op: str, config: CommConfig | None) -> float:
        """Returns the relative L2 error against the exact result, over its finite elements.

        Ours must equal the reference bit for bit on every rank. A baseline, which has no config, must be within
        rounding. The ranks share out the blocks, and compare checksums to cover the rest.
        """
        if config is None:
            return self._compare(name, result, op, None)
        checksums = self._comm._gather(_checksum(result))
        if others := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
            raise WrongResultError(f"{name} is wrong at {self.x.nbytes} bytes: ranks 0 and {others[0]} differ")
        # Chunk size and SM count change no bits, so a repeat of a verified result needs no second reference.
        key = (checksums[0], op, replace(config, chunk_bytes=None, num_sm=None))
        if key not in self._verified:
            self._verified[key] = self._compare(name, result, op, config)
        return self._verified[key]

    def _compare(self, name: str, result: torch.Tensor, op: str, config: CommConfig | None) -> float:
        squared_error = squared_norm = 0.0
        problem = None
        for start, inputs in self._own_blocks():
            found = result[start : start + _BLOCK]
            stacked = torch.stack(inputs).double()
            exact = stacked.mean(0) if op == "avg" else stacked.sum(0)
            if config is None:
                expected, limits = exact, torch.finfo(self._dtype)
                wrong = (found - exact).abs() > len(inputs) * limits.eps * (stacked.abs().sum(0) + limits.tiny)
                wrong = torch.where(found.isfinite(), wrong, stacked.abs().sum(0) < limits.max)
            else:
                expected = reference_all_reduce(inputs, config, op)
                wrong = (found != expected) & ~(found.isnan() & expected.isnan())
            if problem is None and wrong.any():
                at = int(wrong.nonzero()[0])
                problem = f"element {start + at} is {found[at].item()}, not {expected[at].item()}"
            finite = exact.isfinite() & found.isfinite()
            squared_error += torch.where(finite, found - exact, 0).square().sum().item()
            squared_norm += torch.where(finite, exact, 0).square().sum().item()
        reports = self._comm._gather([problem, squared_error, squared_norm])
        for rank, (problem, _, _) in enumerate(reports):
            if problem:
                raise WrongResultError(f"{name} is wrong at {self.x.nbytes} bytes on rank {rank}: {problem}")
        error, norm = (sum(report[index] for report in reports) for index in (1, 2))
        return math.sqrt(error / norm) if norm else 0.0

    def _own_blocks(self) -> Iterator[tuple[int, list[torch.Tensor]]]:
        ranks = self._comm.world_size
        for start in range(self._comm.rank * _BLOCK, self._count, ranks * _BLOCK):
            yield start, [self._block(rank, start) for rank in range(ranks)]

    def _block(self, rank: int, start: int) -> torch.Tensor:
        device, length = self._comm.device, min(_BLOCK, self._count - start)
        if self._saved is not None:
            return self._saved[rank][start : start + length].to(device, self._dtype)
        generator = torch.Generator(device).manual_seed(start // _BLOCK * self._comm.world_size + rank)
        return torch.randn(length, generator=generator, device=device).to(self._dtype)


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.view(torch.uint8).cpu().numpy().data)
