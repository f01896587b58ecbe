"""Deadlines, aborts and blame for ranks that share no memory. It all goes through the store, and only when slow."""

import contextlib
import copy
import json
import time
from collections.abc import Callable

import torch.distributed as dist

from .errors import CommAbortedError, CommError, CommTimeoutError, name_ranks
from .teams import Team

_POLL_S = 0.05
_ROLL_CALL_S = 0.5


class Watch:
    def __init__(self, team: Team, store: dist.Store) -> None:
        self._rank, self._size, self._store = team.rank, team.size, store
        self._error: CommError | None = None

    @property
    def failed(self) -> bool:
        return self._error is not None

    def raise_if_failed(self) -> None:
        if self._error:
            raise copy.copy(self._error)

    def abort(self, cause: CommError | None = None) -> None:
        if not self._error:
            self._error = cause or CommAbortedError(f"rank {self._rank} aborted the communicator")
            if cause is None:
                with contextlib.suppress(RuntimeError):
                    self._agree_on(None)

    def beat(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.add("compiling", 1)

    def wait(self, is_done_within: Callable[[float], bool], timeout_s: float) -> None:
        deadline, beats = time.monotonic() + timeout_s, None
        while not self._error and not is_done_within(_POLL_S):
            try:
                if (latest := self._store.add("compiling", 0)) != beats:
                    deadline, beats = time.monotonic() + timeout_s, latest
                called = self._store.check(["roll call"])
            except RuntimeError:
                called = False  # The store went with its rank, which may just have finished. The deadline decides.
            if called or time.monotonic() > deadline:
                self.find_the_missing("no answer in time")
        self.raise_if_failed()

    def find_the_missing(self, symptom: str) -> None:
        """Fails the communicator. Every rank that is waiting answers a roll call, and the silent ones get the blame."""
        try:
            self._store.set(f"present/{self._rank}", "")
            self._store.set("roll call", "")
            if not self._store.check(["verdict"]):
                time.sleep(_ROLL_CALL_S)
            missing = [rank for rank in range(self._size) if not self._store.check([f"present/{rank}"])]
            author, missing = self._agree_on(missing)
        except RuntimeError as error:
            self._error = CommTimeoutError(f"rank {self._rank} lost its peers ({symptom}) and their store ({error})")
            return
        if missing is None:
            self._error = CommAbortedError(f"rank {author} aborted the communicator")
        else:
            whom = name_ranks(missing) if missing else f"the network ({symptom})"
            self._error = CommTimeoutError(f"rank {author} timed out waiting for {whom}", missing)

    def _agree_on(self, missing: list[int] | None) -> tuple[int, list[int]]:
        """The first verdict stands. None is an abort."""
        verdict = self._store.compare_set("verdict", "", json.dumps([self._rank, missing]))
        self._store.set("roll call", "")
        return json.loads(verdict)
