"""A sweep's points, checked and then timed on this node."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch

from ...configs.comm import CommConfig
from ...configs.formats.results import Row, rounded
from ...parallel.communicator import Communicator, dispatcher_of, sibling
from ...parallel.errors import CommSetupError
from ...parallel.transport.rendezvous import ProcessRendezvous
from ..harness.arguments import require_memory, workspace_bytes
from ..harness.cells import config_cells, requested_cells, require_requested_algorithm, skipped, speed_cells
from ..harness.provenance import measured_row
from ..harness.timer import Timed, on_one_stream, time_round_robin
from ..harness.workload import Workload, needs_whole_tensors
from .baselines import Baseline, library_baselines
from .batches import Batch, Job

Baselines = Callable[[Communicator, torch.Tensor, str, str], dict[str, Baseline | str]]
_Point = tuple[Row, Timed | None]  # None if it is skipped.


def measure(comm: Communicator, job: Job, baselines: Baselines = library_baselines) -> Iterator[list[Row]]:
    """Yields each batch's rows. Every rank must run it to the end."""

    def timed(batch: Batch, blank: Row) -> list[Row]:
        with on_one_stream(comm), ExitStack() as communicators:
            workload = Workload(comm, batch.count, batch.dtype, job.inputs)
            points = [_our_point(comm, job, workload, blank, config, communicators) for config in batch.configs]
            if batch.with_baselines and isinstance(dispatcher_of(comm).rendezvous, ProcessRendezvous):
                libraries = baselines(comm, workload.x, job.op, batch.collective)
                points += [_baseline_point(job, workload, blank, *each) for each in libraries.items()]
            runs = [run for _, run in points if run]
            timings = time_round_robin(comm, runs, batch.size_bytes, job.iterations, job.warmup, job.graph)
        for row, timing in zip((row for row, run in points if run), timings, strict=True):
            row.update(timing.cells() | speed_cells(row, timing.median_us))
        return [row for row, _ in points]

    launch = "graph" if job.graph else "eager"
    return job.rows(lambda: measured_row(comm, job.experiment, launch=launch, input=job.input_name), timed)


def _our_point(
    comm: Communicator, job: Job, workload: Workload, blank: Row, config: CommConfig, communicators: ExitStack
) -> _Point:
    row = blank | requested_cells(config)
    try:
        # A communicator of its own gives each config the workspace that it needs.
        own = communicators.enter_context(sibling(comm, config))
        call, plan = workload.make_call(own, row["collective"], job.op)
        require_requested_algorithm(config, plan.config.algorithm)
    except (ValueError, CommSetupError) as error:
        return skipped(row, str(error)), None
    if job.graph and plan.config.transport == "process_group":
        return skipped(row, "a CUDA graph cannot capture the process_group transport"), None
    relative_error, check = workload.verify(call, plan, job.graph)
    row.update(config_cells(plan.config), wire_bytes=plan.wire_bytes)
    if not row["collective"].startswith("all_reduce"):
        row["algorithm"] = None
    return row | {"relative_error": rounded(relative_error), "check": check}, Timed(call.run)


def _baseline_point(job: Job, workload: Workload, blank: Row, name: str, baseline: Baseline | str) -> _Point:
    row = blank | {"implementation": name}
    if isinstance(baseline, str):
        return skipped(row, baseline), None
    if job.graph and name == "gloo":
        return skipped(row, "a CUDA graph cannot capture Gloo"), None
    baseline.timed.reset()
    baseline.timed.run()
    if baseline.result is not None:
        error = workload.verify_baseline(name, baseline.result, row["collective"], job.op)
        row.update(relative_error=rounded(error), check="tolerance")
    return row, baseline.timed


def require_room(job: Job, ranks: int, device: torch.device) -> None:
    """The factors were measured on the CPU."""
    saved = sum(x.nbytes for x in job.inputs) if job.inputs and device.type == "cpu" else 0
    workspace_of = functools.cache(functools.partial(workspace_bytes, ranks=ranks, device=device))

    def bytes_per_rank(batch: Batch) -> int:
        total = (2 + len(batch.configs)) * batch.size_bytes + sum(map(workspace_of, batch.configs))
        if batch.collective != "all_reduce":  # Its check holds every rank's input, and a whole result in fp64.
            total += ranks * batch.size_bytes + batch.count * (24 if batch.collective == "reduce_scatter" else 40)
        elif any(map(needs_whole_tensors, batch.configs)):  # Rank 0 holds every input, and its reference's copies.
            total += batch.size_bytes + batch.count * (8 + 24 // ranks)
        return total

    needed = max((bytes_per_rank(batch) for batch in job.batches if not job.reason_to_skip(batch)), default=0)
    require_memory(saved + needed, ranks, device, "the message size, chunk size or ranks")
