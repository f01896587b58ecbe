"""Audits kernels for several architectures, and prints what was found."""

import os
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import triton

from ..errors import ToolchainError
from ..frontend import lower
from ..gpu import GPUS, compile_for_gpu
from ..plain_waits import plain_waits
from ..ptx import parse_ptx
from ..specialization import Specialization
from .loops import HotLoop, hot_loops
from .rules import Evidence, Violation, payload_by_line, violations
from .sass import disassemble

ARCHITECTURES = tuple(GPUS)


@dataclass(frozen=True)
class KernelAudit:
    """One kernel on one architecture. Counts are of instructions in the code, not of executions."""

    name: str
    architecture: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    barriers: int
    access_widths: dict[int, int]  # Plain global loads and stores, by their bytes per thread.
    hot_loops: list[HotLoop]
    violations: list[Violation]
    layout_conversions: int = 0  # In Triton's GPU IR. Most go through shared memory, between two barriers.


@dataclass(frozen=True, repr=False)
class AuditReport:
    kernels: list[KernelAudit]

    @property
    def violations(self) -> list[Violation]:
        return [violation for kernel in self.kernels for violation in kernel.violations]

    @property
    def ok(self) -> bool:
        return not self.violations

    def __repr__(self) -> str:
        table = [["kernel", "arch", "regs", "spill", "shared", "bars", "accesses", "SASS per element [barriers]"]]
        problems = []
        for kernel in self.kernels:
            counts = map(str, (kernel.registers, kernel.spill_bytes, kernel.shared_bytes, kernel.barriers))
            widths = " ".join(f"{count}x{width}B" for width, count in sorted(kernel.access_widths.items())[::-1])
            loops = ", ".join(map(_describe_loop, kernel.hot_loops))
            table.append([kernel.name, f"sm_{kernel.architecture}", *counts, widths, loops])
            problems += [
                f"{kernel.name} on sm_{kernel.architecture}:\n{textwrap.indent(str(violation), '  ')}"
                for violation in kernel.violations
            ]
        sizes = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(cell.ljust(size) for cell, size in zip(row, sizes, strict=True)).rstrip() for row in table]
        verdict = f"{len(self.kernels)} kernels compiled with Triton {triton.__version__}, {len(problems)} violation(s)"
        return "\n".join([*lines, *problems, verdict])


def _describe_loop(loop: HotLoop) -> str:
    in_flight = f" {loop.bytes_in_flight / 1024:g} KiB in flight" if loop.bytes_in_flight else ""
    return f"{loop.name} {loop.instructions_per_element:.1f} [{loop.barriers}]{in_flight}"


def audit_specializations(
    named: Iterable[tuple[str, Specialization]], architectures: Sequence[int] = ARCHITECTURES
) -> AuditReport:
    if not architectures or not set(architectures) <= set(ARCHITECTURES):
        raise ValueError(f"architectures must be some of {ARCHITECTURES}, not {architectures!r}")
    jobs = [(name, specialization, each) for name, specialization in named for each in architectures]
    # Most of the time goes to LLVM and ptxas, which do not hold the GIL.
    pool = ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0))))
    try:
        return AuditReport(list(pool.map(lambda job: _audit(*job), jobs)))
    finally:
        pool.shutdown(cancel_futures=True)


def _audit(name: str, specialization: Specialization, architecture: int) -> KernelAudit:
    compiled = compile_for_gpu(specialization, architecture)
    code, ptx = disassemble(compiled.asm["cubin"]), parse_ptx(compiled.asm["ptx"]).instructions
    if not any(instruction.location.file for instruction in ptx):
        raise ToolchainError("The audit needs source lines in the PTX: unset TRITON_DISABLE_LINE_INFO.")
    evidence = Evidence(
        lower(specialization, architecture), ptx, code, 32 * specialization.num_warps, plain_waits(specialization)
    )
    return KernelAudit(
        name=name,
        architecture=architecture,
        registers=code.registers,
        spill_bytes=code.stack_bytes,
        shared_bytes=compiled.metadata.shared,
        barriers=code.count("BAR"),
        access_widths=dict(Counter(instruction.width for instruction in ptx if instruction.is_plain)),
        hot_loops=hot_loops(code.instructions, payload_by_line(evidence), evidence.threads),
        violations=violations(evidence),
        layout_conversions=compiled.asm["ttgir"].count("ttg.convert_layout"),
    )
