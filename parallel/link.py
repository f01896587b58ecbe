"""One rank's connection to its peers: it launches signalling kernels, and turns their failures into errors."""

import copy
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ..kernels import layout
from ..kernels.plan import Resources
from ..kernels.signalling import Call
from ..kernels.specializations import specialize_leave
from ..toolchain.launcher import load
from ..toolchain.specialization import Int32, Int64, Specialization
from .errors import CallMismatchError, CommAbortedError, CommError, CommTimeoutError, name_ranks
from .memory import SymmetricMemory
from .signature import describe_mismatch
from .teams import Team, ThreadTeam

_HEARTBEAT_S = 0.02
_GRACE_S = 0.3
_STATUS_NOTICE, _STATUS_ABORT = layout.STATUS_NOTICE.value, layout.STATUS_ABORT.value


class Link:
    def __init__(
        self, team: Team, device: torch.device, memory: SymmetricMemory, resources: Resources, threads: int
    ) -> None:
        self._team, self._device, self._resources, self._threads = team, device, resources, threads
        self.memory = memory
        self.addresses = torch.tensor([workspace.data_ptr() for workspace in memory.workspaces], device=device)
        self.status = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._status = self.status.numpy()
        self._error: CommError | None = None
        self._beats = 0
        self._failed_at = 0.0
        self._shares_gpu = device.type == "cuda" and isinstance(team, ThreadTeam)
        # Host messages to the peers must not queue behind this rank's own spinning kernel.
        self._mail_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._mail_stream:
            # Loads the kernel that writes them, while nothing spins.
            self._post(layout.HEARTBEAT.value, 0)
            torch.cuda.current_stream(device).synchronize()

    def bind(
        self, specialization: Specialization, signature: tuple[int, ...], programs: int, timeout_s: float
    ) -> Callable[[tuple[Any, ...]], None]:
        """Compiles and loads what `specialize_call` described. Returns a function that launches it with arguments."""
        call, executable = self._call(signature, timeout_s), load(specialization, self._device, self._compiling)
        grid, threads, watch = (programs, 1, 1), min(programs, self._threads), self._watch_for_failure

        def launch(args: tuple[Any, ...]) -> None:
            try:
                # On a shared GPU, a rank that still loads or allocates could block behind a peer that already spins.
                meets = self._shares_gpu and not torch.cuda.is_current_stream_capturing()
                if meets:
                    self._team.gather(None, timeout_s)
                executable(grid, (call, args, None), threads, watch)
                if meets:
                    self._team.gather(None, timeout_s)
            except BaseException as error:
                # The peers would otherwise wait out their timeout for the rest of this call.
                self.abort(error if isinstance(error, CommError) else None)
                raise

        return launch

    def leave(self, signature: tuple[int, ...]) -> None:
        """Tells the peers that no further call will come, without waiting for them."""
        args = (self._call(signature, 0),)
        load(specialize_leave(), self._device, self._compiling)((1, 1, 1), args)

    @property
    def failed(self) -> bool:
        return bool(self._status[_STATUS_NOTICE])

    def raise_if_failed(self) -> None:
        if notice := self._status[_STATUS_NOTICE]:
            self._error = self._error or self._explain(int(notice))
            raise copy.copy(self._error)

    def release(self) -> None:
        """Drops the memory, even if a traceback still holds this object."""
        if self._mail_stream:
            self._mail_stream.synchronize()
        self.memory = SymmetricMemory([])

    def flag_abort(self) -> None:
        """Makes this rank's waits give up. Unlike `abort`, it can never block."""
        self._status[_STATUS_ABORT] = 1

    def abort(self, cause: CommError | None = None) -> None:
        self.flag_abort()
        if not self.failed:
            notice = layout.ABORTED.value << layout.CAUSE_SHIFT.value | self._team.rank << layout.AUTHOR_SHIFT.value
            self._error = cause
            self._status[_STATUS_NOTICE] = notice
            self._post(layout.NOTICE.value, notice)

    def _call(self, signature: tuple[int, ...], timeout_s: float) -> Call:
        return Call(
            addresses_ptr=self.addresses,
            local_ptr=self.memory.workspaces[self._team.rank],
            status_ptr=self.status,
            rank=Int32(self._team.rank),
            world_size=Int32(self._team.size),
            workspace_bytes=Int64(self._resources.half_bytes),
            timeout_ns=Int64(timeout_s * 1e9),
            signature=signature,
        )

    def _watch_for_failure(self) -> None:
        """Stops a CPU kernel that spins in a loop of its own, which no notice would reach."""
        if self.failed:
            # A kernel that did notice needs a moment to fill its output with NaN.
            self._failed_at = self._failed_at or time.monotonic()
            if time.monotonic() - self._failed_at > _GRACE_S:
                self.raise_if_failed()

    def _post(self, word: int, value: int) -> None:
        with torch.inference_mode(), torch.cuda.stream(self._mail_stream) if self._mail_stream else nullcontext():
            for workspace in self.memory.workspaces:
                _mailbox(workspace, self._team.rank)[word].fill_(value)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """Holds the peers' deadlines off with a heartbeat, which, unlike a flag, stops if this process dies."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_HEARTBEAT_S):
                self._beats += 1
                self._post(layout.HEARTBEAT.value, self._beats)

        heart = threading.Thread(target=beat, name="thinreduce-heartbeat", daemon=True)
        heart.start()
        try:
            yield
        finally:
            done.set()
            heart.join()

    def _explain(self, notice: int) -> CommError:
        cause, author = notice >> layout.CAUSE_SHIFT.value, notice >> layout.AUTHOR_SHIFT.value & 0xFF
        if cause == layout.ABORTED.value:
            return CommAbortedError(f"rank {author} aborted the communicator")
        if cause == layout.TIMED_OUT.value:
            missing = [rank for rank in range(self._team.size) if notice >> rank & 1]
            return CommTimeoutError(f"rank {author} timed out waiting for {name_ranks(missing)}", missing)
        words = layout.SIGNATURE_WORDS.value
        start = (notice >> layout.PARITY_SHIFT.value & 1) * words
        mailboxes = [_mailbox(self.memory.workspaces[author], writer) for writer in range(self._team.size)]
        published = [mailbox[start : start + words].tolist() for mailbox in mailboxes]
        return CallMismatchError(describe_mismatch(published, author))


def _mailbox(workspace: torch.Tensor, writer: int) -> torch.Tensor:
    start = layout.MAILBOXES.value + writer * layout.MAILBOX_WORDS.value
    return workspace[start : start + layout.MAILBOX_WORDS.value]
