"""The ranks of a communicator, as the host sees them: processes of a group, or threads of this process."""

import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch.distributed as dist

from ..toolchain.launcher import compile_lock
from .errors import CallMismatchError, CommAbortedError, CommTimeoutError, name_ranks


class Team(Protocol):
    rank: int
    size: int
    default_timeout_s: float

    def gather(self, value: Any, timeout_s: float) -> list[Any]:
        """Every rank's value, in rank order. Between processes it must be JSON."""
        ...

    def new_store(self, timeout_s: float) -> dist.Store:
        """Collective. An empty store that all ranks share."""
        ...


class ProcessTeam:
    """Meets through the group's store, which works with any backend and can say who is missing."""

    default_timeout_s = 600.0

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError(
                "torch.distributed is not initialized: call init_process_group first, "
                "or use thinreduce.run_ranks to run ranks in this process"
            )
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this process is not a member of the group")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a torch.distributed.ProcessGroup, not {type(group).__name__}")
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self._store = dist.PrefixStore("thinreduce", group.get_group_store())

    def gather(self, value: Any, timeout_s: float) -> list[Any]:
        deadline = time.monotonic() + timeout_s
        meeting = self._store.add(f"meetings/{self.rank}", 1)
        offers, receipts = ([f"{meeting}/{kind}/{rank}" for rank in range(self.size)] for kind in ("offer", "receipt"))
        self._store.set(offers[self.rank], json.dumps(value))
        self._await(offers, deadline)
        values = [json.loads(self._store.get(key)) for key in offers]
        self._store.set(receipts[self.rank], "")
        if self.rank == 0:
            # The store may live in this process, which therefore must not leave before the others have read.
            self._await(receipts, deadline + timeout_s)
            for key in offers + receipts:
                self._store.delete_key(key)
        return values

    def new_store(self, timeout_s: float) -> dist.Store:
        return dist.PrefixStore(self.gather(os.urandom(8).hex(), timeout_s)[0], self._store)

    def _await(self, keys: list[str], deadline: float) -> None:
        # Polling, unlike the store's own wait, lets Ctrl-C through.
        pause = 1e-4
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                if missing := [rank for rank, key in enumerate(keys) if not self._store.check([key])]:
                    raise CommTimeoutError(f"rank {self.rank} timed out meeting {name_ranks(missing)}", missing)
            time.sleep(pause)
            pause = min(2 * pause, 0.02)


@dataclass
class Room:
    """What the threads of one `run_ranks` share."""

    size: int
    changed: threading.Condition = field(default_factory=threading.Condition)
    offers: dict[int, dict[int, Any]] = field(default_factory=dict)
    left: set[int] = field(default_factory=set)
    stopped: bool = False

    def leave(self, rank: int) -> None:
        with self.changed:
            self.left.add(rank)
            self.changed.notify_all()

    def stop(self) -> None:
        with self.changed:
            self.stopped = True
            self.changed.notify_all()


class ThreadTeam:
    default_timeout_s = 20.0

    def __init__(self, room: Room, rank: int) -> None:
        self.room, self.rank, self.size = room, rank, room.size
        self._meetings = 0

    def new_store(self, timeout_s: float) -> dist.Store:
        return self.gather(dist.HashStore(), timeout_s)[0]

    def gather(self, value: Any, timeout_s: float, while_waiting: Callable[[], None] = lambda: None) -> list[Any]:
        room, deadline = self.room, time.monotonic() + timeout_s
        self._meetings += 1
        with room.changed:
            offers = room.offers.setdefault(self._meetings, {})
            offers[self.rank] = value
            if len(offers) == self.size:
                del room.offers[self._meetings]
                room.changed.notify_all()
            while missing := [rank for rank in range(self.size) if rank not in offers]:
                while_waiting()
                if room.stopped:
                    raise CommAbortedError("the ranks were stopped")
                if gone := room.left.intersection(missing):
                    raise CallMismatchError(f"{name_ranks(sorted(gone))} finished while rank {self.rank} made a call")
                if compile_lock.locked():
                    deadline = time.monotonic() + timeout_s
                if time.monotonic() > deadline:
                    raise CommTimeoutError(f"rank {self.rank} timed out waiting for {name_ranks(missing)}", missing)
                room.changed.wait(0.02)
            return [offers[rank] for rank in range(self.size)]
