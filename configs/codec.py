"""How values are represented on the wire."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .checks import require_callable, require_group_size, require_jit

_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.uint8, None)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Codec:
    """A pair of Triton functions with their PyTorch twins. Values are fp32 tensors of shape [groups, group_size].

    Attributes:
        name: Labels results and figures.
        bits: Bits per code: 8, 6 or 4, the low ones of each uint8. None sends the values in the tensor's own dtype.
        encode: `encode(values) -> (codes, scales)`: uint8 codes, and one scale per group.
        decode: `decode(codes, scales) -> values`.
        reference_encode: `encode` in PyTorch, giving the same bits.
        reference_decode: `decode` in PyTorch, giving the same bits.
        error: `error(magnitudes)` bounds `|decode(encode(x)) - x|` for every x with `|x| <= magnitudes`, in fp64.
            Only `error_bound` needs it.
        group_size: Values per scale, unless the config says otherwise.
        scale_dtype: How scales travel. With None they are not sent, and `decode` gets ones.
        rotated: Whether each group is rotated before `encode` and back after the last `decode`.
        group_sizes: The only group sizes that it can take, if there are limits.
    """

    name: str
    bits: int | None
    encode: Any
    decode: Any
    reference_encode: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
    reference_decode: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    error: Callable[[torch.Tensor], torch.Tensor] | None = None
    group_size: int = 128
    scale_dtype: torch.dtype | None = torch.float32
    rotated: bool = False
    group_sizes: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a codec needs a name, not {self.name!r}")
        if self.bits not in (8, 6, 4, None):
            raise ValueError(f"bits must be 8, 6, 4 or None, not {self.bits!r}")
        if self.rotated and self.bits is None:
            raise ValueError("rotated values may not fit the tensor's dtype, so a rotated codec needs bits")
        if self.scale_dtype not in _SCALE_DTYPES:
            raise ValueError(f"scale_dtype must be one of {_SCALE_DTYPES}, not {self.scale_dtype!r}")
        require_group_size(self.group_size)
        for field in ("encode", "decode"):
            require_jit(field, getattr(self, field))
            require_callable(f"reference_{field}", getattr(self, f"reference_{field}"))

    def __repr__(self) -> str:
        return f"Codec({self.name!r})"

    def round_trip(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """What a peer decodes when these values of a `dtype` tensor are sent, in PyTorch."""
        codes, scales = self.reference_encode(values)
        scales = torch.ones_like(scales) if self.scale_dtype is None else scales.to(self.scale_dtype)
        codes = codes.to(torch.uint8) & (2**self.bits - 1) if self.bits else codes.to(dtype)
        return self.reference_decode(codes, scales)
