"""What lies on the critical path of an all-reduce kernel, counted by running its PTX on the emulator."""

import functools
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.runtime.cache import get_cache_manager

from ...configs.comm import CommConfig, is_portable, name_of
from ...kernels.launch.catalog import ALGORITHMS, CODECS, codecs_of
from ...kernels.launch.plan import LaunchDescriptor, plan_call
from ...kernels.launch.resources import Resources
from ...kernels.launch.specializations import specialize_collective, with_stand_ins
from ...kernels.trace import Notes
from ...parallel.checking import run_emulated
from ...parallel.communicator import Communicator, set_trace
from ...parallel.error_feedback import ErrorFeedback
from ...toolchain import emulate
from ...toolchain.errors import naming_the_cache
from ...toolchain.specialization import Int32
from . import critical_path
from .critical_path import Mark, Program, Work, marks_of, replay

RECORD = Path(__file__).with_name("counts.json")
ARCHITECTURE = 90  # Of the record, which has each kernel on 8 ranks and on the fewest that it takes.
BATCH = 4  # Of long tiles. Work grows evenly only from one whole batch to the next.
_CACHED = "counts.json"
# Where chains of work compete for the critical path, they are weighed as on an H100, in microseconds.
_PRICES = Work(instructions=0.001, trips=0.3, fences=1.3, hops=0.65)
Shape = tuple[int, int]  # A program's chunks, and the tiles of a piece.


class KernelCounts(NamedTuple):
    per_call: Work
    per_step: Work
    per_tile: Work  # One more tile in each piece of a chunk.
    ranks: int
    values_per_thread: int  # Of a tile.
    sent_ratio: float  # The bytes that it stored into its peers, over the plan's `wire_bytes`.


def recorded_counts(plan: LaunchDescriptor) -> KernelCounts:
    """For a built-in algorithm with one built-in codec, from the record. Any other kernel is counted."""
    first, second = codecs_of(plan.config)
    if first is not second or not is_portable(plan.config) or plan.wire.HAS_FEEDBACK:
        return count_kernel(plan, ARCHITECTURE)
    few, many = map(_from_json, _record()["kernels"][_name(plan.config)])
    share = (plan.world_size - few.ranks) / (many.ranks - few.ranks)  # Work grows evenly with the ranks.
    per_call, per_step, per_tile = (
        Work(*(np.array(low) + share * np.subtract(high, low)).tolist())
        for low, high in zip(few[:3], many[:3], strict=True)
    )
    return many._replace(per_call=per_call, per_step=per_step, per_tile=per_tile, ranks=plan.world_size)


def count_kernel(plan: LaunchDescriptor, architecture: int) -> KernelCounts:
    """Those of the plan's kernel as it is now, with the default tile. Triton's cache keeps them."""
    config, ranks = replace(plan.config, chunk_bytes=None, num_sm=1, timeout_s=None), plan.world_size
    plan = plan_call(config, 1 << 28, plan.wire.dtype, Resources("cuda", ranks, 1, 1), feedback=plan.wire.HAS_FEEDBACK)
    kernel = specialize_collective(with_stand_ins(plan), "sum")
    facts = (
        kernel.source().hash(),
        triton.__version__,
        architecture,
        ranks,
        config.ranks_per_numa,
        plan.algorithm.sharded,
    )
    with naming_the_cache():
        cache = get_cache_manager(hashlib.sha256(f"{facts} {_method()}".encode()).hexdigest())
    with suppress(OSError, TypeError, ValueError):
        return _from_json(json.loads(Path(cache.get_file(_CACHED)).read_text()))
    counts = _count(plan, architecture)
    with naming_the_cache():
        cache.put(json.dumps(counts), _CACHED, binary=False)
    return counts


def emulate_shapes(
    plan: LaunchDescriptor, shapes: Sequence[Shape], architecture: int
) -> list[dict[Program, list[Mark]]]:
    """The marks of the plan's kernel in a call of each shape, with one program on each rank."""
    wire, values = plan.wire, plan.wire.TILE * (plan.world_size if plan.algorithm.sharded else 1)
    config = replace(plan.config, chunk_bytes=None, num_sm=1, timeout_s=None)

    def calls(comm: Communicator) -> None:
        for chunks, tiles in shapes:
            x = torch.randn(chunks * tiles * values, generator=torch.Generator().manual_seed(comm.rank)).to(wire.dtype)
            own = replace(config, chunk_bytes=tiles * values * x.itemsize)
            comm.all_reduce(x, config=own, feedback=ErrorFeedback() if wire.HAS_FEEDBACK else None)

    return emulate_marks(calls, plan.world_size, config, architecture)


def emulate_marks(
    fn: Callable[[Communicator], Any], ranks: int, config: CommConfig, architecture: int
) -> list[dict[Program, list[Mark]]]:
    """Those of each call that `fn` makes."""

    def noted(comm: Communicator) -> None:
        set_trace(comm, Notes(Int32()))
        fn(comm)

    calls = defaultdict(list)
    for launch in run_emulated(noted, ranks, config, architecture, seed=0)[1]:
        if launch.description.call:
            calls[launch.description.call.number].append(launch)
    return [marks for _, each in sorted(calls.items()) if any((marks := marks_of(each)).values())]


def built_in_plans() -> Iterator[tuple[str, list[LaunchDescriptor]]]:
    def plan(codec: str, algorithm: str, ranks: int) -> LaunchDescriptor:
        config = CommConfig(codec, algorithm, ranks_per_numa=ranks // 2 if algorithm == "hierarchical" else None)
        return plan_call(config, 0, torch.bfloat16, Resources("cuda", ranks, 1, 1))

    for codec, algorithm in itertools.product(CODECS, ALGORITHMS):
        plans = [plan(codec, algorithm, ranks) for ranks in (4 if algorithm == "hierarchical" else 2, 8)]
        yield _name(plans[0].config), plans


def _count(plan: LaunchDescriptor, architecture: int) -> KernelCounts:
    """Three calls tell the three parts apart: one chunk, two chunks, and one chunk with a batch of further tiles."""
    wire, ranks = plan.wire, plan.world_size
    calls = emulate_shapes(plan, [(1, 1), (2, 1), (1, 1 + BATCH)], architecture)
    ends = (max(own[-1] for own in replay(each, _PRICES).values()) for each in calls)
    one, two_chunks, longer = (np.array(each.path) for each in ends)
    per_tile = np.maximum(longer - one, 0) / BATCH
    per_step = np.maximum(two_chunks - one - per_tile, 0)
    per_call, per_step, per_tile = (Work(*each.tolist()) for each in (one - per_tile - per_step, per_step, per_tile))
    sent = sum(sum(mark.sent.values()) for marks in calls[-1].values() for mark in marks) / ranks
    planned = plan.wire_bytes * (1 + BATCH) * wire.TILE * (ranks if plan.algorithm.sharded else 1) / plan.numel
    return KernelCounts(
        per_call, per_step, per_tile, ranks, wire.TILE // (32 * wire.num_warps), round(sent / planned, 3)
    )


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
    files = [Path(__file__), Path(critical_path.__file__), *sorted(Path(emulate.__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
