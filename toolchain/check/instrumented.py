"""A CPU build of a kernel that calls back before each access and barrier, and whenever it spins."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..accesses import Access
from ..errors import format_stack
from ..frontend import lower, plain_waits
from ..host.build import load_library
from ..host.emitter import Emitter
from ..host.executable import argument_packer, cache_key, host_variant
from ..host.scalars import byte_width
from ..host.writer import Tile
from ..ir import Module, Op, SourceLine, Type, Value
from ..specialization import Specialization

# Gets a site's number and its elements' addresses, with the top bit set where masked off.
# A nonzero answer ends the program.
Hook = Callable[[int, int], int]
_HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p)

_PREAMBLE = """
typedef struct { program program; int (*hook)(int, const u64 *); u64 clock; } watched;
#define HOOK(site, addresses) if (((watched *)self)->hook(site, addresses)) return -1
#define MASKED_OFF (1ull << 63)
"""
_ENTRY = """
i32 run(const i32 *place, int (*hook)(int, const u64 *), const u64 *arguments) {
  watched w = {{{place[0], place[1], place[2]}, {place[3], place[4], place[5]}}, hook};
  return kernel(&w.program, arguments);
}
"""


@dataclass(frozen=True)
class Site:
    """A place in a kernel that calls the hook."""

    kind: str  # "barrier", "spin", or the kind of an access.
    stack: tuple[SourceLine, ...]
    elements: int = 0
    element_bytes: int = 0
    reads: bool = False
    writes: bool = False
    acquires: bool = False
    releases: bool = False
    order: str | None = None
    scope: str | None = None
    in_place: bool = False


class _WatchingEmitter(Emitter):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.sites: list[Site] = []

    def access(self, op: Op, access: Access, result: Tile | None) -> None:
        out, address = self.out, self.tiles[access.address]
        site = Site(access.kind, op.stack, address.type.size, byte_width(access.element), access.reads, access.writes)
        site = replace(site, acquires=access.acquires, releases=access.releases, order=access.order, scope=access.scope)
        site = replace(site, in_place=access.in_place)
        with out.block():
            addresses = out.declare(Type("i64", address.type.shape))
            with out.loops(address.type.shape) as index:
                active = out.element(self.tiles[access.mask], index) if access.mask else "1"
                bits = f"((u64){out.element(address, index)} & ~MASKED_OFF)"
                out.line(f"{addresses.at(index)} = {bits} | ({active} ? 0 : MASKED_OFF);")
            self._call_hook(site, f"(const u64 *)&{addresses.storage}")
        super().access(op, access, result)

    def barrier(self, op: Op) -> None:
        self._call_hook(Site("barrier", op.stack))

    def spin(self, op: Op, polls: str) -> None:
        self._call_hook(Site("spin", op.stack))

    def clock(self) -> str:
        # Real time would make runs differ, and would let a deadline turn a deadlock into a timeout.
        return "(((watched *)self)->clock += 100)"

    def settle(self, value: Value, formula: Tile) -> Tile:
        formula.unwrapped = formula.strides = None  # An offset that overflows must go astray, as it does on a GPU.
        return super().settle(value, formula)

    def _call_hook(self, site: Site, addresses: str = "0") -> None:
        self.out.line(f"HOOK({len(self.sites)}, {addresses});")
        self.sites.append(site)


class InstrumentedKernel:
    def __init__(self, specialization: Specialization) -> None:
        def generate() -> tuple[str, dict[str, Any]]:
            emitter = _WatchingEmitter(lower(specialization))
            code = _PREAMBLE + emitter.emit() + _ENTRY
            return code, {
                "sites": [asdict(site) for site in emitter.sites],
                "assertions": emitter.assertions,
                "plain_waits": list(map(format_stack, plain_waits(specialization))),
            }

        self._library, notes = load_library(f"instrumented {cache_key(specialization)}", generate)
        self.sites = [
            Site(**{**site, "stack": tuple(SourceLine(*frame) for frame in site["stack"])}) for site in notes["sites"]
        ]
        self.plain_waits: list[str] = notes["plain_waits"]
        self.pack = argument_packer(specialization)
        self._assertions = notes["assertions"]

    def run(self, program: tuple[int, ...], grid: tuple[int, ...], arguments: bytes, hook: Hook) -> None:
        outcome = self._library.run((ctypes.c_int32 * 6)(*program, *grid), _HOOK(hook), arguments)
        if outcome > 0:
            raise AssertionError(f"device assertion failed: {self._assertions[outcome - 1]}")


def instrument(specialization: Specialization) -> InstrumentedKernel:
    return _instrument(host_variant(specialization), repr(specialization.constants))


@functools.cache
def _instrument(specialization: Specialization, constants: str) -> InstrumentedKernel:
    return InstrumentedKernel(specialization)
