"""Exchanges through NCCL. They are only enqueued, so the host runs ahead of the device."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, AllToAllOptions

from ....kernels.wire import Wire
from ..streams import allocate_lasting
from ..threads import in_background, poll
from ..watchdog import Watchdog
from .subgroups import CANCEL_TIMEOUT_S, BackendSubgroup, Pending, Send, SendParts, backend_timeout

# Behind a transfer that is stuck, further launches would fill CUDA's queue, and then block with no deadline.
_MOST_QUEUED = 64


class _Transfer:
    """NCCL's work holds the tensors, so an event takes its place once the stream has waited."""

    def __init__(self, work: Any, device: torch.device) -> None:
        self._work, self._device, self.is_completed = work, device, work.is_completed

    def wait(self) -> None:
        """Only once."""
        self._work.wait()
        if self._device.type == "cuda":
            self._work, self.is_completed = None, torch.cuda.current_stream(self._device).record_event().query


class NcclSubgroup(BackendSubgroup):
    def __init__(
        self,
        store: dist.Store,
        members: Sequence[int],
        rank: int,
        watchdog: Watchdog,
        timeout_s: float,
        device: torch.device,
        has_left: Callable[[int], bool] = lambda rank: False,
    ) -> None:
        super().__init__(members, rank, watchdog)
        self._has_left = has_left
        self._backend: Any = None
        self._queued: deque[_Transfer] = deque()  # In order, from the first that was not seen to be complete.
        self._seen_complete: _Transfer | None = None
        self._probe = allocate_lasting(device, lambda: torch.empty(self.size, 1, dtype=torch.uint8, device=device))
        self._timeout_s = timeout_s  # That of the latest exchange.
        self._aborting = threading.Lock()
        try:
            pending = self._result_of(in_background(lambda: self._connect(store, device, timeout_s)), timeout_s)
            self.wait_for_transfers()
            for finish in pending:
                finish()
        except BaseException:
            wait([in_background(self._abort)], CANCEL_TIMEOUT_S)
            raise

    def expect(self, received: torch.Tensor, wire: Wire, timeout_s: float, targets: Sequence[int] = ()) -> Send:
        return lambda sent: self._exchange(sent, received, timeout_s, targets)

    def expect_parts(self, received: Sequence[torch.Tensor], timeout_s: float) -> SendParts:
        def send(sent: Sequence[torch.Tensor]) -> Pending:
            arguments = list(received), list(sent)
            work = self._start(self._live_backend().alltoall, arguments, AllToAllOptions(), timeout_s)
            return lambda: self._blaming_the_missing(work.wait)

        return send

    def wait_for_devices(self, timeout_s: float) -> None:
        finish = self._exchange(self._probe[:1], torch.empty_like(self._probe), timeout_s)
        self.wait_for_transfers()
        finish()

    def wait_for_transfers(self) -> None:
        if self._queued:
            self._watchdog.wait(functools.partial(poll, self._queued[-1].is_completed), self._timeout_s)
            self._forget_completed()

    def may_need(self, rank: int) -> bool:
        """Also a rank that is no member, since a member may be waiting for it."""
        return bool(works := self._queued) and works[-1] is not self._seen_complete and self._backend is not None

    def give_up_on(self, ranks: list[int]) -> None:
        # It asks CUDA as seldom as it can, because that could break another thread's capture.
        if lost := [rank for rank in ranks if not self._has_left(rank)]:
            if (latest := self._queued[-1]).is_completed():
                self._seen_complete = latest
            else:
                self._watchdog.give_up_on(lost)
                self.interrupt()

    def interrupt(self) -> None:
        in_background(self.cancel)

    def cancel(self) -> None:
        """A kernel that spins for a missing peer would block its stream, and the loading of any other kernel."""
        # An idle backend stays, because a peer may still be reading what this rank has sent.
        if self._is_running():
            self._abort()

    def release(self) -> None:
        if self._watchdog.failed:
            self._abort()
        else:
            self._backend.shutdown()
        self._backend, self._queued = None, deque()

    def _exchange(
        self, sent: torch.Tensor, received: torch.Tensor, timeout_s: float, targets: Sequence[int] = ()
    ) -> Pending:
        backend = self._live_backend()
        # NCCL needs the rows next to each other.
        source = sent.contiguous().view(-1)
        target = received.view(-1) if received.is_contiguous() else received.new_empty(received.numel())
        splits: list[list[int]] = [[], []]
        if targets:
            peers = targets.index(self.rank), targets[self.rank]
            splits = [[len(source) if member == peer else 0 for member in range(self.size)] for peer in peers]
        options: Any
        if len(sent) < len(received):
            start = getattr(backend, "all_gather_single", None) or backend._allgather_base
            options, splits = AllgatherOptions(), []
        else:
            start = getattr(backend, "all_to_all_single", None) or backend.alltoall_base
            options = AllToAllOptions()
        work = self._start(start, (target, source, *splits), options, timeout_s)

        def finish() -> None:
            self._blaming_the_missing(work.wait)
            if not received.is_contiguous():
                received.copy_(target.view_as(received))

        return finish

    def _live_backend(self) -> Any:
        backend = self._backend  # Another thread's abort may take it away.
        self._watchdog.raise_if_failed()
        return backend

    def _start(self, collective: Callable[..., Any], arguments: tuple[Any, ...], options: Any, timeout_s: float) -> Any:
        self._timeout_s, options.timeout = timeout_s, backend_timeout(timeout_s)
        if len(self._queued) >= _MOST_QUEUED:
            self._watchdog.wait(functools.partial(poll, self._queued[0].is_completed), timeout_s)
        work = self._blaming_the_missing(lambda: collective(*arguments, options))
        self._queued.append(_Transfer(work, self._probe.device))
        self._forget_completed()
        return self._queued[-1]

    def _forget_completed(self) -> None:
        """The latest always stays, because another thread may be looking at it."""
        while len(self._queued) > 1 and self._queued[0].is_completed():
            self._queued.popleft()

    def _connect(self, store: dist.Store, device: torch.device, timeout_s: float) -> list[Pending]:
        nccl: Any = dist.ProcessGroupNCCL
        options, probe = nccl.Options(), self._probe
        options._timeout = backend_timeout(timeout_s)
        with torch.cuda.device_of(probe):
            self._backend = nccl(self._own_store(store), self.rank, self.size, options)
            self._backend.eager_connect_single_device(device)
            # NCCL still connects its rings and its pairs of ranks at their first use, and blocks the host meanwhile.
            return [self._exchange(sent, torch.empty_like(probe), timeout_s) for sent in (probe[:1], probe)]

    def _own_store(self, store: Any) -> dist.Store:
        """NCCL's wait locks its connection to a TCPStore, so it must not share one with the watchdog."""
        with contextlib.suppress(RuntimeError):  # A store written in Python need not have `clone`.
            store = store.clone()
        return dist.PrefixStore(self._name, store)

    def _is_running(self) -> bool:
        return bool(works := self._queued) and not works[-1].is_completed()

    def _abort(self) -> None:
        if self._is_running():
            self._watchdog.before_cancelling()
        with self._aborting:
            backend, self._backend = self._backend, None
            if backend is not None:
                backend.abort()
