"""A sweep's points on a system that is not here, from the cost model and the counts of the compiled kernels."""

from collections.abc import Iterator

import triton

from ...configs.comm import CommConfig
from ...configs.formats.results import Row
from ...kernels.launch.catalog import codecs_of
from ...kernels.launch.plan import LaunchDescriptor
from ..harness.arguments import require_quantization
from ..harness.cells import require_requested_algorithm, skipped
from ..model.cost import estimate
from ..model.counts import KernelCounts, count_kernel
from ..model.rows import KNOWN_ERROR, baseline_row, modelled_row, our_row, requested_row
from ..model.systems import System
from .batches import Batch, Job


def model(system: System, ranks: int, job: Job) -> Iterator[list[Row]]:
    """Yields each batch's rows."""
    counted: dict[tuple[object, ...], KernelCounts] = {}

    def counts_of(plan: LaunchDescriptor) -> KernelCounts:
        formats = *codecs_of(plan.config), plan.wire.GROUP, plan.wire.dtype, plan.wire.HAS_FEEDBACK
        if (key := (plan.algorithm, plan.config.ranks_per_numa, *formats)) not in counted:
            counted[key] = count_kernel(plan, system.architecture)
        return counted[key]

    def our_point(batch: Batch, blank: Row, config: CommConfig) -> Row:
        row = requested_row(blank, config)
        try:
            if feedback := batch.collective == "all_reduce_feedback":
                require_quantization(config)
            estimated = estimate(system, ranks, batch.size_bytes, batch.dtype, config, counts_of, feedback)
            require_requested_algorithm(config, estimated.plan.algorithm)
            return our_row(row, estimated)
        except ValueError as error:
            return skipped(row, str(error))

    def timed(batch: Batch, blank: Row) -> list[Row]:
        rows = [our_point(batch, blank, config) for config in batch.configs]
        return [*rows, baseline_row(blank, system)] if batch.with_baselines else rows

    versions = f"Counted with Triton {triton.__version__}. {KNOWN_ERROR}"
    return job.rows(lambda: modelled_row(system, ranks) | {"versions": versions}, timed)
