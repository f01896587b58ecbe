"""One program of a checked launch. It runs in a thread of its own, and only while the scheduler waits for it."""

import ctypes
import threading
from collections.abc import Callable

import numpy as np

from ..errors import format_stack
from .detector import Actor, Detector
from .instrumented import Hook, InstrumentedKernel, Site

_MOST_WORDS_SHOWN = 20


class Program:
    def __init__(
        self, actor: Actor, kernel: InstrumentedKernel, run: Callable[[Hook], None], detector: Detector
    ) -> None:
        self.actor, self._sites, self._detector = actor, kernel.sites, detector
        self.finished = False
        self.error: BaseException | None = None
        self.progress = 0  # Counts what it does other than polling.
        self.is_signalling = False  # Whether its next step is an atomic write.
        self._stopped = False
        self._polled: dict[tuple[int, int], Site] = {}  # The address and size of each word read since it last spun.
        self._awaited: dict[tuple[int, int], Site] = {}
        self._snapshot: list[bytes] = []
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._main, args=(run,), name="thinreduce-program", daemon=True).start()

    def step(self) -> None:
        """Runs it up to its next atomic access or spin."""
        self._resumed.release()
        self._paused.acquire()

    def stop(self) -> None:
        self._stopped = True
        while not self.finished:
            self.step()

    @property
    def is_waiting(self) -> bool:
        """Whether it spins on words that have not changed since it judged them."""
        return bool(self._awaited) and self._read_awaited() == self._snapshot

    def describe_wait(self) -> str:
        lines = []
        for (address, size), value in zip(self._awaited, self._snapshot, strict=True):
            region = next(each for each in self.actor.regions if each.start <= address < each.end)
            word = int.from_bytes(value, "little", signed=True)
            label = region.label(address - region.start, word)
            lines.append(f"{region.describe(address, address + size)} = {word}" if label is None else label)
        sites = dict.fromkeys(format_stack(site.stack, "    ") for site in self._awaited.values())
        words = [f"    sees {line}" for line in lines if line][:_MOST_WORDS_SHOWN]
        return "\n".join([f"  {self.actor.who} waits at", *sites, *words])

    def _main(self, run: Callable[[Hook], None]) -> None:
        self._resumed.acquire()
        try:
            if not self._stopped:
                run(self._hook)
        except BaseException as error:
            self.error = error
        self.finished = True
        self.progress += 1
        self._paused.release()

    def _hook(self, number: int, addresses: int) -> int:
        try:
            self._visit(self._sites[number], addresses)
        except BaseException as error:  # Nothing may be raised through the C frames.
            self.error, self._stopped = error, True
        return self._stopped

    def _visit(self, site: Site, pointer: int) -> None:
        if site.kind == "barrier":
            self.actor.timeline.barrier()
            return
        if site.kind == "spin":
            self._awaited, self._polled = self._polled, {}
            self._snapshot = self._read_awaited()
            self._pause()
            self._awaited = {}
            return
        if site.order is not None:
            self.is_signalling = site.writes
            self._pause()
            self.is_signalling = False
        if self._stopped:
            return
        addresses = np.frombuffer(ctypes.string_at(pointer, 8 * site.elements), np.int64)
        self._detector.access(self.actor, site, addresses)
        if site.order is not None and site.reads:
            self._polled |= {(address, site.element_bytes): site for address in addresses[addresses >= 0].tolist()}
        elif site.writes:
            self._polled = {}
            self.progress += 1

    def _pause(self) -> None:
        self._paused.release()
        self._resumed.acquire()

    def _read_awaited(self) -> list[bytes]:
        return [ctypes.string_at(address, size) for address, size in self._awaited]
