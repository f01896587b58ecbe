"""Error feedback on the device: a value gets its residual before it is rounded, and its error becomes the new one.

Each phase that rounds has a residual, in fp32 and in the tensor's own units: not scaled, and not rotated. `load_tile`
adds the input's, and `encode_tile` does the rest, so an algorithm never has to.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..toolchain.specialization import Int32
from .chunks import Cut, Message
from .context import Context, load_scales
from .noise import INPUT_PHASE
from .signalling import Comm, Waited, wait

GRANULE = tl.constexpr(16)  # A residual ends on a multiple of this, so that its mask never cuts a wide access.


class Residual(NamedTuple):
    """`Context.residuals` has one for each phase. A rank keeps only the shards of a sum that it rounds."""

    ptr: Any
    sharers: Any  # A rank has one of every so many shards.


def with_residuals(context: Context, tensors: Sequence[Any], sharers: Sequence[int] = (1, 1, 1)) -> Context:
    """From a tensor for each phase, or none at all. By default, each is as long as the message."""
    pairs = zip(tensors, sharers, strict=False)
    return context._replace(residuals=tuple(Residual(ptr, Int32(count)) for ptr, count in pairs))


@triton.jit
def feedback_kernel(
    comm: Comm,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    message: Message,
    ALL_REDUCE: tl.constexpr,
    AVERAGE: tl.constexpr,
    WIRE: tl.constexpr,
) -> Waited:
    ALL_REDUCE(once_all_arrive(comm), x_ptr, out_ptr, message, AVERAGE, WIRE)
    return Waited(True)


@triton.jit
def once_all_arrive(comm: Comm) -> Comm:
    """Residuals change in place, and a call that a peer never makes must leave them as they were."""
    ok = comm.ok
    if ok:
        ok = wait(comm, 0, peers=0)
    return Comm(comm.rank, comm.world_size, ok, *comm[3:])


@triton.jit
def take_residual(cut: Cut, tile: tl.tensor, start: tl.tensor, offsets: tl.tensor, WIRE: tl.constexpr) -> tl.tensor:
    """Over any channel scales, as [groups, group size]. `tile` and its position `start` are [tiles, 1, 1]."""
    residual_ptr, mask = _locate(cut, tile, offsets, WIRE)
    residual = tl.load(residual_ptr, mask, other=0.0)
    if WIRE.CLEARS_RESIDUALS:  # A user's kernel may add a tile to a sum without ever encoding it, as a ring does.
        tl.debug_barrier()
        tl.store(residual_ptr, 0.0, mask)
        tl.debug_barrier()
    if WIRE.CHANNEL_ALIGNMENT:
        residual *= load_scales(cut.context.inverses_ptr, cut.context, start, offsets, WIRE).to(tl.float32)
    return tl.reshape(residual, (residual.numel // WIRE.GROUP, WIRE.GROUP))


@triton.jit
def keep_residual(
    error: tl.tensor, cut: Cut, tile: tl.tensor, start: tl.tensor, offsets: tl.tensor, WIRE: tl.constexpr
) -> None:
    residual_ptr, mask = _locate(cut, tile, offsets, WIRE)
    error = tl.reshape(error, residual_ptr.shape)
    if WIRE.CHANNEL_ALIGNMENT:
        error *= load_scales(cut.context.scales_ptr, cut.context, start, offsets, WIRE).to(tl.float32)
    # A group that is not finite decodes to NaN throughout, and starts afresh.
    tl.store(residual_ptr, tl.where(tl.abs(error) < float("inf"), error, 0.0), mask)


@triton.jit
def _locate(cut: Cut, tile: tl.tensor, offsets: tl.tensor, WIRE: tl.constexpr) -> tl.tuple:
    own = cut.context.residuals[WIRE.PHASE]
    left = tl.minimum(tl.maximum(cut.numel - tile.to(tl.int64) * WIRE.TILE, 0), WIRE.TILE).to(tl.int32)
    if WIRE.PHASE == INPUT_PHASE:
        start_ptr = own.ptr + cut.origin // GRANULE * GRANULE  # Rounding it changes nothing, and tells the compiler.
    else:
        start_ptr, shard_tiles = own.ptr, max(cut.shard_tiles, 1)
        tile = tile // shard_tiles // own.sharers * shard_tiles + tile % shard_tiles
    tile_ptr = start_ptr + tile.to(tl.int64) * WIRE.TILE
    return tile_ptr + offsets, offsets < tl.cdiv(left, GRANULE) * GRANULE
