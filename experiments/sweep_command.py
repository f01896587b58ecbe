"""`thinreduce sweep`."""

import argparse
import datetime
from pathlib import Path
from typing import Any

from ..configs.results import read_results
from ..plots.figures import plot
from .flags import add_config_flags, comma_list
from .job import COLLECTIVES, KINDS
from .sweeps import is_first_rank, sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", nargs="?", default="size", choices=KINDS, help="what varies (default: size)")
    add("-b", "--min-bytes", metavar="SIZE", help="smallest message (default: 16K; for chunk and sm, the largest)")
    add("-e", "--max-bytes", metavar="SIZE", help="largest message (default: 16M on the CPU, 256M on GPUs)")
    add("-f", "--factor", type=int, default=4, help="ratio between sizes (default: 4)")
    add("-n", "--iterations", type=int, default=20, help="timed samples per point (default: 20)")
    add("-w", "--warmup", type=int, default=3, help="samples discarded first (default: 3)")
    add("-d", "--dtype", type=comma_list(str), metavar="A,B", help="bf16 (default), fp16, fp32")
    add("--op", default="sum", help="sum (default) or avg")
    add("--collective", type=comma_list(str), default="all_reduce", metavar="A,B", help=", ".join(COLLECTIVES))
    add("--ranks", type=int, help="default: one per GPU, and at least 2")
    add("--device", help="cpu or cuda (default: cuda if there is a GPU)")
    add("--graph", action="store_true", help="time CUDA graph replays")
    add("--input", nargs="+", metavar="FILE", help=".pt or .npy tensors: one file per rank, or one with ranks stacked")
    add("--out", type=Path, metavar="FILE.csv", help="default: a new file in results/")
    add("--append", action="store_true", help="add to an existing --out")
    add("--overwrite", action="store_true", help="replace an existing --out")
    add_config_flags(parser)


def run(kind: str, out: Path | None, **options: Any) -> None:
    if out is None and (options["append"] or options["overwrite"]):
        raise ValueError("--append and --overwrite need --out")
    out = out or Path("results", f"{kind}-{datetime.datetime.now():%Y%m%d-%H%M%S}.csv")
    reports = is_first_rank()
    try:
        rows = sweep(kind, out=out, **options)
    except KeyboardInterrupt as interrupt:
        if reports and getattr(interrupt, "rows", None):
            print(f"The finished rows are in {out}")
        raise
    if not any(row["status"] == "ok" for row in rows):
        raise ValueError("every point was skipped")
    if reports:
        print(f"Saved {out}")
        figure = out.with_name(f"{out.stem}.png")
        if figure != out and (not figure.exists() or options["append"] or options["overwrite"]):
            plot(read_results(out), out=figure)
            print(f"Saved {figure}")
