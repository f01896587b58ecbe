"""Sets of ranks that exchange rows of packets: through Gloo, through NCCL, or through an island's symmetric memory.

Each has a backend of its own, so its calls never interleave with the user's.
"""

import abc
import datetime
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Protocol

import torch

from ....configs.comm import CommConfig
from ....kernels.collectives.island_exchange import exchange_kernel
from ....kernels.context import NO_CONTEXT, with_codecs
from ....kernels.launch.collectives import ALL_GATHER
from ....kernels.launch.plan import plan_call
from ....kernels.launch.resources import Resources
from ....kernels.launch.specializations import exchange_arguments, specialize_call
from ....kernels.wire import Wire
from ....toolchain.specialization import stand_in
from ...errors import CommError
from ..protocol import BoundCollective, Transport
from ..signature import make_signature
from ..watchdog import Watchdog

Pending = Callable[[], None]  # Waits for an exchange.
Send = Callable[[torch.Tensor], Pending]
SendParts = Callable[[Sequence[torch.Tensor]], Pending]
CANCEL_TIMEOUT_S = 10.0
# The watchdog keeps the real deadline, which a compiling peer extends. The backend's own is only a last resort.
_BACKEND_MARGIN_S = 300
_MOST_BOUND_EXCHANGES = 1024


class Subgroup(Protocol):
    size: int

    def prepare(self, wire: Wire) -> None:
        """Compiles what an exchange needs."""
        return

    def expect(self, received: torch.Tensor, wire: Wire, timeout_s: float, targets: Sequence[int] = ()) -> Send:
        """Opens an exchange of contiguous rows, and returns the function that sends this rank's.

        Row r of `received` comes from member r. Row r of what is sent goes to member r, or its only row goes to all.
        With `targets`, both have one row, and member r sends to `targets[r]`.

        Expecting is safe whatever call the peers are making. Sending is safe only once the calls have been compared.
        """
        ...

    def wait_for_transfers(self) -> None:
        """Waits, under the deadline, for those that exchanges have left running on the device."""
        return

    def interrupt(self) -> None:
        """Starts to end those transfers. Any thread may call it, once the watchdog has failed."""
        return

    def cancel(self) -> None:
        """Ends the transfers under way."""
        return

    def release(self) -> None: ...

    def leave(self) -> None:
        """`release` for when the peers may still be at their last exchange. It waits for those that read from here."""
        self.release()


class IslandSubgroup(Subgroup):
    def __init__(self, transport: Transport, resources: Resources, watchdog: Watchdog, device: torch.device) -> None:
        self.size, self._transport, self._watchdog = resources.world_size, transport, watchdog
        bind = functools.partial(_bind_exchange, transport, resources, device)
        self._bind = functools.lru_cache(_MOST_BOUND_EXCHANGES)(bind)

    def prepare(self, wire: Wire) -> None:
        self._bind(wire, 0, 0, 1.0)

    def expect(self, received: torch.Tensor, wire: Wire, timeout_s: float, targets: Sequence[int] = ()) -> Send:
        assert not targets

        def send(sent: torch.Tensor) -> Pending:
            rows, tiles, _ = sent.shape
            self._bind(wire, tiles, tiles if rows > 1 else 0, timeout_s)(sent, received)
            try:
                self._transport.raise_if_failed()
            except CommError as error:
                # That error counts ranks within the island. The roll call gives their real numbers, to every island.
                self._watchdog.find_the_missing(str(error))
                self._watchdog.raise_if_failed()
            return lambda: None

        return send

    def release(self) -> None:
        self._bind.cache_clear()
        self._transport.release()

    def leave(self) -> None:
        self._bind.cache_clear()
        self._transport.leave()


def _bind_exchange(
    transport: Transport,
    resources: Resources,
    device: torch.device,
    wire: Wire,
    tiles: int,
    stride: int,
    timeout_s: float,
) -> BoundCollective:
    config = CommConfig(wire.codec, group_size=wire.GROUP)
    plan = plan_call(config, tiles * wire.TILE, wire.dtype, resources, ALL_GATHER, keeps_tile=True)
    plan = replace(plan, context=with_codecs(NO_CONTEXT, plan.wire, device))
    rest, packets = exchange_arguments(plan, stride), stand_in(torch.uint8)
    kernel = specialize_call(exchange_kernel, (packets, packets, *rest), wire.num_warps)
    prepare = transport.bind_kernel(kernel, make_signature("launch", 0, tiles), plan.config.num_sm or 1, timeout_s)
    return prepare(lambda source, target: (source, target, *rest), 2)


class BackendSubgroup(Subgroup):
    def __init__(self, members: Sequence[int], rank: int, watchdog: Watchdog) -> None:
        self.size, self.rank, self._watchdog = len(members), members.index(rank), watchdog
        self._members = members
        self._name = f"{type(self).__name__}-{members[0]}-{members[-1]}-{self.size}"

    @abc.abstractmethod
    def expect_parts(self, received: Sequence[torch.Tensor], timeout_s: float) -> SendParts:
        """`expect` for a contiguous tensor per member, of any length. Both ends must know that length."""

    @abc.abstractmethod
    def may_need(self, rank: int) -> bool:
        """This and `give_up_on` make it a `Dependent`. They count ranks as the communicator does."""

    @abc.abstractmethod
    def give_up_on(self, ranks: list[int]) -> None: ...

    def wait_for_devices(self, timeout_s: float) -> None:
        """Collective. Waits until every member's device has done what its host had queued."""
        return

    def _result_of(self, future: Future[Any], timeout_s: float) -> Any:
        self._watchdog.wait_for(future, timeout_s)
        return self._blaming_the_missing(future.result)

    def _blaming_the_missing(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except RuntimeError as error:
            self._watchdog.raise_if_failed()
            self._watchdog.find_the_missing(str(error).partition("\n")[0])
            self._watchdog.raise_if_failed()


def backend_timeout(timeout_s: float) -> datetime.timedelta:
    # Gloo keeps some deadlines in 32-bit milliseconds.
    return datetime.timedelta(seconds=min(timeout_s + _BACKEND_MARGIN_S, 2_000_000))
