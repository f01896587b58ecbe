"""Flags that several commands share."""

import argparse
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from ..configs.comm import CommConfig, name_of
from ..configs.results import CONFIG_COLUMNS
from ..configs.units import parse_bytes


def comma_list(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """Reads `A,B,...`, where "auto" leaves a number to the library."""

    def read(text: str) -> list[Any]:
        items = [item.strip() for item in text.split(",")]
        try:
            return [None if item == "auto" and parse is not str else parse(item) for item in items]
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Without the flags that were left out, so that a function's own defaults apply."""
    return {name: value for name, value in flags.items() if value is not None}


def add_size_flags(parser: argparse.ArgumentParser, smallest: str, largest: str) -> None:
    parser.add_argument("-b", "--min-bytes", metavar="SIZE", help=f"smallest message (default: {smallest})")
    parser.add_argument("-e", "--max-bytes", metavar="SIZE", help=f"largest message (default: {largest})")
    parser.add_argument("-f", "--factor", type=int, help="ratio between sizes (default: 4)")


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, help="default: one per GPU, and at least 2")
    parser.add_argument("--device", help="cpu or cuda (default: cuda if there is a GPU)")


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("CommConfig fields", "Each takes a comma list, and the lists multiply.")
    for name, kind in CONFIG_COLUMNS.items():
        parse = parse_bytes if name == "chunk_bytes" else kind
        group.add_argument(f"--{name.replace('_', '-')}", type=comma_list(parse), metavar="A,B")


def configs_from(fields: Mapping[str, list[Any] | None]) -> list[CommConfig]:
    """Every combination of the lists that were given."""
    axes = {name: values for name, values in fields.items() if values}
    return [CommConfig(**dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]


def describe_config(config: CommConfig) -> str:
    chosen = {name: value for name, value in vars(config).items() if value not in (None, "auto")}
    names = [name_of(chosen.pop(field)) for field in ("codec", "algorithm") if field in chosen]
    return " ".join(names + [f"{name}={value}" for name, value in chosen.items()])
