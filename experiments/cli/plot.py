"""`thinreduce plot`."""

import argparse
from pathlib import Path

from ...plots.figures import plot


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    what = "result files or nccl-tests logs (default: the newest in results/)"
    add("files", nargs="*", type=Path, metavar="FILE", help=what)
    add("--x", metavar="COLUMN", help="default: what the sweep varied")
    add("--y", metavar="COLUMN", help="a column, one that you added too, or speedup (default: busbw_gbps)")
    what = "for speedup: an implementation, codec, algorithm or file, or COLUMN=VALUE (default: each run's own)"
    add("--baseline", metavar="NAME", help=what)
    add("--by", metavar="COLUMN", help="one curve for each of its values")
    add("--facet", metavar="COLUMN", help="one panel for each of its values")
    add("--where", action="append", default=[], metavar="COLUMN=A,B", help="keep only these rows; may be repeated")
    add("-o", "--out", type=Path, metavar="FILE", help=".png, .pdf or .svg (default: a .png next to the first file)")


def run(files: list[Path], where: list[str], out: Path | None, **columns: str | None) -> None:
    files = files or sorted(Path("results").glob("*.csv"), key=lambda path: path.stat().st_mtime)[-1:]
    if not files:
        raise ValueError("name a results file, or run `thinreduce sweep` first")
    filters = {}
    for condition in where:
        column, equals, values = condition.partition("=")
        if not equals:
            raise ValueError(f"--where takes COLUMN=VALUE, not {condition!r}")
        # The whole text counts too, since a hardware name has commas.
        filters[column] = [*values.split(","), values] if column == "hardware" else values.split(",")
    out = out or files[0].with_suffix(".png")
    plot(files, where=filters, out=out, **columns)
    print(f"Saved {out}")
