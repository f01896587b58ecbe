"""What a compiled kernel must satisfy. The IR says what an access is for, and the PTX what became of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..accesses import Access, access_of
from ..errors import format_stack
from ..host.scalars import byte_width, constant_integer
from ..ir import Module, Op, SourceLine, Value, reached
from ..ptx import Instruction
from .loops import Payload
from .sass import MachineCode

_WIDE = 16
_SAME_ADDRESS_SPACE = ("tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.bitcast")


@dataclass(frozen=True)
class Violation:
    rule: str
    message: str

    def __str__(self) -> str:
        return f"{self.rule}: {self.message}"


@dataclass(frozen=True)
class Evidence:
    module: Module
    ptx: list[Instruction]
    code: MachineCode
    threads: int
    plain_waits: list[tuple[SourceLine, ...]]

    def accesses(self, within: Op | None = None) -> Iterator[tuple[Op, Access]]:
        ops = self.module.walk(within or self.module.entry)
        return ((op, access) for op in ops if (access := access_of(op)))

    def in_while_loops(self) -> Iterator[tuple[Op, Access]]:
        loops = (op for op in self.module.walk(self.module.entry) if op.name == "scf.while")
        return (pair for loop in loops for pair in self.accesses(loop))

    def instructions_of(self, op: Op) -> list[Instruction]:
        return [instruction for instruction in self.ptx if (instruction.location,) == op.stack[:1]]

    def payload(self) -> list[tuple[Op, Access]]:
        """The accesses that give each thread several elements, other than tails and masked control words.

        Scales never do. If nothing does, the widest tiles count, so that a kernel cannot pass by being too small.
        """
        tails = set(self._tails())
        plain = [
            (op, access)
            for op, access in self.accesses()
            if not (access.is_atomic or access.in_place)
            and op not in tails
            and not (access.mask and access.element == "i64")
        ]
        largest = max((access.address.type.size for _, access in plain), default=0)
        smallest = max(2, min(largest, self.threads + 1))
        return [(op, access) for op, access in plain if access.address.type.size >= smallest]

    def _tails(self) -> Iterator[Op]:
        """Masked accesses in an arm of an `if`.

        The other arm must need no mask, or the same must be done outside, or they must stay inside one vector.
        """
        everywhere = list(self.accesses())
        for branch in (op for op in self.module.walk(self.module.entry) if op.name == "scf.if"):
            arms = [[(op, a) for block in arm for op in block.ops if (a := access_of(op))] for arm in branch.regions]
            inside = set(self.module.walk(branch))
            outside = {(access.kind, access.address) for op, access in everywhere if op not in inside}
            for arm, other in (arms, arms[::-1]):
                unmasked = {(access.kind, access.address.type) for _, access in other if not access.mask}
                for op, access in arm:
                    kind, address = access.kind, access.address
                    has_main_path = (kind, address.type) in unmasked or (kind, address) in outside
                    if access.mask and (has_main_path or _is_one_vector(access)):
                        yield op


def _spills(evidence: Evidence) -> Iterator[str]:
    if accesses := evidence.code.count("STL", "LDL"):
        yield f"{evidence.code.stack_bytes} bytes of each thread are in local memory, with {accesses} accesses"


def _width(evidence: Evidence) -> Iterator[str]:
    payload = dict(evidence.payload())
    sharing_a_line: dict[tuple[SourceLine, ...], list[Op]] = defaultdict(list)
    for op, _ in evidence.accesses():
        sharing_a_line[op.stack[:1]].append(op)
    stored = max((byte_width(access.element) for access in payload.values() if access.writes), default=1)
    # A short message's tile may give each thread just 8 codes, which it can only pass on as they are.
    is_short = any(each.element == "i8" and each.address.type.size == 8 * evidence.threads for each in payload.values())
    for op, access in payload.items():
        # Codes that widen into one full store are better loaded by the thread that stores them.
        wanted = _WIDE // stored if access.element == "i8" and not access.writes else _WIDE
        wanted = min(wanted, 8) if is_short and access.element == "i8" else wanted
        widths = [each.width for each in evidence.instructions_of(op) if each.is_plain]
        # A helper may also be called for something small, and its instructions cannot be told apart.
        judge = min if all(other in payload for other in sharing_a_line[op.stack[:1]]) else max
        if not widths:
            yield f"this access cannot be found in the PTX, so its width is unknown\n{format_stack(op.stack)}"
        elif judge(widths) < wanted:
            yield f"the payload moves {judge(widths)} byte(s) at a time, not {wanted}\n{format_stack(op.stack)}"


def _fp16_detour(evidence: Evidence) -> Iterator[str]:
    for instruction in evidence.ptx:
        if instruction.opcode.startswith("cvt.rz.f16"):
            yield f"{instruction.opcode} truncates to fp16\n{format_stack([instruction.location])}"


def _signal_order(evidence: Evidence) -> Iterator[str]:
    for op, access in evidence.accesses():
        if access.is_atomic and access.writes and not access.is_tagged and _may_reach_a_peer(evidence.module, access):
            if not access.releases or access.scope != "sys":
                yield _misordered(op, access, "signal", "release")


def _wait_order(evidence: Evidence) -> Iterator[str]:
    for stack in evidence.plain_waits:
        yield f"a wait is a plain load, not acquire at sys\n{format_stack(stack)}"
    for op, access in evidence.in_while_loops():
        if access.is_atomic and not access.is_tagged and access.kind in ("load", "compare_exchange"):
            if not access.acquires or access.scope != "sys":
                yield _misordered(op, access, "wait", "acquire")


def _tagged_words(evidence: Evidence) -> Iterator[str]:
    polled = dict(evidence.in_while_loops())
    for op, access in evidence.accesses():
        is_reload = len(op.operands) > 1  # It takes the word that a poll returned.
        if access.is_tagged and access.reads and op not in polled and not is_reload:
            yield f"a tagged word is read once, and not polled until it arrives\n{format_stack(op.stack)}"


def _signal_barrier(evidence: Evidence) -> Iterator[str]:
    predecessors = defaultdict(list)
    for instruction in evidence.ptx:
        for successor in instruction.successors:
            predecessors[successor].append(instruction)
    # Backwards, because releases are few.
    for release in filter(lambda each: each.has_order("release"), evidence.ptx):
        earlier = reached(predecessors[release], lambda each: [] if each.is_barrier else predecessors[each])
        for access in filter(lambda each: each.is_plain, earlier):
            yield f"no barrier between an access and the release\n{_lines(access, release)}"


def _wait_barrier(evidence: Evidence) -> Iterator[str]:
    for acquire in filter(lambda each: each.has_order("acquire"), evidence.ptx):
        for access in filter(lambda each: each.is_plain, acquire.followers(lambda each: each.is_barrier)):
            yield f"no barrier between the acquire and an access\n{_lines(acquire, access)}"


def _peer_update(evidence: Evidence) -> Iterator[str]:
    for op, access in evidence.accesses():
        if access.is_atomic and _may_reach_a_peer(evidence.module, access):
            for instruction in filter(lambda each: each.is_update, evidence.instructions_of(op)):
                yield f"{instruction.opcode} may go to a peer, and PCIe may not carry it\n{format_stack(op.stack)}"


RULES: dict[str, Callable[[Evidence], Iterator[str]]] = {
    "spills": _spills,
    "width": _width,
    "fp16_detour": _fp16_detour,
    "signal_order": _signal_order,
    "tagged_words": _tagged_words,
    "signal_barrier": _signal_barrier,
    "wait_order": _wait_order,
    "wait_barrier": _wait_barrier,
    "peer_update": _peer_update,
}


def violations(evidence: Evidence) -> list[Violation]:
    return list(dict.fromkeys(Violation(name, message) for name, rule in RULES.items() for message in rule(evidence)))


def payload_by_line(evidence: Evidence) -> dict[SourceLine, Payload]:
    """Keyed as the SASS lists its instructions."""
    return {
        instruction.listed_at._replace(column=0): Payload(op.stack[0], byte_width(access.element))
        for op, access in evidence.payload()
        for instruction in evidence.instructions_of(op)
        if instruction.is_plain
    }


def _may_reach_a_peer(module: Module, access: Access) -> bool:
    """An address is known to be local only if it comes straight from an argument, and the scope does not deny it."""
    address: Value = access.address
    while address.producer and address.producer.name in (*_SAME_ADDRESS_SPACE, "tt.ptr_to_int"):
        address = address.producer.operands[0]
    return access.scope == "sys" or address not in module.entry.regions[0][0].arguments


def _misordered(op: Op, access: Access, role: str, wanted: str) -> str:
    return f"a {role} is {access.order} at {access.scope} scope, not {wanted} at sys\n{format_stack(op.stack)}"


def _lines(*instructions: Instruction) -> str:
    return "\n".join(format_stack([instruction.location]) for instruction in instructions)


def _is_one_vector(access: Access) -> bool:
    """Whether its addresses differ within a tile only by a remainder of at most a vector's length."""

    def is_narrow(value: Value) -> bool:
        op = value.producer
        if value.type.size == 1 or value.type.shape[1:] == (1, 1):  # A scalar, or one for each tile of a batch.
            return True
        if op and op.name == "arith.remsi":
            return 0 < (constant_integer(op.operands[1]) or 0) * byte_width(access.element) <= _WIDE
        return op is not None and op.name in (*_SAME_ADDRESS_SPACE, "arith.addi") and all(map(is_narrow, op.operands))

    return is_narrow(access.address)
