"""One description for every op that touches global memory, whether Triton's own or one of our intrinsics."""

from dataclasses import dataclass

from .intrinsics import (
    LOAD_ASM,
    PLAIN_LOAD_ASM,
    PLAIN_STORE_ASM,
    STORE_ASM,
    TAGGED_LOAD_ASM,
    TAGGED_RELOAD_ASM,
    TAGGED_STORE_ASM,
)
from .ir import Op, Value

BARRIERS = ("gpu.barrier", "ttg.barrier")

_ORDERS = {1: "relaxed", 2: "acquire", 3: "release", 4: "acq_rel"}
_SCOPES = {1: "gpu", 2: "cta", 3: "sys"}
_UPDATES = dict(enumerate(("and", "or", "xor", "add", "fadd", "max", "min", "umax", "umin", "exchange"), start=1))
_ASSEMBLY = {
    template.format(order=order, scope=scope): (kind, order, scope)
    for kind, template, ordered in (("load", LOAD_ASM, "acquire"), ("store", STORE_ASM, "release"))
    for order in (ordered, "relaxed")
    for scope in _SCOPES.values()
}
_TAGGED_ASSEMBLY = {TAGGED_LOAD_ASM: "load", TAGGED_RELOAD_ASM: "load", TAGGED_STORE_ASM: "store"}
_PLAIN_ASSEMBLY = {
    template.format(bits=bits): (kind, f"i{bits}")
    for kind, template in (("load", PLAIN_LOAD_ASM), ("store", PLAIN_STORE_ASM))
    for bits in (8, 16, 32)
}


@dataclass(frozen=True)
class Access:
    kind: str  # "load", "store", "compare_exchange", or a read-modify-write such as "add"
    element: str
    address: Value
    mask: Value | None = None
    value: Value | None = None  # What is written, or what a masked-off load yields.
    expected: Value | None = None
    order: str | None = None  # None for a plain access.
    scope: str | None = None
    in_place: bool = False  # Whether several threads may make it for one element, however large the tile.
    is_tagged: bool = False  # Whether the word says by itself that it has arrived, and so needs no order.

    @property
    def reads(self) -> bool:
        return self.kind != "store"

    @property
    def writes(self) -> bool:
        return self.kind != "load"

    @property
    def is_atomic(self) -> bool:
        return self.order is not None

    @property
    def acquires(self) -> bool:
        return self.reads and self.order in ("acquire", "acq_rel")

    @property
    def releases(self) -> bool:
        return self.writes and self.order in ("release", "acq_rel")


def access_of(op: Op) -> Access | None:
    """What `op` does to memory, or None if it does nothing."""
    if op.name == "tt.elementwise_inline_asm":
        if plain := _PLAIN_ASSEMBLY.get(op.string("asm_string")):
            value, mask = op.operands[1:] if plain[0] == "store" else (None, None)
            return Access(*plain, op.operands[0], mask, value, in_place=True)
        if kind := _TAGGED_ASSEMBLY.get(op.string("asm_string")):
            value, mask = op.operands[1:] if kind == "store" else (None, None)
            return Access(kind, "i64", op.operands[0], mask, value, order="relaxed", scope="sys", is_tagged=True)
        if (known := _ASSEMBLY.get(op.string("asm_string"))) is None:
            return None
        kind, order, scope = known
        value = op.operands[1] if kind == "store" else None
        return Access(kind, "i64", op.operands[0], op.operands[-1], value, order=order, scope=scope)
    if op.name not in ("tt.load", "tt.store", "tt.atomic_load", "tt.atomic_store", "tt.atomic_rmw", "tt.atomic_cas"):
        return None
    address = op.operands[0]
    element = address.type.pointee
    first, second = [*op.operands[1:], None, None][:2]
    if op.name == "tt.load":
        # PTX gives a volatile load the meaning of a relaxed one at system scope.
        if op.attributes.get("isVolatile") == "true":
            return Access("load", element, address, first, second, order="relaxed", scope="sys")
        return Access("load", element, address, first, second)
    if op.name == "tt.store":
        return Access("store", element, address, second, first)
    order, scope = _ORDERS[op.integer("sem")], _SCOPES[op.integer("scope")]
    if op.name == "tt.atomic_load":
        return Access("load", element, address, first, order=order, scope=scope)
    if op.name == "tt.atomic_cas":
        return Access("compare_exchange", element, address, None, second, first, order, scope)
    kind = "store" if op.name == "tt.atomic_store" else _UPDATES[op.integer("atomic_rmw_op")]
    if kind in ("add", "or") and _is_zero(first):
        # Triton's idiom for an atomic load. It changes nothing, whichever instruction it becomes.
        return Access("load", element, address, second, order=order, scope=scope)
    return Access(kind, element, address, second, first, order=order, scope=scope)


def _is_zero(value: Value | None) -> bool:
    producer = value.producer if value else None
    if producer is None or producer.name != "arith.constant":
        return False
    return producer.attributes["value"].split(" : ")[0] in ("0", "dense<0>")
