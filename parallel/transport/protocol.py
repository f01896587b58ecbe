"""What a communicator needs from the way that its ranks are connected. `connect` chooses an implementation.

Binding does everything that involves no peer, such as compiling, and returns the function that communicates. A
`signature` summarizes the call. Ranks whose signatures differ must get an error before they use each other's data.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from ...kernels.launch.plan import LaunchDescriptor
from ...kernels.launch.splits import Splits
from ...toolchain.launcher import Executable
from ...toolchain.specialization import Specialization
from ..errors import CommError
from .liveness import Dependent
from .signature import Signature

BoundCollective = Callable[..., None]  # Of a contiguous input, a contiguous output, and any residuals.
BoundAllToAll = Callable[[Splits, torch.Tensor, torch.Tensor], None]  # The two must not overlap.
BoundKernel = Callable[[Callable[..., tuple[Any, ...]], int], Callable[..., None]]  # See `Executable.prepare`.


class Transport(Protocol):
    can_be_captured: bool  # By a CUDA graph.
    loader: Callable[[Specialization], Executable] | None  # The race checker's or the emulator's, if one is watching.

    def bind_collective(
        self, plan: LaunchDescriptor, op: str, aligned: Sequence[bool], signature: Signature, targets: Sequence[int]
    ) -> BoundCollective:
        """`aligned` says whether the input and the output start on 16 bytes. Rank r permutes to `targets[r]`."""
        ...

    def bind_all_to_all(
        self, plan: LaunchDescriptor, row_length: int, aligned: Sequence[bool], signature: Signature
    ) -> BoundAllToAll:
        """For any splits. If any rank expects another length than is sent to it, all ranks get an error."""
        ...

    def bind_barrier(self, signature: Signature, timeout_s: float) -> Callable[[], None]: ...

    def bind_kernel(
        self, kernel: Specialization, signature: Signature, programs: int, timeout_s: float, cluster_size: int = 1
    ) -> BoundKernel:
        """For a kernel from `specialize_call` that signals its peers. It raises if they are out of a kernel's reach."""
        ...

    def compiling(self) -> AbstractContextManager[None]:
        """Extends the peers' deadlines for as long as it lasts."""
        ...

    def wait_for_transfers(self) -> None:
        """Keeps the deadline of transfers that have none of their own. If one fails, it cancels them and returns."""
        ...

    @property
    def failed(self) -> bool: ...

    def raise_if_failed(self) -> None: ...

    def abort(self, cause: CommError) -> None:
        """Fails running and later calls on every rank, unless they have failed already. Any thread may call it."""
        ...

    def end_process_on_failure(self) -> None:
        """From now on, a failure that spoils a running call's output on a GPU ends the process before that is used."""
        ...

    def flag_abort(self) -> None:
        """Makes this rank's waits give up, without touching the device."""
        ...

    def cancel(self) -> None:
        """After `abort`, ends the transfers that the failed call left behind, which could still write its output."""
        ...

    def dependents(self) -> list[Dependent]:
        """The parts that wait for peers."""
        ...

    def say_goodbye(self, signature: Signature, timeout_s: float) -> None:
        """Tells the peers that no further call will come, and waits until it is safe to `release`."""
        ...

    def release(self) -> None: ...

    def leave(self) -> None:
        """Once this rank's calls have succeeded, releases what no peer needs any more, and the rest when none does."""
        ...
