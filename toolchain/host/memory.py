"""Loads, stores and atomics."""

from collections.abc import Mapping

from ..accesses import Access
from ..ir import Value
from .lanes import BLOCK, LANES, Lanes
from .scalars import byte_width, c_type, from_bits, narrowed, signed, to_bits, widened
from .strides import contiguous_run
from .vectors import VectorWriter, is_worth_lanes
from .writer import Index, Tile, Writer, flat_index

_ORDERS = {"relaxed": "RELAXED", "acquire": "ACQUIRE", "release": "RELEASE", "acq_rel": "ACQ_REL"}
_SMALLEST_STREAM = 512


def emit_access(out: VectorWriter, access: Access, tiles: Mapping[Value, Tile], result: Tile | None) -> None:
    """Performs the access for every element, and leaves what was read in `result`."""
    address = tiles[access.address]
    shape = address.type.shape

    streams = _streams_to_prefetch(out, access, address)
    is_plain_store = (
        access.kind == "store" and not access.is_atomic and access.value and contiguous_run(address) >= LANES
    )
    if is_plain_store and access.value and is_worth_lanes(tiles[access.value]):
        if access.mask is None:
            _store_vectors(out, address, tiles[access.value], streams)
            return
        tiles = {**tiles, access.value: out.copy(tiles[access.value])}  # Only the copying then goes by the mask.
    used = filter(None, (access.value, access.mask, access.expected))
    tiles = {value: out.for_scalar_loops(tiles[value]) for value in used}

    def operand(value: Value | None, index: Index) -> str:
        return out.element(tiles[value], index) if value else "0"

    def loop(mask: Value | None) -> None:
        with out.loops(shape[:-1]) as row:
            for start, size in [] if mask else streams:
                share = size * shape[-1] // address.type.size
                out.line(f"prefetch({start} + ({flat_index(row, shape[:-1])}) * {share}, {share});")
            with out.loops(shape[-1:], independent=not access.is_atomic) as column:
                one_element((*row, *column), mask)

    def one_element(index: Index, mask: Value | None) -> None:
        pointer, value = out.element(address, index), operand(access.value, index)
        if access.is_atomic:
            code = _atomic(access, pointer, value, operand(access.expected, index))
        else:
            code = f"*({c_type(access.element)} *){pointer}" + (f" = {value}" if access.writes else "")
        if access.reads and result:
            fallback = value if access.kind == "load" else "0"
            out.line(f"{result.at(index)} = {f'{operand(mask, index)} ? {code} : {fallback}' if mask else code};")
        else:
            out.line(f"if ({operand(mask, index)}) {code};" if mask else f"{code};")

    if access.mask is None or access.is_atomic or not shape:
        loop(access.mask)
        return
    # Most masks are all true, and few CPUs can vectorize a masked access to narrow elements.
    all_true = out.name("all")
    out.line(f"u8 {all_true} = 1;")
    with out.loops(shape) as index:
        out.line(f"{all_true} &= {operand(access.mask, index)};")
    with out.block(f"if ({all_true})"):
        loop(None)
    with out.block("else"):
        loop(access.mask)


def _store_vectors(out: VectorWriter, address: Tile, values: Tile, streams: list[tuple[str, int]]) -> None:
    size, run, width = address.type.size, min(BLOCK, contiguous_run(address)), byte_width(values.type.element)

    def address_of(lanes: Lanes) -> str:
        start = lanes._replace(fixed=(lanes.fixed[0] // run * run,) * LANES)
        return f"{out.element(address, start.indices(address.type.shape))} + {lanes.fixed[0] % run * width}"

    with out.blocks(size) as block:
        for start, length in streams:
            share = length * min(size, BLOCK) // size
            out.line(f"prefetch({start} + {block[0].counter} * {share}, {share});")
        out.store(values, block, address_of, run)


def _streams_to_prefetch(out: Writer, access: Access, address: Tile) -> list[tuple[str, int]]:
    """Bets that a kernel will go on to the memory that follows each large tile.

    A load only copies, which leaves nothing to hide a cache miss behind. A store's loop does the arithmetic, so it
    fetches ahead, a little in each row, for itself and for the loads before it.
    """
    shape, size = address.type.shape, address.type.size * byte_width(access.element)
    if access.is_atomic or access.mask or len(shape) < 2 or size < _SMALLEST_STREAM:
        return []
    start = out.function_variable("ptr")
    with out.block():
        out.line(f"{start} = {out.element(address, ('0',) * len(shape))} + {size};")
    out.streams.append((start, size))
    if not access.writes:
        return []
    streams, out.streams = out.streams, []
    return streams


def _atomic(access: Access, pointer: str, value: str, expected: str) -> str:
    """An expression that performs one atomic access, on the element's bits, and yields the old value."""
    element = access.element
    word = f"u{8 * byte_width(element)}"
    target, bits = f"({word} *){pointer}", to_bits(value, element)
    order = f"__ATOMIC_{_ORDERS[access.order or 'relaxed']}"
    read_order = "__ATOMIC_ACQUIRE" if access.acquires else "__ATOMIC_RELAXED"
    if access.kind == "store":
        return f"__atomic_store_n({target}, {bits}, {order})"
    if access.kind == "load":
        old = f"__atomic_load_n({target}, {read_order})"
    elif access.kind == "exchange":
        old = f"__atomic_exchange_n({target}, {bits}, {order})"
    elif access.kind in ("add", "and", "or", "xor"):
        old = f"__atomic_fetch_{access.kind}({target}, {bits}, {order})"
    elif access.kind == "compare_exchange":
        swap = f"__atomic_compare_exchange_n({target}, &old, {bits}, 0, {order}, {read_order})"
        old = f"({{ {word} old = {to_bits(expected, element)}; {swap}; old; }})"
    else:
        swap = f"__atomic_compare_exchange_n({target}, &old, {_updated(access, value)}, 0, {order}, {read_order})"
        old = f"({{ {word} old = __atomic_load_n({target}, {read_order}); while (!{swap}) {{}} old; }})"
    return from_bits(old, element)


def _updated(access: Access, value: str) -> str:
    """The bits that replace `old`, for the updates that C has no builtin for."""
    element = access.element
    if access.kind == "fadd":
        total = f"{widened(from_bits('old', element), element)} + {widened(value, element)}"
        return to_bits(narrowed(total, element), element)
    left, right = ("old", value) if access.kind.startswith("u") else (signed("old", element), signed(value, element))
    return f"{left} {'>' if access.kind.endswith('max') else '<'} {right} ? old : {value}"
