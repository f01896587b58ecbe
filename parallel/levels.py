"""A level is a set of ranks that exchange packets: through a process group, or through an island's shared memory.

Each exchange starts at once and returns a function that waits for its result, [ranks, ...].
"""

from collections.abc import Callable
from typing import Protocol

import torch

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


class Level(Protocol):
    size: int

    def prepare(self, wire: Wire) -> None: ...

    def all_to_all(self, packets: torch.Tensor, wire: Wire, timeout_s: float) -> Pending:
        """Row r goes to the level's rank r."""
        ...

    def all_gather(self, packets: torch.Tensor, wire: Wire, timeout_s: float) -> Pending: ...

    def release(self) -> None: ...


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
