"""Flags that several commands share."""

import argparse
import datetime
import functools
import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ...configs.algorithm import Algorithm
from ...configs.checks import nearest_name
from ...configs.codec import Codec
from ...configs.comm import CommConfig
from ...configs.formats.results import CONFIG_COLUMNS
from ...configs.formats.text_files import read_bytes
from ...configs.units import parse_bytes
from ..harness.arguments import combinations
from ..harness.processes import frames_of

_USER_MODULE_PREFIX = "thinreduce_user_"
_MAX_SOURCE_BYTES = 256 << 10  # Compiling takes hundreds of times a file's size in memory.


def comma_list(parse: Callable[[str], Any], auto: bool = False) -> Callable[[str], list[Any]]:
    """Reads `A,B,...`. With `auto`, that word leaves a number to the library."""

    def read(text: str) -> list[Any]:
        try:
            return [None if auto and item == "auto" else parse(item) for item in map(str.strip, text.split(","))]
        except ValueError as error:
            reason = str(error).replace("invalid literal for int() with base 10", "not a whole number")
            raise argparse.ArgumentTypeError(reason) from None

    return read


def codec_flag(text: str) -> str | Codec:
    """A built-in codec's name, or FILE.py:NAME. For a list of them, use `comma_list(codec_flag)`."""
    return _name_or_object(text, Codec)


def algorithm_flag(text: str) -> str | Algorithm:
    return _name_or_object(text, Algorithm)


def _name_or_object(text: str, kind: type) -> Any:
    if ":" not in text and not text.endswith(".py"):
        return text
    try:
        (value,) = load_objects(text)
    except Exception as error:  # The file is the user's, and may raise anything.
        raise argparse.ArgumentTypeError(describe_error(error)) from None
    if not isinstance(value, kind):
        raise argparse.ArgumentTypeError(f"{text} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


architecture_list = comma_list(lambda text: int(text.removeprefix("sm_")))


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Without the flags that were left out, so that a function's own defaults apply."""
    return {name: value for name, value in flags.items() if value is not None}


def new_results_path(experiment: str) -> Path:
    return Path("results", f"{experiment}-{datetime.datetime.now():%Y%m%d-%H%M%S}.csv")


def add_size_flags(parser: argparse.ArgumentParser, smallest: str, largest: str) -> None:
    parser.add_argument("-b", "--min-bytes", metavar="SIZE", help=f"smallest message (default: {smallest})")
    parser.add_argument("-e", "--max-bytes", metavar="SIZE", help=f"largest message (default: {largest})")
    parser.add_argument("-f", "--factor", type=int, help="ratio between sizes (default: 4)")


def add_rank_flags(parser: argparse.ArgumentParser, as_list: bool = False) -> None:
    kind: dict[str, Any] = {"type": comma_list(int), "metavar": "A,B"} if as_list else {"type": int}
    parser.add_argument("--ranks", **kind, help="default: one per GPU, and at least 2")
    parser.add_argument("--device", help="cpu or cuda (default: cuda if there is a GPU)")


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    about = "Each takes a comma list, and the lists multiply. A codec or an algorithm is a name, or FILE.py:NAME."
    group = parser.add_argument_group("CommConfig fields", about)
    parsers = {"codec": codec_flag, "gather_codec": codec_flag, "algorithm": algorithm_flag, "chunk_bytes": parse_bytes}
    for name, kind in CONFIG_COLUMNS.items():
        parse: Any = parsers.get(name, kind)
        group.add_argument(f"--{name.replace('_', '-')}", type=comma_list(parse, auto=kind is not str), metavar="A,B")


def configs_from(fields: Mapping[str, list[Any] | None]) -> list[CommConfig]:
    """Every combination of the lists that were given."""
    return [CommConfig(**each) for each in combinations({name: values for name, values in fields.items() if values})]


def load_objects(target: str, *others: str) -> list[Any]:
    """The target, and then other names from its file. It imports the file, and so runs it."""
    file, colon, name = target.rpartition(":")
    if not colon or not file.endswith(".py"):
        raise ValueError(f"{target!r} is not of the form FILE.py:NAME")
    path = Path(file).resolve(strict=True)
    try:
        module = _import_file(path, read_bytes(file, _MAX_SOURCE_BYTES))
    except SyntaxError as error:
        raise ValueError(f"{file} is not valid Python: {error}") from None
    if missing := [each for each in (name, *others) if not hasattr(module, each)]:
        nearest = nearest_name(missing[0], (spelling := {each.lower(): each for each in vars(module)}))
        raise ValueError(
            f"{file} defines no {missing[0]}" + (f". Did you mean {spelling[nearest]}?" if nearest else "")
        )
    return [getattr(module, each) for each in (name, *others)]


@functools.cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    """Several flags may name one file, and it runs once unless it has changed."""
    name = _USER_MODULE_PREFIX + path.stem
    # The loader is given because a link may lead to a file of any name.
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module


def place_in_users_file(error: BaseException) -> str | None:
    """The innermost line of a FILE.py:NAME file that the error passed through."""
    places = [place for module, place in frames_of(error) if module.startswith(_USER_MODULE_PREFIX)]
    return places[-1] if places else None


def describe_error(error: BaseException) -> str:
    place = place_in_users_file(error)
    message = f"{place}: {type(error).__name__}: {error}" if place else str(error) or repr(error)
    # Triton's own message shows only the outermost call.
    return "\n".join([message, *(each for each in getattr(error, "__notes__", ()) if each.startswith("The cause is"))])


def as_config_fields(value: Any) -> dict[str, list[Any]]:
    """What a user's codec, algorithm or whole config sets, as the lists that the flags give."""
    if isinstance(value, CommConfig):
        return {name: [setting] for name, setting in vars(value).items()}
    if isinstance(value, Codec | Algorithm):
        return {type(value).__name__.lower(): [value]}
    return {}
