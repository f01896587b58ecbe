"""The summary of a call that ranks compare on the device, and what a difference in it means."""

import hashlib
from collections.abc import Mapping, Sequence

import torch

from ..kernels import layout
from ..kernels.arguments import OPS
from ..kernels.wire import DTYPES
from ..toolchain.specialization import Int64

_COLLECTIVES = (
    "close",
    "launch",
    "barrier",
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "all_reduce_rmsnorm",
    "all_reduce with feedback",
    "permute",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "all_gather_matmul",
)
_DTYPES = (None, *DTYPES)
_CONTENT_BITS = 63 - layout.TAG_BITS.value


def make_signature(
    collective: str,
    refusals: int,
    numel: int = 0,
    dtype: torch.dtype | None = None,
    op: str = "sum",
    numerics: str = "",
    schedule: str = "",
) -> tuple[Int64, ...]:
    kind = bytes([_COLLECTIVES.index(collective), _DTYPES.index(dtype), OPS.index(op)])
    words = (numel, int.from_bytes(kind, "little") | refusals << 24, _digest(numerics), _digest(schedule))
    return tuple(Int64(word % 2**_CONTENT_BITS) for word in words)


def describe_mismatch(published: Mapping[int, Sequence[int]], author: int) -> str:
    """Names what differs, from the signatures of the ranks that have reached the call, and the rank that noticed."""
    own = _fields(published[author])
    for rank, words in published.items():
        other = _fields(words)
        for name in own:
            if own[name] != other[name]:
                values = "" if name in _DIGESTED else f": {own[name]} on rank {author}, {other[name]} on rank {rank}"
                return f"ranks {author} and {rank} differ in {name}{values}"
    return f"rank {author} found that a peer made a different call"


_DIGESTED = ("codec or group_size", "kernel, algorithm, islands, shape, chunk_bytes or num_sm")


def _fields(words: Sequence[int]) -> dict[str, object]:
    collective, dtype, op = (words[1] % 2**24).to_bytes(3, "little")
    # A refusal shifts a rank's calls, which explains any other difference, so it comes first.
    return {
        "the number of calls refused for a bad argument": words[1] >> 24,
        "the call": _COLLECTIVES[collective],
        "length": words[0],
        "dtype": _DTYPES[dtype],
        "op": OPS[op],
        **dict(zip(_DIGESTED, words[2:], strict=True)),
    }


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
