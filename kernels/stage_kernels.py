"""Each stage as a kernel of its own, with one program per tile.

Values are [rows, length], where groups count from each row's start. Packets are uint8 [rows, tiles, bytes].
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..toolchain.launcher import launch
from .packets import packet_at, store_packet
from .stages import dequantize_stage, encode_tile, quantize_stage, reduce_stage, store_tile
from .wire import Wire

# Without a limit of ours, ptxas may spill registers to fit more programs on an SM.
STAGE_REGISTERS = 128


@triton.jit
def quantize_kernel(
    x_ptr: tl.tensor, length: tl.int64, row_stride: tl.tensor, packets_ptr: tl.tensor, WIRE: tl.constexpr
) -> None:
    tile, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    packet_ptr = packet_at(packets_ptr, row * tl.num_programs(0) + tile, WIRE)
    quantize_stage(x_ptr + row * row_stride, length, tile, 1, packet_ptr, WIRE)


@triton.jit
def reduce_kernel(
    stacked_ptr: tl.tensor,
    count: tl.int64,
    divisor: tl.int64,
    out_ptr: tl.tensor,
    length: tl.int64,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    """The sum goes into packets if `out_ptr` is to bytes, and otherwise into `length` values, not quantized again."""
    tile = tl.program_id(0)
    total = reduce_stage(packet_at(stacked_ptr, tile, WIRE), tl.num_programs(0), count, divisor, AVERAGE, WIRE)
    if out_ptr.dtype.element_ty == tl.uint8:
        codes, scales = encode_tile(total, WIRE)
        store_packet(packet_at(out_ptr, tile, WIRE), codes, scales, WIRE)
    else:
        store_tile(out_ptr, length, tile, total, WIRE)


@triton.jit
def dequantize_kernel(
    packets_ptr: tl.tensor, out_ptr: tl.tensor, length: tl.int64, row_stride: tl.tensor, WIRE: tl.constexpr
) -> None:
    tile, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    packet_ptr = packet_at(packets_ptr, row * tl.num_programs(0) + tile, WIRE)
    dequantize_stage(packet_ptr, out_ptr + row * row_stride, length, tile, 1, WIRE)


def quantize_rows(x: torch.Tensor, tiles: int, wire: Wire) -> torch.Tensor:
    """Tiles past a row's end are zeros."""
    packets = torch.empty(len(x), tiles, wire.PACKET_BYTES, dtype=torch.uint8, device=x.device)
    _launch(quantize_kernel, (tiles, len(x)), wire, x, x.shape[1], _row_stride(x), packets)
    return packets


def reduce_to_packets(stacked: torch.Tensor, divisor: int | None, wire: Wire) -> torch.Tensor:
    return reduce_into(stacked, divisor, torch.empty_like(stacked[0]), wire)


def reduce_into(stacked: torch.Tensor, divisor: int | None, out: torch.Tensor, wire: Wire) -> torch.Tensor:
    _launch(reduce_kernel, stacked.shape[1], wire, stacked, len(stacked), divisor or 1, out, out.numel(), bool(divisor))
    return out


def dequantize_into(packets: torch.Tensor, out: torch.Tensor, wire: Wire) -> None:
    _launch(dequantize_kernel, (packets.shape[1], len(out)), wire, packets, out, out.shape[1], _row_stride(out))


def _row_stride(x: torch.Tensor) -> int:
    # A single row's stride is never used, and must not cost it the variant for aligned rows.
    return x.stride(0) if len(x) > 1 else 0


def _launch(kernel: Any, grid: Any, wire: Wire, *args: Any) -> None:
    launch(kernel, grid, *args, wire, num_warps=wire.num_warps, maxnreg=STAGE_REGISTERS)
