"""Starts the ranks of an experiment, and saves and shows their rows as they finish."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..configs.checks import require_positive_int
from ..configs.comm import CommConfig
from ..configs.results import PathLike, ResultsFile, Row
from ..kernels.layout import MAX_RANKS
from ..parallel.communicator import Communicator
from ..parallel.ranks import run_ranks
from ..parallel.topology import resolve_device
from .processes import is_launched_rank, joined, on_processes
from .table import table_header, table_line


@dataclass(frozen=True)
class Experiment:
    name: str
    measure: Callable[[Communicator], Iterable[list[Row]]]  # Every rank runs it. It yields `batches` lists of rows.
    batches: int
    is_portable: bool = True  # Whether `measure` can be sent to another process.
    header: Callable[[Row], str] = table_header
    line: Callable[[Row], str] = table_line
    save: Callable[[list[Row]], None] = lambda rows: None  # Besides the results file. Only the first rank calls it.


def is_first_rank() -> bool:
    """Of the ranks that torchrun started, only this one prints and writes files."""
    if dist.is_initialized():
        return dist.get_rank() == 0
    return not is_launched_rank() or os.environ["RANK"] == "0"


def choose_device(device: torch.device | str | None) -> torch.device:
    return resolve_device(device, "cuda" if torch.cuda.is_available() else "cpu")


def require_samples(iterations: int, warmup: int) -> None:
    require_positive_int("iterations", iterations)
    if warmup != 0:
        require_positive_int("warmup", warmup)


def count_ranks(
    ranks: int | None, device: torch.device, others: Mapping[str, int] | None = None, most: int = MAX_RANKS.value
) -> int:
    """`others` are counts that the experiment's inputs imply. With no claim it is one per GPU, up to `most`."""
    claims = {}
    if ranks is not None:
        require_positive_int("ranks", ranks)
        claims["ranks"] = ranks
    claims |= others or {}
    if is_launched_rank():
        claims["the launcher"] = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    if len(set(claims.values())) > 1:
        raise ValueError("the numbers of ranks disagree: " + ", ".join(f"{n} from {who}" for who, n in claims.items()))
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    count = next(iter(claims.values()), max(2, min(gpus, most)))
    if count < 2 or (count > MAX_RANKS.value and not is_launched_rank()):
        raise ValueError(f"a sweep on one machine takes 2 to {MAX_RANKS.value} ranks, not {count}")
    return count


def run_experiment(
    experiment: Experiment,
    ranks: int,
    device: torch.device,
    out: PathLike | None,
    append: bool,
    overwrite: bool,
    progress: bool,
) -> list[Row]:
    from tqdm import tqdm

    rows: list[Row] = []
    shows = progress and is_first_rank()
    with ExitStack() as cleanup:
        file = cleanup.enter_context(ResultsFile(out, append, overwrite)) if out and is_first_rank() else None
        # A bar only litters a log file, but a notebook's stream, which is no terminal either, redraws it well.
        hidden = not shows or not (sys.stderr.isatty() or "ipykernel" in sys.modules)
        bar = cleanup.enter_context(tqdm(total=experiment.batches, desc=experiment.name, leave=False, disable=hidden))

        def record(batch: list[Row]) -> None:
            lines = [experiment.header(batch[0])] * (not rows) + [experiment.line(row) for row in batch]
            rows.extend(batch)
            if is_first_rank():
                experiment.save(batch)
            if file:
                for row in batch:
                    file.write(row)
            if shows:
                tqdm.write("\n".join(lines))
                sys.stdout.flush()
                bar.update()

        try:
            _run_on_ranks(experiment, ranks, device, record)
        except KeyboardInterrupt as interrupt:
            interrupt.rows = rows  # type: ignore[attr-defined]
            raise
    return rows


def _run_on_ranks(
    experiment: Experiment, ranks: int, device: torch.device, record: Callable[[list[Row]], None]
) -> None:
    def on_thread(comm: Communicator) -> None:
        for batch in experiment.measure(comm):
            if comm.rank == 0:
                record(batch)

    if is_launched_rank():
        with joined(device.type, int(os.environ.get("LOCAL_RANK", 0))) as comm:
            for batch in experiment.measure(comm):
                record(batch)
    elif experiment.is_portable and (device.type == "cpu" or ranks <= torch.cuda.device_count()):
        with closing(on_processes(experiment.measure, ranks, device.type)) as batches:
            for batch in batches:
                record(batch)
    else:
        run_ranks(on_thread, ranks, device, CommConfig(timeout_s=600))
