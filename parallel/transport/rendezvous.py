"""The ranks of a communicator, as the host sees them: processes of a group, or threads of this process."""

import contextlib
import itertools
import json
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from ...toolchain.launcher import compile_lock
from ..errors import CallMismatchError, CommAbortedError, CommError, CommSetupError, CommTimeoutError, name_ranks
from .liveness import LOOK_EVERY_S
from .session import session_of
from .threads import in_background

Result = TypeVar("Result")
_STORE_PATIENCE_S = 3.0  # The least that a store is given, even once the deadline has passed.
_SILENCE_S = 0.3  # After this long without an answer, the store may have ended with rank 0.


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

    def ended_ranks(self) -> list[int]:
        """The peers on this node whose processes have ended. Any thread may call it."""
        ...


def waited_in_vain(author: int, missing: Sequence[int], ended: Sequence[int] = ()) -> CommTimeoutError:
    fate = ""
    if set(missing) <= set(ended):
        fate = ", whose processes have ended" if len(missing) > 1 else ", whose process has ended"
    return CommTimeoutError(f"rank {author} timed out waiting for {name_ranks(missing)}{fate}", missing)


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


def ask_store(
    request: Callable[[], Result], timeout_s: float = 0.0, ended_ranks: Callable[[], list[int]] = list
) -> Result:
    """A store's own calls block, and ignore Ctrl-C, for as long as the process that hosts it is stopped.

    They also block once it has ended, if a forked child still holds its connections.
    """
    answer, deadline = in_background(request), time.monotonic() + max(timeout_s, _STORE_PATIENCE_S)

    def failure(symptom: str) -> CommTimeoutError:
        fate = f" ({name_ranks(ended)} ended)" if (ended := ended_ranks()) else ""
        return CommTimeoutError(
            f"the process group's store, which rank 0 or the launcher hosts, {symptom}{fate}", ended
        )

    while not wait([answer], _SILENCE_S).done:
        if time.monotonic() > deadline or (0 in ended_ranks() and not wait([answer], LOOK_EVERY_S).done):
            raise failure("did not answer in time")
    try:
        return answer.result()
    except RuntimeError as error:
        time.sleep(LOOK_EVERY_S)  # A process closes its connections before it is seen to have ended.
        raise failure(f"is gone: {error}") from error


class ProcessRendezvous:
    """Goes through the group's store, which works with any backend and can say who is missing.

    Over one group, every rank must make its first gather with each of these in the same order.
    """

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
        self._session = session_of(group)
        self._series: int | None = None
        self._gathers = itertools.count()

    def gather(self, value: Any, timeout_s: float) -> list[Any]:
        session, deadline, offer = self._session, time.monotonic() + timeout_s, json.dumps(value)
        if self._series is None:
            self._series = next(session.series)
        name = f"{self._series}/{next(self._gathers)}"
        offers, receipts = ([f"{name}/{kind}/{rank}" for rank in range(self.size)] for kind in ("offer", "receipt"))
        session.post(offers[self.rank], offer)
        store = self._await(offers, deadline, needs_all=True)

        def read() -> list[Any]:
            session.read_processes(store)
            return [json.loads(store.get(key)) for key in offers]

        values = self._ask(read, timeout_s)
        ask_store(lambda: store.set(receipts[self.rank], ""), timeout_s)  # From here on, rank 0 is free to end.
        if self.rank == 0:
            # The store may live in this process, which therefore must not leave before the others have read.
            self._await(receipts, deadline + timeout_s, needs_all=False)
            self._ask(lambda: [store.delete_key(key) for key in offers + receipts], timeout_s)
        return values

    def new_store(self, timeout_s: float) -> dist.Store:
        return dist.PrefixStore(self.gather(os.urandom(8).hex(), timeout_s)[0], self._store)

    def ended_ranks(self) -> list[int]:
        return self._session.ended_ranks()

    def _ask(self, request: Callable[[], Result], timeout_s: float) -> Result:
        return ask_store(request, timeout_s, self.ended_ranks)

    def _await(self, keys: list[str], deadline: float, needs_all: bool) -> dist.Store:
        """Returns the store that has every rank's key. Without `needs_all`, a rank may end once it has set its own.

        It polls, because the store's own wait would lock the connection until it ended.
        """
        session, pause, next_look = self._session, 1e-4, time.monotonic() + LOOK_EVERY_S

        def complete_store() -> dist.Store | None:
            store = session.update(self._store)
            return store if store is not None and store.check(keys) else None

        def missing_ranks() -> list[int] | None:
            """None until rank 0 has answered."""
            if (store := session.update(self._store)) is None:
                return None
            session.read_processes(store)
            return [rank for rank, key in enumerate(keys) if not store.check([key])]

        while (store := self._ask(complete_store, deadline - time.monotonic())) is None:
            if (now := time.monotonic()) > min(next_look, deadline):
                # Before the keys, so that one that is missing was also missing when these ranks ended.
                ended = sorted({*self.ended_ranks(), *session.disconnected_ranks(self.group)})
                if (missing := self._ask(missing_ranks, deadline - now)) != []:
                    if lost := [rank for rank in ended if rank in (missing or ())] or (ended if needs_all else []):
                        raise waited_in_vain(self.rank, lost, ended)
                    if now > deadline:
                        raise waited_in_vain(self.rank, missing or [0])
                next_look = time.monotonic() + LOOK_EVERY_S
            time.sleep(pause)
            pause = min(2 * pause, 0.02)
        return store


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

    def ended_ranks(self) -> list[int]:
        return []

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
                    raise waited_in_vain(self.rank, missing)
                threads.changed.wait(0.02)
            return [offers[rank] for rank in range(self.size)]
