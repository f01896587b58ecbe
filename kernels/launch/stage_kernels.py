"""Each stage as a kernel of its own, with one program per tile.

Values are [rows, length], where groups count from each row's start. Packets are uint8 [rows, tiles, bytes].
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ...toolchain.launcher import launch
from ...toolchain.specialization import bind
from ..live_wire import ISLAND_PHASE, LiveWire, advance, as_argument, at_tile, with_live_wire
from ..packets import packet_at, store_packet
from ..stages import dequantize_stage, encode_tile, for_gather, quantize_stage, reduce_stage, store_tile
from ..wire import AnyWire

# Without a limit of ours, ptxas may spill registers to fit more programs on an SM.
STAGE_REGISTERS = 128


@triton.jit
def quantize_kernel(
    x_ptr: tl.tensor, length: tl.int64, row_stride: tl.tensor, packets_ptr: tl.tensor, WIRE: tl.constexpr
) -> None:
    tile, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    packet_ptr = packet_at(packets_ptr, row * tl.num_programs(0) + tile, WIRE)
    quantize_stage(x_ptr + row * row_stride, length, tile, 1, packet_ptr, advance(WIRE, "origin", row * row_stride))


@triton.jit
def reduce_kernel(
    stacked_ptr: tl.tensor,
    count: tl.int64,
    divisor: tl.int64,
    out_ptr: tl.tensor,
    length: tl.int64,
    AVERAGE: tl.constexpr,
    IS_ISLAND_SUM: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    """The sum goes into packets if `out_ptr` is to bytes, and otherwise into `length` values, not quantized again."""
    tile, tiles = tl.program_id(0), tl.num_programs(0)
    total = reduce_stage(packet_at(stacked_ptr, tile, WIRE), tiles, count, divisor, AVERAGE, at_tile(WIRE, tile))
    if IS_ISLAND_SUM:
        island = WIRE.sender // count if WIRE.HAS_CONTEXT else 0
        codes, scales = encode_tile(total, at_tile(WIRE, tile, island, ISLAND_PHASE))
        store_packet(packet_at(out_ptr, tile, WIRE), codes, scales, WIRE)
    elif out_ptr.dtype.element_ty == tl.uint8:
        codes, scales = encode_tile(for_gather(total, WIRE), at_tile(WIRE.GATHER, tile))
        store_packet(packet_at(out_ptr, tile, WIRE.GATHER), codes, scales, WIRE.GATHER)
    else:
        store_tile(out_ptr, length, tile, total, WIRE)


@triton.jit
def dequantize_kernel(
    packets_ptr: tl.tensor, out_ptr: tl.tensor, length: tl.int64, row_stride: tl.tensor, WIRE: tl.constexpr
) -> None:
    tile, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    packet_ptr = packet_at(packets_ptr, row * tl.num_programs(0) + tile, WIRE)
    dequantize_stage(packet_ptr, out_ptr + row * row_stride, length, tile, 1, advance(WIRE, "origin", row * row_stride))


@triton.jit
def parts_kernel(
    values_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    first: tl.int32,
    packets_ptr: tl.tensor,
    first_sender: tl.int32,
    sender_step: tl.int32,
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
        packet_ptr = packet_at(packets_ptr, row.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), WIRE)
        sender = first_sender + row * sender_step
        if ENCODES:
            quantize_stage(values_ptr + start, length, tile, 1, packet_ptr, at_tile(WIRE, 0, sender))
        else:
            dequantize_stage(packet_ptr, values_ptr + start, length, tile, 1, at_tile(WIRE, 0, sender))


@triton.jit
def live_stage_kernel(args: tl.tuple, KERNEL: tl.constexpr) -> None:
    KERNEL(*with_live_wire(args))


def quantize_rows(x: torch.Tensor, tiles: int, wire: AnyWire) -> torch.Tensor:
    """Tiles past a row's end are zeros."""
    packets = torch.empty(len(x), tiles, wire.PACKET_BYTES, dtype=torch.uint8, device=x.device)
    _launch(quantize_kernel, (tiles, len(x)), wire, x, x.shape[1], _row_stride(x), packets)
    return packets


def reduce_to_packets(stacked: torch.Tensor, divisor: int | None, wire: AnyWire) -> torch.Tensor:
    """The sums become packets of `wire.gather`."""
    packets = stacked.new_empty(stacked.shape[1], wire.gather.PACKET_BYTES)
    _launch(reduce_kernel, len(packets), wire, stacked, len(stacked), divisor or 1, packets, 0, bool(divisor), False)
    return packets


def reduce_into(stacked: torch.Tensor, divisor: int | None, out: torch.Tensor, wire: AnyWire) -> None:
    _launch(
        reduce_kernel,
        stacked.shape[1],
        wire,
        stacked,
        len(stacked),
        divisor or 1,
        out,
        out.numel(),
        bool(divisor),
        False,
    )


def dequantize_into(packets: torch.Tensor, out: torch.Tensor, wire: AnyWire) -> None:
    _launch(dequantize_kernel, (packets.shape[1], len(out)), wire, packets, out, out.shape[1], _row_stride(out))


def _row_stride(x: torch.Tensor) -> int:
    # A single row's stride is never used, and must not cost it the variant for aligned rows.
    return x.stride(0) if len(x) > 1 else 0


def stage_call(kernel: Any, wire: AnyWire, *args: Any) -> tuple[Any, tuple[Any, ...]]:
    """The kernel to launch, and its arguments."""
    if not isinstance(wire, LiveWire):
        return kernel, (*args, as_argument(wire).value)
    return live_stage_kernel, ((*bind(kernel, (*args, None), {})[:-1], as_argument(wire)), kernel)


def _launch(kernel: Any, grid: Any, wire: AnyWire, *args: Any) -> None:
    kernel, args = stage_call(kernel, wire, *args)
    launch(kernel, grid, *args, num_warps=wire.num_warps, maxnreg=STAGE_REGISTERS)
