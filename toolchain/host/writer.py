"""Writes C: variables, arrays, loop nests, and tiles, which are tensors that may exist only as a formula."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ..ir import Type
from .build import lane_count
from .lanes import Lanes
from .scalars import byte_width, c_type

Index = tuple[str, ...]
VectorFormula = Callable[[Lanes, str], str]  # The string says how to extend narrow elements.
_MOST_PREFETCHED = 8  # Bytes of a stream for each element of a loop.
SHORT_AXIS = 4  # Too short to vectorize along. It is unrolled, so that the axes around it can be.


class Stream(NamedTuple):
    """Memory that a kernel is likely to go on to."""

    start: str
    size: int
    is_written: bool

    def prefetch(self, part: str, parts: int) -> str:
        share = self.size // parts
        return f"prefetch({self.start} + ({part}) * {share}, {share}, {int(self.is_written)});"


@dataclass(eq=False)
class Tile:
    """A value of the kernel, as a function from an index to C. A scalar is a tile with no axes."""

    type: Type
    at: Callable[[Index], str]
    storage: str | None = None  # The variable or row-major array that holds it, if any does.
    # The same integer in 64-bit arithmetic that cannot wrap. Only then can the compiler see a contiguous access.
    unwrapped: Callable[[Index], str] | None = None
    reads: frozenset[str] = frozenset()  # Storage that `at` reads.
    reads_elsewhere: frozenset[str] = frozenset()  # The part of it read at another index than the one asked for.
    lanes: VectorFormula | None = None  # The same formula for a vector of elements, if there is one.
    is_view: bool = False  # Whether `lanes` only picks another tile's elements.
    is_reshaped: bool = False  # Whether `at` must take a position apart, so that scalar loops want a copy first.
    strides: tuple[int | None, ...] | None = None  # How an offset or address grows along each axis, where known.


def flat_index(index: Sequence[str], shape: Sequence[int]) -> str:
    terms, stride = [], 1
    for position, size in zip(reversed(index), reversed(shape), strict=True):
        if size > 1:
            terms.append(position if stride == 1 else f"({position}) * {stride}")
        stride *= size
    return " + ".join(reversed(terms)) or "0"


def stored_tile(type_: Type, storage: str) -> Tile:
    def at(index: Index) -> str:
        return f"{storage}[{flat_index(index, type_.shape)}]" if type_.shape else storage

    return Tile(type_, at, storage, reads=frozenset([storage]))


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.lane_count = lane_count()
        self.variables: list[str] = []  # Declarations for the whole function.
        self.frame_bytes = 0
        self.streams: list[Stream] = []  # Still to be prefetched.
        self._numbers = itertools.count()
        self._computed: list[dict[tuple[object, object], str]] = [{}]

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._computed) + text)

    def label(self, name: str) -> None:
        """A jump here may have skipped any of the lines above, so nothing that they computed is reused."""
        self.line(f"{name}:;")
        self._computed[-1].clear()

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._computed.append({})
        yield
        self._computed.pop()
        self.line("}")

    @contextmanager
    def loops(self, shape: Sequence[int], independent: bool = False, unrolled: bool = True) -> Iterator[Index]:
        """A loop nest. `independent` promises that no iteration reads what another writes."""
        with ExitStack() as nest:
            index = []
            for axis, size in enumerate(shape):
                index.append(self.name("k") if size > 1 else "0")
                if size > 1:
                    # Only the innermost few, or a nest of many short axes would take the compiler minutes.
                    if not unrolled:
                        self.line("ROLLED")
                    elif size <= SHORT_AXIS and math.prod(shape[axis:]) <= 2 * SHORT_AXIS:
                        self.line("UNROLLED")
                    elif independent:
                        self.line("INDEPENDENT")
                    nest.enter_context(self.block(f"for (i64 {index[-1]} = 0; {index[-1]} < {size}; {index[-1]}++)"))
            if all(size == 1 for size in shape):
                nest.enter_context(self.block())
            yield tuple(index)

    def take_streams(self, size: int) -> list[Stream]:
        """For a loop over so many elements to prefetch. A short one has too little arithmetic to hide the misses."""
        taken = [stream for stream in self.streams if stream.size <= _MOST_PREFETCHED * size]
        self.streams = [stream for stream in self.streams if stream not in taken]
        return taken

    def constant(self, type_name: str, code: str) -> str:
        name = self.name("v")
        self.line(f"const {type_name} {name} = {code};")
        return name

    def function_variable(self, type_name: str) -> str:
        name = self.name("s")
        self.variables.append(f"  {type_name} {name} = 0;")
        return name

    def scalar(self, type_: Type, code: str) -> Tile:
        return stored_tile(type_, self.constant(c_type(type_.element), code))

    def declare(self, type_: Type) -> Tile:
        """New storage, not initialized."""
        name = self.name("a")
        extent = f"[{type_.size}] __attribute__((aligned(64)))" if type_.shape else ""
        self.line(f"{c_type(type_.element)} {name}{extent};")
        self.frame_bytes += type_.size * byte_width(type_.element) + 64
        return stored_tile(type_, name)

    def once(self, formula: Callable[[Index], str], index: Index, type_name: str) -> str:
        """Evaluates a formula into a variable, unless this block already has."""
        known = self._computed[-1]
        if (formula, index) not in known:
            known[formula, index] = self.constant(type_name, formula(index))
        return known[formula, index]

    def element(self, tile: Tile, index: Index) -> str:
        if not tile.type.shape:
            return tile.at(())
        return self.once(tile.at, index, c_type(tile.type.element))

    def assign(self, target: Tile, source: Tile) -> None:
        if target.storage != source.storage:
            with self.loops(target.type.shape) as index:
                self.line(f"{target.at(index)} = {self.element(source, index)};")

    def copy(self, tile: Tile) -> Tile:
        target = self.declare(tile.type)
        self.assign(target, tile)
        return target

    def assign_together(self, targets: Sequence[Tile], sources: Sequence[Tile]) -> None:
        """Assigns as if every source were read before any target is written."""
        written = {target.storage for target in targets}
        safe = []
        for target, source in zip(targets, sources, strict=True):
            clashes = (source.reads - {target.storage} | source.reads_elsewhere) & written
            safe.append(self.copy(source) if clashes else source)
        for target, source in zip(targets, safe, strict=True):
            self.assign(target, source)
