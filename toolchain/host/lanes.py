"""Which elements of a tile a vector holds.

Every size is a power of two, so a view only rearranges the bits of an element's row-major position. That makes
reshapes, transposes and butterflies a matter of bookkeeping, and leaves the CPU at most a shuffle to do.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

BLOCK = 64  # The elements that one trip of a loop handles, in vectors that share what they compute.


def log2(size: int) -> int:
    return size.bit_length() - 1


class Lanes(NamedTuple):
    """Lane i holds the element at `moving ^ fixed[i]`, where `moving` is made of the bits of a loop's counter."""

    counter: str
    sources: tuple[int | None, ...]  # For each bit of the position, the counter's bit that it follows, if any.
    fixed: tuple[int, ...]

    @classmethod
    def of_block(cls, counter: str, size: int, start: int, count: int) -> "Lanes":
        """`count` consecutive elements, from `start` on in the block that `counter` numbers."""
        inside = log2(min(size, BLOCK))
        return cls(counter, (*[None] * inside, *range(log2(size) - inside)), tuple(range(start, start + count)))

    @property
    def is_uniform(self) -> bool:
        return len(set(self.fixed)) == 1

    def window(self) -> "Lanes | None":
        """The aligned run of elements that holds all of these, if there is one."""
        count = len(self.fixed)
        start = self.fixed[0] // count * count
        is_within = start <= min(self.fixed) and max(self.fixed) < start + count
        is_still = self.sources[: log2(count)] == (None,) * log2(count)
        return self._replace(fixed=tuple(range(start, start + count))) if is_within and is_still else None

    def all_at(self, position: int) -> "Lanes":
        return self._replace(fixed=(position,) * len(self.fixed))

    def through(self, bits: Sequence[int | None], flip: int = 0) -> "Lanes":
        """In another tile, whose position has `bits[k]` of this one's as its bit k, and is then xor-ed with `flip`."""
        sources = tuple(None if bit is None else self.sources[bit] for bit in bits)
        return Lanes(self.counter, sources, _rearranged(self.fixed, tuple(bits), flip))

    def position(self, lane: int = 0) -> str:
        masks: dict[int, int] = {}  # The counter's bits, by how far they move.
        for bit, source in enumerate(self.sources):
            if source is not None:
                masks[bit - source] = masks.get(bit - source, 0) | 1 << source
        terms = [f"(({self.counter} & {mask}) {'<<' if by >= 0 else '>>'} {abs(by)})" for by, mask in masks.items()]
        overlaps = any(source is not None and self.fixed[lane] >> bit & 1 for bit, source in enumerate(self.sources))
        return f"(({' + '.join(terms) or 0}) {'^' if overlaps else '+'} {self.fixed[lane]})"

    def indices(self, shape: Sequence[int], lane: int = 0) -> tuple[str, ...]:
        return tuple(self.through(bits).position(lane) for bits in axis_bits(shape))


@functools.lru_cache(maxsize=4096)
def _rearranged(positions: tuple[int, ...], bits: tuple[int | None, ...], flip: int) -> tuple[int, ...]:
    return tuple(
        sum((each >> bit & 1) << k for k, bit in enumerate(bits) if bit is not None) ^ flip for each in positions
    )


def axis_bits(shape: Sequence[int]) -> list[range]:
    """The bits of a position that each axis takes."""
    return [range(sum(map(log2, shape[axis + 1 :])), sum(map(log2, shape[axis:]))) for axis in range(len(shape))]


def index_at(position: str, shape: Sequence[int]) -> tuple[str, ...]:
    """C for the index of a row-major position."""
    return tuple(f"(({position}) >> {bits.start} & {2 ** len(bits) - 1})" for bits in axis_bits(shape))


def source_bits(result: Sequence[int], source: Sequence[int], axes: Sequence[int | None]) -> list[int | None]:
    """For `Lanes.through`, where the source's axis a follows the result's `axes[a]`, or stays at 0."""
    bits: list[int | None] = []
    for size, axis in zip(reversed(source), reversed(axes), strict=True):
        bits += [None] * log2(size) if axis is None else axis_bits(result)[axis][: log2(size)]
    return bits
