"""`thinreduce trace`."""

import argparse
from pathlib import Path
from typing import Any

from ...configs.units import parse_bytes
from ..harness.ranks import is_first_rank
from ..trace import trace
from .flags import add_rank_flags, algorithm_flag, codec_flag, given, load_objects, new_results_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="?", metavar="FILE.py:NAME", help="a function of a communicator (default: one all-reduce)")
    add("--size", metavar="SIZE", help="of the message (default: 4M)")
    add("-d", "--dtype", help="bf16 (default), fp16 or fp32")
    add("--feedback", action="store_true", help="with error feedback")
    add_rank_flags(parser)
    add("--system", metavar="NAME|FILE", help="model it for this system instead of measuring")
    add("--out", type=Path, metavar="FILE.json", help="the figure goes beside it (default: a new file in results/)")
    add("--overwrite", action="store_true", help="replace an existing --out and its figure")
    add = parser.add_argument_group(
        "CommConfig fields", "A codec or an algorithm is a name, or FILE.py:NAME."
    ).add_argument
    add("--codec", type=codec_flag)
    add("--gather-codec", type=codec_flag)
    add("--algorithm", type=algorithm_flag)
    add("--chunk-bytes", type=parse_bytes, metavar="SIZE")
    for flag in ("--group-size", "--num-sm", "--ranks-per-numa"):
        add(flag, type=int, metavar="N")


def run(target: str | None, out: Path | None, overwrite: bool, **flags: Any) -> None:
    out = out or new_results_path("trace").with_suffix(".json")
    if out.suffix.lower() != ".json":
        raise ValueError(f"{out} must end in .json")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists: choose another name, or pass --overwrite")
    result = trace(*load_objects(target) if target else (), out=out, **given(flags))
    if is_first_rank():
        print(f"{result}\nSaved {out}, which https://ui.perfetto.dev opens")
        if (figure := out.with_suffix(".png")).exists() and not overwrite:
            print(f"Left {figure} as it was")
        else:
            result.plot(out=figure)
            print(f"Saved {figure}")
