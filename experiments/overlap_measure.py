"""One rank's part of an overlap sweep: it checks, times and traces each setting of each GEMM."""

import functools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from ..configs.comm import name_of
from ..configs.overlap import TPOverlapCfg
from ..configs.results import Row, rounded
from ..parallel.communicator import Communicator
from ..parallel.overlap import OverlappedGemm
from ..parallel.timeline import Span, spans_as_text, timeline
from .overlap_job import OverlapJob, Trial
from .provenance import measured_row
from .timer import Timed, Timing, time_in_turn
from .workload import WrongResultError

_SETTINGS = ("num_sm", "num_splits", "cga_size", "set_sm_margin", "aggregate", "atomic_gemm")
_TRACES = 3


def measure_overlap(world: Communicator, job: OverlapJob) -> Iterator[list[Row]]:
    """Yields each trial's rows, of which the first has no overlap. Every rank must run it to the end."""
    most_sms = max(cfg.num_sm for trial in job.trials for cfg in trial.cfgs)
    with world._sibling(replace(job.config, num_sm=most_sms)) as comm:
        for trial in job.trials:
            yield _measure_trial(comm, job, trial)


class _Operands:
    def __init__(self, comm: Communicator, job: OverlapJob, trial: Trial) -> None:
        generator = torch.Generator(comm.device).manual_seed(comm.rank)
        random = functools.partial(torch.randn, generator=generator, dtype=job.dtype, device=comm.device)
        m, k, n = self.shape = job.shape.of(trial.gemm, comm.world_size)
        self.collective, self.is_bulk = trial.collective, trial.cfgs[0].method == "bulk"
        # Each is stored as a layer has it.
        self.a = random(k, m).T if trial.gemm.endswith("wgrad") else random(m, k)
        self.b = (random(n, k).T if trial.gemm.endswith("fprop") else random(k, n)) * k**-0.5
        self.x = random(
            job.shape.tokens // (comm.world_size if self.collective == "all_gather" else 1), job.shape.hidden
        )

    def run(self, gemm: OverlappedGemm) -> torch.Tensor:
        """Returns the result that depends on the collective."""
        if self.is_bulk:
            return gemm.matmul_beside(self.a, self.b, self.collective, self.x)[1]
        if self.collective == "all_gather":
            return gemm.gather_matmul(self.x, self.b)[0]
        return gemm.matmul_scatter(self.a, self.b)


def _measure_trial(comm: Communicator, job: OverlapJob, trial: Trial) -> list[Row]:
    operands, in_turn = _Operands(comm, job, trial), OverlappedGemm(comm, trial.cfgs[0], overlaps=False)
    gemms = [in_turn, *(OverlappedGemm(comm, cfg) for cfg in trial.cfgs)]
    runs = [functools.partial(operands.run, gemm) for gemm in gemms]
    errors = _verified_errors(comm, trial, operands, runs)
    alone = [
        functools.partial(in_turn.multiply, operands.a, operands.b),
        functools.partial(getattr(comm, trial.collective), operands.x, config=in_turn.traffic),
    ]
    count = job.shape.tokens * job.shape.hidden
    gemm, collective, *timings = time_in_turn(comm, list(map(Timed, alone + runs)), None, job.iterations, job.warmup)
    common = measured_row(
        comm,
        "overlap",
        implementation="thinreduce",
        collective=trial.collective,
        size_bytes=count * job.dtype.itemsize,
        count=count,
        dtype=str(job.dtype).removeprefix("torch."),
        codec=name_of(in_turn.traffic.codec),
        transport=comm.explain(operands.x, in_turn.traffic, trial.collective).config.transport,
        iterations=job.iterations,
        overlap_config=job.name,
        gemm=trial.gemm,
        shape="x".join(map(str, operands.shape)),
        fp8_buf=int(getattr(trial.cfgs[0], "fp8_buf", False)),
        gemm_us=rounded(gemm.median_us),
        collective_us=rounded(collective.median_us),
    )
    rows = []
    for cfg, run, timing, error in zip([None, *trial.cfgs], runs, timings, errors, strict=True):
        row = common | _setting_cells(cfg) | timing.cells() | _traced_cells(comm, run, gemm)
        hidden = (timings[0].median_us - timing.median_us) / collective.median_us
        note = "as given" if cfg and cfg == trial.given else None
        rows.append(row | {"hidden_share": rounded(hidden), "relative_error": rounded(error), "note": note})
    return rows


def _verified_errors(
    comm: Communicator, trial: Trial, operands: _Operands, runs: list[functools.partial[torch.Tensor]]
) -> list[float]:
    """Overlap may reorder sums and move the codec's groups, but must not err much more than the run without it."""
    exact = operands.run(OverlappedGemm(comm, None)).double()
    own = [((run() - exact).norm() / exact.norm()).nan_to_num(1e9).item() for run in runs]
    errors = list(map(max, zip(*comm._gather(own), strict=True)))
    rounding = torch.finfo(operands.a.dtype).eps + operands.shape[1] ** 0.5 * torch.finfo(torch.float32).eps
    for cfg, error in zip(trial.cfgs, errors[1:], strict=True):
        if error > 2 * (errors[0] + rounding):
            raise WrongResultError(
                f"{trial.gemm} with {cfg} errs by {error:.2e}, and by {errors[0]:.2e} with no overlap"
            )
    return errors


def _setting_cells(cfg: TPOverlapCfg | None) -> Row:
    return {"method": cfg.method if cfg else "none"} | {
        name: int(getattr(cfg, name)) for name in _SETTINGS if hasattr(cfg, name)
    }


def _traced_cells(comm: Communicator, run: Callable[[], object], gemm_alone: Timing) -> Row:
    """From runs of their own, since tracing costs time. The timeline is that of this rank's median run."""
    traces: list[list[Span]] = []
    for _ in range(_TRACES):
        comm.barrier()
        with timeline(comm) as spans:
            run()
        traces.append(spans)
    busy = [sum(span.end_us - span.start_us for span in spans if span.name == "gemm") for spans in traces]
    slowest = max(comm._gather(statistics.median(busy)))
    traces.sort(key=lambda spans: max(span.end_us for span in spans))
    slowdown = rounded(slowest / gemm_alone.median_us) if slowest else None  # A fused launch has no GEMM apart.
    return {"gemm_slowdown": slowdown, "timeline": spans_as_text(traces[_TRACES // 2])}
