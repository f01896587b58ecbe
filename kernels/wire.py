"""`WIRE`: what a kernel knows at compile time about its codec, its tiles and their packets."""

import collections
import functools
import hashlib
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..configs.codec import Codec, has_context, sent_with_codes, takes_context
from ..configs.units import cdiv
from ..toolchain.specialization import source_digest
from .noise import GATHER_PHASE, INPUT_PHASE, ISLAND_PHASE

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_WARP, _VECTOR_BYTES = 32, 16
_BYTES_IN_FLIGHT_PER_THREAD = 128  # With 8 warps, that is 32 KiB for an SM.


class Format(NamedTuple):
    codec: Codec
    group_size: int


class Tiling(NamedTuple):
    """What the phases of a call have in common."""

    dtype: torch.dtype
    tile: int
    device_type: str
    tagged: bool = False
    for_stage_kernels: bool = False
    channel_alignment: int = 0  # With channel scales, a number that divides the first channel of every tile.
    largest_batch: int = 8
    has_feedback: bool = False
    clears_residuals: bool = False  # As it takes the input's.
    keeps_own_tile: bool = False  # In a one-shot of 2 ranks.


class Plane(NamedTuple):
    """Some bits of every code of a packet. The wider planes come first, and hold the lower bits."""

    BITS: int  # 8 stands for whole codes, of whatever dtype.
    SHIFT: int


class Section(NamedTuple):
    """Where a packet has the scales, or one of the codec's named values."""

    DTYPE: Any
    START: int
    COUNT: int
    SHAPE: tuple[int, ...]
    FIRST_WORD: int  # Among the packet's tagged words.


class Wire:
    """Kernels take this as the constexpr `WIRE`, and read its upper-case attributes.

    It describes the phase in which the inputs travel. `ISLAND` and `GATHER` describe the later ones, and are this same
    object unless the gather has a format of its own, or a seed or a residual depends on the phase.

    Triton hashes a constexpr by its `cache_key`. This one covers the codec's source, so editing a codec recompiles.
    """

    gather: "Wire"
    island: "Wire"
    HAS_CONTEXT: bool
    PHASE: int

    def __init__(self, own: Format, gather: Format, tiling: Tiling) -> None:
        has_seeds = has_context(own.codec) or has_context(gather.codec)
        has_phases = has_seeds or tiling.has_feedback
        self.gather = Wire.__new__(Wire) if has_phases or gather != own else self
        self.island = Wire.__new__(Wire) if has_phases else self
        phases = [(self.gather, gather, GATHER_PHASE), (self.island, own, ISLAND_PHASE)]
        phases = [*(each for each in phases if each[0] is not self), (self, own, INPUT_PHASE)]
        for wire, (codec, group_size), phase in phases:
            wire.gather, wire.island, wire.HAS_CONTEXT, wire.PHASE = self.gather, self.island, has_seeds, phase.value
            wire._lay_out(codec, group_size, tiling)
        # Every phase's packets lie in slots of one size, unless a backend sends them whole.
        slot_bytes = 0 if tiling.for_stage_kernels else max(self.PACKET_BYTES, self.gather.PACKET_BYTES)
        for wire, _, _ in phases:
            wire.PACKET_BYTES = slot_bytes or wire.PACKET_BYTES
            wire._schedule(tiling)
            wire._identify(tiling)

    def _lay_out(self, codec: Codec, group_size: int, tiling: Tiling) -> None:
        """A packet is one tile's codes, then its scales, padded to 16 bytes."""
        dtype, tile = tiling.dtype, tiling.tile
        self.codec, self.dtype, self.code_dtype = codec, dtype, torch.uint8 if codec.bits else dtype
        self.DTYPE, self.CODE_DTYPE = _triton_dtype(dtype), _triton_dtype(self.code_dtype)
        self.ENCODE, self.DECODE, self.ROTATED = codec.encode, codec.decode, codec.rotated
        self.ENCODE_TAKES_CONTEXT, self.DECODE_TAKES_CONTEXT = takes_context(codec.encode), takes_context(codec.decode)
        # The built-in functions treat each group alone, so they can take several tiles at once.
        self.TAKES_BATCHES = all(each.__module__.startswith(__package__) for each in (codec.encode, codec.decode))
        self.TILE, self.GROUP, self.ROWS = tile, group_size, tile // group_size
        self.BITS, self.GROUP_LOG2 = codec.bits or 8 * dtype.itemsize, group_size.bit_length() - 1
        self.CODE_BYTES, self.CHANNEL_ALIGNMENT = tile * self.BITS // 8, tiling.channel_alignment
        self.IS_QUANTIZED, self.HAS_FEEDBACK = codec.bits is not None, tiling.has_feedback
        self.HAS_RESIDUAL = self.HAS_FEEDBACK and self.IS_QUANTIZED
        self.CLEARS_RESIDUALS = tiling.clears_residuals and self.PHASE == INPUT_PHASE
        self.KEEPS_OWN_TILE = tiling.keeps_own_tile
        widths = [8] if self.BITS >= 8 else [each for each in (4, 2, 1) if self.BITS & each]
        self.PLANES = tuple(Plane(each, sum(widths[:index])) for index, each in enumerate(widths))
        self.PLANE_COUNT = len(widths)
        # As tagged words, a run of 8 codes fills whole words, and each scale takes a word.
        self.TAGGED_BITS = max(4, 1 << (self.BITS - 1).bit_length())
        self.WORDS_PER_RUN = self.TAGGED_BITS // 4

        sections, end, self.TAGGED_WORDS = [], self.CODE_BYTES, self.WORDS_PER_RUN * tile // 8
        for each in sent_with_codes(codec):
            start, count = cdiv(end, each.dtype.itemsize) * each.dtype.itemsize, self.ROWS * each.per_group
            sections.append(Section(_triton_dtype(each.dtype), start, count, each.shape(self.ROWS), self.TAGGED_WORDS))
            end, self.TAGGED_WORDS = start + count * each.dtype.itemsize, self.TAGGED_WORDS + count
        self.SECTIONS, self.SECTION_COUNT = tuple(sections), len(sections)
        self.scale_bytes, self.PACKET_BYTES = end - self.CODE_BYTES, cdiv(end, 16) * 16

    def _schedule(self, tiling: Tiling) -> None:
        # A short message waits for one thread's instructions, so small tiles have just 8 values for each thread.
        self.num_warps = self.WARPS = max(1, min(8 if tiling.device_type == "cuda" else 4, self.TILE // (8 * _WARP)))
        # The values in one wide access to the tensor, and the tiles or packets that are loaded before any is used.
        self.VECTOR = self.TILE_BATCH = self.PACKET_BATCH = 1  # A CPU prefetches and reorders by itself.
        if tiling.device_type == "cuda":
            values = _BYTES_IN_FLIGHT_PER_THREAD * _WARP * self.WARPS // self.TILE
            values //= 2 if tiling.for_stage_kernels else 1  # Two of their programs share an SM, and its registers.
            self.VECTOR = _VECTOR_BYTES // self.dtype.itemsize
            value_bytes = 8 if tiling.has_feedback else self.dtype.itemsize  # With its residual, rounded up.
            self.TILE_BATCH = max(1, min(values // value_bytes, tiling.largest_batch))
            code_bytes = self.code_dtype.itemsize * (2 if tiling.has_feedback else 1)  # Errors take registers too.
            self.PACKET_BATCH = max(1, min(values // code_bytes, tiling.largest_batch))
        self.BATCH_SIZES = self.PACKET_BATCH.bit_length()
        # A shortcut is written for the codec's own group size, and for threads that store two runs of 8 or more.
        is_usual = (self.GROUP, self.VECTOR, tiling.tagged) == (self.codec.group_size, 8, False)
        is_usual &= self.TILE >= 16 * _WARP * self.WARPS
        self.HAS_SHORTCUT = is_usual and self.codec.shortcut is not None
        self.SHORTCUT = self.codec.shortcut

    def _identify(self, tiling: Tiling) -> None:
        """The later phases' wires come first."""
        gather = self.gather
        is_gathers_format = (self.codec, self.GROUP) == (gather.codec, gather.GROUP)
        self.IS_FINAL = is_gathers_format or tiling.for_stage_kernels  # Whether its values may go to the output.
        self.KEEPS_ROTATION = self.ROTATED and gather.ROTATED and self.GROUP == gather.GROUP
        sources = source_digest(self.ENCODE), source_digest(self.DECODE)
        sent = [(str(each.DTYPE), each.SHAPE[1:]) for each in self.SECTIONS]
        kind = f"{sources} {self.BITS} {self.ROTATED} {sent} {self.GROUP}"
        # What decides the bits of a result. The tile does not.
        self.numerics: str = f"{kind} {_digest_context(self.codec)} {'' if is_gathers_format else gather.numerics}"
        shape = self.DTYPE, self.TILE, self.PACKET_BYTES, self.WARPS, self.VECTOR, self.TILE_BATCH, self.PACKET_BATCH
        shortcut = self.HAS_SHORTCUT and source_digest(self.SHORTCUT)
        extras = self.PHASE, list(self.codec.parameters), self.CHANNEL_ALIGNMENT, self.IS_FINAL, self.TAKES_BATCHES
        variant = self.HAS_FEEDBACK, self.CLEARS_RESIDUALS, self.KEEPS_OWN_TILE
        key = f"{kind} {shape} {extras} {variant} {shortcut} {gather is not self and gather.cache_key}"
        self.cache_key: str = hashlib.sha256(key.encode()).hexdigest()

    @property
    def GATHER(self) -> tl.constexpr:
        return tl.constexpr(self.gather)  # Triton 3.6 cannot pass a bare object to a function.

    @property
    def ISLAND(self) -> tl.constexpr:
        return tl.constexpr(self.island)

    @property
    def CODEC_CONTEXT(self) -> type:
        """The named tuple that the codec takes as its `context`."""
        return _context_type(tuple(self.codec.parameters))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Wire) and self.cache_key == other.cache_key

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def __repr__(self) -> str:
        return f"Wire_{self.cache_key[:16]}"


@functools.cache
def _context_type(parameters: tuple[str, ...]) -> type:
    return collections.namedtuple("CodecContext", ["seed", "positions", *parameters])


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
