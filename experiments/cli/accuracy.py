"""`thinreduce accuracy`."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from ...configs.comm import CODEC_NAMES
from ...configs.formats.results import Row
from ...plots.figures import plot
from ...plots.selection import describe, name_of_row, split
from ..sweeps.accuracy import accuracy
from .flags import codec_flag, comma_list, configs_from, new_results_path

_VARIANTS = ["requested_group_size", "requested_ranks_per_numa", "channel_scales"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", default="openai-community/gpt2", help="a Hugging Face causal model's name or folder")
    add("--text", nargs="+", metavar="FILE", help="default: three chapters of Python's manual")
    add("--calibrate", nargs="+", metavar="FILE", help="also measure with channel scales from this other text")
    add("--ranks", type=int, default=4, help="default: 4")
    add("--tokens", type=int, default=1024, help="of each text (default: 1024)")
    codecs: dict[str, Any] = {"type": comma_list(codec_flag), "metavar": "A,B"}
    add("--codec", **codecs, default=list(CODEC_NAMES), help="names or FILE.py:NAME (default: all built-in codecs)")
    add("--gather-codec", **codecs, help="for the all-gather phase (default: the same codec)")
    add("--group-size", type=comma_list(int, auto=True), metavar="A,B")
    add("--ranks-per-numa", type=comma_list(int, auto=True), metavar="A,B", help="makes the all-reduce hierarchical")
    add("-d", "--dtype", default="fp32", help="default: fp32, in which the codec is the only source of error")
    add("--device", help="cpu or cuda (default: cuda if there is a GPU)")
    add("--out", type=Path, metavar="FILE.csv", help="default: a new file in results/")


def run(out: Path | None, **options: Any) -> None:
    out = out or new_results_path("accuracy")
    fields = "codec", "gather_codec", "group_size", "ranks_per_numa"
    configs = configs_from({name: options.pop(name) for name in fields})
    rows = accuracy(**options, configs=configs, out=out, on_row=_show_progress)
    groups = split(
        [row for row in rows if row["layer"] is None], ["implementation", "codec", "gather_codec", *_VARIANTS]
    )
    width = max(len(_label(group[0])) for group in groups) + 1
    print(f"\n{rows[0]['model']} on {rows[0]['ranks']} ranks, mean over the texts, measured on {rows[0]['hardware']}")
    print(f"{'':<{width}}{'bits':>6}{'KL':>10}{'of baseline':>13}{'perplexity':>12}{'top-1':>8}{'layer error':>13}")
    for group in groups:
        divergence = _mean(group, "kl_divergence")
        share = divergence / _mean(groups[0], "kl_divergence")
        print(
            f"{_label(group[0]):<{width}}{group[0]['bits_per_value']:6.2f}{divergence:10.2e}{share:13.3f}"
            f"{_mean(group, 'perplexity'):12.3f}{_mean(group, 'top1_agreement'):8.1%}"
            f"{_mean(group, 'relative_error'):13.2e}"
        )
    print(f"Saved {out}")
    if not (figure := out.with_name(f"{out.stem}.png")).exists():
        plot(rows, out=figure)
        print(f"Saved {figure}")


def _show_progress(row: Row) -> None:
    if row["layer"] is None:
        print(f"{row['input']}, {_label(row)}: KL {row['kl_divergence']:.2e}", flush=True)


def _label(row: Row) -> str:
    return f"{name_of_row(row)} {describe(row, _VARIANTS)}".strip()


def _mean(rows: list[Row], column: str) -> float:
    return statistics.fmean(row[column] for row in rows)
