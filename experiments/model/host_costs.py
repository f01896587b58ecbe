"""What a call over a process group costs the host, apart from the time that its bytes take."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

RECORD = Path(__file__).with_name("host_costs.json")


class HostCosts(NamedTuple):
    """Between two ranks.

    Attributes:
        call_us: An empty call, which only compares the signatures.
        exchange_us: One exchange of a chunk, with its share of the stage kernels' launches.
        python_us: The same without the backend, which leaves the Python that every device runs.
    """

    call_us: float
    exchange_us: float
    python_us: float
    device_type: str
    source: str
    hardware: str
    versions: str

    def per_exchange_us(self, device_type: str) -> float:
        """What Gloo costs says nothing about NCCL, so another device gets only the common part."""
        return self.exchange_us if device_type == self.device_type else self.python_us

    def __str__(self) -> str:
        return (
            f"Host costs, {self.source} on {self.hardware}: {self.call_us:.0f} us per call, and "
            f"{self.exchange_us:.0f} us per exchange, or {self.python_us:.0f} us without the backend."
        )


@functools.cache
def recorded_host_costs() -> HostCosts:
    return HostCosts(**json.loads(RECORD.read_text()))
