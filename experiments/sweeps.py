"""`thinreduce.sweep`: starts the ranks, and saves and shows their rows as they finish."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch
import torch.distributed as dist

from ..configs.checks import require_choice, require_positive_int
from ..configs.comm import CommConfig
from ..configs.results import PathLike, ResultsFile, Row
from ..kernels.arguments import require_op
from ..kernels.layout import MAX_RANKS
from ..parallel.communicator import Communicator
from ..parallel.ranks import run_ranks
from ..parallel.topology import resolve_device
from .job import KINDS, Job, as_list, make_batches, message_sizes, parse_dtype
from .measure import measure
from .processes import is_launched_rank, joined, on_processes
from .saved_tensors import load_inputs
from .table import table_header, table_line


def sweep(
    kind: str = "size",
    *,
    min_bytes: int | str | None = None,
    max_bytes: int | str | None = None,
    factor: int = 4,
    iterations: int = 20,
    warmup: int = 3,
    ranks: int | None = None,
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
) -> list[Row]:
    """Measures the all-reduce beside its baselines against message "size", "chunk" size or "sm" count.

    `dtype`, `collective` and each `CommConfig` field take one value or a list, and lists multiply.
    docs/sweeps.md explains the rest. Rows reach `out` as they finish.
    After Ctrl-C, the exception's `rows` holds the finished ones.
    """
    require_choice("kind", kind, KINDS)
    require_op(op)
    require_positive_int("iterations", iterations)
    if warmup != 0:
        require_positive_int("warmup", warmup)
    place = resolve_device(device, "cuda" if torch.cuda.is_available() else "cpu")
    if graph and place.type != "cuda":
        raise ValueError("graph replays CUDA graphs, and needs a cuda device")
    inputs, input_name = (None, "gaussian") if input is None else load_inputs(input)
    dtypes = as_list("dtype", (inputs[0].dtype if inputs else "bf16") if dtype is None else dtype)
    sizes = {
        each: message_sizes(
            kind, place.type, min_bytes, max_bytes, factor, inputs[0].numel() * each.itemsize if inputs else None
        )
        for each in map(parse_dtype, dtypes)
    }
    fields = {
        "codec": codec,
        "algorithm": algorithm,
        "transport": transport,
        "group_size": group_size,
        "chunk_bytes": chunk_bytes,
        "num_sm": num_sm,
        "ranks_per_numa": ranks_per_numa,
        "timeout_s": timeout_s,
    }
    job = Job(
        kind,
        make_batches(kind, place.type, sizes, fields, as_list("collective", collective)),
        op,
        iterations,
        warmup,
        graph,
        inputs,
        input_name,
    )
    return run_job(job, _count_ranks(ranks, inputs, place), place, out, append, overwrite, progress)


def is_first_rank() -> bool:
    """Of the ranks that torchrun started, only this one prints and writes files."""
    if dist.is_initialized():
        return dist.get_rank() == 0
    return not is_launched_rank() or os.environ["RANK"] == "0"


def run_job(
    job: Job, ranks: int, device: torch.device, out: PathLike | None, append: bool, overwrite: bool, progress: bool
) -> list[Row]:
    from tqdm import tqdm

    rows: list[Row] = []
    shows = progress and is_first_rank()
    with ExitStack() as cleanup:
        file = cleanup.enter_context(ResultsFile(out, append, overwrite)) if out and is_first_rank() else None
        # A bar only litters a log file, but a notebook's stream, which is no terminal either, redraws it well.
        hidden = not shows or not (sys.stderr.isatty() or "ipykernel" in sys.modules)
        bar = cleanup.enter_context(tqdm(total=len(job.batches), desc=job.experiment, leave=False, disable=hidden))

        def record(batch: list[Row]) -> None:
            lines = [table_header(batch[0])] * (not rows) + [table_line(row) for row in batch]
            rows.extend(batch)
            if file:
                for row in batch:
                    file.write(row)
            if shows:
                tqdm.write("\n".join(lines))
                sys.stdout.flush()
                bar.update()

        try:
            _run_on_ranks(job, ranks, device, record)
        except KeyboardInterrupt as interrupt:
            interrupt.rows = rows  # type: ignore[attr-defined]
            raise
    return rows


def _run_on_ranks(job: Job, ranks: int, device: torch.device, record: Callable[[list[Row]], None]) -> None:
    def on_thread(comm: Communicator) -> None:
        for batch in measure(comm, job):
            if comm.rank == 0:
                record(batch)

    if is_launched_rank():
        with joined(device.type, int(os.environ.get("LOCAL_RANK", 0))) as comm:
            for batch in measure(comm, job):
                record(batch)
    elif job.is_portable and (device.type == "cpu" or ranks <= torch.cuda.device_count()):
        with closing(on_processes(functools.partial(measure, job=job), ranks, device.type)) as batches:
            for batch in batches:
                record(batch)
    else:
        run_ranks(on_thread, ranks, device, CommConfig(timeout_s=600))


def _count_ranks(ranks: int | None, inputs: list[torch.Tensor] | None, device: torch.device) -> int:
    claims = {}
    if ranks is not None:
        require_positive_int("ranks", ranks)
        claims["ranks"] = ranks
    if inputs:
        claims["the input"] = len(inputs)
    if is_launched_rank():
        claims["the launcher"] = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    if len(set(claims.values())) > 1:
        raise ValueError("the numbers of ranks disagree: " + ", ".join(f"{n} from {who}" for who, n in claims.items()))
    count = next(iter(claims.values()), max(2, torch.cuda.device_count() if device.type == "cuda" else 0))
    if count < 2 or (count > MAX_RANKS.value and not is_launched_rank()):
        raise ValueError(f"a sweep on one machine takes 2 to {MAX_RANKS.value} ranks, not {count}")
    return count
