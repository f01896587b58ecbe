"""`thinreduce sweep`."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...configs.comm import CommConfig
from ...configs.formats.results import CONFIG_COLUMNS, Row, read_results
from ...plots.figures import plot
from ..harness.ranks import is_first_rank
from ..model.systems import SYSTEMS
from ..sweeps.bandwidth import KINDS, sweep
from ..sweeps.batches import COLLECTIVES
from ..sweeps.overlap import load_overlap, sweep_overlap
from ..sweeps.overlap_best import best_overlap, slower_than_no_overlap
from ..sweeps.overlap_measure import LAYER, METHODS
from .flags import add_config_flags, add_rank_flags, add_size_flags, comma_list, given, new_results_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, gpus = parser.add_argument, ", ".join(name for name, system in SYSTEMS.items() if system.nccl)
    add("kind", nargs="?", default="size", choices=(*KINDS, "overlap"), help="what varies (default: size)")
    add_size_flags(parser, "16K; for chunk and sm, the largest", "16M on the CPU, 256M on GPUs")
    add("-n", "--iterations", type=int, help="timed samples per point (default: 20; for overlap, 10)")
    add("-w", "--warmup", type=int, help="samples discarded first (default: 3; for overlap, 2)")
    add("-d", "--dtype", type=comma_list(str), metavar="A,B", help="bf16 (default), fp16, fp32")
    add("--op", help="sum (default) or avg")
    add("--collective", type=comma_list(str), metavar="A,B", help=", ".join(COLLECTIVES))
    add_rank_flags(parser, as_list=True)
    add("--system", metavar="NAME|FILE", help=f"model it instead of measuring: {gpus}, or a file that describes one")
    add("--graph", action="store_true", default=None, help="time CUDA graph replays")
    add("--input", nargs="+", metavar="FILE", help=".pt or .npy tensors: one file per rank, or one with ranks stacked")
    add("--out", type=Path, metavar="FILE.csv", help="default: a new file in results/")
    add("--append", action="store_true", help="add to an existing --out")
    add("--overwrite", action="store_true", help="replace an existing --out")
    add_config_flags(parser)
    add = parser.add_argument_group(
        "sweep overlap", "It varies --num-sm too, and takes one value of other lists."
    ).add_argument
    add("--overlap", metavar="PRESET|FILE", help="the config to start from (default: TransformerEngine's defaults)")
    add("--gemm", type=comma_list(str), metavar="A,B", help="such as proj_fprop, or layer (default: all ten and layer)")
    add("--method", type=comma_list(str), metavar="A,B", help=f"{', '.join(METHODS)} (default: the first three)")
    add("--num-splits", type=comma_list(int), metavar="A,B", help="default: 2,4,8")
    add("--tokens", type=int, metavar="N", help="over all ranks (default: the preset's, scaled down on a CPU)")
    add("--hidden", type=int, metavar="N", help="default: the preset's, scaled down on a CPU")
    add("--ffn-hidden", type=int, metavar="N", help="default: as in the preset's model, or 4 times --hidden")
    add("--num-heads", type=int, metavar="N", help="default: as in the preset's model")
    add("--num-kv-heads", type=int, metavar="N", help="fewer than --num-heads is grouped-query attention")
    add("--gated", action=argparse.BooleanOptionalAction, help="whether the MLP is SwiGLU, which doubles fc1")


def run(kind: str, out: Path | None, **flags: Any) -> None:
    options = given(flags)
    replaces = options["append"] or options["overwrite"]
    if out is None and replaces:
        raise ValueError("--append and --overwrite need --out")
    out = out or new_results_path(kind)
    measure: Callable[..., list[Row]] = sweep_overlap if kind == "overlap" else sweep
    options = _for_overlap(options) if kind == "overlap" else {"kind": kind, "baselines": True, **options}
    if foreign := [name for name in options if name not in inspect.signature(measure).parameters]:
        raise ValueError(f"--{foreign[0].replace('_', '-')} does not apply to sweep {kind}")
    reports = is_first_rank()
    try:
        rows = measure(out=out, **options)
    except BaseException as error:
        if reports and getattr(error, "rows", None) and not isinstance(error, OSError):
            print(f"The finished rows are in {out}")
        raise
    if not any(row["status"] == "ok" for row in rows):
        raise ValueError("every point was skipped")
    if not reports:
        return
    print(f"Saved {out}")
    saved = read_results(out) if options["append"] else rows
    writers: dict[str, Callable[[Path], object]] = {".png": lambda path: plot(saved, out=path)}
    if kind == "overlap" and any(row["gemm"] != LAYER for row in rows):
        writers[".best.yaml"] = lambda path: _write_best(rows, options.get("overlap"), path)
    for suffix, write in writers.items():
        path = out.with_name(out.stem + suffix)
        if path != out and (replaces or not path.exists()):
            write(path)
            print(f"Saved {path}")
        else:
            print(f"Left {path} as it was")


def _for_overlap(options: dict[str, Any]) -> dict[str, Any]:
    single = [name for name in ("ranks", "dtype", *CONFIG_COLUMNS) if name in options and name != "num_sm"]
    for name in single:
        if len(options[name]) > 1:
            raise ValueError(f"sweep overlap takes one value of --{name.replace('_', '-')}")
        (options[name],) = options[name]
    config = CommConfig(**{name: options.pop(name) for name in single if name in CONFIG_COLUMNS})
    return {**options, "config": config}


def _write_best(rows: list[Row], overlap: str | None, path: Path) -> None:
    first = rows[0]
    notes = [
        f"The fastest settings, from {first['overlap_config']}.",
        f"Measured with {first['ranks']} ranks on {first['hardware']}.",
    ]
    if slower := slower_than_no_overlap(rows):
        notes.append(f"No overlap at all was faster for {', '.join(slower)}.")
        print(notes[-1])
    best_overlap(rows, load_overlap(overlap)[1]).to_file(path, "\n".join(notes))
