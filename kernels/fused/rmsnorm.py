"""All-reduce, residual add and RMSNorm in one launch.

The all-reduce is that of a plain call, with the same plan, so even a single row is spread over many programs. They then
wait for each other, which costs less than a second launch, and share out the rows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..chunks import Message
from ..residuals import once_all_arrive
from ..signalling import Comm
from ..trace import span
from .row_sharing import share_rows

_BLOCK_LOG2 = tl.constexpr(11)
_BLOCK = tl.constexpr(1 << _BLOCK_LOG2.value)


class Norm(NamedTuple):
    residual_ptr: Any
    new_residual_ptr: Any
    weight_ptr: Any
    eps: Any
    hidden: Any


@triton.jit
def all_reduce_rmsnorm_kernel(
    comm: Comm,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    message: Message,
    norm: Norm,
    ALL_REDUCE: tl.constexpr,
    WIRE: tl.constexpr,
) -> Any:
    if WIRE.HAS_FEEDBACK:
        comm = once_all_arrive(comm)
    waited = ALL_REDUCE(comm, x_ptr, out_ptr, message, False, WIRE)
    rows = message.numel // norm.hidden
    first, step = share_rows(comm, rows)
    span(comm, "normalize")
    # Nothing else runs on this SM while a row's blocks are loaded, so several are in flight at once.
    BATCH: tl.constexpr = max(1, min(4, WIRE.WARPS * WIRE.VECTOR // 8))
    for row in range(first, rows, step):
        _normalize_row(out_ptr, norm, row * norm.hidden, BATCH)
    return waited


@triton.jit
def rmsnorm_kernel(out_ptr: tl.tensor, norm: Norm) -> None:
    """The second half alone, one row per program, for transports that cannot be fused."""
    _normalize_row(out_ptr, norm, tl.program_id(0).to(tl.int64) * norm.hidden, 1)


@triton.jit
def _normalize_row(out_ptr: tl.tensor, norm: Norm, start: tl.tensor, BATCH: tl.constexpr) -> None:
    """Replaces a row of sums with its normalized form."""
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    squares = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, norm.hidden, BATCH * _BLOCK):
        sums = _load_blocks(out_ptr + start, first, norm.hidden, BATCH)
        residuals = _load_blocks(norm.residual_ptr + start, first, norm.hidden, BATCH)
        for index in tl.static_range(BATCH):
            if index == 0 or first + index * _BLOCK < norm.hidden:
                columns = first + index * _BLOCK + tl.arange(0, _BLOCK)
                residual = (sums[index].to(tl.float32) + residuals[index].to(tl.float32)).to(dtype)
                tl.store(norm.new_residual_ptr + start + columns, residual, columns < norm.hidden)
                squares += residual.to(tl.float32) * residual.to(tl.float32)
    scale = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(_pairwise_sum(squares), norm.hidden.to(tl.float32)) + norm.eps))
    # The compiler may give the second pass another layout than the first.
    tl.debug_barrier()
    for first in range(0, norm.hidden, BATCH * _BLOCK):
        residuals = _load_blocks(norm.new_residual_ptr + start, first, norm.hidden, BATCH)
        weights = _load_blocks(norm.weight_ptr, first, norm.hidden, BATCH)
        for index in tl.static_range(BATCH):
            if index == 0 or first + index * _BLOCK < norm.hidden:
                columns = first + index * _BLOCK + tl.arange(0, _BLOCK)
                values = residuals[index].to(tl.float32) * scale * weights[index].to(tl.float32)
                tl.store(out_ptr + start + columns, values.to(dtype), columns < norm.hidden)


@triton.jit
def _load_blocks(row_ptr: tl.tensor, first: tl.tensor, hidden: tl.tensor, BATCH: tl.constexpr) -> tl.tuple:
    blocks: tl.tuple = ()
    for index in tl.static_range(BATCH):
        columns = first + index * _BLOCK + tl.arange(0, _BLOCK)
        blocks += (tl.load(row_ptr + columns, columns < hidden, other=0.0),)
    return blocks


@triton.jit
def _pairwise_sum(block: tl.tensor) -> tl.tensor:
    """The order of `tl.sum` depends on the number of warps, and so would a row's bits on the size of its batch."""
    for level in tl.static_range(1, _BLOCK_LOG2):
        block = tl.sum(tl.reshape(block, (_BLOCK >> level, 2)), 1)
    return tl.sum(block)
