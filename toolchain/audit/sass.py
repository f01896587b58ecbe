"""Reads a kernel's machine code: its resources, its instructions and the paths between them."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton

from ..errors import ToolchainError
from ..ir import SourceLine

_INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(?P<guard>@!?\w+\s+)?(?P<opcode>[\w.]+)(?P<operands>[^;]*);")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    location: SourceLine
    successors: tuple[int, ...]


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
        listing = _run(triton.knobs.nvidia.nvdisasm.path, "-c", "-g", file.name)
    figures = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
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
    instructions = []
    for position, (match, location) in enumerate(found):
        kind, operands = match["opcode"].split(".")[0], match["operands"]
        label = re.search(r"`\((.*)\)", operands) if kind == "BRA" else None
        conditional = bool(match["guard"]) or "," in operands
        falls_through = conditional or kind not in ("BRA", "EXIT", "RET")
        successors = [position + 1] * falls_through + ([labels[label[1]]] if label else [])
        instructions.append(Instruction(match["opcode"], location, tuple(at for at in successors if at < len(found))))
    return MachineCode(figures["REG"], figures["STACK"] + figures["LOCAL"], instructions)


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise ToolchainError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
