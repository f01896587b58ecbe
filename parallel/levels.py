"""A level is a set of ranks that exchange packets: through a process group, or through an island's shared memory.

Each exchange starts at once and returns a function that waits for its result, [ranks, ...].
"""

import datetime
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, AllToAllOptions

from ..configs.comm import CommConfig
from ..kernels.exchange import exchange_kernel
from ..kernels.plan import Resources, plan_call
from ..kernels.specializations import exchange_arguments, specialize_call
from ..kernels.wire import Wire
from ..toolchain.specialization import stand_in
from .errors import CommError
from .link import Link
from .signature import make_signature
from .watch import Watch

Pending = Callable[[], torch.Tensor]
# The watch keeps the real deadline, which a compiling peer extends. The backend's own only frees its threads.
_BACKEND_MARGIN_S = 300


class Level(Protocol):
    size: int

    def prepare(self, wire: Wire) -> None: ...

    def all_to_all(self, packets: torch.Tensor, wire: Wire, timeout_s: float) -> Pending:
        """Row r goes to the level's rank r."""
        ...

    def all_gather(self, packets: torch.Tensor, wire: Wire, timeout_s: float) -> Pending: ...

    def release(self) -> None: ...


class GroupLevel:
    """Has a Gloo or NCCL group of its own, so that its calls never interleave with the user's."""

    def __init__(
        self,
        store: dist.Store,
        members: Sequence[int],
        rank: int,
        device: torch.device,
        watch: Watch,
        timeout_s: float,
        loopback: bool,
    ) -> None:
        self.size, self._rank, self._device, self._watch = len(members), members.index(rank), device, watch
        self._unfinished: list[Any] = []
        kind = getattr(dist, "ProcessGroupNCCL" if device.type == "cuda" else "ProcessGroupGloo")
        arguments = dist.PrefixStore(f"{members[0]}-{members[-1]}-{self.size}", store), self._rank, self.size
        options = kind.Options() if device.type == "cuda" else _gloo_options(loopback)
        options._timeout = _backend_timeout(timeout_s)
        self._backend = kind(*arguments, options)

    def prepare(self, wire: Wire) -> None:
        """There is nothing to compile."""

    def all_to_all(self, packets: torch.Tensor, wire: Wire, timeout_s: float) -> Pending:
        return self._all_to_all(packets, [], [], timeout_s)

    def permute(self, packets: torch.Tensor, targets: Sequence[int], timeout_s: float) -> Pending:
        """The level's rank r sends all its packets to `targets[r]`."""
        received = [packets.numel() * (target == self._rank) for target in targets]
        sent = [packets.numel() * (peer == targets[self._rank]) for peer in range(self.size)]
        return self._all_to_all(packets, received, sent, timeout_s)

    def all_gather(self, packets: torch.Tensor, wire: Wire | None, timeout_s: float, on_host: bool = False) -> Pending:
        """With `on_host`, the host waits for the result even on a GPU, under the watch."""
        options, out = AllgatherOptions(), packets.new_empty(self.size, *packets.shape)
        options.timeout = _backend_timeout(timeout_s)
        start = getattr(self._backend, "all_gather_single", None) or self._backend._allgather_base
        return self._pending(start(out.view(-1), packets.view(-1), options), out, timeout_s, on_host)

    def release(self) -> None:
        backend, unfinished = self._backend, self._unfinished
        self._backend, self._unfinished = None, []
        if self._device.type == "cuda":
            backend.abort() if self._watch.failed else backend.shutdown()
        elif unfinished:
            # Gloo's destructor waits for its calls, and cannot cancel them.
            threading.Thread(target=_outlive, args=(backend, unfinished), daemon=True).start()

    def _all_to_all(self, packets: torch.Tensor, received: list[int], sent: list[int], timeout_s: float) -> Pending:
        options, out = AllToAllOptions(), torch.empty_like(packets)
        options.timeout = _backend_timeout(timeout_s)
        start = getattr(self._backend, "all_to_all_single", None) or self._backend.alltoall_base
        return self._pending(start(out.view(-1), packets.view(-1), received, sent, options), out, timeout_s)

    def _pending(self, work: Any, out: torch.Tensor, timeout_s: float, on_host: bool = False) -> Pending:
        self._unfinished.append(work)
        done = threading.Event()
        if self._device.type == "cpu":
            work.get_future().add_done_callback(lambda _: done.set())

        def result() -> torch.Tensor:
            if self._device.type == "cpu":
                self._watch.wait(done.wait, timeout_s)
            elif on_host:
                self._watch.wait(lambda seconds: _poll(work, seconds), timeout_s)
            try:
                work.wait()
            except RuntimeError as error:
                self._watch.find_the_missing(str(error).partition("\n")[0])
                self._watch.raise_if_failed()
            self._unfinished.remove(work)
            return out

        return result


class IslandLevel:
    def __init__(self, link: Link, resources: Resources, watch: Watch) -> None:
        self.size, self.link, self._resources, self._watch = resources.world_size, link, resources, watch

    def prepare(self, wire: Wire) -> None:
        self._bind(wire, 0, 0, 1.0)

    def all_to_all(self, packets: torch.Tensor, wire: Wire, timeout_s: float) -> Pending:
        return self._exchange(packets, packets.shape[1], packets.shape[1], wire, timeout_s)

    def all_gather(self, packets: torch.Tensor, wire: Wire, timeout_s: float) -> Pending:
        return self._exchange(packets, len(packets), 0, wire, timeout_s)

    def release(self) -> None:
        self.link.release()

    def _exchange(self, packets: torch.Tensor, tiles: int, stride: int, wire: Wire, timeout_s: float) -> Pending:
        out = packets.new_empty(self.size, tiles, wire.PACKET_BYTES)
        self._bind(wire, tiles, stride, timeout_s)(packets, out)
        try:
            self.link.raise_if_failed()
        except CommError as error:
            # The link counts ranks within the island. The roll call gives their real numbers, to every island.
            self._watch.find_the_missing(str(error))
            self._watch.raise_if_failed()
        return lambda: out

    def _bind(self, wire: Wire, tiles: int, stride: int, timeout_s: float) -> Callable[..., None]:
        config = CommConfig(wire.codec, group_size=wire.GROUP)
        plan = plan_call(config, tiles * wire.TILE, wire.dtype, self._resources, "all_gather")
        rest, packets = exchange_arguments(plan, stride), stand_in(torch.uint8)
        specialization = specialize_call(exchange_kernel, (packets, packets, *rest), wire.num_warps)
        launch = self.link.bind(specialization, make_signature("launch", 0, tiles), plan.config.num_sm or 1, timeout_s)
        return lambda source, target: launch((source, target, *rest))


def _gloo_options(loopback: bool) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options, interfaces = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME")
    if loopback:
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
    elif interfaces:
        options._devices = [gloo.create_device(interface=name) for name in interfaces.split(",")]
    else:
        options._devices = [gloo.create_default_device()]
    options._threads = 8  # Each carries one exchange at a time.
    return options


def _backend_timeout(timeout_s: float) -> datetime.timedelta:
    # Gloo keeps some deadlines in 32-bit milliseconds.
    return datetime.timedelta(seconds=min(timeout_s + _BACKEND_MARGIN_S, 2_000_000))


def _poll(work: Any, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not work.is_completed() and time.monotonic() < deadline:
        time.sleep(0)
    return work.is_completed()


def _outlive(backend: Any, works: list[Any]) -> None:
    while not all(work.is_completed() for work in works):
        time.sleep(0.1)
