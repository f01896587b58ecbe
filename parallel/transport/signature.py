"""The summary of a call that ranks compare on the device, and what a difference in it means."""

import hashlib
from collections.abc import Mapping, Sequence

import torch

from ...kernels import workspace_layout as layout
from ...kernels.launch.arguments import OPS
from ...kernels.launch.collectives import ALL_TO_ALL, COLLECTIVES, WITH_GEMM
from ...kernels.wire import DTYPES
from ...toolchain.specialization import Int64

Signature = tuple[Int64, ...]
_CALLS = (
    "close",
    "launch",
    "barrier",
    "all_reduce_rmsnorm",
    "all_reduce with feedback",
    "all_reduce_rmsnorm with feedback",
    *COLLECTIVES,
    *WITH_GEMM.values(),
)
_DTYPES = (None, *DTYPES)
_CONTENT_BITS = 63 - layout.TAG_BITS.value


def make_signature(
    call: str,
    refusals: int,
    numel: int = 0,
    dtype: torch.dtype | None = None,
    op: str = "sum",
    numerics: str = "",
    schedule: str = "",
) -> Signature:
    kind = bytes([_CALLS.index(call), _DTYPES.index(dtype), OPS.index(op)])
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


def describe_splits(lengths: torch.Tensor, signature: Sequence[int]) -> str | None:
    """Names a part of an all-to-all that its two ends disagree on. `lengths` is [rank, sent or expected, peer]."""
    sent, expected = lengths[:, 0], lengths[:, 1].T
    if torch.equal(sent, expected):
        return None
    sender, receiver = (sent != expected).nonzero()[0].tolist()
    rows, expected_rows = (int(each[sender, receiver]) // signature[0] for each in (sent, expected))
    return (
        f"the split sizes do not fit: rank {sender} sends {rows} row(s) to rank {receiver}, "
        f"which expects {expected_rows}"
    )


_DIGESTED = (
    "codec or group_size, gather_codec, channel_scales, or a codec's seed or parameters",
    "kernel, algorithm, islands, shape, chunk_bytes or num_sm",
)


def _fields(words: Sequence[int]) -> dict[str, object]:
    call, dtype, op = (words[1] % 2**24).to_bytes(3, "little")
    # A refusal shifts a rank's calls, which explains any other difference, so it comes first.
    return {
        "the number of calls that were refused before they sent anything": words[1] >> 24,
        "the call": _CALLS[call],
        "the length of a row" if _CALLS[call] == ALL_TO_ALL.name else "length": words[0],
        "dtype": _DTYPES[dtype],
        "op": OPS[op],
        **dict(zip(_DIGESTED, words[2:], strict=True)),
    }


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
