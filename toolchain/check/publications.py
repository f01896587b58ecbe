"""What the writes to each atomic word pass on to those who acquire it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from .clocks import Clock, joined

# A clock for each audience, since a fence of a narrow scope reaches only its own rank or program.
Publication = Mapping[Hashable, Clock]
EVERYONE = "sys"


class Publications:
    def __init__(self) -> None:
        self._by_word: dict[int, Publication] = {}

    def replace(self, words: Iterable[int], publication: Publication) -> None:
        self._by_word.update(dict.fromkeys(words, publication))

    def add(self, words: Iterable[int], publication: Publication) -> None:
        words = list(words)
        earlier = self.read(words)
        self.replace(words, publication)
        for old, positions in earlier:
            both = {key: joined(clock, old[key]) if key in old else clock for key, clock in publication.items()}
            self.replace([words[at] for at in positions], {**old, **both})

    def read(self, words: Iterable[int]) -> list[tuple[Publication, list[int]]]:
        """Each different publication, with the positions of the words that hold it."""
        found: dict[int, Publication] = {}
        positions: dict[int, list[int]] = defaultdict(list)
        for at, publication in enumerate(map(self._by_word.get, words)):
            if publication:
                found[id(publication)] = publication
                positions[id(publication)].append(at)
        return [(publication, positions[key]) for key, publication in found.items()]
