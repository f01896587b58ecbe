"""The ranks of a communicator, as the host sees them: processes of a group, or threads of this process."""

import contextlib
import json
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from ...toolchain.launcher import compile_lock
from ..errors import CallMismatchError, CommAbortedError, CommError, CommSetupError, CommTimeoutError, name_ranks
from .threads import in_background

Result = TypeVar("Result")
_STORE_PATIENCE_S = 3.0  # The least that a store is given, even once the deadline has passed.


class Rendezvous(Protocol):
    rank: int
    size: int
    default_timeout_s: float
    group: dist.ProcessGroup | None  # None for threads.

    def gather(self, value: Any, timeout_s: float) -> list[Any]:
        """Every rank's value, in rank order. Between processes it must be JSON."""
        ...

    def new_store(self, timeout_s: float) -> dist.Store:
        """Collective. An empty store that all ranks share."""
        ...


def all_or_none(
    rendezvous: Rendezvous,
    attempt: Callable[[], Any],
    timeout_s: float,
    failure: str,
    *,
    is_setup: bool = False,
    patience_s: float = math.inf,
) -> list[Any]:
    """What `attempt` returned on every rank. If it raises on one, the others raise "rank R `failure`: why".

    That rank waits at most `patience_s` to tell them, and keeps its own error. In set-up, one rank's error may only
    echo another's, so all ranks raise a `CommSetupError` with every reason.
    """
    try:
        outcome = [attempt(), None]
    except CommTimeoutError:
        raise  # A rank is missing, and gathering would wait for it a second time.
    except Exception as error:
        outcome = [None, str(error) or type(error).__name__]
        if not is_setup:
            with contextlib.suppress(CommError):
                rendezvous.gather(outcome, min(timeout_s, patience_s))
            raise
    outcomes = rendezvous.gather(outcome, timeout_s)
    if reasons := [f"rank {rank} {failure}: {why}" for rank, (_, why) in enumerate(outcomes) if why]:
        raise (CommSetupError if is_setup else CallMismatchError)("; ".join(reasons))
    return [value for value, _ in outcomes]


def global_ranks(rendezvous: Rendezvous) -> list[int] | None:
    """None for threads, and for a group that PyTorch does not list."""
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(rendezvous.group)  # type: ignore[arg-type]
    return list(ranks) if ranks else None


def group_with_ranks(ranks: list[int] | None) -> dist.ProcessGroup:
    if ranks is None:
        raise CommSetupError("a saved communicator can connect again only if its ranks were processes")
    for group, members in dist.distributed_c10d._world.pg_group_ranks.items():
        if isinstance(group, dist.ProcessGroup) and list(members) == ranks:
            return group
    raise CommSetupError(f"this communicator was saved with the ranks {ranks}, and this process is in no such group")


def ask_store(request: Callable[[], Result], timeout_s: float = 0.0) -> Result:
    """A store's own calls block, and ignore Ctrl-C, for as long as the process that hosts it is stopped."""
    answer, whose = in_background(request), "the process group's store, which rank 0 or the launcher hosts,"
    if not wait([answer], max(timeout_s, _STORE_PATIENCE_S)).done:
        raise CommTimeoutError(f"{whose} did not answer in time")
    try:
        return answer.result()
    except RuntimeError as error:
        raise CommTimeoutError(f"{whose} is gone: {error}") from error


class ProcessRendezvous:
    """Goes through the group's store, which works with any backend and can say who is missing."""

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
        self.group: Any = group
        self.rank, self.size = group.rank(), group.size()
        self._store = dist.PrefixStore("thinreduce", group.get_group_store())

    def gather(self, value: Any, timeout_s: float) -> list[Any]:
        store, deadline, offer = self._store, time.monotonic() + timeout_s, json.dumps(value)
        number = ask_store(lambda: store.add(f"gathers/{self.rank}", 1), timeout_s)
        offers, receipts = ([f"{number}/{kind}/{rank}" for rank in range(self.size)] for kind in ("offer", "receipt"))
        ask_store(lambda: store.set(offers[self.rank], offer), deadline - time.monotonic())
        self._await(offers, deadline)
        values = ask_store(lambda: [json.loads(store.get(key)) for key in offers], timeout_s)
        ask_store(lambda: store.set(receipts[self.rank], ""), timeout_s)
        if self.rank == 0:
            # The store may live in this process, which therefore must not leave before the others have read.
            self._await(receipts, deadline + timeout_s)
            ask_store(lambda: [store.delete_key(key) for key in offers + receipts], timeout_s)
        return values

    def new_store(self, timeout_s: float) -> dist.Store:
        return dist.PrefixStore(self.gather(os.urandom(8).hex(), timeout_s)[0], self._store)

    def _await(self, keys: list[str], deadline: float) -> None:
        """It polls, because the store's own wait would lock the connection until it ended."""
        store, pause = self._store, 1e-4
        while not ask_store(lambda: store.check(keys), deadline - time.monotonic()):
            if time.monotonic() > deadline:
                if missing := ask_store(lambda: [rank for rank, key in enumerate(keys) if not store.check([key])]):
                    raise CommTimeoutError(f"rank {self.rank} timed out waiting for {name_ranks(missing)}", missing)
            time.sleep(pause)
            pause = min(2 * pause, 0.02)


@dataclass
class ThreadGroup:
    """What the threads of one `run_ranks` share."""

    size: int
    changed: threading.Condition = field(default_factory=threading.Condition)
    offers: dict[tuple[str, int], dict[int, Any]] = field(default_factory=dict)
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


class ThreadRendezvous:
    default_timeout_s = 20.0
    group: dist.ProcessGroup | None = None

    def __init__(self, threads: ThreadGroup, rank: int) -> None:
        self.threads, self.rank, self.size = threads, rank, threads.size
        self._gathers: Counter[str] = Counter()

    def new_store(self, timeout_s: float) -> dist.Store:
        return self.gather(dist.HashStore(), timeout_s)[0]

    def gather(
        self, value: Any, timeout_s: float, while_waiting: Callable[[], None] = lambda: None, series: str = ""
    ) -> list[Any]:
        """Only gathers of one series pair with each other."""
        threads, deadline = self.threads, time.monotonic() + timeout_s
        self._gathers[series] += 1
        key = series, self._gathers[series]
        with threads.changed:
            offers = threads.offers.setdefault(key, {})
            offers[self.rank] = value
            if len(offers) == self.size:
                del threads.offers[key]
                threads.changed.notify_all()
            while missing := [rank for rank in range(self.size) if rank not in offers]:
                while_waiting()
                if threads.stopped:
                    raise CommAbortedError("the ranks were stopped")
                if gone := threads.left.intersection(missing):
                    raise CallMismatchError(f"{name_ranks(sorted(gone))} finished while rank {self.rank} made a call")
                if compile_lock.locked():
                    deadline = time.monotonic() + timeout_s
                if time.monotonic() > deadline:
                    raise CommTimeoutError(f"rank {self.rank} timed out waiting for {name_ranks(missing)}", missing)
                threads.changed.wait(0.02)
            return [offers[rank] for rank in range(self.size)]
