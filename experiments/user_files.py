"""Loads an object that a command line names as FILE.py:NAME."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from ..configs.algorithm import Algorithm
from ..configs.codec import Codec
from ..configs.comm import CommConfig


def load_object(target: str) -> Any:
    """Imports the file, and so runs it."""
    file, colon, name = target.rpartition(":")
    if not colon or not file.endswith(".py"):
        raise ValueError(f"{target!r} is not of the form FILE.py:NAME")
    path = Path(file).resolve(strict=True)
    spec = importlib.util.spec_from_file_location(f"thinreduce_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise ValueError(f"{file} defines no {name}")
    return getattr(module, name)


def as_config_fields(value: Any) -> dict[str, list[Any]]:
    """What a user's codec, algorithm or whole config sets, as the lists that the flags give."""
    if isinstance(value, CommConfig):
        return {name: [setting] for name, setting in vars(value).items()}
    if isinstance(value, Codec | Algorithm):
        return {type(value).__name__.lower(): [value]}
    return {}
