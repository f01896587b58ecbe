"""`thinreduce.sweep`: bandwidth against message size, chunk size or SM count."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...configs.checks import require_choice, require_positive_int
from ...configs.comm import CommConfig, is_portable
from ...configs.formats.results import PathLike, Row, bandwidths, rounded
from ...configs.formats.saved_tensors import load_inputs
from ...kernels.launch.arguments import require_op
from ...parallel.communicator import Communicator, dispatcher_of, sibling
from ...parallel.errors import CommSetupError
from ...parallel.transport.rendezvous import ProcessRendezvous
from ..harness.arguments import (
    as_list,
    message_sizes,
    parse_dtype,
    require_few_points,
    require_memory,
    require_samples,
    workspace_bytes,
)
from ..harness.config_cells import codec_cells, config_cells, requested_cells
from ..harness.provenance import measured_row
from ..harness.runner import Experiment, choose_device, count_ranks, record_rows, run_experiment
from ..harness.timer import Timed, on_one_stream, time_round_robin
from ..harness.workload import Workload, needs_whole_tensors
from ..model.systems import System, load_system
from .baselines import Baseline, library_baselines
from .batches import Batch, make_batches
from .modelled import model_batches

KINDS = ("size", "chunk", "sm")


@dataclass(frozen=True)
class Job:
    experiment: str
    batches: tuple[Batch, ...]
    op: str
    iterations: int
    warmup: int
    graph: bool
    inputs: list[torch.Tensor] | None  # Flat, one per rank. None: Gaussian values.
    input_name: str
    more_baselines: Callable[[Communicator, torch.Tensor], dict[str, Baseline | str]] | None = None

    @property
    def is_portable(self) -> bool:
        return _are_portable(self.batches)


def _are_portable(batches: tuple[Batch, ...]) -> bool:
    return all(is_portable(config) for batch in batches for config in batch.configs)


def sweep(
    kind: str = "size",
    *,
    min_bytes: int | str | None = None,
    max_bytes: int | str | None = None,
    factor: int = 4,
    iterations: int = 20,
    warmup: int = 3,
    ranks: Any = None,
    device: torch.device | str | None = None,
    graph: bool = False,
    dtype: Any = None,
    op: str = "sum",
    collective: Any = "all_reduce",
    input: Any = None,
    out: PathLike | None = None,
    append: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    codec: Any = None,
    algorithm: Any = None,
    transport: Any = None,
    group_size: Any = None,
    chunk_bytes: Any = None,
    num_sm: Any = None,
    ranks_per_numa: Any = None,
    timeout_s: Any = None,
    gather_codec: Any = None,
    system: PathLike | None = None,
    baselines: bool | None = None,
) -> list[Row]:
    """Measures the all-reduce and its baselines against message "size", "chunk" size or "sm" count.

    `ranks`, `dtype`, `collective` and each `CommConfig` field take one value or a list, and lists multiply.
    With `system`, a profile's name or a file, nothing is measured: the rows are modelled for that system.
    `baselines` adds rows for NCCL or Gloo. Measuring your own `Codec` or `Algorithm` does so only if it is True.
    docs/sweeps.md explains the rest. Rows reach `out` as they finish.
    After Ctrl-C or an error, the exception's `rows` holds the finished ones.
    """
    if kind == "overlap":
        raise ValueError("overlap settings have a sweep of their own: call sweep_overlap")
    require_choice("kind", kind, KINDS)
    require_op(op)
    require_samples(iterations, warmup)
    profile = None if system is None else _profile(system, device, graph, input, collective, op)
    place = choose_device(device)
    target = "model" if profile else place.type
    if graph and place.type != "cuda":
        raise ValueError("graph replays CUDA graphs, and needs a cuda device")
    inputs, input_name = (None, "gaussian") if input is None else load_inputs(input)
    dtypes = as_list("dtype", (inputs[0].dtype if inputs else "bf16") if dtype is None else dtype)
    sizes = {}
    for each in map(parse_dtype, dtypes):
        input_bytes = inputs[0].numel() * each.itemsize if inputs else None
        sizes[each] = message_sizes(kind, "cuda" if profile else place.type, min_bytes, max_bytes, factor, input_bytes)
    fields = {"codec": codec, "algorithm": algorithm, "transport": transport, "group_size": group_size}
    fields |= {"chunk_bytes": chunk_bytes, "num_sm": num_sm, "ranks_per_numa": ranks_per_numa, "timeout_s": timeout_s}
    fields |= {"gather_codec": gather_codec}
    batches = make_batches(kind, target, sizes, fields, as_list("collective", collective))
    if baselines is None:
        # Released programs rely on every row having a codec when they measure their own objects.
        baselines = bool(profile) or _are_portable(batches)
    if not baselines:
        batches = tuple(replace(batch, with_baselines=False) for batch in batches)
    asked = [None] if ranks is None else as_list("ranks", ranks)
    require_few_points(len(asked), sum(len(batch.configs) for batch in batches))
    if profile:
        counts = [_modelled_ranks(profile, count) for count in asked]
        modelled = itertools.chain(*(model_batches(profile, count, kind, batches) for count in counts))
        experiment = Experiment(kind, lambda _: modelled, len(batches) * len(counts))
        return record_rows(experiment, lambda record: list(map(record, modelled)), out, append, overwrite, progress)
    job = Job(kind, batches, op, iterations, warmup, graph, inputs, input_name)
    counts = [count_ranks(count, place, {"the input": len(inputs)} if inputs else None) for count in asked]
    for count in counts:
        _require_memory(job, count, place)
    experiment = Experiment(kind, functools.partial(measure, job=job), len(job.batches), job.is_portable)
    return run_experiment(experiment, counts, place, out, append, overwrite, progress)


def _modelled_ranks(profile: System, ranks: int | None) -> int:
    ranks = profile.node_size if ranks is None else ranks
    require_positive_int("ranks", ranks)
    if not 2 <= ranks <= profile.node_size:
        raise ValueError(f"ranks must be from 2 to the system's {profile.node_size} GPUs; `predict` takes more")
    return ranks


def _profile(system: PathLike, device: Any, graph: bool, input: Any, collective: Any, op: str) -> System:
    others = {"device": device is not None, "graph": graph, "input": input is not None, "op": op != "sum"}
    others["collective"] = as_list("collective", collective) != ["all_reduce"]
    if given := [name for name, is_given in others.items() if is_given]:
        raise ValueError(f"the model is of a summing all-reduce and runs nothing, so {given[0]} cannot go with system")
    if (profile := load_system(system)).device_type != "cuda":
        raise ValueError(f"system={system!r} has no GPUs: measure a CPU by leaving system out")
    return profile


def _require_memory(job: Job, ranks: int, device: torch.device) -> None:
    """The factors were measured on the CPU."""
    saved = sum(x.nbytes for x in job.inputs) if job.inputs and device.type == "cpu" else 0
    workspace_of = functools.cache(functools.partial(workspace_bytes, ranks=ranks, device=device))

    def bytes_per_rank(batch: Batch) -> int:
        count = batch.size_bytes // batch.dtype.itemsize
        if job.inputs and count > job.inputs[0].numel():
            return 0  # It is skipped.
        total = (2 + len(batch.configs)) * batch.size_bytes + sum(map(workspace_of, batch.configs))
        if batch.collective != "all_reduce":  # Its check holds every rank's input, and a whole result in fp64.
            total += ranks * batch.size_bytes + count * (24 if batch.collective == "reduce_scatter" else 40)
        elif any(map(needs_whole_tensors, batch.configs)):  # Rank 0 holds every input, and its reference's copies.
            total += batch.size_bytes + count * (8 + 24 // ranks)
        return total

    require_memory(
        saved + max(map(bytes_per_rank, job.batches)), ranks, device, "the message size, chunk size or ranks"
    )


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
            with on_one_stream(comm):
                rows = _measure_batch(comm, job, batch, blank)
            yield rows


def _measure_batch(comm: Communicator, job: Job, batch: Batch, blank: Row) -> list[Row]:
    workload = Workload(comm, blank["count"], batch.dtype, job.inputs)
    with ExitStack() as communicators:
        points = [_prepare_ours(comm, job, workload, blank, config, communicators) for config in batch.configs]
        if batch.with_baselines and isinstance(dispatcher_of(comm).rendezvous, ProcessRendezvous):
            points += _prepare_baselines(comm, job, workload, blank)
        runnable = [(point.row, point.timed) for point in points if point.timed]
        timings = time_round_robin(
            comm, [timed for _, timed in runnable], batch.size_bytes, job.iterations, job.warmup, job.graph
        )
    for (row, _), timing in zip(runnable, timings, strict=True):
        algbw, busbw = bandwidths(row["size_bytes"], timing.median_us, comm.world_size, batch.collective)
        row.update(timing.cells(), algbw_gbps=rounded(algbw), busbw_gbps=rounded(busbw), iterations=job.iterations)
    return [point.row for point in points]


def _our_point(blank: Row, config: CommConfig) -> _Point:
    return _Point({**blank, **requested_cells(config), **codec_cells(config), "implementation": "thinreduce"})


def _prepare_ours(
    comm: Communicator, job: Job, workload: Workload, blank: Row, config: CommConfig, communicators: ExitStack
) -> _Point:
    point = _our_point(blank, config)
    try:
        # A communicator of its own gives each config the workspace that it needs.
        own = communicators.enter_context(sibling(comm, config))
        call, plan = workload.make_call(own, blank["collective"], job.op)
    except (ValueError, CommSetupError) as error:
        return point.skip(str(error))
    if job.graph and plan.config.transport == "process_group":
        return point.skip("a CUDA graph cannot capture the process_group transport")
    error, check = workload.verify(call, plan, job.graph)
    point.row.update(config_cells(plan.config), wire_bytes=plan.wire_bytes, relative_error=rounded(error), check=check)
    point.timed = Timed(call.run)
    return point


def _prepare_baselines(comm: Communicator, job: Job, workload: Workload, blank: Row) -> Iterator[_Point]:
    baselines = library_baselines(comm, workload.x, job.op, blank["collective"])
    if job.more_baselines:
        baselines |= job.more_baselines(comm, workload.x)
    for name, baseline in baselines.items():
        point = _Point({**blank, "implementation": name})
        if isinstance(baseline, str):
            yield point.skip(baseline)
            continue
        if job.graph and name == "gloo":
            yield point.skip("a CUDA graph cannot capture Gloo")
            continue
        baseline.timed.reset()
        baseline.timed.run()
        if baseline.result is not None:
            error = workload.verify_baseline(name, baseline.result, blank["collective"], job.op)
            point.row.update(relative_error=rounded(error), check="tolerance")
        point.timed = baseline.timed
        yield point
