"""A program of an instrumented build. It runs in a thread of its own, and only while the scheduler waits for it."""

import ctypes
import threading
from collections.abc import Callable, Sequence

import numpy as np

from .detector import Actor, Detector
from .program import Program
from .shadow import Site

# Gets a site's number, its elements' addresses with the top bit set where masked off, and a store's values.
# A nonzero answer ends the program.
Hook = Callable[[int, int, int | None], int]


class NativeProgram(Program):
    def __init__(self, actor: Actor, sites: Sequence[Site], run: Callable[[Hook], None], detector: Detector) -> None:
        super().__init__(actor)
        self._sites, self._detector = sites, detector
        self._error: BaseException | None = None
        self._stopped = False
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._main, args=(run,), name="thinreduce-program", daemon=True).start()

    def step(self) -> None:
        self._resumed.release()
        self._paused.acquire()
        if self._error and not self._stopped:
            raise self._error

    def stop(self) -> None:
        self._stopped = True
        while not self.finished:
            self.step()

    def _main(self, run: Callable[[Hook], None]) -> None:
        self._resumed.acquire()
        try:
            if not self._stopped:
                run(self._hook)
        except BaseException as error:
            self._error = error
        self.actor.timeline.barrier()
        self.finished = True
        self._paused.release()

    def _hook(self, number: int, addresses: int, values: int | None) -> int:
        try:
            self._visit(self._sites[number], addresses, values)
        except BaseException as error:  # Nothing may be raised through the C frames.
            self._error = error
        return self._stopped or self._error is not None

    def _visit(self, site: Site, addresses_ptr: int, values_ptr: int | None) -> None:
        if site.kind == "barrier":
            self.actor.timeline.barrier()
            return
        if site.kind in ("spin", "loop"):
            self.begin_loop(site.stack, polls=site.kind == "spin")
            self._pause()
            self.end_loop()
            return
        if site.order is not None:
            self.is_signalling = site.writes
            self._pause()
            self.is_signalling = False
        if self._stopped:
            return
        addresses = np.frombuffer(ctypes.string_at(addresses_ptr, 8 * site.elements), np.int64)
        values = None
        if values_ptr:
            size = site.element_bytes
            values = np.frombuffer(ctypes.string_at(values_ptr, size * site.elements), f"u{size}")
        self._detector.access(self.actor, site, addresses, values)
        if site.order is not None and site.reads:
            self.note_poll(site.stack, addresses[addresses >= 0].tolist(), site.element_bytes)
        elif site.writes:
            self.note_write()

    def _pause(self) -> None:
        self._paused.release()
        self._resumed.acquire()
