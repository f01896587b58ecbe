"""Keeps the keys of a group's present ranks apart from those that earlier ranks left in the same store.

A store can outlive its ranks, so a key can be trusted only if its name is new. Rank 0 makes up a name for the session,
and every other rank a name for itself, which it puts under "hello/<rank>". Rank 0 answers under that name, with the
session's. An earlier rank's hello gets an answer too, which nobody reads.
"""

import itertools
import json
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .liveness import Process, this_process

UNUSED_TAG = 2**31 - 1  # No message is ever sent under it.
_MOST_PROBED = 8


class Session:
    """What this process knows of one group. It holds neither the group nor its store, and so keeps neither alive."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size, self._own_name, self._process = rank, size, os.urandom(8).hex(), this_process()
        self.name = None if rank else self._own_name
        self.series = itertools.count()  # Numbers each user of the session.
        self.processes = {rank: self._process}
        self._absent = set(range(size))  # The ranks that have not been seen to join.
        self._greeted: set[str] = set()
        self._unsent = {f"process/{rank}": json.dumps(self._process)}

    def post(self, key: str, value: str) -> None:
        """The next `update` that knows the session's name sets it, even if its author has given up by then."""
        self._unsent[key] = value

    def update(self, store: dist.Store) -> dist.Store | None:
        """Takes the steps that need no waiting. Once this rank has joined, it returns the session's part of `store`."""
        if self.name is None:
            if self._own_name not in self._greeted:
                store.set(f"hello/{self._rank}", self._own_name)
                self._greeted.add(self._own_name)
            if (name := _read(store, f"welcome/{self._own_name}")) is None:
                return None
            self.name = name
        own = dist.PrefixStore(self.name, store)
        for key, value in list(self._unsent.items()):
            if self._unsent.pop(key, None) is not None:
                own.set(key, value)
        if self._rank == 0:
            for rank in sorted(self._absent):
                # In this order, because a rank that has joined may go on to say hello for another group.
                hello = _read(store, f"hello/{rank}")
                if not self._has_joined(own, rank) and hello and hello not in self._greeted:
                    store.set(f"welcome/{hello}", self.name)
                    self._greeted.add(hello)
        return own

    def read_processes(self, own: dist.Store) -> None:
        for rank in sorted(self._absent):
            self._has_joined(own, rank)

    def ended_ranks(self) -> list[int]:
        """Of those on this node."""
        peers = [(rank, process) for rank, process in sorted(self.processes.copy().items()) if rank != self._rank]
        return [rank for rank, process in peers if process.scope == self._process.scope and process.has_ended()]

    def disconnected_ranks(self, group: Any) -> list[int]:
        """Of the nearest ranks whose processes are not known yet. Only a Gloo group can tell."""
        backend = group._get_backend(torch.device("cpu")) if torch.device("cpu") in group._device_types else None
        if not isinstance(backend, dist.ProcessGroupGloo) or "TORCH_GLOO_LAZY_INIT" in os.environ:
            return []
        unknown = [rank for rank in range(self._size) if rank not in self.processes]
        nearest = sorted(unknown, key=lambda rank: abs(rank - self._rank))[:_MOST_PROBED]
        return [rank for rank in nearest if _is_disconnected(backend, rank)]

    def _has_joined(self, own: dist.Store, rank: int) -> bool:
        if process := _read(own, f"process/{rank}"):
            self.processes[rank] = Process(*json.loads(process))
            self._absent.discard(rank)
        return process is not None


_sessions: weakref.WeakKeyDictionary[Any, Session] = weakref.WeakKeyDictionary()


def session_of(group: dist.ProcessGroup) -> Session:
    session = Session(group.rank(), group.size())
    if world := _sessions.get(dist.group.WORLD or group):
        members = dist.distributed_c10d._world.pg_group_ranks.get(group, {})
        session.processes |= {rank: world.processes[each] for each, rank in members.items() if each in world.processes}
    return _sessions.setdefault(group, session)


def _read(store: dist.Store, key: str) -> str | None:
    return store.get(key).decode() if store.check([key]) else None


def _is_disconnected(backend: Any, rank: int) -> bool:
    try:
        backend.recv([torch.empty(1, device="cpu")], rank, UNUSED_TAG)
    except RuntimeError as error:
        return "by peer" in str(error) or "Broken pipe" in str(error)
    return False
