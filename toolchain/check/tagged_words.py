"""Judges words that carry their own tag. Polling them is no race, but losing one, or mistaking it for a later one, is.

They order no other memory. They do order each other: a program that sends after it has received, with a barrier in
between, already holds what it received.
"""

from dataclasses import dataclass, field

from .clocks import IF_RELAXED_ORDERED, Clock, widened
from .shadow import Event

_TAG_SHIFT = 32


@dataclass
class _Word:
    generation: int | None
    value: int
    sent: Event
    # The time of each program's first read. Its later ones may be polls for the word that will replace this one.
    received: dict[int, int] = field(default_factory=dict)


class TaggedWords:
    def __init__(self) -> None:
        self._words: dict[int, _Word] = {}

    def read(self, event: Event, addresses: list[int]) -> None:
        for word in map(self._words.get, addresses):
            if word:
                word.received.setdefault(event.column, event.time)

    def write(
        self, event: Event, generation: int | None, addresses: list[int], values: list[int], visible: Clock
    ) -> tuple[int, str] | None:
        """Returns the address of a faulty word, and what is wrong with it."""
        for address, value in zip(addresses, values, strict=True):
            old = self._words.get(address)
            if old and old.generation == generation:
                if old.value == value:
                    continue
                if old.value >> _TAG_SHIFT == value >> _TAG_SHIFT:
                    return address, f"It is sent twice with one count, so either value may be received.\n{old.sent}"
                seen = widened(visible, max(old.received, default=0) + 1)[IF_RELAXED_ORDERED]
                if not old.received or any(seen[column] < time for column, time in old.received.items()):
                    return address, f"It is sent again, although it may not have been received yet.\n{old.sent}"
            self._words[address] = _Word(generation, value, event)
        return None
