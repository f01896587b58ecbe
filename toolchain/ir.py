"""A small typed form of Triton's IR, parsed from MLIR's generic syntax, in which every op is printed alike."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

_STRING = r'"(?:[^"\\]|\\.)*"'
_OP = re.compile(r'(?:(?P<results>%[^=]+) = )?"(?P<name>[\w.]+)"\((?P<operands>[^)]*)\)(?:\[(?P<targets>[^]]*)\])?')
_LOCATION = re.compile(r'(#loc\d*)|"([^"]*)":(\d+):(\d+)')
_PUNCTUATION = re.compile(rf"{_STRING}|->|[][(){{}}<>,]")
_SIGNATURE = re.compile(r" : \([^()]*\) -> (?P<types>.*?) loc\((?P<location>.*)\)$")
_Node = TypeVar("_Node")


@dataclass(frozen=True)
class Type:
    """`element` is MLIR's name for a scalar type, or "ptr". A scalar has the shape ()."""

    element: str
    shape: tuple[int, ...] = ()
    pointee: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.element.startswith(("f", "bf"))


class SourceLine(NamedTuple):
    file: str
    line: int
    column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(eq=False)
class Value:
    type: Type
    producer: "Op | None" = None


@dataclass(eq=False)
class Block:
    label: str
    arguments: list[Value] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    attributes: dict[str, str]
    targets: list[str]
    results: list[Value] = field(default_factory=list)
    regions: list[list[Block]] = field(default_factory=list)
    stack: tuple[SourceLine, ...] = ()  # Innermost call first.

    @property
    def result(self) -> Value:
        return self.results[0]

    def integer(self, attribute: str) -> int:
        return int(self.attributes[attribute].split(" : ")[0])

    def integers(self, attribute: str) -> list[int]:
        return [int(item) for item in self.attributes[attribute].partition(":")[2].rstrip(">").split(",")]

    def string(self, attribute: str) -> str:
        text = self.attributes[attribute].removeprefix("@").strip('"')
        return re.sub(r"\\([0-9A-F]{2})", lambda escape: chr(int(escape[1], 16)), text)

    def walk(self) -> Iterator["Op"]:
        """This op and all that it contains, in program order."""
        yield self
        for region in self.regions:
            for block in region:
                for op in block.ops:
                    yield from op.walk()


@dataclass
class Module:
    functions: dict[str, Op]

    @property
    def entry(self) -> Op:
        return next(op for op in self.functions.values() if op.attributes.get("sym_visibility") != '"private"')

    def walk(self, op: Op) -> Iterator[Op]:
        """Like `Op.walk`, but it also enters the functions that Triton did not inline."""
        for inner in op.walk():
            yield inner
            if inner.name == "tt.call":
                yield from self.walk(self.functions[inner.string("callee")])


def reached(starts: Iterable[_Node], neighbours: Callable[[_Node], Iterable[_Node]]) -> Iterator[_Node]:
    """Depth first, the starts and all that their neighbours lead to: values, ops or instructions."""
    seen, frontier = set(), list(starts)
    while frontier:
        if (node := frontier.pop()) not in seen:
            seen.add(node)
            yield node
            frontier += neighbours(node)


def parse(text: str) -> Module:
    return Module({op.string("sym_name"): op for op in _Parser(text).module().regions[0][0].ops})


@functools.cache
def _parse_type(text: str) -> Type:
    shape: tuple[int, ...] = ()
    if tensor := re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", text):
        shape, text = tuple(int(size) for size in tensor[1].split("x")[:-1]), tensor[2]
    if pointer := re.fullmatch(r"!tt\.ptr<(\w+)(?:, .*)?>", text):
        return Type("ptr", shape, pointer[1])
    return Type(text, shape)


def _split(text: str) -> list[str]:
    """Splits at the commas outside brackets and strings, up to the first closing bracket that has no partner."""
    items, start, depth, end = [], 0, 0, len(text)
    for token in _PUNCTUATION.finditer(text):
        depth += (token[0] in "[({<") - (token[0] in "])}>")
        if depth < 0:
            end = token.start()
            break
        if token[0] == "," and depth == 0:
            items.append(text[start : token.start()])
            start = token.end()
    return [item.strip() for item in [*items, text[start:end]] if item.strip()]


class _Parser:
    def __init__(self, text: str) -> None:
        lines = [line.strip() for line in text.splitlines()]
        self._aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#"))
        self._lines = iter(line for line in lines if line and not line.startswith("#"))
        self._values: dict[str, Value] = {}
        self._stacks: dict[str, tuple[SourceLine, ...]] = {}

    def module(self) -> Op:
        return self._op(next(self._lines))

    def _op(self, line: str) -> Op:
        head = _OP.match(line)
        if head is None:
            raise ValueError(f"cannot parse this line of Triton IR: {line}")
        rest = line[head.end() :]
        properties = _split(rest[3:]) if rest.startswith(" <{") else []
        op = Op(
            name=head["name"],
            operands=[self._values[name] for name in _split(head["operands"])],
            attributes={key: value for key, _, value in (item.partition(" = ") for item in properties)},
            targets=_split(head["targets"] or ""),
        )
        while rest.endswith("{"):
            region, rest = self._region()
            op.regions.append(region)
        tail = _SIGNATURE.search(rest)
        if tail is None:
            raise ValueError(f"cannot parse this line of Triton IR: {rest}")
        op.stack = self._stack(tail["location"])
        op.results = [Value(_parse_type(text), op) for text in _split(tail["types"].removeprefix("("))]
        names = []
        for group in _split(head["results"] or ""):
            name, _, count = group.partition(":")
            names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
        self._values.update(zip(names, op.results, strict=True))
        return op

    def _region(self) -> tuple[list[Block], str]:
        """The blocks up to the closing brace, and the line that holds it."""
        blocks: list[Block] = []
        while not (line := next(self._lines)).startswith("}"):
            if line.startswith("^"):
                blocks.append(self._block_header(line))
                continue
            if not blocks:
                blocks.append(Block("^bb0"))
            blocks[-1].ops.append(self._op(line))
        return blocks, line

    def _block_header(self, line: str) -> Block:
        label = re.split(r"[(:]", line)[0]
        block = Block(label)
        for argument in _split(line[len(label) + 1 :]) if line[len(label)] == "(" else []:
            name, _, rest = argument.partition(": ")
            self._values[name] = Value(_parse_type(rest.partition(" loc(")[0]))
            block.arguments.append(self._values[name])
        return block

    def _stack(self, location: str) -> tuple[SourceLine, ...]:
        if location not in self._stacks:
            lines: list[SourceLine] = []
            for alias, file, line, column in _LOCATION.findall(location):
                lines += self._stack(self._aliases[alias]) if alias else [SourceLine(file, int(line), int(column))]
            self._stacks[location] = tuple(lines)
        return self._stacks[location]
