"""Reads and writes every YAML and JSON config file, and checks what they hold. Reading never runs code."""

import difflib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .syntax import format_yaml, parse_json, parse_yaml, syntax_error
from .tables import decode_text

MAX_BYTES = 16 << 20

FilePath = str | os.PathLike[str]


def read_document(path: FilePath) -> dict[Any, Any]:
    """The mapping in a YAML or JSON file. Every failure is a ValueError or an OSError that names the file."""
    path = Path(path)
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)  # A pipe has no size to ask for.
    with errors_in(path):
        if len(data) > MAX_BYTES:
            raise ValueError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
        document = _parse(_decode(data), _is_json(path))
        if not isinstance(document, dict):
            raise ValueError(f"must hold keys and values, not {document!r:.60}")
        return document


def write_document(path: FilePath, data: Mapping[str, Any], comment: str = "") -> None:
    """Writes YAML, or JSON (without the comment) if the name ends in .json. A failure leaves the old file."""
    path = Path(path)
    if _is_json(path):
        text = json.dumps(dict(data), indent=2) + "\n"
    else:
        text = "".join(f"# {line}".rstrip() + "\n" for line in comment.splitlines()) + format_yaml(dict(data))
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        path.write_text(text, encoding="utf-8")
        return
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def errors_in(place: FilePath) -> Iterator[None]:
    """Prefixes errors with a file or a key. A wrong type is a fault of the data there, so it becomes a ValueError."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{place}: {error}") from None


def as_bool(field: str, value: Any) -> bool:
    """Takes true, false, 0 and 1."""
    if isinstance(value, int) and value in (0, 1):
        return bool(value)
    kind = ValueError if isinstance(value, int) else TypeError
    raise kind(f"{field} must be true, false, 0 or 1, not {value!r:.60}")


def require_mapping(field: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(f"{field} must hold keys and values, not {value!r:.60}")


def nearest_name(name: Any, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(str(name)[:200].lower(), list(valid), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def require_known_keys(keys: Iterable[Any], valid: Iterable[str], kind: str = "key") -> None:
    valid = list(valid)
    for key in keys:
        if key not in valid:
            nearest = nearest_name(key, valid)
            hint = f"Did you mean {nearest!r}?" if nearest else f"The valid ones are {', '.join(valid)}."
            raise ValueError(f"unknown {kind} {key!r:.80}. {hint}")


def find_blocks(document: Any, wanted: Callable[[Any, Mapping[Any, Any]], bool]) -> dict[str, Mapping[Any, Any]]:
    """The outermost mappings for which `wanted(key, mapping)` holds, by dotted path. The whole document's is ""."""

    def search(value: Any, keys: tuple[Any, ...]) -> Iterator[tuple[str, Mapping[Any, Any]]]:
        if isinstance(value, Mapping) and wanted(keys[-1] if keys else "", value):
            yield ".".join(map(str, keys)), value
            return
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(child, dict | list):
                yield from search(child, (*keys, key))

    return dict(search(document, ()))


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _decode(data: bytes) -> str:
    # Zero bytes tell UTF-32, and UTF-16 without a byte-order mark.
    text = data.decode(json.detect_encoding(data), errors="replace") if 0 in data[:4] else decode_text(data)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str, must_be_json: bool) -> Any:
    if not text.strip():
        raise ValueError("the file is empty")
    if must_be_json or text.lstrip().startswith("{"):
        try:
            return parse_json(text)
        except json.JSONDecodeError as error:
            if must_be_json:
                raise ValueError(syntax_error("JSON", error.msg, text, error.pos)) from None
    document = parse_yaml(text)
    if document is None:
        raise ValueError("the file holds no settings")
    return document
