"""One parallel axis of a world of ranks, and which links its groups need."""

from collections.abc import Iterator
from typing import NamedTuple


class RankAxis(NamedTuple):
    """A digit of the rank, written in mixed radix. Ranks that differ only in that digit form a group."""

    size: int
    stride: int
    world_size: int

    def position(self, rank: int) -> int:
        return rank // self.stride % self.size

    def group(self, rank: int) -> range:
        first = rank - self.position(rank) * self.stride
        return range(first, first + self.size * self.stride, self.stride)

    def groups(self) -> Iterator[range]:
        """In the order of their first ranks."""
        span = self.size * self.stride
        for start in range(0, self.world_size, span):
            for first in range(start, start + self.stride):
                yield range(first, start + span, self.stride)


class Placement(NamedTuple):
    """Consecutive ranks fill an island, and consecutive islands a node."""

    node_size: int
    island_size: int

    def widest_crossing(self, group: range) -> str | None:
        """What a group has to cross: "node", "island", or None if it lies inside one island."""
        for name, size in (("node", self.node_size), ("island", self.island_size)):
            if group[0] // size != group[-1] // size:
                return name
        return None
