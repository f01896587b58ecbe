"""The compile-time description of a packet: one tile's codes, then its scales, padded to 16 bytes."""

import hashlib
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..configs.codec import Codec, has_context, sent_with_codes, takes_context
from ..configs.comm import CommConfig
from ..configs.units import cdiv
from ..toolchain.specialization import source_digest
from .channel_scaling import scaling_dtype
from .codec_calls import live_decode, live_encode
from .codecs.contract import require_contract
from .codecs.integer import INT8_HADAMARD
from .launch.catalog import CODECS, codec_of, gather_config_of, group_size_of
from .live_wire import LiveWire

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_WARP, _VECTOR_BYTES = 32, 16
_BYTES_IN_FLIGHT_PER_THREAD = 128  # With 8 warps, that is 32 KiB for an SM.
_LARGEST_BATCH = 8


class Section(NamedTuple):
    """Where a packet has the scales, or one of the codec's named values."""

    DTYPE: Any
    START: int
    COUNT: int
    SHAPE: tuple[int, ...]
    FIRST_WORD: int  # Among the packet's tagged words.


class Wire:
    """Kernels take this as the constexpr `WIRE`, and read its upper-case attributes.

    Triton hashes a constexpr by its `cache_key`. This one covers the codec's source, so editing a codec recompiles.

    Args:
        channel_alignment: With channel scales, a number that divides the first channel of every tile.
        gather: The codec and the group size of the all-gather phase, whose wire kernels read as `GATHER`.
    """

    gather: "Wire"
    SCALES_CHANNELS: bool
    CHANNEL_ALIGNMENT: int
    SCALING_DTYPE: Any
    numerics: str
    cache_key: str

    def __init__(
        self,
        codec: Codec,
        dtype: torch.dtype,
        group_size: int,
        tile: int,
        device_type: str,
        tagged: bool = False,
        for_stage_kernels: bool = False,
        channel_alignment: int = 0,
        gather: tuple[Codec, int] | None = None,
    ) -> None:
        phases = [self, Wire.__new__(Wire)] if gather and gather != (codec, group_size) else [self]
        formats = [(codec, group_size), *([gather] if gather else [])]
        for wire, (own_codec, own_group_size) in zip(phases, formats, strict=False):
            wire._lay_out(own_codec, dtype, own_group_size, tile)
        # A thread has enough values for a 16-byte store of codes, or one such run, and enough registers not to spill.
        per_thread = 8 if tagged else _VECTOR_BYTES * (2 if min(wire.BITS for wire in phases) < 8 else 1)
        # Both phases' packets lie in slots of one size, unless a backend sends them whole.
        stride = 0 if for_stage_kernels else max(wire.PACKET_BYTES for wire in phases)
        self.HAS_CONTEXT = any(has_context(wire.codec) for wire in phases)
        self.IS_LIVE = self.HAS_CONTEXT or bool(channel_alignment) or any(wire.HAS_NAMED_VALUES for wire in phases)
        for wire in reversed(phases):
            wire.gather, wire.HAS_CONTEXT, wire.IS_LIVE = phases[-1], self.HAS_CONTEXT, self.IS_LIVE
            wire.SCALES_CHANNELS, wire.CHANNEL_ALIGNMENT = bool(channel_alignment), channel_alignment
            wire.SCALING_DTYPE = _triton_dtype(scaling_dtype(dtype) if channel_alignment else torch.float32)
            wire.PACKET_BYTES = stride or wire.PACKET_BYTES
            wire._schedule(max(1, min(8, tile // (per_thread * _WARP))), device_type, tagged, for_stage_kernels)
            wire._identify()

    def _lay_out(self, codec: Codec, dtype: torch.dtype, group_size: int, tile: int) -> None:
        if codec not in CODECS.values():
            require_contract(codec, group_size)
        self.codec = codec
        self.dtype = dtype
        self.code_dtype = torch.uint8 if codec.bits else dtype
        self.BITS = codec.bits or 8 * dtype.itemsize
        self.ENCODE, self.DECODE = self.FUNCTIONS = codec.encode, codec.decode
        self.LIVE_ENCODE, self.LIVE_DECODE = live_encode, live_decode
        self.ENCODE_TAKES_CONTEXT, self.DECODE_TAKES_CONTEXT = map(takes_context, self.FUNCTIONS)
        self.TILE, self.GROUP, self.ROWS = tile, group_size, tile // group_size
        self.ROTATED, self.GROUP_LOG2 = codec.rotated, group_size.bit_length() - 1
        self.CODE_DTYPE = _triton_dtype(self.code_dtype)
        self.CODE_BYTES = tile * self.BITS // 8
        # As tagged words, each run of 8 codes gives one word to each plane, and each scale takes a word.
        self.TAGGED_BITS = max(4, 1 << (self.BITS - 1).bit_length())
        self.PLANES = self.TAGGED_BITS // 4

        self.HAS_NAMED_VALUES, sections, self.scale_bytes = bool(codec.group_values), [], 0
        end, self.TAGGED_WORDS = self.CODE_BYTES, self.PLANES * tile // 8
        for each in sent_with_codes(codec):
            start, count = cdiv(end, each.dtype.itemsize) * each.dtype.itemsize, self.ROWS * each.per_group
            sections.append(Section(_triton_dtype(each.dtype), start, count, each.shape(self.ROWS), self.TAGGED_WORDS))
            end, self.TAGGED_WORDS = start + count * each.dtype.itemsize, self.TAGGED_WORDS + count
        self.SECTIONS, self.SECTION_COUNT = tuple(sections), len(sections)
        self.SCALE_DTYPE = sections[0].DTYPE if sections else None
        self.scale_bytes, self.PACKET_BYTES = end - self.CODE_BYTES, cdiv(end, 16) * 16

    def _schedule(self, num_warps: int, device_type: str, tagged: bool, for_stage_kernels: bool) -> None:
        self.num_warps = self.WARPS = num_warps
        # The values in one wide access to the tensor, and the tiles or packets that are loaded before any is used.
        self.VECTOR = self.TILE_BATCH = self.PACKET_BATCH = 1  # A CPU prefetches and reorders by itself.
        if device_type == "cuda":
            values = _BYTES_IN_FLIGHT_PER_THREAD * _WARP * num_warps // self.TILE
            values //= 2 if for_stage_kernels else 1  # Two of their programs share an SM, and its registers.
            self.VECTOR = _VECTOR_BYTES // self.dtype.itemsize
            self.TILE_BATCH = max(1, min(values // self.dtype.itemsize, _LARGEST_BATCH))
            self.PACKET_BATCH = max(1, min(values // self.code_dtype.itemsize, _LARGEST_BATCH))
        # It needs 16 values for each thread, and stores them in runs of 8.
        self.DECODES_BY_DOT = self.codec is INT8_HADAMARD and (self.GROUP, self.VECTOR) == (64, 8) and not tagged
        self.BATCH_SIZES = self.PACKET_BATCH.bit_length()

    def _identify(self) -> None:
        """The gather phase's wire comes first."""
        gather = self.gather
        self.KEEPS_ROTATION = self.ROTATED and gather.ROTATED and self.GROUP == gather.GROUP
        sources = [source_digest(function) for function in self.FUNCTIONS]
        sent = [(str(each.DTYPE), each.SHAPE[1:]) for each in self.SECTIONS]
        kind = f"{sources} {self.BITS} {self.ROTATED} {sent} {self.HAS_NAMED_VALUES} {self.GROUP}"
        # What decides the bits of a result. The tile does not.
        self.numerics = f"{kind} {_digest_context(self.codec)} {gather.numerics if gather is not self else ''}"
        shape = self.CODE_DTYPE, self.TILE, self.VECTOR, self.TILE_BATCH, self.PACKET_BATCH, self.DECODES_BY_DOT
        live = self.IS_LIVE and (source_digest(live_encode), source_digest(live_decode), list(self.codec.parameters))
        scaling = self.CHANNEL_ALIGNMENT, self.SCALING_DTYPE
        key = kind, shape, self.PACKET_BYTES, self.WARPS, live, self.HAS_CONTEXT, scaling
        self.cache_key = hashlib.sha256(f"{key} {gather is not self and gather.cache_key}".encode()).hexdigest()

    @property
    def GATHER(self) -> tl.constexpr:
        return tl.constexpr(self.gather)  # Triton 3.6 cannot pass a bare object to a function.

    @property
    def bits_per_value(self) -> float:
        """Averaged over the two phases."""
        return sum(4 * (wire.CODE_BYTES + wire.scale_bytes) / wire.TILE for wire in (self, self.gather))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Wire) and self.cache_key == other.cache_key

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def __repr__(self) -> str:
        return f"Wire_{self.cache_key[:16]}"


AnyWire = Wire | LiveWire


def wire_of(config: CommConfig, dtype: torch.dtype, tile: int, device_type: str, **options: Any) -> Wire:
    gather = gather_config_of(config)
    formats = [(codec_of(each), group_size_of(each)) for each in (config, gather)]
    return Wire(formats[0][0], dtype, formats[0][1], tile, device_type, gather=formats[1], **options)


def _triton_dtype(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def _digest_context(codec: Codec) -> str:
    if not has_context(codec):
        return ""
    digest = hashlib.sha256(str(codec.seed).encode())
    for name, each in codec.parameters.items():
        if isinstance(each, torch.Tensor):
            digest.update(f"{name} {each.dtype} {each.shape}".encode())
            digest.update(each.flatten().view(torch.uint8).numpy().tobytes())
        else:
            digest.update(f"{name} {each!r}".encode())
    return digest.hexdigest()
