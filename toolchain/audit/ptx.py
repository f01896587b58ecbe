"""The instructions of a PTX kernel, with their source lines and the paths between them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..errors import ToolchainError
from ..ir import SourceLine

_INSTRUCTION = re.compile(r"(?P<guard>@!?\S+\s+)?(?P<opcode>[a-z][\w.:]*)\s*(?P<operands>.*)", re.DOTALL)


@dataclass(eq=False)
class Instruction:
    opcode: str
    location: SourceLine
    listed_at: SourceLine  # Newer LLVMs count on through the lines of inline assembly, and the SASS repeats that.
    successors: list["Instruction"] = field(default_factory=list, repr=False)

    @property
    def parts(self) -> list[str]:
        return self.opcode.split(".")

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


def parse_ptx(text: str) -> list[Instruction]:
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]*)"', text))
    if not files:
        raise ToolchainError("The audit needs source lines in the PTX: unset TRITON_DISABLE_LINE_INFO.")
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    jumps: list[tuple[bool, str | None]] = []  # Whether it can fall through, and where it can branch to.
    location = listed_at = SourceLine("", 0)
    within_assembly = False  # Past the first instruction of a piece of inline assembly.
    assembly_is_open = False
    for line in text.split("\t.section")[0].splitlines():
        line, _, comment = (part.strip() for part in line.partition("//"))
        if comment in ("begin inline asm", "end inline asm"):
            assembly_is_open, within_assembly = comment.startswith("begin"), False
        if place := re.match(r"\.loc\s+(\d+) (\d+) (\d+)", line):
            listed_at = SourceLine(files[place[1]], int(place[2]), int(place[3]))
            location = location if within_assembly else listed_at
        elif line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        else:
            # Inline assembly puts several statements, in braces, on one line.
            for match in filter(None, (_INSTRUCTION.match(part.strip("{} \t")) for part in line.split(";"))):
                kind = match["opcode"].split(".")[0]
                instructions.append(Instruction(match["opcode"], location, listed_at))
                within_assembly = assembly_is_open
                falls_through = bool(match["guard"]) or kind not in ("bra", "ret", "exit")
                jumps.append((falls_through, match["operands"].strip() if kind == "bra" else None))
    for position, (falls_through, label) in enumerate(jumps):
        targets = [position + 1] * falls_through + ([labels[label]] if label in labels else [])
        instructions[position].successors = [instructions[target] for target in targets if target < len(instructions)]
    return instructions


def reached_without_barrier(start: Instruction, wanted: Callable[[Instruction], bool]) -> Iterator[Instruction]:
    """The wanted instructions that some path from `start` reaches before it meets a block barrier."""
    seen, frontier = set(), list(start.successors)
    while frontier:
        instruction = frontier.pop()
        if instruction in seen or instruction.is_barrier:
            continue
        seen.add(instruction)
        if wanted(instruction):
            yield instruction
        frontier += instruction.successors
