"""Exchanges through Gloo: packets on the CPU, and the comparison of calls on any device."""

import contextlib
import datetime
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ....kernels.wire import Wire
from ...errors import CommSetupError, aborted_by
from ..session import UNUSED_TAG
from ..threads import in_background
from ..watchdog import Watchdog, WatchedStore
from ..worker import Worker
from .interfaces import gloo_devices
from .receipts import RECEIPT_TAG, Receipts
from .subgroups import BackendSubgroup, Pending, Send, SendParts, backend_timeout

# Exchanges of packets count their tags up to the first of these.
SIGNATURE_TAG, SPLITS_TAG = RECEIPT_TAG - 2, RECEIPT_TAG - 1


class GlooSubgroup(BackendSubgroup):
    """Sends point to point. Gloo's collectives send before they receive, and so use a link one way at a time.

    A message leaves only once its receiver has announced a buffer for it, so receives are posted early.
    """

    def __init__(
        self,
        store: dist.Store,
        members: Sequence[int],
        rank: int,
        watchdog: Watchdog,
        timeout_s: float,
        loopback: bool,
        like_nccl: bool = False,
    ) -> None:
        super().__init__(members, rank, watchdog)

        def make_options() -> Any:
            # Gloo's thread takes after the one that starts it. It spins while a sender holds a connection's lock, so
            # if it preempted that sender, both would be stuck until the next tick.
            _never_preempt()
            try:
                return gloo_options(loopback, like_nccl)
            except RuntimeError as error:
                return CommSetupError(f"Gloo cannot listen ({error}): name a working interface in GLOO_SOCKET_IFNAME")

        # Resolving the host's name may block.
        if isinstance(options := self._result_of(in_background(make_options), timeout_s), CommSetupError):
            watchdog.abort(aborted_by(rank, options))
            raise options
        options._timeout = backend_timeout(timeout_s)
        gloo: Any = dist.ProcessGroupGloo
        # Gloo's own wait for the peers' addresses would outlive a failure, and crash the interpreter's exit.
        self._store = WatchedStore(dist.PrefixStore(self._name, store), watchdog, timeout_s)
        connecting = in_background(lambda: gloo(self._store, self.rank, self.size, options))
        self._backend = self._result_of(connecting, timeout_s)
        self._waiter = Worker("thinreduce-gloo")  # A wait for a transfer cannot be interrupted.
        self._waiter.submit(_never_preempt)
        # Each rank starts with its next neighbour, so that they do not all send to one.
        self.peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        self._tags = (count % SIGNATURE_TAG for count in itertools.count())
        self._unfinished: dict[int, list[Any]] = {}  # By tag.
        self._awaited: tuple[int, int] | None = None  # The rank and the tag of the transfer that holds the waiter.
        offer = functools.partial(Receipts, self._backend, self.peers, self._waiter, backend_timeout(timeout_s))
        self.receipts: Receipts = self._blaming_the_missing(offer)
        self._when_dropped = weakref.finalize(self, _leave_unclosed, self.receipts, self._waiter)
        self._when_dropped.atexit = False

    def expect(self, received: torch.Tensor, wire: Wire, timeout_s: float, targets: Sequence[int] = ()) -> Send:
        if targets:
            send_to = self._open({targets.index(self.rank): received}, timeout_s)
            return lambda sent: send_to({targets[self.rank]: sent})
        send = self._open(dict(enumerate(received.unbind())), timeout_s)
        return lambda sent: send(dict(enumerate(sent.unbind() if sent.shape[0] > 1 else [sent[0]] * self.size)))

    def expect_parts(self, received: Sequence[torch.Tensor], timeout_s: float) -> SendParts:
        send = self._open(_not_empty(received), timeout_s)
        return lambda sent: send(_not_empty(sent))

    def post_receives(self, incoming: Mapping[int, torch.Tensor], tag: int, works: list[Any]) -> list[Any]:
        """Adds them to `works`. Under one tag, a peer's messages fill its receives in order."""
        self._post(self._backend.recv, incoming, tag, works)
        return works

    def send(self, outgoing: Mapping[int, torch.Tensor], tag: int, works: list[Any], timeout_s: float) -> Pending:
        """What it returns also waits for the receives in `works`."""
        self._unfinished[tag] = works
        self._post(self._backend.send, outgoing, tag, works)
        job = self._waiter.submit(functools.partial(self._wait_for_all, works, tag, backend_timeout(timeout_s)))

        def finish() -> None:
            self._watchdog.wait(job.is_done_within, timeout_s)
            self._blaming_the_missing(job.raise_if_failed)
            del self._unfinished[tag]

        return finish

    def drop_receives(self) -> None:
        """For when no peer will send. Cancelling would discard what this rank has sent and a peer has yet to read."""
        self._unfinished.clear()

    def may_need(self, rank: int) -> bool:
        """A rank that has ended may have finished this call, but not while a peer has yet to begin it."""
        awaited, tag = self._awaited or (None, None)
        return not self._watchdog.failed and (awaited == rank or tag == SIGNATURE_TAG)

    def give_up_on(self, ranks: list[int]) -> None:
        awaited, _ = self._awaited or (None, None)
        if lost := [rank for rank in ranks if rank == awaited or not self.has_left(rank)]:
            self._watchdog.give_up_on(lost)

    def has_left(self, rank: int) -> bool:
        """Whether a rank that has ended had finished its calls, and said so."""
        return rank in self._members and self.receipts.has_left(self._members.index(rank))

    def wait_for_readers(self, timeout_s: float) -> None:
        self._watchdog.wait(self.receipts.collect().is_done_within, timeout_s)

    def interrupt(self) -> None:
        self.receipts.waive()

    def cancel(self) -> None:
        self.receipts.waive()
        if not (self._unfinished or self.receipts.is_collecting):
            return
        # Gloo has no call for it, but closes every connection when a wait times out.
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):
                never = self._backend.recv([torch.empty(1, device="cpu")], peer, UNUSED_TAG)
                never.wait(datetime.timedelta(milliseconds=1))
        self._waiter.shutdown()  # Its waits now fail at once.
        self._unfinished.clear()

    def release(self) -> None:
        self.cancel()
        self._waiter.shutdown()
        self._when_dropped.detach()
        self.receipts.release()
        self._backend = None

    def leave(self) -> None:
        self.receipts.collect().wait()  # The job has a deadline of its own.
        self.release()

    def _wait_for_all(self, works: list[Any], tag: int, timeout: datetime.timedelta) -> None:
        try:
            for peer, work in works:
                self._awaited = self._members[peer], tag
                work.wait(timeout)
        finally:
            self._awaited = None

    def _open(
        self, incoming: Mapping[int, torch.Tensor], timeout_s: float
    ) -> Callable[[Mapping[int, torch.Tensor]], Pending]:
        tag = next(self._tags)
        works = self.post_receives(incoming, tag, self._unfinished.setdefault(tag, []))

        def send(outgoing: Mapping[int, torch.Tensor]) -> Pending:
            finish = self.send(outgoing, tag, works, timeout_s)
            if self.rank in outgoing:
                incoming[self.rank].copy_(outgoing[self.rank])
            return finish

        return send

    def _post(
        self, transfer: Callable[..., Any], tensors: Mapping[int, torch.Tensor], tag: int, works: list[Any]
    ) -> None:
        peers = filter(tensors.__contains__, self.peers)
        self._blaming_the_missing(lambda: works.extend((peer, transfer([tensors[peer]], peer, tag)) for peer in peers))


def _leave_unclosed(receipts: Receipts, waiter: Worker) -> None:
    """The waiter's last job keeps the connections of a communicator that was dropped, and then frees them."""
    receipts.collect()
    waiter.stop()


def _never_preempt() -> None:
    """On waking, this thread and those that it starts wait for a free core, or for the scheduler's next tick."""
    with contextlib.suppress(OSError):  # A refusal costs only speed.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _not_empty(parts: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    return {member: part for member, part in enumerate(parts) if part.numel()}


def gloo_options(loopback: bool, like_nccl: bool = False) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = gloo_devices(loopback, like_nccl)
    options._threads = 1  # They run only its collectives.
    return options
