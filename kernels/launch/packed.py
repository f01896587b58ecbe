"""The quantize, reduce and dequantize stages on their own, on one device."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from ...configs.codec import sent_with_codes, takes_context
from ...configs.comm import CommConfig, config_or_default
from ...configs.units import cdiv
from ...toolchain.launcher import emulated_gpu
from ..context import NO_CONTEXT, Context, with_codecs
from ..packets import reference_unpack
from ..wire import Tiling, Wire
from .arguments import plain, require_count, require_op, require_tensor
from .catalog import largest_group_of, wire_of
from .resources import default_tile
from .stage_kernels import bind_dequantize, bind_quantize, bind_reduce


@dataclass(frozen=True, eq=False)
class Packed:
    """A quantized tensor, in the packets that the collectives send."""

    shape: torch.Size
    _packets: torch.Tensor = field(repr=False)  # uint8 [tiles, bytes]
    _wire: Wire = field(repr=False)
    _context: Context = field(repr=False)
    _sent_by: tuple[int | None, int] = field(default=(0, 0), repr=False)  # The rank, or None for a sum, and the call.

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
        """[groups], or None if the codec has no scales, or has named values instead."""
        return None if self._wire.codec.group_values else self.group_values.get("scales")

    @property
    def group_values(self) -> dict[str, torch.Tensor]:
        """All that travels with the codes, by name, as [groups] or [groups, count]."""
        found = {}
        for each, section in zip(sent_with_codes(self._wire.codec), self._wire.SECTIONS, strict=True):
            section_bytes = self._packets[:, section.START : section.START + section.COUNT * each.dtype.itemsize]
            found[each.name] = self._per_group(section_bytes, each.dtype, each.per_group).squeeze(1)
        return found

    def _per_group(self, section: torch.Tensor, dtype: torch.dtype, count: int) -> torch.Tensor:
        groups = cdiv(self.shape.numel(), self._wire.GROUP)
        return section.flatten().view(dtype).view(-1, count)[:groups]


def quantize(x: torch.Tensor, config: CommConfig | None = None, *, rank: int = 0, call: int = 0) -> Packed:
    """Encodes a tensor with the config's codec and group size. `rank` and `call` choose the seed of a context."""
    require_tensor("x", x)
    require_count("rank", rank)
    require_count("call", call)
    if x.device.type not in ("cpu", "cuda"):
        raise ValueError(f"x must be on the cpu or a cuda device, not on {x.device}")
    wire, values = stage_wire(config_or_default(config), x.dtype, x.device.type), plain(x).view(1, x.numel())
    context = with_codecs(NO_CONTEXT, wire, x.device, call)
    packets = torch.empty(1, cdiv(x.numel(), wire.TILE), wire.PACKET_BYTES, dtype=torch.uint8, device=x.device)
    bind_quantize(values, 0, wire, context)(values, packets, 0, rank)
    return Packed(x.shape, packets[0], wire, context, (rank, call))


def reduce_packed(inputs: Iterable[Packed], op: str = "sum") -> Packed:
    """Adds quantized tensors in fp32, in order, and quantizes the result, as a shard's owner does."""
    parts = list(inputs)
    require_op(op)
    if not parts or not all(isinstance(part, Packed) for part in parts):
        raise TypeError("inputs must be one or more results of `quantize`")
    if (
        len({(part.shape, part.dtype, part._wire.numerics, part._wire.TILE, part._packets.device) for part in parts})
        > 1
    ):
        raise ValueError("inputs must agree in shape, dtype, device, codec and group size")
    wire, (_, call) = parts[0]._wire, parts[0]._sent_by
    if takes_context(wire.codec.decode) and any(part._sent_by != (rank, call) for rank, part in enumerate(parts)):
        raise ValueError(f"{wire.codec} decodes with a seed, so inputs[r] must be quantized with rank=r, and one call")
    stacked = torch.stack([part._packets for part in parts])
    packets, context = stacked.new_empty(stacked.shape[1], wire.gather.PACKET_BYTES), parts[0]._context
    bind_reduce(packets, len(parts) if op == "avg" else None, wire, context)(stacked, packets, 0, 0)
    return Packed(parts[0].shape, packets, wire.gather, context, (None, call))


def dequantize(packed: Packed) -> torch.Tensor:
    """Decodes into the shape and dtype that were quantized."""
    if not isinstance(packed, Packed):
        raise TypeError(f"packed must be a result of `quantize`, not {type(packed).__name__}")
    out = torch.empty(packed.shape, dtype=packed.dtype, device=packed._packets.device)
    run = bind_dequantize(out, 0, packed._wire, packed._context)
    run(packed._packets[None], out.view(1, out.numel()), 0, packed._sent_by[0] or 0)
    return out


def stage_wire(config: CommConfig, dtype: torch.dtype, device_type: str) -> Wire:
    device_type = "cuda" if emulated_gpu.get() else device_type
    tile = default_tile(device_type, largest_group_of(config))
    return wire_of(config, Tiling(dtype, tile, device_type, for_stage_kernels=True))
