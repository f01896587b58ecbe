"""What the `torch.distributed` backend quantizes in one process group."""

from dataclasses import dataclass, field

from .checks import as_bool
from .comm import CommConfig, OverlappedConfig
from .units import parse_bytes


@dataclass(frozen=True)
class BackendOptions:
    """Pass it as `pg_options`, with the same values on every rank. A group without its own takes the default group's.

    Attributes:
        config: The settings of the quantized calls. Without a `timeout_s`, the group's timeout applies.
        min_bytes: The smallest message that is quantized, as a number or as in "512K".
        all_gather: Whether all-gathers are quantized too. Those that collect a checkpoint look like any other.
        all_to_all: Whether all-to-alls are quantized too.
    """

    config: CommConfig = field(default_factory=lambda: OverlappedConfig("int8_hadamard"))
    min_bytes: int | str = 1 << 20
    all_gather: bool = False
    all_to_all: bool = False

    _timeout = None  # DeviceMesh reads it from any `pg_options`.

    def __post_init__(self) -> None:
        if not isinstance(self.config, CommConfig):
            raise TypeError(f"config must be a CommConfig, not {self.config!r}")
        object.__setattr__(self, "min_bytes", parse_bytes(self.min_bytes))
        if int(self.min_bytes) < 0:
            raise ValueError(f"min_bytes must not be negative, but it is {self.min_bytes}")
        for name in ("all_gather", "all_to_all"):
            object.__setattr__(self, name, as_bool(name, getattr(self, name)))
