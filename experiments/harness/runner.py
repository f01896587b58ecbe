"""Starts the ranks of an experiment, and saves and shows their rows as they finish."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.distributed as dist

from ...configs.checks import require_positive_int
from ...configs.comm import CommConfig
from ...configs.formats.results import PathLike, ResultsFile, Row
from ...kernels.workspace_layout import MAX_RANKS
from ...parallel.communicator import Communicator
from ...parallel.run_ranks import run_ranks
from ...parallel.transport.topology import resolve_device
from ...plots.selection import name_of_row
from .processes import Task, is_launched_rank, joined, on_processes

_LAYOUT = "{:>12} {:>11} {:>9} {:>6} {:>10} {:>7} {:>7} {:>6}  {:<20} {:>8} {:>4} {:>11} {:>9}  {}"


def table_header(row: Row) -> str:
    names = "size count type redop time algbw busbw #wrong what chunk sm wire error path"
    units = ["(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "", "", "(B)", "", "(B)", "(rel. L2)", ""]
    titles = ["#" + _LAYOUT.format(*cells)[1:] for cells in (names.split(), units)]
    return "\n".join([table_title(row), *titles])


def table_line(row: Row) -> str:
    start = [row["size_bytes"], row["count"], row["dtype"], row["op"]]
    what = name_of_row(row)
    if row["status"] != "ok":
        line = _LAYOUT.format(*start, *["-"] * 4, what, *[""] * 5).rstrip()
        return f"{line}  {row['status']}: {row['note']}"
    # A wrong result stops the sweep before it is timed, so a printed row has none.
    speed = [f"{row['time_us']:.1f}", f"{row['algbw_gbps']:.3f}", f"{row['busbw_gbps']:.3f}", 0]
    settings = ["-" if row[name] is None else row[name] for name in ("chunk_bytes", "num_sm", "wire_bytes")]
    parts = [row["collective"], row["algorithm"], row["transport"]]
    path = " ".join(part for part in parts if part not in (None, "all_reduce", "symmetric_memory"))
    if row["source"] == "modelled":
        return _LAYOUT.format(
            *start, *speed[:3], "-", what, *settings, "-", ", ".join(filter(None, [path, row["note"]]))
        )
    if row["codec"] and row["check"] == "tolerance":
        path += ", checked against a tolerance"
    return _LAYOUT.format(*start, *speed, what, *settings, f"{row['relative_error']:.2e}", path)


@dataclass(frozen=True)
class Experiment:
    name: str
    measure: Callable[[Communicator], Iterable[list[Row]]]  # Every rank runs it. It yields `batches` lists of rows.
    batches: int
    is_portable: bool = True  # Whether `measure` holds nothing that the user defined.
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
        raise ValueError(f"a sweep on one node takes 2 to {MAX_RANKS.value} ranks, not {count}")
    return count


def run_experiment(
    experiment: Experiment,
    ranks: int | list[int],
    device: torch.device,
    out: PathLike | None = None,
    append: bool | None = None,
    overwrite: bool | None = None,
    progress: bool = True,
) -> list[Row]:
    """Runs it once for each number of ranks."""
    counts = ranks if isinstance(ranks, list) else [ranks]

    def run(record: Callable[[list[Row]], None]) -> None:
        for count in counts:
            _run_on_ranks(experiment, count, device, record)

    return record_rows(
        replace(experiment, batches=experiment.batches * len(counts)), run, out, append, overwrite, progress
    )


def record_rows(
    experiment: Experiment,
    run: Callable[[Callable[[list[Row]], None]], object],
    out: PathLike | None,
    append: bool | None,
    overwrite: bool | None,
    progress: bool,
) -> list[Row]:
    """Saves and shows each batch that `run` passes to its argument."""
    from tqdm import tqdm

    rows: list[Row] = []
    shows = progress and is_first_rank()
    with ExitStack() as cleanup:
        file = cleanup.enter_context(ResultsFile(out, append, overwrite)) if out and is_first_rank() else None
        # A bar only litters a log file, but a notebook's stream, which is no terminal either, redraws it well.
        hidden = not shows or not (sys.stderr.isatty() or "ipykernel" in sys.modules)
        bar = cleanup.enter_context(tqdm(total=experiment.batches, desc=experiment.name, leave=False, disable=hidden))

        def record(batch: list[Row]) -> None:
            header = [] if rows and rows[-1]["ranks"] == batch[0]["ranks"] else [experiment.header(batch[0])]
            rows.extend(batch)
            try:
                if is_first_rank():
                    experiment.save(batch)
                if file:
                    for row in batch:
                        file.write(row)
            finally:  # If saving fails, the screen has the only copy.
                if shows:
                    tqdm.write("\n".join([*header, *map(experiment.line, batch)]))
                    sys.stdout.flush()
                    bar.update()

        try:
            run(record)
        except BaseException as error:
            error.rows = rows  # type: ignore[attr-defined]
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
    elif (device.type == "cpu" or ranks <= torch.cuda.device_count()) and (task := _task_for_processes(experiment)):
        with closing(on_processes(task, ranks, device.type)) as batches:
            for batch in batches:
                record(batch)
    else:
        run_ranks(on_thread, ranks, device, CommConfig(timeout_s=600))


def _task_for_processes(experiment: Experiment) -> Task | None:
    if experiment.is_portable:
        return experiment.measure
    try:
        from .by_value import ByValue  # Built-in kernels run without cloudpickle.

        return cast(Task, ByValue(experiment.measure))
    except Exception as error:  # Pickling runs the user's code, which may raise anything.
        warnings.warn(
            f"your codec or algorithm cannot be sent to another process ({error}), "
            "so the ranks are threads, and there is no NCCL or Gloo baseline",
            stacklevel=2,
        )
        return None


def table_title(row: Row) -> str:
    return f"# {row['ranks']} ranks, {row['source']} on {row['hardware']}\n# {row['versions']}"
