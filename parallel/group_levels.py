"""Levels whose ranks share no memory. Each has a backend of its own, so its calls never interleave with the user's."""

import contextlib
import datetime
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, AllToAllOptions

from ..kernels.wire import Wire
from .levels import Pending
from .urgent_threads import urgent_worker
from .watch import Watch

# The watch keeps the real deadline, which a compiling peer extends. The backend's own is only a last resort.
_BACKEND_MARGIN_S = 300
_UNUSED_TAG = 2**31 - 1


class _GroupLevel:
    def __init__(self, members: Sequence[int], rank: int, watch: Watch) -> None:
        self.size, self.rank, self._watch = len(members), members.index(rank), watch
        self._name = f"{members[0]}-{members[-1]}-{self.size}"

    def prepare(self, wire: Wire) -> None:
        """There is nothing to compile."""

    def _blaming_the_missing(self, finish: Callable[[], object]) -> None:
        try:
            finish()
        except RuntimeError as error:
            self._watch.find_the_missing(str(error).partition("\n")[0])
            self._watch.raise_if_failed()


class GlooLevel(_GroupLevel):
    """Sends point to point. Gloo's collectives send before they receive, and so use a link one way at a time."""

    def __init__(
        self, store: dist.Store, members: Sequence[int], rank: int, watch: Watch, timeout_s: float, loopback: bool
    ) -> None:
        super().__init__(members, rank, watch)
        # A wait for Gloo cannot be interrupted, so a thread of its own does it. Gloo's thread takes after that one.
        self._waiter = urgent_worker("thinreduce-gloo")
        options = self._waiter.submit(_gloo_options, loopback).result()
        options._timeout = _backend_timeout(timeout_s)
        gloo: Any = dist.ProcessGroupGloo
        self._backend = gloo(dist.PrefixStore(self._name, store), self.rank, self.size, options)
        self._tags = (count % _UNUSED_TAG for count in itertools.count())
        self._unfinished: dict[int, list[Any]] = {}  # By tag.

    def all_to_all(self, packets: torch.Tensor, wire: Wire, timeout_s: float) -> Pending:
        out = torch.empty_like(packets)
        return self.exchange(dict(enumerate(packets)), dict(enumerate(out)), out, timeout_s)

    def all_gather(self, packets: torch.Tensor, wire: Wire | None, timeout_s: float, on_host: bool = True) -> Pending:
        out = packets.new_empty(self.size, *packets.shape)
        return self.exchange(dict.fromkeys(range(self.size), packets), dict(enumerate(out)), out, timeout_s)

    def permute(
        self, packets: torch.Tensor, targets: Sequence[int], timeout_s: float, out: torch.Tensor | None = None
    ) -> Pending:
        """The level's rank r sends all its packets to `targets[r]`."""
        out = torch.empty_like(packets) if out is None else out
        return self.exchange({targets[self.rank]: packets}, {targets.index(self.rank): out}, out, timeout_s)

    def exchange(
        self,
        sent: Mapping[int, torch.Tensor],
        received: Mapping[int, torch.Tensor],
        out: torch.Tensor,
        timeout_s: float,
    ) -> Pending:
        """Contiguous tensors by peer, which may be this rank. The result is `out`."""
        tag = next(self._tags)
        works = self._unfinished[tag] = []

        def start() -> None:
            for transfer, tensors in ((self._backend.recv, received), (self._backend.send, sent)):
                # Each rank starts with its next neighbour, so that they do not all send to one.
                peers = sorted(tensors.keys() - {self.rank}, key=lambda peer: (peer - self.rank) % self.size)
                works.extend(transfer([tensors[peer]], peer, tag) for peer in peers)

        self._blaming_the_missing(start)
        future = self._waiter.submit(_wait_for_all, works, _backend_timeout(timeout_s))
        if self.rank in sent:
            received[self.rank].copy_(sent[self.rank])

        def result() -> torch.Tensor:
            self._watch.wait(lambda seconds: future.done() or bool(wait([future], seconds).done), timeout_s)
            self._blaming_the_missing(future.result)
            del self._unfinished[tag]
            return out

        return result

    def cancel(self) -> None:
        """Ends the transfers under way, so that nothing arrives in a caller's tensor after its call has failed."""
        if not self._unfinished:
            return
        # Gloo has no call for it, but closes every connection when a wait times out.
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                self._backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))
        self._waiter.submit(self._unfinished.clear).result()  # After the waits, which now fail at once.

    def release(self) -> None:
        self.cancel()
        self._waiter.shutdown()
        self._backend = None


class NcclLevel(_GroupLevel):
    def __init__(self, store: dist.Store, members: Sequence[int], rank: int, watch: Watch, timeout_s: float) -> None:
        super().__init__(members, rank, watch)
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = _backend_timeout(timeout_s)
        self._backend = nccl(dist.PrefixStore(self._name, store), self.rank, self.size, options)

    def all_to_all(self, packets: torch.Tensor, wire: Wire, timeout_s: float) -> Pending:
        return self._all_to_all(packets, [], [], timeout_s)

    def all_gather(self, packets: torch.Tensor, wire: Wire | None, timeout_s: float, on_host: bool = False) -> Pending:
        """With `on_host`, the host waits for the result, under the watch."""
        options, out = AllgatherOptions(), packets.new_empty(self.size, *packets.shape)
        options.timeout = _backend_timeout(timeout_s)
        start = getattr(self._backend, "all_gather_single", None) or self._backend._allgather_base
        return self._pending(start(out.view(-1), packets.view(-1), options), out, timeout_s, on_host)

    def permute(self, packets: torch.Tensor, targets: Sequence[int], timeout_s: float) -> Pending:
        received = [packets.numel() * (target == self.rank) for target in targets]
        sent = [packets.numel() * (peer == targets[self.rank]) for peer in range(self.size)]
        return self._all_to_all(packets, received, sent, timeout_s)

    def cancel(self) -> None:
        """NCCL writes only to our own buffers, and `release` ends its kernels."""

    def release(self) -> None:
        backend, self._backend = self._backend, None
        backend.abort() if self._watch.failed else backend.shutdown()

    def _all_to_all(self, packets: torch.Tensor, received: list[int], sent: list[int], timeout_s: float) -> Pending:
        options, out = AllToAllOptions(), torch.empty_like(packets)
        options.timeout = _backend_timeout(timeout_s)
        start = getattr(self._backend, "all_to_all_single", None) or self._backend.alltoall_base
        return self._pending(start(out.view(-1), packets.view(-1), received, sent, options), out, timeout_s)

    def _pending(self, work: Any, out: torch.Tensor, timeout_s: float, on_host: bool = False) -> Pending:
        def result() -> torch.Tensor:
            if on_host:
                self._watch.wait(lambda seconds: _poll(work, seconds), timeout_s)
            self._blaming_the_missing(work.wait)
            return out

        return result


GroupLevel = GlooLevel | NcclLevel


def _gloo_options(loopback: bool) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options, interfaces = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME")
    if loopback:
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
    elif interfaces:
        options._devices = [gloo.create_device(interface=name) for name in interfaces.split(",")]
    else:
        options._devices = [gloo.create_default_device()]
    options._threads = 1  # They run only its collectives.
    return options


def _backend_timeout(timeout_s: float) -> datetime.timedelta:
    # Gloo keeps some deadlines in 32-bit milliseconds.
    return datetime.timedelta(seconds=min(timeout_s + _BACKEND_MARGIN_S, 2_000_000))


def _wait_for_all(works: list[Any], timeout: datetime.timedelta) -> None:
    for work in works:
        work.wait(timeout)


def _poll(work: Any, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not work.is_completed() and time.monotonic() < deadline:
        time.sleep(0)
    return work.is_completed()
