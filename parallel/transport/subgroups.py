"""Sets of ranks that exchange rows of packets: through Gloo, through NCCL, or through an island's symmetric memory.

Each has a backend of its own, so its calls never interleave with the user's.
"""

import abc
import contextlib
import datetime
import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, AllToAllOptions

from ...configs.comm import CommConfig
from ...kernels.island_exchange import exchange_kernel
from ...kernels.launch.collectives import ALL_GATHER
from ...kernels.launch.plan import plan_call
from ...kernels.launch.resources import Resources
from ...kernels.launch.specializations import exchange_arguments, specialize_call
from ...kernels.live_wire import bring_to_life
from ...kernels.wire import AnyWire
from ...toolchain.specialization import stand_in
from ..errors import CommError
from .protocol import BoundCollective, Transport
from .signature import make_signature
from .threads import in_background, urgent_worker
from .watchdog import Watchdog, WatchedStore

Pending = Callable[[], None]
CANCEL_TIMEOUT_S = 10.0
# The watchdog keeps the real deadline, which a compiling peer extends. The backend's own is only a last resort.
_BACKEND_MARGIN_S = 300
_UNUSED_TAG = 2**31 - 1


class Subgroup(Protocol):
    size: int

    def prepare(self, wire: AnyWire) -> None:
        """Compiles what `exchange` needs."""
        return

    def exchange(
        self,
        sent: torch.Tensor,
        received: torch.Tensor,
        wire: AnyWire | None,
        timeout_s: float,
        targets: Sequence[int] = (),
    ) -> Pending:
        """Starts an exchange of contiguous rows, and returns the function that waits for it.

        Row r of `sent` goes to member r, or its only row goes to all. Row r of `received` comes from member r. With
        `targets`, both have one row, and member r sends to `targets[r]`. Without a `wire`, the host reads the result.
        """
        ...

    def wait_for_transfers(self) -> None:
        """Waits, under the deadline, for those that `exchange` has left running on the device."""
        return

    def interrupt(self) -> None:
        """Starts to end those transfers. Any thread may call it, once the watchdog has failed."""
        return

    def cancel(self) -> None:
        """Ends the transfers under way."""
        return

    def release(self) -> None: ...


class IslandSubgroup(Subgroup):
    def __init__(self, transport: Transport, resources: Resources, watchdog: Watchdog, device: torch.device) -> None:
        self.size, self._transport, self._resources = resources.world_size, transport, resources
        self._watchdog, self._device = watchdog, device

    def prepare(self, wire: AnyWire) -> None:
        self._bind(wire, 0, 0, 1.0)

    def exchange(
        self,
        sent: torch.Tensor,
        received: torch.Tensor,
        wire: AnyWire | None,
        timeout_s: float,
        targets: Sequence[int] = (),
    ) -> Pending:
        assert wire and not targets
        tiles = sent.shape[1]
        self._bind(wire, tiles, tiles if len(sent) > 1 else 0, timeout_s)(sent, received)
        try:
            self._transport.raise_if_failed()
        except CommError as error:
            # That error counts ranks within the island. The roll call gives their real numbers, to every island.
            self._watchdog.find_the_missing(str(error))
            self._watchdog.raise_if_failed()
        return lambda: None

    def release(self) -> None:
        self._transport.release()

    def _bind(self, wire: AnyWire, tiles: int, stride: int, timeout_s: float) -> BoundCollective:
        config = CommConfig(wire.codec, group_size=wire.GROUP)
        plan = plan_call(config, tiles * wire.TILE, wire.dtype, self._resources, ALL_GATHER, keeps_tile=True)
        live = bring_to_life(plan.wire, self._device)
        rest, packets = exchange_arguments(replace(plan, wire=live), stride), stand_in(torch.uint8)
        kernel = specialize_call(exchange_kernel, (packets, packets, *rest), wire.num_warps)
        signature = make_signature("launch", 0, tiles)
        launch = self._transport.bind_kernel(kernel, signature, plan.config.num_sm or 1, timeout_s)
        return lambda source, target: launch((source, target, *rest))


class BackendSubgroup(Subgroup):
    def __init__(self, members: Sequence[int], rank: int, watchdog: Watchdog) -> None:
        self.size, self._rank, self._watchdog = len(members), members.index(rank), watchdog
        self._name = f"{members[0]}-{members[-1]}-{self.size}"

    @abc.abstractmethod
    def exchange_parts(
        self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor], timeout_s: float
    ) -> Pending:
        """`exchange` for a contiguous tensor per member, of any length. Both ends must know that length."""

    def _result_of(self, future: Future[Any], timeout_s: float) -> Any:
        self._watchdog.wait(lambda seconds: future.done() or bool(wait([future], seconds).done), timeout_s)
        return self._blaming_the_missing(future.result)

    def _blaming_the_missing(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except RuntimeError as error:
            self._watchdog.raise_if_failed()
            self._watchdog.find_the_missing(str(error).partition("\n")[0])
            self._watchdog.raise_if_failed()


class GlooSubgroup(BackendSubgroup):
    """Sends point to point. Gloo's collectives send before they receive, and so use a link one way at a time."""

    def __init__(
        self, store: dist.Store, members: Sequence[int], rank: int, watchdog: Watchdog, timeout_s: float, loopback: bool
    ) -> None:
        super().__init__(members, rank, watchdog)
        # A wait for Gloo cannot be interrupted, so a thread of its own does it. Gloo's thread takes after that one.
        self._waiter = urgent_worker("thinreduce-gloo")
        options = self._waiter.submit(_gloo_options, loopback).result()
        options._timeout = _backend_timeout(timeout_s)
        gloo: Any = dist.ProcessGroupGloo
        # Gloo's own wait for the peers' addresses would outlive a failure, and crash the interpreter's exit.
        self._store = WatchedStore(dist.PrefixStore(self._name, store), watchdog, timeout_s)
        connecting = in_background(lambda: gloo(self._store, self._rank, self.size, options))
        self._backend = self._result_of(connecting, timeout_s)
        self._tags = (count % _UNUSED_TAG for count in itertools.count())
        self._unfinished: dict[int, list[Any]] = {}  # By tag.

    def exchange(
        self,
        sent: torch.Tensor,
        received: torch.Tensor,
        wire: AnyWire | None,
        timeout_s: float,
        targets: Sequence[int] = (),
    ) -> Pending:
        if targets:
            outgoing, incoming = {targets[self._rank]: sent}, {targets.index(self._rank): received}
        else:
            outgoing, incoming = dict(enumerate(sent.expand_as(received))), dict(enumerate(received))
        return self._transfer(outgoing, incoming, timeout_s)

    def exchange_parts(
        self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor], timeout_s: float
    ) -> Pending:
        outgoing, incoming = ({peer: x for peer, x in enumerate(parts) if x.numel()} for parts in (sent, received))
        return self._transfer(outgoing, incoming, timeout_s)

    def _transfer(
        self, outgoing: dict[int, torch.Tensor], incoming: dict[int, torch.Tensor], timeout_s: float
    ) -> Pending:
        tag = next(self._tags)
        works = self._unfinished[tag] = []

        def start() -> None:
            for transfer, rows in ((self._backend.recv, incoming), (self._backend.send, outgoing)):
                # Each rank starts with its next neighbour, so that they do not all send to one.
                peers = sorted(rows.keys() - {self._rank}, key=lambda peer: (peer - self._rank) % self.size)
                works.extend(transfer([rows[peer]], peer, tag) for peer in peers)

        self._blaming_the_missing(start)
        future = self._waiter.submit(_wait_for_all, works, _backend_timeout(timeout_s))
        if self._rank in outgoing:
            incoming[self._rank].copy_(outgoing[self._rank])

        def finish() -> None:
            self._result_of(future, timeout_s)
            del self._unfinished[tag]

        return finish

    def cancel(self) -> None:
        if not self._unfinished:
            return
        # Gloo has no call for it, but closes every connection when a wait times out.
        for peer in set(range(self.size)) - {self._rank}:
            with contextlib.suppress(RuntimeError):
                self._backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))
        self._waiter.shutdown()  # Its waits now fail at once.
        self._unfinished.clear()

    def release(self) -> None:
        self.cancel()
        self._waiter.shutdown()
        self._backend = None


class NcclSubgroup(BackendSubgroup):
    def __init__(
        self,
        store: dist.Store,
        members: Sequence[int],
        rank: int,
        watchdog: Watchdog,
        timeout_s: float,
        device: torch.device,
    ) -> None:
        super().__init__(members, rank, watchdog)
        self._backend: Any = None
        self._latest_work: Any = None
        self._timeout_s = timeout_s  # That of the latest exchange.
        self._aborting = threading.Lock()
        try:
            for finish in self._result_of(in_background(lambda: self._connect(store, device, timeout_s)), timeout_s):
                finish()
        except BaseException:
            wait([in_background(self._abort)], CANCEL_TIMEOUT_S)
            raise

    def exchange(
        self,
        sent: torch.Tensor,
        received: torch.Tensor,
        wire: AnyWire | None,
        timeout_s: float,
        targets: Sequence[int] = (),
    ) -> Pending:
        backend = self._live_backend()
        # NCCL needs the rows next to each other.
        source = sent.contiguous().view(-1)
        target = received.view(-1) if received.is_contiguous() else received.new_empty(received.numel())
        splits: list[list[int]] = [[], []]
        if targets:
            peers = targets.index(self._rank), targets[self._rank]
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
            if wire is None:
                self._watchdog.wait(lambda seconds: _poll(work, seconds), timeout_s)
            self._blaming_the_missing(work.wait)
            if not received.is_contiguous():
                received.copy_(target.view_as(received))

        return finish

    def exchange_parts(
        self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor], timeout_s: float
    ) -> Pending:
        work = self._start(self._live_backend().alltoall, (list(received), list(sent)), AllToAllOptions(), timeout_s)
        return lambda: self._blaming_the_missing(work.wait)

    def wait_for_transfers(self) -> None:
        if (work := self._latest_work) is not None:
            self._watchdog.wait(lambda seconds: _poll(work, seconds), self._timeout_s)

    def interrupt(self) -> None:
        in_background(self.cancel)

    def cancel(self) -> None:
        """A kernel that spins for a missing peer would block its stream, and the loading of any other kernel."""
        # An idle backend stays, because a peer may still be reading what this rank has sent.
        if (work := self._latest_work) is not None and not work.is_completed():
            self._abort()

    def release(self) -> None:
        if self._watchdog.failed:
            self._abort()
        else:
            self._backend.shutdown()
        self._backend = self._latest_work = None

    def _live_backend(self) -> Any:
        backend = self._backend  # Another thread's abort may take it away.
        self._watchdog.raise_if_failed()
        return backend

    def _start(self, collective: Callable[..., Any], arguments: tuple[Any, ...], options: Any, timeout_s: float) -> Any:
        self._timeout_s, options.timeout = timeout_s, _backend_timeout(timeout_s)
        work = self._latest_work = self._blaming_the_missing(lambda: collective(*arguments, options))
        return work

    def _connect(self, store: dist.Store, device: torch.device, timeout_s: float) -> list[Pending]:
        nccl: Any = dist.ProcessGroupNCCL
        options, probe = nccl.Options(), torch.empty(self.size, 1, dtype=torch.uint8, device=device)
        options._timeout = _backend_timeout(timeout_s)
        with torch.cuda.device_of(probe):
            self._backend = nccl(self._own_store(store), self._rank, self.size, options)
            self._backend.eager_connect_single_device(device)
            # NCCL still connects its rings and its pairs of ranks at their first use, and blocks the host meanwhile.
            return [self.exchange(sent, torch.empty_like(probe), None, timeout_s) for sent in (probe[:1], probe)]

    def _own_store(self, store: Any) -> dist.Store:
        """NCCL's wait locks its connection to a TCPStore, so it must not share one with the watchdog."""
        with contextlib.suppress(RuntimeError):  # A store written in Python need not have `clone`.
            store = store.clone()
        return dist.PrefixStore(self._name, store)

    def _abort(self) -> None:
        with self._aborting:
            backend, self._backend = self._backend, None
            if backend is not None:
                backend.abort()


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
