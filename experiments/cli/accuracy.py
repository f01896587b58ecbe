"""`thinreduce accuracy`."""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...configs.comm import CODEC_NAMES, CommConfig
from ...configs.formats.results import Row
from ...configs.meanings import for_activations
from ...plots.figures import plot
from ...plots.selection import SERIES, SETTINGS, as_it_ran, describe, name_of_row, split
from ..sweeps.accuracy import accuracy
from .flags import algorithm_flag, codec_flag, comma_list, configs_from, new_results_path

_FIELDS = ("codec", "gather_codec", "algorithm", "group_size", "ranks_per_numa")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", default="openai-community/gpt2", help="a Hugging Face causal model's name or folder")
    add("--text", nargs="+", metavar="FILE", help="default: three chapters of Python's manual")
    add("--calibrate", nargs="+", metavar="FILE", help="also measure with channel scales from this other text")
    add("--carry", action="store_true", help="also measure with each sum's rounding error carried into the next")
    add("--sensitivity", action="store_true", help="also measure the KL divergence with one layer quantized at a time")
    add("--ranks", type=int, default=4, help="default: 4")
    add("--tokens", type=int, default=1024, help="of each text (default: 1024)")
    codecs: dict[str, Any] = {"type": comma_list(codec_flag), "metavar": "A,B"}
    add("--codec", **codecs, help="names or FILE.py:NAME (default: all built-in codecs)")
    add("--gather-codec", **codecs, help="for the all-gather phase (default: the same codec)")
    what = "another codec for a layer's number or name, or a pattern of names, as in 0=int8 '*.mlp.*=int6'"
    add("--layer-codec", nargs="+", action="extend", type=_layer_codec, metavar="PATTERN=CODEC", help=what)
    add("--algorithm", type=comma_list(algorithm_flag), metavar="A,B", help="names or FILE.py:NAME (default: auto)")
    add("--group-size", type=comma_list(int, auto=True), metavar="A,B")
    add("--ranks-per-numa", type=comma_list(int, auto=True), metavar="A,B", help="makes the all-reduce hierarchical")
    add("-d", "--dtype", default="fp32", help="default: fp32, in which the codec is the only source of error")
    add("--device", help="cpu or cuda (default: cuda if there is a GPU)")
    add("--out", type=Path, metavar="FILE.csv", help="default: a new file in results/")


def _layer_codec(text: str) -> tuple[int | str, Any]:
    layer, _, codec = text.partition("=")
    if not layer or not codec:
        raise argparse.ArgumentTypeError(f"it takes PATTERN=CODEC, as in 0=int8, not {text!r}")
    return int(layer) if layer.isdecimal() else layer, codec_flag(codec)


def _configs(fields: dict[str, Any], layer_codecs: list[tuple[int | str, Any]], ranks: int) -> list[Any]:
    def completed(config: CommConfig) -> CommConfig:
        return config if fields["codec"] or fields["gather_codec"] else for_activations(config, ranks)

    if len(dict(layer_codecs)) < len(layer_codecs):
        raise ValueError("--layer-codec gives the same layer or pattern twice")
    choices = []
    for config in configs_from(fields | {"codec": fields["codec"] or list(CODEC_NAMES)}):
        by_layer = {key: completed(replace(config, codec=codec)) for key, codec in layer_codecs}
        by_layer.setdefault("*", completed(config))
        choices.append(by_layer if layer_codecs else by_layer["*"])
    return choices


def run(out: Path | None, layer_codec: list[Any] | None, **options: Any) -> None:
    out = out or new_results_path("accuracy")
    configs = _configs({name: options.pop(name) for name in _FIELDS}, layer_codec or [], options["ranks"])
    rows = accuracy(**options, configs=configs, out=out, on_row=_show_progress)
    groups = split([as_it_ran(row) for row in rows if row["layer"] is None], [*SERIES, *SETTINGS])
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
        print(f"{row['input']}, {_label(as_it_ran(row))}: KL {row['kl_divergence']:.2e}", flush=True)


def _label(row: Row) -> str:
    given = [column for column in SETTINGS if row[column] != "auto" and column != "calibration"]
    return f"{name_of_row(row)} {describe(row, given)}".strip()


def _mean(rows: list[Row], column: str) -> float:
    return statistics.fmean(row[column] for row in rows)
