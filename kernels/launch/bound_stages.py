"""The stage kernels, loaded once for a caller that launches them for every chunk.

The tensors given here are examples. Those of each launch must have the same dtype, device and alignment, and its wire
may differ only in where it is `located`. Shapes are as in `stage_kernels`.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...toolchain.launcher import bind_launch
from ..live_wire import LiveWire, as_argument
from ..wire import AnyWire
from .stage_kernels import (
    STAGE_REGISTERS,
    dequantize_kernel,
    parts_kernel,
    quantize_kernel,
    reduce_kernel,
    stage_call,
)

Stage = Callable[[torch.Tensor, torch.Tensor, AnyWire], None]  # From the first tensor into the second.


def bind_quantize(x: torch.Tensor, row_stride: int, wire: AnyWire) -> Stage:
    launch = _bind(quantize_kernel, wire, x, 0, row_stride, _no_packets(x))

    def quantize(x: torch.Tensor, packets: torch.Tensor, wire: AnyWire) -> None:
        rows, tiles, _ = packets.shape
        launch(tiles, rows, wire, x, x.shape[1], row_stride, packets)

    return quantize


def bind_reduce(out: torch.Tensor, divisor: int | None, wire: AnyWire, in_island: bool = False) -> Stage:
    """Into packets if `out` is bytes. An island's sums stay those of `wire`, and final ones become `wire.gather`'s."""
    # Where the phases are alike, one kernel serves both.
    differs = in_island and (wire.HAS_CONTEXT or wire.gather.cache_key != wire.cache_key)
    constants = bool(divisor), differs
    launch = _bind(reduce_kernel, wire, _no_packets(out), 0, 1, out, 0, *constants)

    def reduce(stacked: torch.Tensor, out: torch.Tensor, wire: AnyWire) -> None:
        count, tiles, _ = stacked.shape
        launch(tiles, 1, wire, stacked, count, divisor or 1, out, out.numel(), *constants)

    return reduce


def bind_dequantize(out: torch.Tensor, row_stride: int, wire: AnyWire) -> Stage:
    launch = _bind(dequantize_kernel, wire, _no_packets(out), out, 0, row_stride)

    def dequantize(packets: torch.Tensor, out: torch.Tensor, wire: AnyWire) -> None:
        rows, length = out.shape
        launch(packets.shape[1], rows, wire, packets, out, length, row_stride)

    return dequantize


def bind_parts(
    values: torch.Tensor, bounds: torch.Tensor, senders: range, wire: AnyWire, *, is_aligned: bool, encodes: bool
) -> Callable[[torch.Tensor, torch.Tensor, int, torch.Tensor], None]:
    """Encodes or decodes a chunk of every part in one launch. `senders` has each part's, for a codec's context."""
    rest = senders.start, senders.step, wire.VECTOR if is_aligned else 1, encodes
    launch = _bind(parts_kernel, wire, values, bounds, 0, _no_packets(values), *rest)

    def convert(values: torch.Tensor, bounds: torch.Tensor, first: int, packets: torch.Tensor) -> None:
        rows, tiles, _ = packets.shape
        launch(tiles, rows, wire, values, bounds, first, packets, *rest)

    return convert


def _no_packets(like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(0, dtype=torch.uint8)


def _bind(kernel: Any, wire: AnyWire, *examples: Any) -> Callable[..., None]:
    launch = bind_launch(*stage_call(kernel, wire, *examples), num_warps=wire.num_warps, maxnreg=STAGE_REGISTERS)

    def launch_stage(tiles: int, rows: int, wire: AnyWire, *args: Any) -> None:
        launch((tiles, rows, 1), ((*args, as_argument(wire)), kernel) if isinstance(wire, LiveWire) else (*args, wire))

    return launch_stage
