"""The quantize, reduce and dequantize stages on their own, on one device."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import triton
import triton.language as tl

from ..configs.comm import CommConfig, config_or_default
from ..toolchain.launcher import launch
from .arguments import require_op, require_tensor
from .catalog import codec_of, group_size_of
from .plan import default_tile
from .stages import dequantize_stage, encode_tile, packet_at, quantize_stage, reduce_stage, store_packet
from .wire import Wire

# Two programs fit on an SM. Without a limit of ours, ptxas may spill to fit more.
STAGE_REGISTERS = 128


@dataclass(frozen=True, eq=False)
class Packed:
    """A quantized tensor, in the packets that the collectives send."""

    shape: torch.Size
    _packets: torch.Tensor = field(repr=False)  # uint8 [tiles, bytes]
    _wire: Wire = field(repr=False)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the tensor that was quantized."""
        return self._wire.dtype

    @property
    def nbytes(self) -> int:
        return self._packets.numel()

    @property
    def codes(self) -> torch.Tensor:
        """[groups, group size]. In a group that is not finite, they mean nothing."""
        return self._section(0, self._wire.CODE_BYTES, self._wire.code_dtype, self._wire.GROUP)

    @property
    def scales(self) -> torch.Tensor | None:
        """[groups], or None if the codec has no scales."""
        wire, dtype = self._wire, self._wire.codec.scale_dtype
        return self._section(wire.CODE_BYTES, wire.scale_bytes, dtype, 1)[:, 0] if dtype else None

    def _section(self, start: int, size: int, dtype: torch.dtype, per_group: int) -> torch.Tensor:
        groups = -(-self.shape.numel() // self._wire.GROUP)
        return self._packets[:, start : start + size].flatten().view(dtype).view(-1, per_group)[:groups]


@triton.jit
def quantize_kernel(x_ptr: tl.tensor, numel: tl.int64, packets_ptr: tl.tensor, WIRE: tl.constexpr) -> None:
    tile = tl.program_id(0)
    quantize_stage(x_ptr, numel, tile, 1, packet_at(packets_ptr, tile, WIRE), WIRE)


@triton.jit
def reduce_kernel(
    stacked_ptr: tl.tensor, count: tl.int64, packets_ptr: tl.tensor, AVERAGE: tl.constexpr, WIRE: tl.constexpr
) -> None:
    tile = tl.program_id(0)
    total = reduce_stage(packet_at(stacked_ptr, tile, WIRE), tl.num_programs(0), count, AVERAGE, WIRE)
    codes, scales = encode_tile(total, WIRE)
    store_packet(packet_at(packets_ptr, tile, WIRE), codes, scales, WIRE)


@triton.jit
def dequantize_kernel(packets_ptr: tl.tensor, out_ptr: tl.tensor, numel: tl.int64, WIRE: tl.constexpr) -> None:
    tile = tl.program_id(0)
    dequantize_stage(packet_at(packets_ptr, tile, WIRE), out_ptr, numel, tile, 1, WIRE)


def quantize(x: torch.Tensor, config: CommConfig | None = None) -> Packed:
    """Encodes a tensor with the config's codec and group size."""
    require_tensor("x", x)
    if x.device.type not in ("cpu", "cuda"):
        raise ValueError(f"x must be on the cpu or a cuda device, not on {x.device}")
    wire = stage_wire(config_or_default(config), x.dtype, x.device.type)
    packets = _empty_packets(wire, -(-x.numel() // wire.TILE), x.device)
    launch_per_tile(quantize_kernel, packets, wire, x.contiguous(), x.numel(), packets)
    return Packed(x.shape, packets, wire)


def reduce_packed(inputs: Iterable[Packed], op: str = "sum") -> Packed:
    """Adds quantized tensors in fp32, in order, and quantizes the result, as a shard's owner does."""
    parts = list(inputs)
    require_op(op)
    if not parts or not all(isinstance(part, Packed) for part in parts):
        raise TypeError("inputs must be one or more results of `quantize`")
    if len({(part.shape, part.dtype, part._wire, part._packets.device) for part in parts}) > 1:
        raise ValueError("inputs must agree in shape, dtype, device, codec and group size")
    first = parts[0]
    packets = _empty_packets(first._wire, len(first._packets), first._packets.device)
    stacked = torch.stack([part._packets for part in parts])
    launch_per_tile(reduce_kernel, packets, first._wire, stacked, len(parts), packets, op == "avg")
    return replace(first, _packets=packets)


def dequantize(packed: Packed) -> torch.Tensor:
    """Decodes into the shape and dtype that were quantized."""
    if not isinstance(packed, Packed):
        raise TypeError(f"packed must be a result of `quantize`, not {type(packed).__name__}")
    out = torch.empty(packed.shape, dtype=packed.dtype, device=packed._packets.device)
    launch_per_tile(dequantize_kernel, packed._packets, packed._wire, packed._packets, out, out.numel())
    return out


def stage_wire(config: CommConfig, dtype: torch.dtype, device_type: str) -> Wire:
    group_size = group_size_of(config)
    return Wire(codec_of(config), dtype, group_size, default_tile(device_type, group_size))


def _empty_packets(wire: Wire, tiles: int, device: torch.device) -> torch.Tensor:
    return torch.empty(tiles, wire.PACKET_BYTES, dtype=torch.uint8, device=device)


def launch_per_tile(kernel: Any, packets: torch.Tensor, wire: Wire, *args: Any) -> None:
    launch(kernel, len(packets), *args, wire, num_warps=wire.num_warps, maxnreg=STAGE_REGISTERS)
