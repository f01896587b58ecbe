"""The tuning table: the fastest settings of the all-reduce, by hardware, codec and message size."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..checks import require_choice, require_mapping, require_positive_int
from ..comm import ALGORITHM_NAMES, CommConfig
from .config_files import FilePath, errors_in, read_document, write_document

FORMAT_VERSION = 1
_FARTHEST_RATIO, _BOUND_BY_BANDWIDTH = 4, 16 << 20


class Machine(NamedTuple):
    """What settings were tuned on: one entry of the file's `machines`."""

    hardware: str
    ranks: int
    transport: str


class Tuned(NamedTuple):
    codec: str
    group_size: int
    dtype: str
    size_bytes: int
    ranks_per_numa: int | None  # Only for the hierarchical algorithm.
    algorithm: str
    chunk_bytes: int
    num_sm: int | None
    time_us: float

    @property
    def point(self) -> tuple[Any, ...]:
        return self[:5]


Table = dict[Machine, list[Tuned]]


def default_table_path() -> Path:
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(data, "thinreduce", "tuning.json")


def read_table(path: FilePath) -> Table:
    """Raises a ValueError or an OSError that names the file."""
    document = read_document(path)
    with errors_in(path):
        version, machines = document.get("format_version"), document.get("machines")
        if not isinstance(version, int) or not isinstance(machines, list):
            raise ValueError("not a tuning table: it needs format_version and machines, an integer and a list")
        if version > FORMAT_VERSION:
            raise ValueError(f"format version {version} needs a newer thinreduce")
        return dict(map(_read_machine, machines))


def merge_into_table(path: FilePath, machine: Machine, settings: Iterable[Tuned]) -> None:
    """Keeps all else that the table has."""
    table = read_table(path) if os.path.exists(path) else {}
    table[machine] = list({each.point: each for each in [*table.get(machine, []), *settings]}.values())
    machines = [key._asdict() | {"settings": [each._asdict() for each in rows]} for key, rows in table.items()]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_document(path, {"format_version": FORMAT_VERSION, "machines": machines}, "Measured by `thinreduce tune`.")


def nearest(settings: Sequence[Tuned], size_bytes: int) -> Tuned | None:
    """None if all are far off. What is bound by bandwidth stands for every larger size too."""
    found = min(settings, key=lambda each: abs(math.log(each.size_bytes / max(size_bytes, 1))), default=None)
    if found is None or size_bytes * _FARTHEST_RATIO < found.size_bytes:
        return None
    return (
        found if size_bytes <= found.size_bytes * _FARTHEST_RATIO or found.size_bytes >= _BOUND_BY_BANDWIDTH else None
    )


def _read_machine(data: Any) -> tuple[Machine, list[Tuned]]:
    *key, settings = _values(data, [*Machine._fields, "settings"])
    if not isinstance(settings, list) or list(map(type, key)) != [str, int, str]:
        raise ValueError("an entry needs its hardware, ranks and transport, and a list of settings")
    return Machine(*key), [_checked(Tuned(*_values(each, Tuned._fields))) for each in settings]


def _values(data: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    require_mapping("an entry", data)
    if missing := [name for name in names if name not in data]:
        raise ValueError(f"an entry has no {missing[0]}")
    return [data[name] for name in names]


def _checked(tuned: Tuned) -> Tuned:
    CommConfig(
        tuned.codec, tuned.algorithm, "auto", tuned.group_size, tuned.chunk_bytes, tuned.num_sm, tuned.ranks_per_numa
    )
    require_choice("algorithm", tuned.algorithm, ALGORITHM_NAMES[1:])
    require_choice("dtype", tuned.dtype, ("bfloat16", "float16", "float32"))
    require_positive_int("size_bytes", tuned.size_bytes)
    if (tuned.algorithm == "hierarchical") != bool(tuned.ranks_per_numa):
        raise ValueError("ranks_per_numa goes with the hierarchical algorithm, and only with it")
    if not isinstance(tuned.time_us, int | float) or not 0 < tuned.time_us < math.inf or tuned.size_bytes > 2**62:
        raise ValueError(f"no message of {tuned.size_bytes!r:.40} bytes takes {tuned.time_us!r:.40} us")
    return tuned
