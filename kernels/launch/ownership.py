"""Which ranks round which sums in a call with error feedback, and so where each keeps its residuals."""

from collections.abc import Iterator
from typing import NamedTuple

from ...configs.units import cdiv
from ..residuals import GRANULE

PHASES = ("input", "island", "sum")  # In the order of their numbers.


class Ownership(NamedTuple):
    """It is the same on every rank, and all of it is integers, since a checkpoint stores it."""

    numel: int
    world_size: int
    run: int  # So many values are cut into shards at a time: the message, or a pipeline's chunk.
    tile: int  # A shard is a multiple of it.
    shards: int  # With 1, every rank rounds every sum.
    has_sums: int = 1  # 0 where the sums travel unquantized.
    island_size: int = 0  # 0 unless the islands' sums are rounded too.
    is_staged: int = 0  # Over a process group, the shards that a rank adds up in its island lie together.
    is_compact: int = 1  # A user's kernel gets room for every shard, in case it rounds others than its own.

    def length(self, phase: str) -> int:
        if phase == "input":
            return cdiv(self.numel, GRANULE.value) * GRANULE.value
        return cdiv(self.numel, self.run) * self.stride(phase)

    def stride(self, phase: str) -> int:
        """The room that one run takes."""
        held = len(self._shards_of(phase, 0))
        return (held if self.is_compact or not held else self.shards) * self._shard_length(self.run)

    def parts(self, phase: str, rank: int) -> Iterator[tuple[slice, slice]]:
        """What a rank rounds of the sums or the islands' sums: where that is in the tensor, and in its residual."""
        for number, start in enumerate(range(0, self.numel, self.run)):
            stop = start + self.run if start + self.run < self.numel else self.length("input")
            length = self._shard_length(min(self.run, self.numel - start))
            for index, shard in enumerate(self._shards_of(phase, rank)):
                first = start + shard * length
                held = number * self.stride(phase) + (index if self.is_compact else shard) * length
                count = max(0, min(length, stop - first))
                yield slice(first, first + count), slice(held, held + count)

    def sharers(self) -> tuple[int, int, int]:
        """Of each phase's `Residual`, for a kernel that signals."""
        return (1, self.island_size or 1, self.shards) if self.is_compact else (1, 1, 1)

    def is_possible(self) -> bool:
        if not all(isinstance(each, int) and each >= 0 for each in self):
            return False
        are_positive = min(self.world_size, self.run, self.tile) > 0
        return are_positive and self.shards in (1, self.world_size) and not self.world_size % (self.island_size or 1)

    def _shard_length(self, run: int) -> int:
        return cdiv(run, self.shards * self.tile) * self.tile

    def _shards_of(self, phase: str, rank: int) -> range:
        size = self.island_size or self.world_size
        (island, position), islands = divmod(rank, size), self.world_size // size
        handled = range(position, self.world_size, size)
        if self.is_staged:
            handled = range(position * islands, (position + 1) * islands)
        if phase == "island" and self.island_size:
            return handled
        if phase == "sum" and self.has_sums:
            return range(1) if self.shards == 1 else handled[island : island + 1]
        return range(0)
