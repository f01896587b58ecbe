"""One rank's part of a sweep: it checks and times each batch of points."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from ..configs.comm import CommConfig, name_of
from ..configs.results import CONFIG_COLUMNS, Row, bandwidths, rounded
from ..parallel.communicator import Communicator
from ..parallel.errors import CommSetupError
from ..parallel.teams import ProcessTeam
from .baselines import baselines
from .cases import make_case
from .job import Batch, Job
from .provenance import measured_row
from .timer import Timed, time_in_turn
from .workload import Workload


@dataclass
class _Point:
    row: Row
    timed: Timed | None = None  # None if it is skipped.

    def skip(self, reason: str) -> "_Point":
        self.row.update(status="skipped", note=reason)
        return self


def measure(comm: Communicator, job: Job) -> Iterator[list[Row]]:
    """Yields each batch's rows. Every rank must run it to the end."""
    for batch in job.batches:
        count = batch.size_bytes // batch.dtype.itemsize
        blank = measured_row(
            comm,
            job.experiment,
            op=job.op,
            launch="graph" if job.graph else "eager",
            input=job.input_name,
            size_bytes=count * batch.dtype.itemsize,
            count=count,
            collective=batch.collective,
            dtype=str(batch.dtype).removeprefix("torch."),
        )
        if not count or (job.inputs and count > job.inputs[0].numel()):
            reason = "the input is smaller than that" if count else "that is less than one element"
            yield [_our_point(blank, config).skip(reason).row for config in batch.configs]
        else:
            yield _measure_batch(comm, job, batch, blank)


def _measure_batch(comm: Communicator, job: Job, batch: Batch, blank: Row) -> list[Row]:
    workload = Workload(comm, blank["count"], batch.dtype, job.inputs)
    with ExitStack() as communicators:
        points = [_prepare_ours(comm, job, workload, blank, config, communicators) for config in batch.configs]
        if batch.with_baselines and isinstance(comm._team, ProcessTeam):
            points += _prepare_baselines(job, workload, blank)
        runnable = [(point.row, point.timed) for point in points if point.timed]
        timings = time_in_turn(
            comm, [timed for _, timed in runnable], batch.size_bytes, job.iterations, job.warmup, job.graph
        )
    for (row, _), timing in zip(runnable, timings, strict=True):
        algbw, busbw = bandwidths(row["size_bytes"], timing.median_us, comm.world_size, batch.collective)
        figures = {"algbw_gbps": algbw, "busbw_gbps": busbw, "relative_error": row["relative_error"]}
        row.update(
            {name: rounded(value) for name, value in figures.items()}, **timing.cells(), iterations=job.iterations
        )
    return [point.row for point in points]


def _our_point(blank: Row, config: CommConfig) -> _Point:
    requested = {f"requested_{name}": value for name, value in _config_cells(config).items()}
    return _Point({**blank, **requested, "implementation": "thinreduce", "codec": name_of(config.codec)})


def _prepare_ours(
    comm: Communicator, job: Job, workload: Workload, blank: Row, config: CommConfig, communicators: ExitStack
) -> _Point:
    point = _our_point(blank, config)
    try:
        # A communicator of its own gives each config the workspace that it needs.
        own = communicators.enter_context(comm._sibling(config))
        case = make_case(own, workload, blank["collective"], job.op)
    except (ValueError, CommSetupError) as error:
        return point.skip(str(error))
    point.row.update(_config_cells(case.plan.config), wire_bytes=case.plan.wire_bytes, relative_error=case.verify())
    point.timed = Timed(case.run)
    return point


def _prepare_baselines(job: Job, workload: Workload, blank: Row) -> Iterator[_Point]:
    for name, baseline in baselines(workload.x, job.op, blank["collective"]).items():
        point = _Point({**blank, "implementation": name})
        if isinstance(baseline, str):
            yield point.skip(baseline)
            continue
        baseline.timed.reset()
        baseline.timed.run()
        point.row["relative_error"] = workload.verify_baseline(name, baseline.result, job.op, blank["collective"])
        point.timed = baseline.timed
        yield point


def _config_cells(config: CommConfig) -> Row:
    cells = {name: getattr(config, name) for name in CONFIG_COLUMNS}
    return cells | {"codec": name_of(config.codec), "algorithm": name_of(config.algorithm)}
