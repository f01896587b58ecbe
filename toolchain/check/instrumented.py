"""A CPU build of a kernel that calls back before each access and barrier, and whenever it spins."""

import copy
import ctypes
import functools
import inspect
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..accesses import Access
from ..errors import format_stack
from ..frontend import lower
from ..host.build import load_library
from ..host.emitter import Emitter
from ..host.executable import argument_words, cache_key, host_variant
from ..host.scalars import byte_width, to_bits
from ..host.writer import Tile
from ..ir import Module, Op, SourceLine, Type, Value, reached
from ..launcher import Grid
from ..plain_waits import plain_waits
from ..specialization import Specialization
from .detector import Actor, Detector
from .native_program import Hook, NativeProgram
from .shadow import Site

_HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
# What shapes an instrumented library and its notes, besides the CPU backend.
_OWN_SOURCES = [
    Path(file).read_bytes() for file in (__file__, inspect.getfile(Site), inspect.getfile(plain_waits.__wrapped__))
]
_QUICK_LOOPS = 2**16  # Of a loop that touches no memory, between two calls.
# Prefixes of the names of ops that keep each element in its thread.
_ELEMENTWISE = ("arith.", "math.", "tt.precise_", "tt.extern_", "tt.fp_to_fp", "tt.bitcast", "tt.clampf", "tt.mulhiui")

_PREAMBLE = """
typedef int (*hook)(int site, const void *addresses, const void *values);
typedef struct { program program; hook hook; u64 clock; } watched;
#define HOOK(site, addresses, values) if (((watched *)self)->hook(site, addresses, values)) return -1
#define MASKED_OFF (1ull << 63)
"""
_ENTRY = """
i32 run(const i32 *place, hook hook, const u64 *arguments) {
  watched w = {{{place[0], place[1], place[2]}, {place[3], place[4], place[5]}}, hook};
  return kernel(&w.program, arguments);
}
"""


def _updates_in_place(function: Op) -> Iterator[Op]:
    """The loads that only feed stores through the same pointers, element for element, and those stores."""
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in function.walk():
        for operand in op.operands:
            users[operand].append(op)

    def onward(op: Op) -> list[Op]:
        return [user for result in op.results for user in users[result]] if op.name.startswith(_ELEMENTWISE) else []

    for load in (op for op in function.walk() if op.name == "tt.load"):
        ends = [op for op in reached(users[load.result], onward) if not op.name.startswith(_ELEMENTWISE)]
        if all(op.name == "tt.store" and op.operands[0] is load.operands[0] for op in ends):
            yield from (load, *ends)


class _WatchingEmitter(Emitter):
    def __init__(self, module: Module) -> None:
        self._updates = {op for function in module.functions.values() for op in _updates_in_place(function)}
        super().__init__(module)
        self.sites: list[Site] = []

    def access(self, op: Op, access: Access, array: Tile | None) -> Tile | None:
        out, address = self.out, self.tiles[access.address]
        site = Site(op.stack, address.type.size, byte_width(access.element), access.reads, access.writes)
        site = replace(site, acquires=access.acquires, releases=access.releases, order=access.order, scope=access.scope)
        site = replace(site, in_place=access.in_place, is_update=op in self._updates)
        with out.block():
            addresses = out.declare(Type("i64", address.type.shape))
            with out.loops(address.type.shape) as index:
                active = out.element(self.tiles[access.mask], index) if access.mask else "1"
                bits = f"((u64){out.element(address, index)} & ~MASKED_OFF)"
                out.line(f"{addresses.at(index)} = {bits} | ({active} ? 0 : MASKED_OFF);")
            values = "0"
            if access.value and access.kind == "store":
                stored = out.declare(Type(f"i{8 * site.element_bytes}", address.type.shape))
                # In a scalar loop, a formula of many reshapes would grow to megabytes of C.
                copied = out.copy(self.tiles[access.value])
                with out.loops(address.type.shape) as index:
                    out.line(f"{stored.at(index)} = {to_bits(copied.at(index), access.value.type.element)};")
                values = f"&{stored.storage}"
            self._call_hook(site, f"&{addresses.storage}", values)
        return super().access(op, access, array)

    def barrier(self, op: Op) -> None:
        self._call_hook(Site(op.stack, kind="barrier"))

    def spin(self, op: Op, polls: str) -> None:
        self._call_hook(Site(op.stack, kind="spin"))

    def loop(self, op: Op, count: str, touches_memory: bool) -> None:
        period = 1 if touches_memory else _QUICK_LOOPS
        with self.out.block(f"if (({count} + 1) % {period} == 0)"):
            self._call_hook(Site(op.stack, kind="loop"))

    def clock(self) -> str:
        # Real time would make runs differ, and would let a deadline turn a deadlock into a timeout.
        return "(((watched *)self)->clock += 100)"

    def settle(self, value: Value, formula: Tile) -> Tile:
        formula.unwrapped = formula.strides = None  # An offset that overflows must go astray, as it does on a GPU.
        return super().settle(value, formula)

    def _call_hook(self, site: Site, addresses: str = "0", values: str = "0") -> None:
        self.out.line(f"HOOK({len(self.sites)}, {addresses}, {values});")
        self.sites.append(site)


class InstrumentedKernel:
    threads: int | None
    resident: int

    def __init__(self, specialization: Specialization) -> None:
        def generate() -> tuple[str, dict[str, Any]]:
            emitter = _WatchingEmitter(lower(specialization))
            code = _PREAMBLE + emitter.emit() + _ENTRY
            return code, {
                "sites": [asdict(site) for site in emitter.sites],
                "assertions": emitter.assertions,
                "plain_waits": list(map(format_stack, plain_waits(specialization))),
            }

        # The hooks take far more time than the kernel's own code, and optimizing that would take longer still.
        self._library, notes = load_library(f"{_OWN_SOURCES} {cache_key(specialization)}", generate, optimize=False)
        self._sites = [
            Site(**{**site, "stack": tuple(SourceLine(*frame) for frame in site["stack"])}) for site in notes["sites"]
        ]
        self.plain_waits: Sequence[str] = notes["plain_waits"]
        self._list_words, self._formats = argument_words(specialization)
        self._assertions = notes["assertions"]

    def pack(self, args: Sequence[Any]) -> bytes:
        return struct.pack(f"={self._formats}", *self._list_words(args))

    def start(
        self, actor: Actor, place: Grid, grid: Grid, arguments: bytes, detector: Detector, clock_ns: Callable[[], int]
    ) -> NativeProgram:
        def run(hook: Hook) -> None:
            outcome = self._library.run((ctypes.c_int32 * 6)(*place, *grid), _HOOK(hook), arguments)
            if outcome > 0:
                raise AssertionError(f"device assertion failed: {self._assertions[outcome - 1]}")

        return NativeProgram(actor, self._sites, run, detector)


def instrument(specialization: Specialization, resident: int) -> InstrumentedKernel:
    kernel = copy.copy(_instrument(host_variant(specialization), repr(specialization.constants)))
    kernel.threads, kernel.resident = 32 * specialization.num_warps, resident
    return kernel


@functools.cache
def _instrument(specialization: Specialization, constants: str) -> InstrumentedKernel:
    return InstrumentedKernel(specialization)
