"""The compile-time description of a packet: one tile's codes, then its scales, padded to 16 bytes."""

import hashlib

import torch
import triton.language as tl

from ..configs.codec import Codec
from ..toolchain.specialization import source_digest

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_WIRE_DTYPES = {**DTYPES, torch.uint8: tl.uint8}


class Wire:
    """Kernels take this as the constexpr `WIRE`, and read its upper-case attributes.

    Triton hashes a constexpr by its `cache_key`. This one covers the codec's source, so editing a codec recompiles.
    """

    def __init__(self, codec: Codec, dtype: torch.dtype, group_size: int, tile: int) -> None:
        self.codec = codec
        self.dtype = dtype
        self.code_dtype = torch.uint8 if codec.bits else dtype
        self.BITS = codec.bits or 8 * dtype.itemsize
        self.ENCODE, self.DECODE = codec.encode, codec.decode
        self.TILE, self.GROUP, self.ROWS = tile, group_size, tile // group_size
        self.ROTATED, self.GROUP_LOG2 = codec.rotated, group_size.bit_length() - 1
        self.CODE_DTYPE = _WIRE_DTYPES[self.code_dtype]
        self.SCALE_DTYPE = _WIRE_DTYPES[codec.scale_dtype] if codec.scale_dtype else None
        self.CODE_BYTES = tile * self.BITS // 8
        self.scale_bytes = self.ROWS * codec.scale_dtype.itemsize if codec.scale_dtype else 0
        self.PACKET_BYTES = self.CODE_BYTES + -(-self.scale_bytes // 16) * 16
        # What decides the bits of a result. The tile does not.
        sources = [source_digest(function) for function in (codec.encode, codec.decode)]
        self.numerics = f"{sources} {self.BITS} {self.ROTATED} {self.SCALE_DTYPE} {group_size}"
        self.cache_key = hashlib.sha256(f"{self.numerics} {self.CODE_DTYPE} {tile}".encode()).hexdigest()

    @property
    def num_warps(self) -> int:
        """Enough values per thread for a 16-byte store of codes, and enough registers per thread not to spill."""
        return max(1, min(8, self.TILE * (4 if self.BITS < 8 else 8) // 8 // (16 * 32)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Wire) and self.cache_key == other.cache_key

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def __repr__(self) -> str:
        return f"Wire_{self.cache_key[:16]}"
