"""One rank's connection to its peers: it launches signalling kernels, and turns their failures into errors."""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..kernels import layout
from ..kernels.plan import Plan, Resources
from ..kernels.signalling import Call
from ..kernels.specializations import collective_kernel, specialize_collective, specialize_idle, specialize_leave
from ..toolchain.gpu import GpuExecutable
from ..toolchain.launcher import Executable, load
from ..toolchain.specialization import Int32, Int64, Specialization
from .clusters import fit_clusters
from .errors import CallMismatchError, CommAbortedError, CommError, CommTimeoutError, name_ranks
from .heartbeat import heartbeat
from .memory import SymmetricMemory
from .queues import on_stream
from .signature import describe_mismatch
from .teams import Team, ThreadTeam

_GRACE_S = 0.3
_STATUS_NOTICE, _STATUS_ABORT = layout.STATUS_NOTICE.value, layout.STATUS_ABORT.value


class Link:
    def __init__(
        self, team: Team, device: torch.device, memory: SymmetricMemory, resources: Resources, threads: int
    ) -> None:
        self._team, self._device, self._resources, self._threads = team, device, resources, threads
        self.memory = memory
        self._rank = team.rank % resources.world_size  # A link may span just one island of the team.
        self.addresses = torch.tensor([workspace.data_ptr() for workspace in memory.workspaces], device=device)
        self.status = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._status = self.status.numpy().data  # Its items are plain integers, which are quick to read.
        self._error: CommError | None = None
        self._beats = 0
        self._failed_at = 0.0
        self._shares_gpu = device.type == "cuda" and isinstance(team, ThreadTeam)
        self._neighbours: list[Link] = team.gather(self, team.default_timeout_s) if self._shares_gpu else []
        self.loader: Callable[[Specialization], Executable] | None = None  # The race checker's.
        # Host messages to the peers must not queue behind this rank's own spinning kernel.
        self._mail_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._mail_stream:
            # Loads the kernel that writes them, while nothing spins.
            self._post(layout.HEARTBEAT.value, 0)
            torch.cuda.current_stream(device).synchronize()

    def bind(
        self,
        specialization: Specialization,
        signature: tuple[int, ...],
        programs: int,
        timeout_s: float,
        cluster_size: int = 1,
    ) -> Callable[[tuple[Any, ...]], None]:
        """Compiles and loads what `specialize_call` described. Returns a function that launches it with arguments."""
        call, executable = self._call(signature, timeout_s), self._load(specialization)
        if isinstance(executable, GpuExecutable):
            executable = executable.in_clusters(cluster_size)
        grid, threads, watch = (programs, 1, 1), min(programs, self._threads), self._watch_for_failure

        def launch(args: tuple[Any, ...]) -> None:
            try:
                meets = self._shares_gpu and not torch.cuda.is_current_stream_capturing()
                if meets:
                    self._meet_on_the_host(timeout_s)
                executable(grid, (call, args, None), threads, watch)
                if meets:
                    self._meet_on_the_host(timeout_s)
            except BaseException as error:
                # The peers would otherwise wait out their timeout for the rest of this call.
                self.abort(error if isinstance(error, CommError) else None)
                raise

        return launch

    def bind_collective(
        self, plan: Plan, op: str, aligned: Sequence[bool], signature: tuple[int, ...], targets: Sequence[int] = ()
    ) -> Callable[[torch.Tensor, torch.Tensor], None]:
        """In a permute, rank r sends to `targets[r]`."""
        programs, timeout_s = plan.config.num_sm, plan.config.timeout_s
        _, rest = collective_kernel(plan, op, targets[self._rank] if targets else 0)
        assert programs and timeout_s
        cluster, _ = fit_clusters(plan.config, programs, self._device)
        launch = self.bind(specialize_collective(plan, op, aligned), signature, programs, timeout_s, cluster)
        return lambda source, target: launch((source, target, *rest))

    def bind_meeting(self, signature: tuple[int, ...], timeout_s: float) -> Callable[[], None]:
        launch = self.bind(specialize_idle(), signature, 1, timeout_s)
        return lambda: launch(())

    def say_goodbye(self, signature: tuple[int, ...], timeout_s: float) -> None:
        """Tells the peers that no further call will come. Ranks that share a GPU learn it at their next meeting."""
        if self._device.type == "cpu":
            self._load(specialize_leave())((1, 1, 1), (self._call(signature, 0),))
        elif not self._shares_gpu:
            # Freed GPU memory may be handed out again, so the peers must be past their last write to it.
            self.bind_meeting(signature, timeout_s)()

    def compiling(self) -> AbstractContextManager[None]:
        return heartbeat(self._beat)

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
            notice = layout.ABORTED.value << layout.CAUSE_SHIFT.value | self._rank << layout.AUTHOR_SHIFT.value
            self._error = cause
            self._status[_STATUS_NOTICE] = notice
            self._post(layout.NOTICE.value, notice)

    def _load(self, specialization: Specialization) -> Executable:
        return self.loader(specialization) if self.loader else load(specialization, self._device, self.compiling)

    def _call(self, signature: tuple[int, ...], timeout_s: float) -> Call:
        return Call(
            addresses_ptr=self.addresses,
            local_ptr=self.memory.workspaces[self._rank],
            status_ptr=self.status,
            rank=Int32(self._rank),
            world_size=Int32(self._resources.world_size),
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
        with torch.inference_mode(), on_stream(self._mail_stream):
            for workspace in self.memory.workspaces:
                _mailbox(workspace, self._rank)[word].fill_(value)

    def _beat(self) -> None:
        self._beats += 1
        self._post(layout.HEARTBEAT.value, self._beats)

    def _meet_on_the_host(self, timeout_s: float) -> None:
        """On a shared GPU, a rank that still loads or allocates could block behind a peer that already spins."""
        assert isinstance(self._team, ThreadTeam)
        self._team.gather(None, timeout_s, self._raise_if_any_rank_failed)

    def _raise_if_any_rank_failed(self) -> None:
        for link in self._neighbours:
            link.raise_if_failed()

    def _explain(self, notice: int) -> CommError:
        cause, author = notice >> layout.CAUSE_SHIFT.value, notice >> layout.AUTHOR_SHIFT.value & 0xFF
        if cause == layout.ABORTED.value:
            return CommAbortedError(f"rank {author} aborted the communicator")
        if cause == layout.TIMED_OUT.value:
            missing = [rank for rank in range(self._resources.world_size) if notice >> rank & 1]
            return CommTimeoutError(f"rank {author} timed out waiting for {name_ranks(missing)}", missing)
        words = layout.SIGNATURE_WORDS.value
        start = (notice >> layout.PARITY_SHIFT.value & 1) * words
        mailboxes = [_mailbox(self.memory.workspaces[author], writer) for writer in range(self._resources.world_size)]
        tagged = [mailbox[start : start + words].tolist() for mailbox in mailboxes]
        tag = 2**layout.TAG_BITS.value
        # A rank whose tag differs had not reached this call.
        arrived = [
            rank for rank, row in enumerate(tagged) if all((word - tagged[author][0]) % tag == 0 for word in row)
        ]
        published = {rank: [word // tag for word in tagged[rank]] for rank in (author, *arrived)}
        return CallMismatchError(describe_mismatch(published, author))


def _mailbox(workspace: torch.Tensor, writer: int) -> torch.Tensor:
    start = layout.MAILBOXES.value + writer * layout.MAILBOX_WORDS.value
    return workspace[start : start + layout.MAILBOX_WORDS.value]
