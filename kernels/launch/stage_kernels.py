"""Each stage as a kernel of its own, with one program per tile, and its prepared launch.

Values are [rows, length], where groups count from each row's start. Packets are uint8 [rows, tiles, bytes]. The tensors
that a `bind_` function takes are examples: those of each launch must have the same dtype, device and alignment. An
`origin` is the position of a launch's first value in the whole tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...toolchain.launcher import bind_launch
from ..chunks import Cut, Message, cut_message
from ..context import Context
from ..packets import encode_tile, packet_at, store_packet
from ..residuals import with_residuals
from ..stages import dequantize_tile, for_gather, load_tile, reduce_stage, store_tile
from ..wire import Wire

# Without a limit of ours, ptxas may spill registers to fit more programs on an SM.
STAGE_REGISTERS = 128

Stage = Callable[..., None]  # Of the source, the target, the origin, the sender, and any residuals.


@triton.jit
def rows_kernel(
    values_ptr: tl.tensor,
    length: tl.int64,
    row_stride: tl.tensor,
    packets_ptr: tl.tensor,
    origin: tl.int64,
    sender: tl.int32,
    context: Context,
    ENCODES: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    start = tl.program_id(1).to(tl.int64) * row_stride
    cut = _cut(length, origin + start, context, WIRE)
    _convert(values_ptr + start, cut, tl.program_id(0), packets_ptr, sender, ENCODES, WIRE)


@triton.jit
def parts_kernel(
    values_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    first: tl.int32,
    packets_ptr: tl.tensor,
    first_sender: tl.int32,
    sender_step: tl.int32,
    context: Context,
    ALIGNMENT: tl.constexpr,
    ENCODES: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    """Row r of the packets holds the tiles of `values[bounds[r]:bounds[r + 1]]`, from tile `first` on."""
    tile, row = first + tl.program_id(0), tl.program_id(1)
    # Rounding changes neither, and tells the compiler.
    start = tl.load(bounds_ptr + row) // ALIGNMENT * ALIGNMENT
    length = (tl.load(bounds_ptr + row + 1) - start) & -ALIGNMENT
    if tile.to(tl.int64) * WIRE.TILE < length:
        cut, sender = _cut(length, 0, context, WIRE), first_sender + row * sender_step
        _convert(values_ptr + start, cut, tile, packets_ptr, sender, ENCODES, WIRE)


@triton.jit
def reduce_kernel(
    stacked_ptr: tl.tensor,
    count: tl.int64,
    divisor: tl.int64,
    out_ptr: tl.tensor,
    length: tl.int64,
    origin: tl.int64,
    first_sender: tl.int32,
    context: Context,
    AVERAGE: tl.constexpr,
    IS_ISLAND_SUM: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    """The sum of `length` values goes into packets if `out_ptr` is to bytes, and is otherwise not quantized again."""
    tile, cut = tl.program_id(0), _cut(length, origin, context, WIRE)
    total = reduce_stage(packet_at(stacked_ptr, tile, WIRE), count, cut, tile, WIRE, first_sender=first_sender)
    if AVERAGE:
        total = tl.div_rn(total, divisor.to(tl.float32))
    if IS_ISLAND_SUM:
        packet = encode_tile(total, cut, tile, first_sender // count, WIRE.ISLAND)
        store_packet(packet_at(out_ptr, tile, WIRE), packet, WIRE.ISLAND)
    elif out_ptr.dtype.element_ty == tl.uint8:
        packet = encode_tile(for_gather(total, WIRE), cut, tile, 0, WIRE.GATHER)
        store_packet(packet_at(out_ptr, tile, WIRE.GATHER), packet, WIRE.GATHER)
    else:
        store_tile(out_ptr, cut, tile, total, WIRE)


@triton.jit
def _convert(
    values_ptr: tl.tensor,
    cut: Cut,
    tile: tl.tensor,
    packets_ptr: tl.tensor,
    sender: tl.tensor,
    ENCODES: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    """Between a tile and this program's packet."""
    packet_ptr = packet_at(packets_ptr, tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0), WIRE)
    if ENCODES:
        store_packet(packet_ptr, encode_tile(load_tile(values_ptr, cut, tile, WIRE), cut, tile, sender, WIRE), WIRE)
    else:
        dequantize_tile(packet_ptr, values_ptr, cut, tile, sender, WIRE)


@triton.jit
def _cut(length: tl.tensor, origin: tl.tensor, context: Context, WIRE: tl.constexpr) -> Cut:
    """A row of packets is one piece."""
    return cut_message(Message(length, tl.num_programs(0), 1, origin, context), 1, WIRE)


def bind_quantize(x: torch.Tensor, row_stride: int, wire: Wire, context: Context) -> Stage:
    """Tiles past a row's end are zeros."""
    launch = _bind(rows_kernel, (x, 0, row_stride, _no_packets(x), 0, 0), context, (True,), wire)
    return lambda x, packets, origin, sender, residuals=(): launch(
        packets, (x, x.shape[1], row_stride, packets, origin, sender), residuals
    )


def bind_dequantize(out: torch.Tensor, row_stride: int, wire: Wire, context: Context) -> Stage:
    launch = _bind(rows_kernel, (out, 0, row_stride, _no_packets(out), 0, 0), context, (False,), wire)
    return lambda packets, out, origin, sender, residuals=(): launch(
        packets, (out, out.shape[1], row_stride, packets, origin, sender), residuals
    )


def bind_reduce(out: torch.Tensor, divisor: int | None, wire: Wire, context: Context, in_island: bool = False) -> Stage:
    """Into packets if `out` is bytes: those of `wire.gather`, or of `wire.island`. The sender is the first row's.

    With residuals, the stage also takes the number of values from its origin on.
    """
    is_island_sum = in_island and wire.gather is not wire  # Where the phases are alike, one kernel serves both.
    launch = _bind(reduce_kernel, (_no_packets(out), 0, 1, out, 0, 0, 0), context, (bool(divisor), is_island_sum), wire)
    return lambda stacked, out, origin, sender, residuals=(), length=None: launch(
        stacked[:1],
        (stacked, len(stacked), divisor or 1, out, out.numel() if length is None else length, origin, sender),
        residuals,
    )


def bind_parts(
    values: torch.Tensor,
    bounds: torch.Tensor,
    senders: range,
    wire: Wire,
    context: Context,
    *,
    is_aligned: bool,
    encodes: bool,
) -> Callable[[torch.Tensor, torch.Tensor, int, torch.Tensor], None]:
    """Encodes or decodes a chunk of every part in one launch. `senders` has each part's, for a codec's seed."""
    sent_by, rest = (senders.start, senders.step), (wire.VECTOR if is_aligned else 1, encodes)
    launch = _bind(parts_kernel, (values, bounds, 0, _no_packets(values), *sent_by), context, rest, wire)
    return lambda values, bounds, first, packets: launch(packets, (values, bounds, first, packets, *sent_by), ())


def _no_packets(like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(0, dtype=torch.uint8)


def _bind(
    kernel: Any, examples: tuple[Any, ...], context: Context, rest: tuple[Any, ...], wire: Wire
) -> Callable[[torch.Tensor, tuple[Any, ...], Sequence[torch.Tensor]], None]:
    """A function that takes packets, with a program for each, then arguments like `examples`, and any residuals."""

    def arguments(first: tuple[Any, ...], residuals: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        return *first, with_residuals(context, residuals) if residuals else context, *rest, wire

    residuals = [examples[0].new_empty(0, dtype=torch.float32)] * 3 if wire.HAS_FEEDBACK else []
    launch = bind_launch(kernel, arguments(examples, residuals), num_warps=wire.num_warps, maxnreg=STAGE_REGISTERS)
    return lambda packets, first, residuals: launch((packets.shape[1], len(packets), 1), arguments(first, residuals))
