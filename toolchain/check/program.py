"""One program of a watched launch, as the scheduler sees it. The checker and the emulator each have their kind."""

import abc
import ctypes
from collections.abc import Iterable

from ..errors import format_stack
from ..ir import SourceLine
from .detector import Actor

_MOST_WORDS_SHOWN = 20
Stack = tuple[SourceLine, ...]


class Program(abc.ABC):
    def __init__(self, actor: Actor) -> None:
        self.actor = actor
        self.finished = False
        self.is_signalling = False  # Whether its next step is an atomic write.
        self._polled: dict[tuple[int, int], Stack] = {}  # The address and size of each word read since it last spun.
        self._awaited: dict[tuple[int, int], Stack] = {}  # Those of its last spin,
        self._snapshot: list[tuple[int, bytes]] = []  # and, while it stands there, each run of them with its contents.
        self._loop: Stack = ()

    @abc.abstractmethod
    def step(self) -> None:
        """Runs it up to its next atomic access, or once round a loop."""

    @abc.abstractmethod
    def stop(self) -> None: ...

    @property
    def progress(self) -> int:
        """Grows whenever it does what it has not done before, which no program can keep doing."""
        return len(self.actor.patterns) + self.finished

    @property
    def is_waiting(self) -> bool:
        """Whether it spins on words that have not changed since it judged them."""
        return bool(self._snapshot) and all(ctypes.string_at(start, len(old)) == old for start, old in self._snapshot)

    def note_poll(self, stack: Stack, addresses: Iterable[int], size: int) -> None:
        self._polled |= {(address, size): stack for address in addresses}

    def note_write(self) -> None:
        """A loop that changes memory is not waiting, whatever it polls."""
        self._polled = {}

    def begin_loop(self, stack: Stack, polls: bool) -> None:
        self._loop, self._awaited = stack, {}
        if polls:
            self._awaited, self._polled = self._polled, {}
            self._snapshot = [(start, ctypes.string_at(start, end - start)) for start, end in _runs(self._awaited)]

    def end_loop(self) -> None:
        self._snapshot = []

    def describe_wait(self) -> str:
        lines = []
        for address, size in self._awaited:
            region = next(each for each in self.actor.regions if each.start <= address < each.end)
            word = int.from_bytes(ctypes.string_at(address, size), "little", signed=True)
            label = region.label(address - region.start, word)
            lines.append(f"{region.describe(address, address + size)} = {word}" if label is None else label)
        sites = dict.fromkeys(format_stack(stack, "    ") for stack in self._awaited.values() or [self._loop])
        words = [f"    sees {line}" for line in lines if line][:_MOST_WORDS_SHOWN]
        return "\n".join([f"  {self.actor.who} {'waits' if self._awaited else 'loops'} at", *sites, *words])


def _runs(words: Iterable[tuple[int, int]]) -> list[list[int]]:
    """The start and end of each run of neighbouring words, which one call can read."""
    runs: list[list[int]] = []
    for address, size in sorted(words):
        if runs and address <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], address + size)
        else:
            runs.append([address, address + size])
    return runs
