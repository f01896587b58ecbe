"""Notices that a peer's process has ended. Whether that fails a call is for whatever may be waiting for it to say."""

import contextlib
import functools
import os
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from .exiting import Daemon, last_at_exit

LOOK_EVERY_S = 0.2
# What a peer sent before it ended gets this many looks to arrive. A clock would run on while this process is stopped.
_LOOKS = 5
# Of /proc/<pid>/stat, counted from after the name.
_STATE, _THREADS, _START_TIME = 0, 17, 19


class Process(NamedTuple):
    """It travels as JSON. Unlike a lock or a connection, it is not inherited by a forked child."""

    scope: str  # Only a process with the same one can interpret the other two.
    pid: int
    start_time: str  # It tells the process from a later one with its pid.

    def has_ended(self) -> bool:
        try:
            os.kill(self.pid, 0)
            stat = _stat(self.pid)
        except OSError as error:  # /proc may hide a living process.
            return isinstance(error, ProcessLookupError)
        return stat[_START_TIME] != self.start_time or (stat[_STATE] in "ZX" and int(stat[_THREADS]) <= 1)


def this_node() -> str:
    """Containers that cannot see each other's processes cannot pass memory either, so each counts as a node."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.exists() and boot.read_text()} {os.readlink('/proc/self/ns/pid')}"


def this_process() -> Process:
    pid, clock = os.getpid(), Path("/proc/self/ns/time")
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(pid):  # Otherwise /proc is that of another namespace.
            return Process(f"{this_node()} {clock.exists() and clock.readlink()}", pid, _stat(pid)[_START_TIME])
    return Process(os.urandom(8).hex(), pid, "")


def _stat(pid: int) -> list[str]:
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read().rpartition(b")")[2].decode().split()


class Dependent(Protocol):
    """What may be waiting for a peer. The watcher's thread calls it, and only about ranks that have ended."""

    def may_need(self, rank: int) -> bool: ...

    def give_up_on(self, ranks: list[int]) -> None:
        """Fails the waits that they will never end. It is called again at every look."""
        ...


class PeerWatcher:
    """A thread that tells `dependents` of the ranks that they still need a second after these have ended."""

    def __init__(self, ended_ranks: Callable[[], list[int]], dependents: Sequence[Dependent]) -> None:
        self._stopping = threading.Event()
        self._thread = Daemon("thinreduce-peers", functools.partial(self._watch, ended_ranks, dependents))
        self._thread.start()
        _watchers.add(self)

    def stop(self) -> None:
        self._thread.is_ending = True
        self._stopping.set()

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _watch(self, ended_ranks: Callable[[], list[int]], dependents: Sequence[Dependent]) -> None:
        looks = [Counter[int]() for _ in dependents]
        while not self._stopping.wait(LOOK_EVERY_S):
            ended = ended_ranks()
            for dependent, count in zip(dependents, looks, strict=True):
                for rank in ended:
                    count[rank] = count[rank] + 1 if dependent.may_need(rank) else 0
                if lost := [rank for rank in ended if count[rank] >= _LOOKS]:
                    dependent.give_up_on(lost)


_watchers: weakref.WeakSet[PeerWatcher] = weakref.WeakSet()


def _close_watchers() -> None:
    """What their threads hold would otherwise never be destroyed, and a FileStore would leave its file."""
    for watcher in list(_watchers):
        watcher.close()


last_at_exit(_close_watchers)
os.register_at_fork(after_in_child=_watchers.clear)
