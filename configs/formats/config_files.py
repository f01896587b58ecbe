"""Reads and writes every YAML and JSON config file. Reading is stricter than PyYAML, bounded, and runs no code."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .atomic_write import replace_file
from .text_files import FilePath, read_text

Keys = tuple[Any, ...]  # The path from the top of a document to one of its values.

MAX_BYTES = 16 << 20
MAX_DEPTH = 64
MAX_VALUES = 200_000  # With aliases expanded: ten short lines can stand for a billion values.
MAX_BLOCK_KEYS = 1000
# The values that a file spells out. Ours start with their version, and may have more: a tuning table keeps growing.
_MAX_WRITTEN, _MAX_WRITTEN_BY_US = 50_000, 2_000_000
_OURS = re.compile(r'(?:#.*+\n){0,99}+[\s{"]*+format_version"?: \d')
_MAX_BEFORE_KEY = 200_000
_MAX_DIGITS = 1000  # YAML's base-60 integers take quadratic time.
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_JSON_TOKEN = re.compile(rf"(?P<string>{_JSON_STRING})(?P<colon>\s*:)?|[\[\]{{}}]")
_JSON_VALUE = re.compile(rf'[\s,:\]}}]*+(?:{_JSON_STRING}|[\[{{]++|[^"\[{{]{{1,100}}|\Z)')  # Numbers are cheap to read.
_TAG = "tag:yaml.org,2002:"


class Anchored(dict[Any, Any]):
    """A YAML mapping with an anchor, which may be there only for others to refer to."""


def read_document(path: FilePath) -> dict[Any, Any]:
    """The mapping in a YAML or JSON file. Every failure is a ValueError or an OSError that names the file."""

    def require_a_key(start: str) -> None:
        if len(start) > _MAX_BEFORE_KEY and ":" not in start[:_MAX_BEFORE_KEY]:
            raise ValueError(f"{path}: not YAML or JSON: there is no key in its first {_MAX_BEFORE_KEY:,} characters")

    text = read_text(path, MAX_BYTES, require_a_key).replace("\r\n", "\n").replace("\r", "\n")
    with errors_in(path):
        if not isinstance(document := _parse(text, _is_json(path)), dict):
            raise ValueError(f"must hold keys and values, not {document!r:.60}")
        return document


def write_document(path: FilePath, data: Mapping[str, Any], comment: str = "") -> None:
    """Writes YAML, or JSON (without the comment) if the name ends in .json. A failure leaves the old file."""
    if _is_json(path):
        text = json.dumps(dict(data), indent=2) + "\n"
    else:
        text = "".join(f"# {line}".rstrip() + "\n" for line in comment.splitlines())
        try:
            text += yaml.dump(dict(data), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        except yaml.representer.RepresenterError as error:
            raise TypeError(f"YAML cannot hold {error.args[-1]!r}") from None
    replace_file(Path(path), text.encode())


@contextmanager
def errors_in(place: FilePath) -> Iterator[None]:
    """Prefixes errors with a file or a key. A wrong type is a fault of the data there, so it becomes a ValueError."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{place}: {error}") from None


def find_blocks(value: Any, wanted: Callable[[Any, Mapping[Any, Any]], bool], keys: Keys = ()) -> dict[Keys, Any]:
    """The outermost mappings for which `wanted(key, mapping)` holds. The whole document's key is ""."""
    if isinstance(value, dict) and wanted(keys[-1] if keys else "", value):
        if len(value) > MAX_BLOCK_KEYS:
            raise ValueError(f"{dotted(keys) or 'the top level'} is over the limit of {MAX_BLOCK_KEYS:,} keys")
        return {keys: value}
    blocks: dict[Keys, Any] = {}
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(child, dict | list):
            blocks |= find_blocks(child, wanted, (*keys, key))
    return blocks


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _is_json(path: FilePath) -> bool:
    return Path(path).suffix.lower() == ".json"


def _parse(text: str, must_be_json: bool) -> Any:
    if not text.strip():
        raise ValueError("the file is empty")
    max_written = _MAX_WRITTEN_BY_US if _OURS.match(text) else _MAX_WRITTEN
    if must_be_json or text.lstrip().startswith("{"):
        try:
            return _parse_json(text, max_written)
        except json.JSONDecodeError as error:
            if must_be_json:
                raise ValueError(_syntax_error("JSON", error.msg, text, error.pos)) from None
    document = _parse_yaml(text, max_written)
    if document is None:
        raise ValueError("the file holds no settings")
    return document


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    anchored: frozenset[int] = frozenset()  # Where such mappings start in the text.

    def construct_map(self, node: yaml.MappingNode) -> Iterator[dict[Any, Any]]:
        mapping = Anchored() if node.start_mark.index in self.anchored else {}
        yield mapping
        mapping.update(self.construct_mapping(node))

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag == _TAG + "int" and len(node.value) > _MAX_DIGITS:
            raise ValueError(f"line {_line(node)}: a number is longer than the limit of {_MAX_DIGITS} digits")
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError):  # What PyYAML's scalar constructors raise.
            kind = node.tag.removeprefix(_TAG)
            raise ValueError(f"line {_line(node)}: {node.value!r:.60} is not a valid {kind}") from None


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.add_constructor(_TAG + "map", _Loader.construct_map)
_Dumper.add_representer(Anchored, _Dumper.represent_dict)
for _class in (_Loader, _Dumper):  # PyYAML takes 1e-5 for text, and no one who writes it means that.
    _class.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789"))


def _parse_json(text: str, max_written: int) -> Any:
    if extra := next(itertools.islice(_JSON_VALUE.finditer(text), max_written + 1, None), None):
        raise _too_many(_line_at(text, extra.start()), max_written)
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None

    open_blocks: list[dict[str, int]] = []
    for token in _JSON_TOKEN.finditer(text):
        if token["colon"]:
            key = json.loads(token["string"])
            if key in open_blocks[-1]:
                raise _duplicate(key, _line_at(text, open_blocks[-1][key]), _line_at(text, token.start()))
            open_blocks[-1][key] = token.start()
        elif token[0] in "[{":
            open_blocks.append({})
            if len(open_blocks) > MAX_DEPTH:
                raise ValueError(f"line {_line_at(text, token.start())}: {_TOO_DEEP}")
        elif token[0] in "]}":
            open_blocks.pop()
    return value


def _parse_yaml(text: str, max_written: int) -> Any:
    try:
        anchored = _survey(text, max_written)
        loader = _Loader(text)
        loader.anchored = anchored
        root = loader.get_single_node()
        if root is None:
            return None
        _require_unique_keys(root, loader)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        if "nesting depth" in problem:  # libyaml looks ahead, and can meet a limit of its own first.
            raise ValueError(_TOO_DEEP) from None
        message = _syntax_error("YAML", problem, text, error.problem_mark.index if error.problem_mark else 0)
        if blank := re.search(r"^ *[\t\xa0]|:\xa0", text, re.MULTILINE):
            message += f". Line {_line_at(text, blank.start())} has a tab or a no-break space: YAML needs plain spaces"
        raise ValueError(message) from None
    except yaml.YAMLError as error:
        raise ValueError(f"not a text file ({str(error).splitlines()[0]})") from None


def _syntax_error(language: str, problem: str, text: str, position: int) -> str:
    found = text[position : position + 30].partition("\n")[0]
    return f"line {_line_at(text, position)}: not valid {language} ({problem})" + (f" at {found!r}" if found else "")


@dataclass
class _Extent:
    anchor: str | None
    values: int = 1
    depth: int = 0


def _survey(text: str, max_written: int) -> frozenset[int]:
    """Applies the limits to the stream of events, before anything is built. Returns where anchored mappings start."""
    open_blocks = [_Extent(None)]
    anchors: dict[str | None, _Extent] = {}
    anchored, total, written = set(), 0, 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_blocks.append(_Extent(event.anchor))
            if event.anchor and event.start_mark:
                anchored.add(event.start_mark.index)
            total += 1
            extent = _Extent(None, values=0)
        elif isinstance(event, yaml.CollectionEndEvent):
            extent = open_blocks.pop()
            extent.depth += 1
        elif isinstance(event, yaml.ScalarEvent):
            extent = _Extent(event.anchor)
            total += 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError(f"line {_line(event)}: the alias *{event.anchor} has no complete anchor before it")
            extent = anchors[event.anchor]
            total += extent.values
        else:
            continue
        written += isinstance(event, yaml.NodeEvent)
        if extent.anchor:
            anchors[extent.anchor] = extent
        open_blocks[-1].values += extent.values
        open_blocks[-1].depth = max(open_blocks[-1].depth, extent.depth)
        if len(open_blocks) - 1 + extent.depth > MAX_DEPTH:
            raise ValueError(f"line {_line(event)}: {_TOO_DEEP}")
        if total > MAX_VALUES:
            raise ValueError(f"line {_line(event)}: over the limit of {MAX_VALUES:,} values, aliases expanded")
        if written > max_written:
            raise _too_many(_line(event), max_written)
    return frozenset(anchored)


def _require_unique_keys(node: yaml.Node, loader: _Loader) -> None:
    """Runs before merge keys are applied, since a mapping may override what it merges."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _require_unique_keys(item, loader)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[Any, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise ValueError(f"line {_line(key_node)}: a key must be a name, not a list or a mapping")
            if key_node.tag != _TAG + "merge":
                key = loader.construct_object(key_node, deep=True)
                if key in lines:
                    raise _duplicate(key_node.value, lines[key], _line(key_node))
                lines[key] = _line(key_node)
            _require_unique_keys(value_node, loader)


def _line(item: Any) -> int:
    return item.start_mark.line + 1


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _too_many(line: int, limit: int) -> ValueError:
    return ValueError(f"line {line}: over the limit of {limit:,} keys and values")


def _duplicate(key: str, first_line: int, line: int) -> ValueError:
    return ValueError(f"line {line}: duplicate key {key!r}, first given on line {first_line}")
