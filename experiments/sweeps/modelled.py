"""A sweep's points on a system that is not here, from the cost model and the counts of the compiled kernels."""

import functools
from collections.abc import Iterator, Sequence

import triton

from ...configs.comm import CommConfig
from ...configs.formats.results import Row
from ...kernels.launch.catalog import codecs_of
from ...kernels.launch.plan import LaunchDescriptor
from ..harness.config_cells import codec_cells, requested_cells
from ..model.cost import estimate
from ..model.counts import RANKS, KernelCounts, count_kernel
from ..model.rows import KNOWN_ERROR, baseline_row, our_row, point_row
from ..model.systems import System
from .batches import Batch


def model_batches(system: System, ranks: int, experiment: str, batches: Sequence[Batch]) -> Iterator[list[Row]]:
    counted: dict[tuple[object, ...], KernelCounts] = {}

    def counts_of(plan: LaunchDescriptor) -> KernelCounts:
        if (key := (plan.algorithm, *codecs_of(plan.config), plan.wire.GROUP, plan.wire.dtype)) not in counted:
            # A user's algorithm need not work on any other number of ranks.
            on_ranks = RANKS if isinstance(plan.config.algorithm, str) else ranks
            counted[key] = count_kernel(plan, on_ranks, system.architecture)
        return counted[key]

    def our_point(batch: Batch, config: CommConfig) -> Row:
        point = system, ranks, batch.size_bytes, batch.dtype
        skipped = functools.partial(point_row, *point, None, implementation="thinreduce", **codec_cells(config))
        if batch.size_bytes < batch.dtype.itemsize:
            return skipped(note="that is less than one element")
        try:
            found = estimate(*point, config, counts_of)
        except ValueError as error:
            return skipped(note=str(error))
        return our_row(*point, found) | {"ranks_per_numa": found.plan.config.ranks_per_numa}

    for batch in batches:
        rows = [our_point(batch, config) | requested_cells(config) for config in batch.configs]
        if batch.with_baselines and batch.size_bytes >= batch.dtype.itemsize:
            rows.append(baseline_row(system, ranks, batch.size_bytes, batch.dtype))
        versions = f"Counted with Triton {triton.__version__}. {KNOWN_ERROR}"
        yield [row | {"experiment": experiment, "versions": versions} for row in rows]
