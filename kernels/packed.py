"""The quantize, reduce and dequantize stages on their own, on one device."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch

from ..configs.comm import CommConfig, config_or_default
from .arguments import require_op, require_tensor
from .catalog import codec_of, group_size_of
from .packets import reference_unpack
from .plan import default_tile
from .stage_kernels import dequantize_into, quantize_rows, reduce_to_packets
from .wire import Wire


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
        wire = self._wire
        codes = reference_unpack(self._packets[:, : wire.CODE_BYTES], wire.BITS)
        return self._per_group(codes, wire.code_dtype, wire.GROUP)

    @property
    def scales(self) -> torch.Tensor | None:
        """[groups], or None if the codec has no scales."""
        wire, dtype = self._wire, self._wire.codec.scale_dtype
        section = self._packets[:, wire.CODE_BYTES : wire.CODE_BYTES + wire.scale_bytes]
        return self._per_group(section, dtype, 1)[:, 0] if dtype else None

    def _per_group(self, section: torch.Tensor, dtype: torch.dtype, count: int) -> torch.Tensor:
        groups = -(-self.shape.numel() // self._wire.GROUP)
        return section.flatten().view(dtype).view(-1, count)[:groups]


def quantize(x: torch.Tensor, config: CommConfig | None = None) -> Packed:
    """Encodes a tensor with the config's codec and group size."""
    require_tensor("x", x)
    if x.device.type not in ("cpu", "cuda"):
        raise ValueError(f"x must be on the cpu or a cuda device, not on {x.device}")
    wire = stage_wire(config_or_default(config), x.dtype, x.device.type)
    packets = quantize_rows(x.detach().contiguous().view(1, x.numel()), -(-x.numel() // wire.TILE), wire)[0]
    return Packed(x.shape, packets, wire)


def reduce_packed(inputs: Iterable[Packed], op: str = "sum") -> Packed:
    """Adds quantized tensors in fp32, in order, and quantizes the result, as a shard's owner does."""
    parts = list(inputs)
    require_op(op)
    if not parts or not all(isinstance(part, Packed) for part in parts):
        raise TypeError("inputs must be one or more results of `quantize`")
    if len({(part.shape, part.dtype, part._wire, part._packets.device) for part in parts}) > 1:
        raise ValueError("inputs must agree in shape, dtype, device, codec and group size")
    stacked = torch.stack([part._packets for part in parts])
    return replace(parts[0], _packets=reduce_to_packets(stacked, len(parts) if op == "avg" else None, parts[0]._wire))


def dequantize(packed: Packed) -> torch.Tensor:
    """Decodes into the shape and dtype that were quantized."""
    if not isinstance(packed, Packed):
        raise TypeError(f"packed must be a result of `quantize`, not {type(packed).__name__}")
    out = torch.empty(packed.shape, dtype=packed.dtype, device=packed._packets.device)
    dequantize_into(packed._packets[None], out.view(1, out.numel()), packed._wire)
    return out


def stage_wire(config: CommConfig, dtype: torch.dtype, device_type: str) -> Wire:
    group_size = group_size_of(config)
    return Wire(codec_of(config), dtype, group_size, default_tile(device_type, group_size))
