"""Reads a kernel's machine code: its resources, its instructions and the paths between them."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton

from ..errors import ToolchainError
from ..ir import SourceLine

_INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(?P<guard>@!?\w+\s+)?(?P<opcode>[\w.]+)(?P<operands>[^;]*);")
# The upper half of an instruction's encoding stands alone on the next line, and holds its scheduling bits.
_UPPER_HALF = re.compile(r"\s*/\* (0x[0-9a-f]{16}) \*/\s*")
_SETS_SHIFT, _AWAITS_SHIFT = 46, 52
NO_SCOREBOARD = 7


@dataclass(frozen=True)
class Instruction:
    opcode: str
    location: SourceLine
    successors: tuple[int, ...]
    sets_scoreboard: int = NO_SCOREBOARD  # The one that tracks its result, if that takes a variable time.
    awaits_scoreboards: int = 0  # A bit for each.


@dataclass(frozen=True)
class MachineCode:
    registers: int
    stack_bytes: int
    instructions: list[Instruction]

    def count(self, *kinds: str) -> int:
        return sum(instruction.opcode.split(".")[0] in kinds for instruction in self.instructions)


def disassemble(cubin: bytes) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = _run(triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name)
        listing = _run(triton.knobs.nvidia.nvdisasm.path, "-c", "-g", "-hex", file.name)
    resources = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    labels: dict[str, int] = {}
    found: list[tuple[re.Match[str], SourceLine]] = []
    location = SourceLine("", 0)
    for line in listing.splitlines():
        if place := re.search(r'//## File "([^"]*)", line (\d+)', line):
            location = SourceLine(place[1], int(place[2]))
        elif line.endswith(":"):
            labels[line[:-1]] = len(found)
        elif match := _INSTRUCTION.search(line):
            found.append((match, location))
    upper_halves = [int(half[1], 16) for line in listing.splitlines() if (half := _UPPER_HALF.fullmatch(line))]
    instructions = []
    for position, ((match, location), bits) in enumerate(zip(found, upper_halves, strict=True)):
        kind, operands = match["opcode"].split(".")[0], match["operands"]
        label = re.search(r"`\((.*)\)", operands) if kind == "BRA" else None
        conditional = bool(match["guard"]) or "," in operands
        falls_through = conditional or kind not in ("BRA", "EXIT", "RET")
        successors = ([position + 1] if falls_through else []) + ([labels[label[1]]] if label else [])
        inside = tuple(at for at in successors if at < len(found))
        scoreboards = bits >> _SETS_SHIFT & 7, bits >> _AWAITS_SHIFT & 63
        instructions.append(Instruction(match["opcode"], location, inside, *scoreboards))
    return MachineCode(resources["REG"], resources["STACK"] + resources["LOCAL"], instructions)


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise ToolchainError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
