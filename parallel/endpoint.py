"""A communicator's life apart from its collectives: connecting, issuing calls in order, failing and closing."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

from ..configs.checks import require_positive_int
from ..configs.comm import CommConfig, config_or_default
from ..configs.files import FilePath
from .errors import CommError
from .gemm_calls import GemmCalls
from .observers import OBSERVERS, Action, IssuedCall, observed
from .queues import CpuQueue, CudaQueue
from .setup import connect
from .signature import make_signature
from .teams import ProcessTeam, Team, ThreadTeam
from .topology import resolve_device
from .tuning import load_tuning, require_table_choice

# A call that is ready to run: its action, its result, and the tensors that it touches.
Bound = tuple[Action, Any, tuple[torch.Tensor, ...]]
BY_NAME: "weakref.WeakValueDictionary[str, Endpoint]" = weakref.WeakValueDictionary()  # For the custom ops.
_numbers = itertools.count()


class Endpoint:
    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        config: CommConfig | None = None,
        workspace_bytes: int | None = None,
        tuning: FilePath | bool = True,
    ) -> None:
        self._team: Team = group if isinstance(group, ThreadTeam) else ProcessTeam(group)

        def settings() -> tuple[torch.device, CommConfig, int | None]:
            if workspace_bytes is not None:
                require_positive_int("workspace_bytes", workspace_bytes)
            require_table_choice(tuning)
            default = "cuda" if torch.cuda.is_available() else "cpu"
            return resolve_device(device, default), config_or_default(config), workspace_bytes

        self._device, self._config, self._resources, self._transport = connect(self._team, settings)
        self._closed = False
        self._timeout_s = self._config.timeout_s or self._team.default_timeout_s
        self._reported = False  # Whether the caller knows that the communicator has failed.
        on_cpu = self._device.type == "cpu"
        self._queue = CpuQueue(self.abort, self._raise_failure) if on_cpu else CudaQueue(self._device, self.abort)
        self._lock = threading.RLock()
        tuned = load_tuning(self._team, self._device, self._resources, tuning, self._timeout_s)
        self._calls = GemmCalls(self._transport, tuned, self._config, self._timeout_s)
        self._name = f"communicator {next(_numbers)}"
        BY_NAME[self._name] = self

    @property
    def rank(self) -> int:
        return self._team.rank

    @property
    def world_size(self) -> int:
        return self._team.size

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def config(self) -> CommConfig:
        return self._config

    @property
    def workspace_bytes(self) -> int:
        return self._resources.workspace_bytes or 0

    def raise_if_failed(self) -> None:
        """Raises the error of any call that has failed so far. It does not wait for running ones."""
        if self._closed:
            raise CommError("the communicator is closed")
        self._raise_failure()

    def synchronize(self) -> None:
        """Waits for all calls made so far, and raises if one failed."""
        with self._lock:
            self._queue.synchronize()
            self.raise_if_failed()

    def abort(self) -> None:
        """Makes running and later calls fail on every rank. Any thread may call it."""
        if not self._closed:
            self._reported = True
            self._transport.abort()

    def close(self) -> None:
        """Finishes the running calls and frees the workspace. It raises a failure that no call has raised yet."""
        with self._lock:
            if self._closed:
                return
            transport = self._transport
            try:
                self._queue.synchronize()
                if not transport.failed and self.world_size > 1:
                    self._queue.run(lambda: transport.say_goodbye(make_signature("close", 0), self._timeout_s))
                    self._queue.synchronize()
                if not self._reported:
                    transport.raise_if_failed()
            finally:
                self._queue.close()
                self._calls.forget()
                transport.release()
                self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
            return
        self.abort()
        # The exception in flight is the cause, and the abort's own error would hide it.
        with contextlib.suppress(CommError):
            self.close()

    def _raise_failure(self) -> None:
        if self._transport.failed:
            self._reported = True
            self._transport.raise_if_failed()

    def _sibling(self, config: CommConfig, tuning: bool = True) -> Self:
        """A new communicator between the same ranks."""
        group: Any = self._team.group if isinstance(self._team, ProcessTeam) else self._team
        return type(self)(group, self._device, config, tuning=tuning)

    def _gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, through the host."""
        return self._team.gather(value, self._timeout_s)

    def _issue(self, name: str, bind_call: Callable[..., Bound], async_op: bool, *arguments: Any) -> Any:
        with self._lock:
            self.raise_if_failed()
            try:
                action, result, tensors = bind_call(*arguments)
            except Exception:
                self._calls.count_refusal()
                raise
            if OBSERVERS:
                action = observed(IssuedCall(self, name, tensors), action)
            if async_op:
                return self._queue.submit(action, result, tensors)
            try:
                self._queue.run(action)
            except CommError:
                self._reported = True
                raise
            return result
