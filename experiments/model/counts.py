"""What one program of an all-reduce kernel executes, counted by running its PTX on the emulator."""

import functools
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from triton.runtime.cache import get_cache_manager

from ...configs.comm import CommConfig, is_portable, name_of
from ...kernels.launch.catalog import ALGORITHMS, CODECS, codecs_of
from ...kernels.launch.plan import LaunchDescriptor, plan_call
from ...kernels.launch.resources import Resources
from ...kernels.launch.specializations import specialize_collective, with_stand_ins
from ...parallel.checking import run_emulated
from ...parallel.communicator import Communicator
from ...toolchain import emulate
from ...toolchain.check.scheduler import Launch
from ...toolchain.emulate.block import Block
from ...toolchain.errors import naming_the_cache
from ...toolchain.gpu import compile_for_gpu

RECORD = Path(__file__).with_name("counts.json")
RANKS, ARCHITECTURE = 8, 90  # Of the record.
_CACHED = "counts.json"


class Work(NamedTuple):
    instructions: int  # Of one thread.
    trips: int
    fences: int


class KernelCounts(NamedTuple):
    per_call: Work
    per_step: Work
    per_tile: Work  # One more tile in each piece of a chunk.
    ranks: int
    values_per_thread: int  # Of a tile.
    sent_ratio: float  # The bytes that it stored into its peers, over the plan's `wire_bytes`.


def recorded_counts(plan: LaunchDescriptor) -> KernelCounts:
    """For a built-in algorithm with one built-in codec, those of the record. Any other kernel is counted."""
    first, second = codecs_of(plan.config)
    if first is not second or not is_portable(plan.config):
        return count_kernel(plan, RANKS, ARCHITECTURE)
    return _from_json(_record()["kernels"][_name(plan.config)])


def count_kernel(plan: LaunchDescriptor, ranks: int, architecture: int) -> KernelCounts:
    """Those of the plan's algorithm and codecs as they are now, with the default tile. Triton's cache keeps them."""
    islands = ranks // 2 if name_of(plan.algorithm) == "hierarchical" else None
    config = replace(plan.config, transport="auto", chunk_bytes=None, num_sm=1, ranks_per_numa=islands, timeout_s=None)
    plan = plan_call(config, 1 << 28, plan.wire.dtype, Resources("cuda", ranks, 1, 1))
    compiled = compile_for_gpu(specialize_collective(with_stand_ins(plan), "sum"), architecture)
    key = hashlib.sha256(f"{compiled.hash} {ranks} {plan.algorithm.sharded} {_method()}".encode()).hexdigest()
    with naming_the_cache():
        cache = get_cache_manager(key)
    with suppress(OSError, TypeError, ValueError):
        return _from_json(json.loads(Path(cache.get_file(_CACHED)).read_text()))
    counts = _emulate(plan, ranks, architecture)
    with naming_the_cache():
        cache.put(json.dumps(counts), _CACHED, binary=False)
    return counts


def built_in_plans() -> Iterator[tuple[str, LaunchDescriptor]]:
    for codec in CODECS:
        for algorithm in ALGORITHMS:
            config = CommConfig(codec, algorithm, ranks_per_numa=2 if algorithm == "hierarchical" else None)
            yield _name(config), plan_call(config, 0, torch.bfloat16, Resources("cuda", RANKS, 1, 1))


def _emulate(plan: LaunchDescriptor, ranks: int, architecture: int) -> KernelCounts:
    """Three calls tell the three parts apart: one chunk, two chunks, and one chunk of twice the size."""
    wire, values = plan.wire, plan.wire.TILE * (ranks if plan.algorithm.sharded else 1)
    shapes = [(1, 1), (2, 1), (1, 2)]

    def calls(comm: Communicator) -> int:
        for chunks, tiles in shapes:
            x = torch.randn(chunks * tiles * values, generator=torch.Generator().manual_seed(comm.rank)).to(wire.dtype)
            comm.all_reduce(x, config=(config := replace(plan.config, chunk_bytes=tiles * values * x.itemsize)))
        return comm.explain(x, config).wire_bytes

    (planned, *_), launches = run_emulated(calls, ranks, replace(plan.config, chunk_bytes=None), architecture, seed=0)
    calls_of = [[each for each in launches if each.rank == rank][: len(shapes)] for rank in range(ranks)]
    one, two_chunks, two_tiles = np.max([list(map(_work_of, each)) for each in calls_of], axis=0)
    per_tile, per_step = np.maximum(two_tiles - one, 0), np.maximum(two_chunks - two_tiles, 0)
    parts = [Work(*each.tolist()) for each in (np.maximum(one - per_tile - per_step, 0), per_step, per_tile)]
    sent = sum(_bytes_to_peers(each[-1]) for each in calls_of) / ranks
    return KernelCounts(
        parts[0], parts[1], parts[2], ranks, wire.TILE // (32 * wire.num_warps), round(sent / planned, 3)
    )


def _work_of(launch: Launch) -> Work:
    (counts,) = (program.counts for program in launch.finished if isinstance(program, Block))
    return Work(counts.instructions, counts.trips, counts.system_fences)


def _bytes_to_peers(launch: Launch) -> int:
    return sum(count for region, count in launch.bytes_written.items() if region.owner not in (None, launch.rank))


def _name(config: CommConfig) -> str:
    return f"{name_of(config.codec)} {name_of(config.algorithm)}"


def _from_json(fields: list[Any]) -> KernelCounts:
    per_call, per_step, per_tile, *others = fields
    return KernelCounts(Work(*per_call), Work(*per_step), Work(*per_tile), *others)


@functools.cache
def _record() -> dict[str, Any]:
    return json.loads(RECORD.read_text())


@functools.cache
def _method() -> str:
    """Changes with the way of counting."""
    files = [Path(__file__), *sorted(Path(emulate.__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
