"""Tells a rank when it may close its Gloo connections, which discards whatever a peer has not read yet.

On connecting, each rank posts a send to each peer. Gloo's own thread makes that send once the peer asks for it, and the
request travels behind all that the peer has sent. So the receipt comes even from a rank whose program is busy.
"""

import contextlib
import datetime
import os
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from ..exiting import EXIT_GRACE_S, last_at_exit
from ..worker import Job, Worker

RECEIPT_TAG = 2**31 - 2
_AT_ONCE = datetime.timedelta(milliseconds=50)


class Receipts:
    def __init__(self, backend: Any, peers: Sequence[int], waiter: Worker, timeout: datetime.timedelta) -> None:
        self._backend, self._waiter, self._timeout = backend, waiter, timeout
        self._peers, self._left = peers, set[int]()
        self._offered = {peer: backend.send([torch.zeros(1, device="cpu")], peer, RECEIPT_TAG) for peer in peers}
        self._job: Job | None = None
        self._is_inherited = False
        _open.add(self)

    def collect(self) -> Job:
        """After the last exchange. The job ends once every peer has read all, or has closed its own connections."""
        self._job = self._job or self._waiter.submit(self._collect)
        return self._job

    @property
    def is_collecting(self) -> bool:
        return self._job is not None and not self._job.is_done

    def has_left(self, peer: int) -> bool:
        """Whether a peer that has ended asked for its receipt first. If not, this may close every connection."""
        if offer := self._offered.pop(peer, None):
            with contextlib.suppress(RuntimeError):
                offer.wait(_AT_ONCE)
                self._left.add(peer)
        return peer in self._left

    def waive(self) -> None:
        """After a failure, when the peers must not think that this rank has finished its calls."""
        self._peers = []

    def release(self) -> None:
        _open.discard(self)
        self._peers, self._offered, self._backend = [], {}, None

    def _collect(self) -> None:
        works = []
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                works.append(self._backend.recv([torch.empty(1, device="cpu")], peer, RECEIPT_TAG))
        for work in works:
            with contextlib.suppress(RuntimeError):
                work.wait(self._timeout)
        if self._is_inherited and self._peers:
            _answering.append((self._backend, self._offered))


_open: weakref.WeakSet[Receipts] = weakref.WeakSet()
# A peer that asks for its receipt after this rank has closed takes the reset for one. But no reset comes while a forked
# child, such as a DataLoader's worker, holds the socket. So the latest such connections stay open, and answer.
_answering: deque[Any] = deque(maxlen=16)


def _note_fork() -> None:
    for receipts in list(_open):
        receipts._is_inherited = True


def _collect_all() -> None:
    deadline = time.monotonic() + EXIT_GRACE_S
    # The exit joins a waiter that has been stopped.
    for job in [each.collect() for each in _open if each._peers and each._waiter.is_open]:
        job.wait(deadline - time.monotonic())


last_at_exit(_collect_all)
os.register_at_fork(after_in_parent=_note_fork, after_in_child=_open.clear)
