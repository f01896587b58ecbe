"""Deadlines, aborts and blame for ranks that share no memory. It all goes through the store, and only when slow."""

import contextlib
import copy
import json
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch.distributed as dist

from ..errors import CommAbortedError, CommError, CommTimeoutError, aborted_by
from .async_errors import end_process
from .liveness import PeerWatcher
from .rendezvous import Rendezvous, ask_store, waited_in_vain
from .threads import in_background

_POLL_S = 0.05
_ROLL_CALL_S = 0.5
_STORE_POLL_S = 0.005


class Watchdog:
    def __init__(self, rendezvous: Rendezvous, store: dist.Store, ended_ranks: Callable[[], list[int]] = list) -> None:
        self._rank, self._size, self._store, self._ended_ranks = rendezvous.rank, rendezvous.size, store, ended_ranks
        self._error: CommError | None = None
        self._ends_process = False

    @property
    def failed(self) -> bool:
        return self._error is not None

    def raise_if_failed(self) -> None:
        if self._error:
            raise copy.copy(self._error)

    def abort(self, cause: CommError) -> None:
        if not self._error:
            self._error = cause
            # Every rank finds a mismatch or a timeout by itself, and an abort would hide that from a slower one.
            if isinstance(cause, CommAbortedError):
                with contextlib.suppress(CommError):
                    ask_store(lambda: self._agree_on(None))

    def end_process_on_failure(self) -> None:
        self._ends_process = True

    def before_cancelling(self) -> None:
        """For a transfer that is running on a GPU, where later work would then use what it has half written."""
        if self._ends_process:
            end_process(self.raise_if_failed)

    def beat(self) -> None:
        with contextlib.suppress(CommError):
            ask_store(lambda: self._store.add("compiling", 1))

    def wait(self, is_done_within: Callable[[float], bool], timeout_s: float) -> None:
        deadline, beats, news = time.monotonic() + timeout_s, None, None
        while not self._error and not is_done_within(_POLL_S):
            is_called = False
            news = news or in_background(lambda: (self._store.add("compiling", 0), self._store.check(["roll call"])))
            if wait([news], _POLL_S).done:
                # The store may have gone with a rank that has just finished, so only the deadline decides.
                with contextlib.suppress(RuntimeError):
                    latest, is_called = news.result()
                    if latest != beats:
                        deadline, beats = time.monotonic() + timeout_s, latest
                news = None
            if is_called or time.monotonic() > deadline:
                self.find_the_missing("no answer in time")
        self.raise_if_failed()

    def wait_for(self, future: Future[Any], timeout_s: float) -> None:
        self.wait(lambda seconds: future.done() or bool(wait([future], seconds).done), timeout_s)

    def setting_up(self) -> contextlib.closing[PeerWatcher]:
        """Meanwhile no rank can have finished, so any that ends is a failure."""
        return contextlib.closing(PeerWatcher(self._ended_ranks, [self]))

    def may_need(self, rank: int) -> bool:
        return not self._error

    def give_up_on(self, ranks: list[int]) -> None:
        self._fail("a process has ended", lambda: self._agree_on(ranks))

    def find_the_missing(self, symptom: str) -> None:
        """Fails the communicator. Every rank that is waiting answers a roll call, and the silent ones get the blame."""
        self._fail(symptom, self._call_the_roll)

    def _fail(self, symptom: str, reach_verdict: Callable[[], tuple[int, list[int] | None]]) -> None:
        failure: CommError
        try:
            author, missing = ask_store(reach_verdict, ended_ranks=self._ended_ranks)
        except CommTimeoutError as error:
            failure = CommTimeoutError(f"rank {self._rank} lost its peers ({symptom}), and {error}", error.ranks)
        else:
            if missing is None:
                failure = aborted_by(author)
            elif missing:
                failure = waited_in_vain(author, missing, self._ended_ranks())
            else:
                failure = CommTimeoutError(f"rank {author} timed out waiting for the network ({symptom})")
        self._error = self._error or failure

    def _call_the_roll(self) -> tuple[int, list[int] | None]:
        self._store.set(f"present/{self._rank}", "")
        self._store.set("roll call", "")
        if not (self._store.check(["verdict"]) or self._ended_ranks()):
            time.sleep(_ROLL_CALL_S)
        silent = [rank for rank in range(self._size) if not self._store.check([f"present/{rank}"])]
        return self._agree_on([rank for rank in self._ended_ranks() if rank in silent] or silent)

    def _agree_on(self, missing: list[int] | None) -> tuple[int, list[int] | None]:
        """The first verdict stands. None is an abort."""
        verdict = self._store.compare_set("verdict", "", json.dumps([self._rank, missing]))
        self._store.set("roll call", "")
        return json.loads(verdict)


class WatchedStore(dist.Store):
    """A store for PyTorch's own set-up, whose waits end when the watchdog fails. Keep it for as long as its user."""

    def __init__(self, store: dist.Store, watchdog: Watchdog, timeout_s: float) -> None:
        super().__init__()
        self._store, self._watchdog, self._timeout_s = store, watchdog, timeout_s

    def stored_as(self, key: str) -> str:
        return key

    def set(self, key: str, value: Any) -> None:
        self._ask(self._store.set, self.stored_as(key), value)

    def add(self, key: str, value: int) -> int:
        return self._ask(self._store.add, self.stored_as(key), value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._ask(self._store.get, self.stored_as(key))

    def check(self, keys: list[str]) -> bool:
        return self._ask(self._store.check, [self.stored_as(key) for key in keys])

    def wait(self, keys: list[str], timeout: object = None) -> None:
        def are_set_within(seconds: float) -> bool:
            if not self.check(keys):
                time.sleep(min(seconds, _STORE_POLL_S))
                return False
            return True

        self._watchdog.wait(are_set_within, self._timeout_s)

    def _ask(self, request: Callable[..., Any], *arguments: Any) -> Any:
        return ask_store(lambda: request(*arguments), self._timeout_s)
