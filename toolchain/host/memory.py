"""Loads, stores and atomics, and the strides that tell which of them are contiguous."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..accesses import Access
from ..ir import Op, Value
from .borrowing import BorrowingWriter
from .lanes import BLOCK, Lanes, index_at
from .scalars import bit_width, byte_width, c_type, constant_integer, from_bits, narrowed, signed, to_bits, widened
from .vectors import VectorWriter
from .writer import Index, Stream, Tile, Writer, flat_index

_ORDERS = {"relaxed": "RELAXED", "acquire": "ACQUIRE", "release": "RELEASE", "acq_rel": "ACQ_REL"}
_SMALLEST_STREAM = 512
_SIGNED_LESS = 2


def emit_access(out: BorrowingWriter, access: Access, tiles: Mapping[Value, Tile], array: Tile | None) -> Tile | None:
    """Performs the access for every element. It returns what was read, which is in `array` unless it is borrowed."""
    address, result = tiles[access.address], array
    size = address.type.size * byte_width(access.element)
    is_plain = bool(address.type.shape) and not access.is_atomic
    is_one_run = is_plain and _contiguous_run(address) == address.type.size
    if (access.writes or access.is_atomic) and out.has_loans:
        out.before_change((_first(out, address), size) if is_one_run else None)
    all_true = _is_all_true(out, access.mask, tiles) if is_plain else None
    if access.mask and not all_true:
        _emit_loops(out, access, tiles, array, may_be_all_true=True)
        return array
    if (
        array
        and access.kind == "load"
        and not access.in_place
        and is_one_run
        and size >= _SMALLEST_STREAM
        and out.can_borrow
    ):
        result = out.borrow(array.type, array)
    with out.block(f"if ({all_true})" if all_true else ""):
        if result and result is not array:
            _streams_to_prefetch(out, replace(access, mask=None), address)
            out.line(f"{result.storage} = (void *)({_first(out, address)});")
        else:
            _emit_loops(out, replace(access, mask=None), tiles, array, may_be_all_true=True)
    if all_true:
        with out.block("else"):
            _emit_loops(out, access, tiles, array, may_be_all_true=False)
    return result


def _first(out: Writer, address: Tile) -> str:
    return out.element(address, ("0",) * len(address.type.shape))


def _is_all_true(out: VectorWriter, mask: Value | None, tiles: Mapping[Value, Tile]) -> str | None:
    """For a mask like `offsets < length`, whose offsets only grow, a test of its last element."""
    if mask and (uniform := tiles[mask]).strides == (0,) * len(mask.type.shape):
        return _first(out, uniform)
    compare = mask.producer if mask else None
    if compare is None or compare.name != "arith.cmpi" or compare.integer("predicate") != _SIGNED_LESS:
        return None
    offsets, limit = (tiles[value] for value in compare.operands)
    shape, element = offsets.type.shape, offsets.type.element
    if offsets.strides is None or limit.strides is None or any(stride != 0 for stride in limit.strides):
        return None
    spans = [
        None if stride is None else stride * (size - 1) for stride, size in zip(offsets.strides, shape, strict=True)
    ]
    if any(span is None or span < 0 for span in spans) or sum(filter(None, spans)) >= 2**31:
        return None
    corners = ("0",) * len(shape), tuple(str(size - 1) for size in shape)
    first, last = (signed(out.element(out.for_scalar_loops(offsets), corner), element) for corner in corners)
    # The first comparison fails if the offsets wrap around.
    return f"{first} <= {last} && {last} < {signed(out.element(out.for_scalar_loops(limit), corners[0]), element)}"


def _emit_loops(
    out: VectorWriter, access: Access, tiles: Mapping[Value, Tile], result: Tile | None, may_be_all_true: bool
) -> None:
    address = tiles[access.address]
    shape = address.type.shape
    streams = _streams_to_prefetch(out, access, address)
    is_plain_store = access.kind == "store" and not access.is_atomic and _contiguous_run(address) >= out.lane_count
    if is_plain_store and access.value and out.is_worth_lanes(tiles[access.value]):
        if access.mask is None:
            _store_vectors(out, address, tiles[access.value], streams)
            return
        tiles = {**tiles, access.value: out.copy(tiles[access.value])}  # Only the copying then goes by the mask.
    # Signalling masks most lanes off, and an atomic costs a branch for each lane that is tested alone.
    is_sparse = access.is_atomic and access.mask and out.is_worth_lanes(tiles[access.mask])
    chosen = tiles[access.mask] if access.mask and is_sparse else None
    used = filter(None, (access.value, None if chosen else access.mask, access.expected))
    tiles = {value: out.for_scalar_loops(tiles[value]) for value in used}

    def operand(value: Value | None, index: Index) -> str:
        return out.element(tiles[value], index) if value else "0"

    def loop(mask: Value | None) -> None:
        with out.loops(shape[:-1]) as row:
            for stream in [] if mask else streams:
                out.line(stream.prefetch(flat_index(row, shape[:-1]), address.type.size // shape[-1]))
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

    if chosen:
        if access.reads and result:
            out.assign(
                result, Tile(result.type, lambda index: operand(access.value, index) if access.kind == "load" else "0")
            )
        with _where_true(out, chosen) as index:
            one_element(index, None)
        return
    if access.mask is None or access.is_atomic or not shape or not may_be_all_true:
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


@contextmanager
def _where_true(out: VectorWriter, mask: Tile) -> Iterator[Index]:
    """A loop over the indices at which a mask is not zero, in order."""
    with out.blocks(mask.type.size) as block:
        parts = [f"lane_bits({out.vector(mask, lanes, 'zero')}) << {lanes.fixed[0]}" for lanes in block]
        left = out.name("left")
        with out.block(f"for (u64 {left} = {' | '.join(parts)}; {left}; {left} &= {left} - 1)"):
            position = out.constant("i64", f"{block[0].position()} + __builtin_ctzll({left})")
            yield index_at(position, mask.type.shape)


def _store_vectors(out: VectorWriter, address: Tile, values: Tile, streams: list[Stream]) -> None:
    size, run, width = address.type.size, min(BLOCK, _contiguous_run(address)), byte_width(values.type.element)

    def address_of(lanes: Lanes) -> str:
        start = lanes.all_at(lanes.fixed[0] // run * run)
        return f"{out.element(address, start.indices(address.type.shape))} + {lanes.fixed[0] % run * width}"

    with out.blocks(size, streams) as block:
        out.store(values, block, address_of, run)


def _streams_to_prefetch(out: Writer, access: Access, address: Tile) -> list[Stream]:
    """Bets that a kernel will go on to the memory that follows each large tile.

    A load copies at most, which leaves nothing to hide a cache miss behind. So the next loop that stores or computes
    a tile fetches ahead for it, a little in each trip.
    """
    shape, size = address.type.shape, address.type.size * byte_width(access.element)
    if access.is_atomic or access.mask or len(shape) < 2 or size < _SMALLEST_STREAM:
        return []
    start = out.function_variable("ptr")
    with out.block():
        out.line(f"{start} = {_first(out, address)} + {size};")
    out.streams.append(Stream(start, size, access.writes))
    return out.take_streams(address.type.size) if access.writes else []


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


def strides_of(op: Op, operands: Sequence[Tile]) -> tuple[int | None, ...] | None:
    """How an offset grows along each axis. Like `Tile.unwrapped`, it takes arithmetic on ranges not to wrap."""
    type_ = op.results[0].type
    is_one_repeated = op.name == "tt.broadcast" and operands[0].type.size == 1
    if is_one_repeated or op.name in ("arith.constant", "tt.splat"):
        return (0,) * len(type_.shape)
    if op.name == "tt.make_range":
        return (1,)
    known = [tile.strides for tile in operands if tile.strides is not None and tile.type.shape]
    if not known or len(known) < len(operands) or type_.is_float or bit_width(type_.element) < 32:
        return None
    first, last = known[0], known[-1]
    if op.name == "tt.expand_dims":
        return (*first[: op.integer("axis")], 0, *first[op.integer("axis") :])
    if op.name == "tt.broadcast":
        return tuple(stride if size > 1 else 0 for stride, size in zip(first, operands[0].type.shape, strict=True))
    if op.name == "arith.extsi":
        return first
    if op.name in ("arith.addi", "tt.addptr"):
        scale = byte_width(type_.pointee) if type_.pointee else 1
        return tuple(None if a is None or b is None else a + b * scale for a, b in zip(first, last, strict=True))
    if op.name == "arith.muli":
        if (by := constant_integer(op.operands[1])) is not None:
            return tuple(stride and stride * by for stride in first)
        return tuple(0 if pair == (0, 0) else None for pair in zip(first, last, strict=True))
    return None


def _contiguous_run(address: Tile) -> int:
    """How many consecutive elements are sure to be neighbours in memory."""
    if not address.type.pointee:
        return 1
    run, width = 1, byte_width(address.type.pointee)
    for size, stride in zip(reversed(address.type.shape), reversed(address.strides or ()), strict=False):
        if size > 1 and stride != run * width:
            break
        run *= size
    return run
