"""A `WIRE` that also carries run-time values: a codec's context, and channel scales.

A kernel passes its `WIRE` on unchanged, and need not know which kind it has. With neither of the two it is a plain
constexpr, and nothing here generates code.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton.language as tl

from ..configs.codec import parameters_on
from ..toolchain.specialization import Int32, Int64

# The phases of an all-reduce: the ranks' inputs, the islands' sums, and the final sums. The last has one sender, 0,
# because every rank of a one-shot must round a sum as its owner in a two-shot does.
INPUT_PHASE = tl.constexpr(0)
ISLAND_PHASE = tl.constexpr(1)
GATHER_PHASE = tl.constexpr(2)
_GATHER, _PARAMETER = "gather_", "parameter_"


class LiveWire(tl.core.base_value):
    """Has the attributes of a `Wire` and the named `values`, which are a launch's arguments on the host."""

    def __init__(self, wire: Any, values: Mapping[str, Any]) -> None:
        self.wire, self.named_values = wire, dict(values)

    def __getattr__(self, name: str) -> Any:
        if name in ("ENCODE", "DECODE"):
            name = f"LIVE_{name}"  # Triton binds these as methods.
        return self.named_values[name] if name in self.named_values else getattr(self.wire, name)

    @property
    def gather(self) -> "LiveWire":
        own = {name.removeprefix(_GATHER): each for name, each in self.named_values.items() if name.startswith(_GATHER)}
        return LiveWire(self.wire.gather, self.named_values | own)

    GATHER = gather

    @property
    def IS_LOCATED(self) -> bool:
        return "position" in self.named_values

    @property
    def type(self) -> "_LiveType":
        return _LiveType(self.wire, {name: each.type for name, each in self.named_values.items()})

    def _flatten_ir(self, handles: list[Any]) -> None:
        handles += [each.handle for each in self.named_values.values()]

    def _set_name(self, builder: Any, name: str) -> None:
        """Triton names values for its dumps."""


class _LiveType(tl.core.base_type):
    def __init__(self, wire: Any, types: dict[str, Any]) -> None:
        self.wire, self.named_types = wire, types

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LiveType) and self.mangle() == other.mangle()

    def __hash__(self) -> int:
        return hash(self.mangle())

    def mangle(self) -> str:
        return f"{self.wire!r}_{len(self.named_types)}{''.join(each.mangle() for each in self.named_types.values())}"

    def _flatten_ir_types(self, builder: Any, out: list[Any]) -> None:
        for each in self.named_types.values():
            each._flatten_ir_types(builder, out)

    def _unflatten_ir(self, handles: list[Any], cursor: int) -> tuple[LiveWire, int]:
        values = {}
        for name, each in self.named_types.items():
            values[name], cursor = each._unflatten_ir(handles, cursor)
        return LiveWire(self.wire, values), cursor


@tl.core.builtin
def at_tile(WIRE: Any, tile: Any, sender: Any = None, phase: Any = None, _semantic: Any = None) -> Any:
    """`WIRE` for encoding or decoding this tile of the tensor, in a packet of `sender` in `phase`.

    By default those are this rank and `INPUT_PHASE`, or 0 and `GATHER_PHASE` for `WIRE.GATHER`.
    """
    if not isinstance(WIRE, LiveWire):
        return WIRE
    offset = tl.mul(tl.cast(tile, tl.int64, _semantic=_semantic), WIRE.TILE, _semantic=_semantic)
    wire = at_position(WIRE, offset, _semantic=_semantic)
    for name, value in (("sender", sender), ("phase", phase)):
        if WIRE.HAS_CONTEXT and tl.constexpr(value).value is not None:
            wire.named_values[name] = tl.cast(value, tl.int32, _semantic=_semantic)
    return wire


@tl.core.builtin
def at_position(WIRE: Any, offset: Any, _semantic: Any = None) -> Any:
    """`at_tile`, for a tile that starts `offset` values after the origin."""
    if not isinstance(WIRE, LiveWire):
        return WIRE
    position = tl.add(WIRE.origin, tl.cast(offset, tl.int64, _semantic=_semantic), _semantic=_semantic)
    return LiveWire(WIRE.wire, WIRE.named_values | {"position": position})


@tl.core.builtin
def advance(WIRE: Any, name: Any, step: Any, _semantic: Any = None) -> Any:
    """Adds to the "sender", or to the "origin", which is where in the whole tensor tile 0 starts."""
    if not isinstance(WIRE, LiveWire) or name.value not in WIRE.named_values:
        return WIRE
    value = WIRE.named_values[name.value]
    total = tl.add(value, tl.cast(step, value.dtype, _semantic=_semantic), _semantic=_semantic)
    return LiveWire(WIRE.wire, WIRE.named_values | {name.value: total})


@tl.core.builtin
def make_context(WIRE: LiveWire, seed: tl.tensor, positions: tl.tensor, _semantic: Any = None) -> tl.tuple:
    fields = {"seed": seed, "positions": positions}
    fields |= {name: WIRE.named_values[_PARAMETER + name] for name in WIRE.codec.parameters}
    return tl.tuple(list(fields.values()), tl.tuple_type([each.type for each in fields.values()], list(fields)))


@tl.core.builtin
def with_live_wire(args: tl.tuple, _semantic: Any = None) -> tl.tuple:
    """A kernel's arguments, of which the last may be from `as_argument`."""
    last: Any = args[len(args) - 1] if len(args) else None
    packed = last[0].value if isinstance(last, tl.tuple) and len(last) and isinstance(last[0], tl.constexpr) else None
    if not isinstance(packed, _Names):
        return args
    values = dict(zip(packed.names, last.values[1:], strict=True))
    if "calls_ptr" in values:
        values["call"] = tl.load(values.pop("calls_ptr"), _semantic=_semantic)
    return tl.tuple([*args.values[:-1], LiveWire(packed.wire, values)])


class _Names:
    """The compile-time part of a live wire's argument."""

    def __init__(self, wire: Any, names: tuple[str, ...]) -> None:
        self.wire, self.names, self.cache_key = wire, names, f"{wire.cache_key} {names}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Names) and self.cache_key == other.cache_key

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def __repr__(self) -> str:
        return f"{self.wire!r}_{len(self.names)}"


def as_argument(wire: Any) -> Any:
    if not isinstance(wire, LiveWire):
        assert not wire.IS_LIVE, "this wire needs bring_to_life"
        return tl.constexpr(wire)
    return tl.constexpr(_Names(wire.wire, tuple(wire.named_values))), *wire.named_values.values()


def bring_to_life(
    wire: Any, device: torch.device, calls: torch.Tensor | int = 0, scales: Mapping[str, Any] | None = None
) -> Any:
    """On the host. `calls` is the call's number, or holds it on the device. `scales` are from `ChannelTables`."""
    if not wire.IS_LIVE:
        return wire
    values: dict[str, Any] = {"origin": Int64(0), **(scales or {})}
    if wire.HAS_CONTEXT:
        values["calls_ptr"] = calls if isinstance(calls, torch.Tensor) else torch.tensor([calls], device=device)
        for prefix, codec, phase in (("", wire.codec, INPUT_PHASE), (_GATHER, wire.gather.codec, GATHER_PHASE)):
            own = {"seed": Int64(codec.seed), "phase": Int32(phase.value), "sender": Int32(0)}
            for name, each in parameters_on(codec, device).items():
                own[_PARAMETER + name] = Int32(each) if isinstance(each, int) else each
            values |= {prefix + name: each for name, each in own.items()}
    return LiveWire(wire, values)


def located(wire: Any, origin: int = 0, sender: int | None = None, phase: int | None = None) -> Any:
    """On the host: for a launch whose first value is at `origin` in the whole tensor."""
    if not isinstance(wire, LiveWire):
        return wire
    stream = {name: Int32(each) for name, each in (("sender", sender), ("phase", phase)) if each is not None}
    return LiveWire(wire.wire, wire.named_values | {"origin": Int64(origin)} | (stream if wire.HAS_CONTEXT else {}))
