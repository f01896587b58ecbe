"""The instructions of a PTX kernel, with their source lines and the paths between them."""

import functools
import itertools
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .ir import SourceLine, reached

_INSTRUCTION = re.compile(r"(?:@\s*(?P<guard>!?\s*[$%\w.]+)\s+)?(?P<opcode>[a-z][\w.:]*)\s*(?P<operands>.*)", re.DOTALL)
_BRACE_OR_LABEL = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$%\w]+)\s*:(?!:))")
_DECLARATION = re.compile(r"\.reg\s*(?:\.v(?P<length>\d)\s*)?\.(?P<type>\w+)\s+(?P<names>.*)", re.DOTALL)
# These do nothing where they stand, and an instruction that uses a name of theirs is not understood.
_DIRECTIVE = re.compile(r"\.(pragma|local|shared|param|const|global|callprototype|calltargets)\b")
_STRING_OR_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|(?P<block>/\*.*?\*/)', re.DOTALL)
_LOCATION = re.compile(r"\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,]+")
_WORD = re.compile(r"\d+\.\d*[eE][-+]\d+|[$%\w.]+")
# Their first operand is neither a result nor an address.
_NO_RESULT = {"bra", "brx", "call", "bar", "barrier", "nanosleep", "pmevent", "cp", "setmaxnreg"}
_NOWHERE = SourceLine("", 0)


class Register(NamedTuple):
    name: str  # Unique in its function, although inline assembly may declare the same name many times.
    type: str


class Parameter(NamedTuple):
    number: int


# A list has the names of a vector's elements or of a jump table's labels, and an integer is a label's position.
Meaning = Register | Parameter | list[str] | int
Scope = ChainMap[str, Meaning]  # What the names in a pair of braces stand for.


@dataclass(eq=False)
class Instruction:
    opcode: str
    stack: tuple[SourceLine, ...]  # Innermost first.
    listed_at: SourceLine  # Newer LLVMs count on through the lines of inline assembly, and the SASS repeats that.
    guard: str | None
    operand_text: str
    scope: Scope = field(repr=False)
    successors: list["Instruction"] = field(default_factory=list, repr=False)

    @property
    def location(self) -> SourceLine:
        return self.stack[0]

    @property
    def operands(self) -> list[str]:
        return _OPERAND.findall("".join(self.operand_text.split()))

    @property
    def targets(self) -> list[int]:
        """The position that a branch goes to, or those in its jump table. Empty if a label is unknown."""
        found = self.scope.get(self.operands[-1]) if self.is_branch and self.operands else None
        labels = [self.scope.get(name) for name in found] if isinstance(found, list) else [found]
        positions = [each for each in labels if isinstance(each, int)]
        return positions if positions == labels else []

    @property
    def parts(self) -> list[str]:
        return self.opcode.split(".")

    @property
    def is_branch(self) -> bool:
        return self.parts[0] in ("bra", "brx")

    @functools.cached_property
    def written(self) -> list[str]:
        """The names of the registers that it sets."""
        is_source = self.parts[0] in _NO_RESULT or self.operand_text.startswith("[")
        return [] if is_source else self._names(self.operands[:1])

    @functools.cached_property
    def read(self) -> list[str]:
        """The names of its other registers and constants, in order, without the guard."""
        # wgmma adds to the registers that it sets.
        return self._names(self.operands[1:] if self.written and self.parts[0] != "wgmma" else self.operands)

    def _names(self, texts: Iterable[str]) -> list[str]:
        names = []
        for word in _WORD.findall(" ".join(texts)):
            named = self.scope.get(word)
            if isinstance(named, list):
                names += self._names(named)
            else:
                names.append(named.name if isinstance(named, Register) else word)
        return names

    def followers(self, stops: "Callable[[Instruction], bool]" = lambda each: False) -> Iterator["Instruction"]:
        """The instructions that some path from here reaches before one that stops it."""
        found = reached(self.successors, lambda each: [] if stops(each) else each.successors)
        return itertools.filterfalse(stops, found)

    @property
    def is_barrier(self) -> bool:
        return self.parts[0] in ("bar", "barrier") and "sync" in self.parts and "warp" not in self.parts

    @property
    def is_global(self) -> bool:
        return self.parts[0] in ("ld", "st", "atom", "red", "cp") and "global" in self.parts

    @property
    def is_update(self) -> bool:
        return self.is_global and self.parts[0] in ("atom", "red")

    @property
    def is_plain(self) -> bool:
        ordered = {"acquire", "release", "relaxed", "volatile"}.intersection(self.parts)
        return self.is_global and not self.is_update and not ordered

    def has_order(self, order: str) -> bool:
        return self.is_global and (order in self.parts or "acq_rel" in self.parts)

    @property
    def width(self) -> int:
        """Bytes per thread. Asynchronous copies, whose size is an operand, are given as 16 if they bypass L1."""
        if self.parts[0] == "cp":
            return 16 if "cg" in self.parts else 4
        vector, bits = re.search(r"\.v(\d)\.", self.opcode), re.search(r"(\d+)(x2)?$", self.opcode)
        assert bits
        return int(vector[1] if vector else 1) * int(bits[1]) * (2 if bits[2] else 1) // 8


class Ptx(NamedTuple):
    instructions: list[Instruction]
    entry: int  # Where the kernel starts, after any functions that were not inlined.
    parameters: dict[str, str]  # Their types, in order.


def parse_ptx(text: str) -> Ptx:
    text = _STRING_OR_COMMENT.sub(lambda found: " " if found["block"] else found[0], text)
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]*)"', text))
    functions, kernel = re.split(r"^(?:\.visible )?\.entry ", text.split("\t.section")[0], flags=re.MULTILINE)
    header, brace, body = kernel.partition("{")
    declared = re.findall(r"\.param (?:\.align \d+ )?\.(\w+) [^,)]*?([\w\[\]]+)\s*[,)]", header)
    parameters = {name: kind for kind, name in declared}
    reader = _Reader(files, parameters)
    reader.read(functions)
    entry = len(reader.instructions)
    reader.read(brace + body)
    instructions = reader.instructions
    for position, each in enumerate(instructions):
        falls_through = each.guard or each.parts[0] not in ("bra", "brx", "ret", "exit")
        targets = [position + 1 if falls_through else None, *each.targets]
        each.successors = [instructions[at] for at in targets if at is not None and at < len(instructions)]
    return Ptx(instructions, entry, parameters)


class _Reader:
    def __init__(self, files: dict[str, str], parameters: Iterable[str]) -> None:
        self.instructions: list[Instruction] = []
        self._files = files
        self._paths = {Path(path).name: path for path in files.values()}
        self._stacks: dict[str, tuple[SourceLine, ...]] = {}
        self._stack: tuple[SourceLine, ...] = (_NOWHERE,)
        self._listed_at = _NOWHERE
        self._scope: Scope = ChainMap({name: Parameter(number) for number, name in enumerate(parameters)})
        self._last_label = ""
        self._assembly_start: int | None = None  # The position of the open piece of inline assembly.

    def read(self, text: str) -> None:
        unfinished = ""
        for line in text.splitlines():
            code, _, comment = (part.strip() for part in line.partition("//"))
            if comment in ("begin inline asm", "end inline asm"):
                self._assembly_start = len(self.instructions) if comment.startswith("begin") else None
            if location := _LOCATION.match(code):
                self._locate(location[1], location[2], comment)
            elif len(self._scope.maps) > 1 or code.startswith("{"):  # Outside a function are only declarations.
                # Inline assembly puts several statements on one line, or one on several.
                *statements, unfinished = f"{unfinished} {code}".split(";")
                for statement in statements:
                    self._statement(self._after_braces_and_labels(statement))
                unfinished = self._after_braces_and_labels(unfinished)

    def _locate(self, place: str, inlined_at: str | None, comment: str) -> None:
        file, line, column = place.split()
        self._listed_at = SourceLine(self._files[file], int(line), int(column))
        # Older LLVMs give the callers only in the comment, and without their folders.
        callers = [
            SourceLine(self._paths.get(name, name), int(number))
            for name, number in re.findall(r"@\[ (.+?):(\d+)", comment)
        ]
        self._stacks[place] = (self._listed_at, *self._stacks.get(inlined_at or "", callers))
        if self._assembly_start in (None, len(self.instructions)):
            self._stack = self._stacks[place]

    def _after_braces_and_labels(self, text: str) -> str:
        while found := _BRACE_OR_LABEL.match(text):
            if found["label"]:
                self._last_label = found["label"]
                self._scope[self._last_label] = len(self.instructions)
            elif found["brace"] == "{":
                self._scope = self._scope.new_child()
            elif len(self._scope.maps) > 1:
                self._scope = self._scope.parents
            text = text[found.end() :]
        return text.strip()

    def _statement(self, text: str) -> None:
        if found := _INSTRUCTION.match(text):
            opcode, guard, operands = found.group("opcode", "guard", "operands")
            guard = guard and "".join(guard.split())
            self.instructions.append(Instruction(opcode, self._stack, self._listed_at, guard, operands, self._scope))
        elif found := _DECLARATION.match(text):
            for stem, count in re.findall(r"([$%\w]+)\s*(?:<(\d+)>)?", found["names"]):
                for name in [f"{stem}{index}" for index in range(int(count))] if count else [stem]:
                    self._declare(name, found["type"], int(found["length"] or 0))
        elif text.startswith(".branchtargets"):
            self._scope[self._last_label] = re.findall(r"[$%\w]+", text)[1:]
        elif text and not _DIRECTIVE.match(text):
            # It stays as an instruction that nobody knows, so that executing it is an error.
            self.instructions.append(Instruction(text, self._stack, self._listed_at, None, "", self._scope))

    def _declare(self, name: str, kind: str, length: int) -> None:
        elements = [f"{name}.{axis}" for axis in "xyzw"[:length]]
        self._scope[name] = elements or Register(f"{name}#{id(self._scope.maps[0])}", kind)
        for element in elements:
            self._declare(element, kind, 0)
