"""Finds the loops of a kernel's machine code that move payload, and counts what one trip costs."""

import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..ir import SourceLine, reached
from .sass import NO_SCOREBOARD, Instruction


class Payload(NamedTuple):
    source: SourceLine
    element_bytes: int


@dataclass(frozen=True)
class HotLoop:
    """One trip through a loop that moves payload, on the path that full tiles take, without its inner loops."""

    name: str
    instructions: int
    barriers: int
    elements: float  # Per thread.
    bytes_in_flight: int = 0  # The most payload that a program has asked for and not yet waited for.

    @property
    def instructions_per_element(self) -> float:
        return self.instructions / self.elements


def hot_loops(
    instructions: Sequence[Instruction], payloads: Mapping[SourceLine, Payload], threads: int
) -> list[HotLoop]:
    """`payloads` has the listed lines that move full tiles.

    A loop is named after the functions that move its payload. Payload outside any loop counts as one trip.
    """
    order = _forward_order(instructions)
    loops = _natural_loops(instructions, order)
    exits = {at for at in order if instructions[at].opcode == "EXIT"}
    found: dict[str, HotLoop] = {}
    for body, ends in [*loops, (set(order), exits)]:
        own = body.difference(*(inner for inner, _ in loops if inner < body))
        path = _busiest_path(instructions, [at for at in order if at in body], own, ends, payloads)
        # A load and a store on one line move the same elements, so they are counted apart.
        moved: Counter[tuple[SourceLine, str]] = Counter()
        for instruction in filter(lambda each: _moves_payload(each, payloads), path):
            payload = payloads[instruction.location]
            moved[payload.source, instruction.opcode[:3]] += _width(instruction.opcode) // payload.element_bytes
        if moved:
            name = " > ".join(dict.fromkeys(_function_at(source) for source, _ in moved))
            barriers = sum(instruction.opcode.startswith("BAR") for instruction in path)
            loop = HotLoop(name, len(path), barriers, max(moved.values()), threads * _in_flight(path, payloads))
            # Unrolling leaves several loops of one name, of which the costliest is the one worth watching. It also
            # leaves a few trips outside any loop, which would be charged with the kernel's whole set-up.
            if ends is not exits or name not in found:
                alike = loop, found.get(name, loop)
                costliest = max(alike, key=lambda each: each.instructions_per_element)
                found[name] = replace(costliest, bytes_in_flight=max(each.bytes_in_flight for each in alike))
    return list(found.values())


def _in_flight(path: Sequence[Instruction], payloads: Mapping[SourceLine, Payload]) -> int:
    """Per thread. A load without a scoreboard ends with the next one that has one, since loads return in order."""
    pending: Counter[int] = Counter()
    most = 0
    for instruction in path:
        for scoreboard in range(NO_SCOREBOARD):
            if instruction.awaits_scoreboards >> scoreboard & 1:
                pending[scoreboard] = 0
        if instruction.opcode.startswith("LDG."):
            loaded = _width(instruction.opcode) if _moves_payload(instruction, payloads) else 0
            untracked = pending.pop(NO_SCOREBOARD, 0)
            pending[instruction.sets_scoreboard] += untracked + loaded
            most = max(most, pending.total())
    return most


def _forward_order(instructions: Sequence[Instruction]) -> list[int]:
    """The reachable instructions, so ordered that only a loop's closing branch leads backwards."""
    finished, seen, stack = [], {0}, [(0, iter(instructions[0].successors))]
    while stack:
        successor = next((at for at in stack[-1][1] if at not in seen), None)
        if successor is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(successor)
            stack.append((successor, iter(instructions[successor].successors)))
    return finished[::-1]


def _natural_loops(instructions: Sequence[Instruction], order: Sequence[int]) -> list[tuple[set[int], set[int]]]:
    """Each loop's instructions, and the branches that close it."""
    position = {at: index for index, at in enumerate(order)}
    predecessors, closers = defaultdict(list), defaultdict(set)
    for at in order:
        for successor in instructions[at].successors:
            predecessors[successor].append(at)
            if position[successor] <= position[at]:
                closers[successor].add(at)

    def body(head: int) -> set[int]:
        return {head, *reached(closers[head], lambda at: [] if at == head else predecessors[at])}

    return [(body(head), closers[head]) for head in sorted(closers)]


def _busiest_path(
    instructions: Sequence[Instruction],
    body: Sequence[int],
    own: set[int],
    ends: set[int],
    payloads: Mapping[SourceLine, Payload],
) -> list[Instruction]:
    """Of the paths through `body` that move the most payload, the shortest. Only `own` instructions count."""
    score = {body[0]: (0, 0)}  # Payload accesses, and minus the length.
    previous: dict[int, int] = {}
    ahead = set(body)
    for at in body:
        ahead.remove(at)
        payload, shortness = score[at]
        if at in own:
            score[at] = payload + _moves_payload(instructions[at], payloads), shortness - 1
        for successor in ahead.intersection(instructions[at].successors):
            if successor not in score or score[at] > score[successor]:
                score[successor], previous[successor] = score[at], at
    path = [max(ends, key=lambda at: score[at])]
    while path[-1] in previous:
        path.append(previous[path[-1]])
    return [instructions[at] for at in reversed(path) if at in own]


def _moves_payload(instruction: Instruction, payloads: Mapping[SourceLine, Payload]) -> bool:
    return instruction.opcode.startswith(("LDG.", "STG.")) and instruction.location in payloads


def _width(opcode: str) -> int:
    bits = re.search(r"\.[US]?(8|16|64|128|256)\b", opcode)
    return int(bits[1]) // 8 if bits else 4


def _function_at(location: SourceLine) -> str:
    for line in range(location.line, 0, -1):
        if match := re.match(r"\s*def (\w+)", linecache.getline(location.file, line)):
            return match[1]
    return str(location)
