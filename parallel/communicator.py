"""The collectives."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, Self, overload

import torch
import torch.distributed as dist

from ..configs.checks import require_positive_int
from ..configs.comm import CommConfig, config_or_default
from ..kernels.arguments import require_op, require_tensor
from ..kernels.plan import Plan, kernel_arguments, plan_all_reduce
from ..kernels.specializations import specialize_all_reduce, specialize_call, specialize_idle
from ..toolchain.launcher import device_of, full_grid
from ..toolchain.specialization import bind, leaves, source_digest
from .errors import CommError
from .queues import CpuQueue, CudaQueue, Work
from .setup import connect
from .signature import make_signature
from .staging import require_output, run_staged
from .teams import ProcessTeam, Team, ThreadTeam
from .topology import resolve_device

_Kernel = Callable[..., None]
_MOST_CACHED_CALLS = 1024


class Communicator:
    """Quantized collectives between the ranks of a process group. Creating and closing one are collective.

    Args:
        group: Any process group; by default the whole world. Only its store is used, so any backend will do.
        device: Where this rank's tensors live. By default the current GPU, or the CPU if there is none.
        config: The settings of calls that bring none of their own.
        workspace_bytes: The memory that each rank sets aside. It limits `chunk_bytes` times `num_sm`, and never the
            length of a message. By default it is enough for `config`.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        config: CommConfig | None = None,
        workspace_bytes: int | None = None,
    ) -> None:
        self._team: Team = group if isinstance(group, ThreadTeam) else ProcessTeam(group)

        def settings() -> tuple[torch.device, CommConfig, int | None]:
            if workspace_bytes is not None:
                require_positive_int("workspace_bytes", workspace_bytes)
            default = "cuda" if torch.cuda.is_available() else "cpu"
            return resolve_device(device, default), config_or_default(config), workspace_bytes

        self._device, self._config, self._resources, link = connect(self._team, settings)
        self._link, self._closed = link, False
        self._timeout_s = self._config.timeout_s or self._team.default_timeout_s
        self._reported = False  # Whether the caller knows that the communicator has failed.
        on_cpu = self._device.type == "cpu"
        self._queue = CpuQueue(self.abort, self._raise_failure) if on_cpu else CudaQueue(self._device, self.abort)
        self._lock = threading.RLock()
        self._refusals = 0
        self._kernels: dict[tuple[Any, ...], _Kernel] = {}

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

    @overload
    def all_reduce(
        self,
        x: torch.Tensor,
        op: str = ...,
        out: torch.Tensor | None = ...,
        config: CommConfig | None = ...,
        async_op: Literal[False] = ...,
    ) -> torch.Tensor: ...

    @overload
    def all_reduce(
        self,
        x: torch.Tensor,
        op: str = ...,
        out: torch.Tensor | None = ...,
        config: CommConfig | None = ...,
        *,
        async_op: Literal[True],
    ) -> Work: ...

    def all_reduce(
        self,
        x: torch.Tensor,
        op: str = "sum",
        out: torch.Tensor | None = None,
        config: CommConfig | None = None,
        async_op: bool = False,
    ) -> torch.Tensor | Work:
        """The sum or average ("avg") of every rank's `x`, with the same bits on all ranks. `out=x` works in place.

        Autograd does not record the call. With `async_op`, leave `x` and `out` alone until `wait()` on the result.
        """
        with self._lock:
            self.raise_if_failed()
            try:
                kernel, target = self._all_reduce_kernel(x, op, out, config)
            except Exception:
                self._count_refusal()
                raise
            if async_op:
                return self._queue.submit(lambda: run_staged(kernel, x, target), target, (x, target))
            self._queue.run(lambda: run_staged(kernel, x, target))
            return target

    def explain(self, x: torch.Tensor, config: CommConfig | None = None) -> Plan:
        """The path that `all_reduce` takes for `x`, and why. It involves no peer, and raises what the call would."""
        self._require_input(x)
        config = self._config if config is None else config_or_default(config)
        config = replace(config, timeout_s=config.timeout_s or self._timeout_s)
        return plan_all_reduce(config, x.numel(), x.dtype, self._resources)

    def prepare(
        self, x: torch.Tensor, op: str = "sum", out: torch.Tensor | None = None, config: CommConfig | None = None
    ) -> None:
        """Compiles and loads the kernel of this `all_reduce`, as before a graph capture. It involves no peer."""
        with self._lock:
            self.raise_if_failed()
            self._all_reduce_kernel(x, op, out, config)

    def launch(self, kernel: Any, grid: int | tuple[int], /, *args: Any, num_warps: int = 4, **kwargs: Any) -> None:
        """Runs `kernel(comm, *args, **kwargs)` as a collective call, with `grid` programs on every rank.

        Inside it, `workspace`, `signal` and `wait` take that first argument.
        """
        with self._lock:
            self.raise_if_failed()
            try:
                bound, programs = bind(kernel, args, kwargs, skip=1), self._programs(grid)
                if any(isinstance(arg, torch.Tensor) for arg in leaves(bound)) and device_of(bound) != self._device:
                    raise ValueError(f"the tensors are on {device_of(bound)}, the communicator on {self._device}")
                signature = make_signature("launch", self._refusals, schedule=f"{source_digest(kernel)} {programs}")
                launch = self._link.bind(
                    specialize_call(kernel, bound, num_warps), signature, programs, self._timeout_s
                )
            except Exception:
                self._count_refusal()
                raise
            self._queue.run(lambda: launch(bound))

    def barrier(self) -> None:
        """Holds this rank until all have arrived. On a GPU it holds the current stream, not the host."""
        with self._lock:
            self.raise_if_failed()
            self._meet("barrier")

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
            self._link.abort()

    def close(self) -> None:
        """Finishes the running calls and frees the workspace. It raises a failure that no call has raised yet."""
        with self._lock:
            if self._closed:
                return
            link = self._link
            try:
                self._queue.synchronize()
                if not link.failed:
                    self._say_goodbye()
                if not self._reported:
                    link.raise_if_failed()
            finally:
                self._queue.close()
                self._kernels.clear()
                link.release()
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
        if self._link.failed:
            self._reported = True
            self._link.raise_if_failed()

    def _gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, through the host."""
        return self._team.gather(value, self._timeout_s)

    def _require_input(self, x: torch.Tensor) -> None:
        require_tensor("x", x)
        if x.device != self._device:
            raise ValueError(f"x is on {x.device}, but the communicator is on {self._device}")

    def _programs(self, grid: int | tuple[int]) -> int:
        programs, *others = full_grid(grid)
        if others != [1, 1] or not 1 <= programs <= self._resources.max_sm:
            raise ValueError(f"grid must be one count from 1 to {self._resources.max_sm}, not {grid!r}")
        return programs

    def _count_refusal(self) -> None:
        # The peers may have made the call. The count is in every signature, so they cannot pair it with the next one.
        self._refusals += 1
        self._kernels.clear()

    def _all_reduce_kernel(
        self, x: torch.Tensor, op: str, out: torch.Tensor | None, config: CommConfig | None
    ) -> tuple[_Kernel, torch.Tensor]:
        self._require_input(x)
        if out is None:
            out = torch.empty_like(x, memory_format=torch.contiguous_format)
        else:
            require_output(out, x, x.shape)
        if op.__class__ is not str or (config is not None and config.__class__ is not CommConfig):
            require_op(op)
            config_or_default(config)
        # A tensor that gets staged is replaced by an aligned copy.
        alignment = [not tensor.is_contiguous() or tensor.data_ptr() % 16 == 0 for tensor in (x, out)]
        key = (x.numel(), x.dtype, op, config, *alignment)
        kernel = self._kernels.get(key)
        if kernel is None:
            if len(self._kernels) >= _MOST_CACHED_CALLS:
                self._kernels.clear()
            kernel = self._kernels[key] = self._bind_all_reduce(x, op, config, alignment)
        return kernel, out

    def _bind_all_reduce(self, x: torch.Tensor, op: str, config: CommConfig | None, alignment: list[bool]) -> _Kernel:
        require_op(op)
        plan = self.explain(x, config)
        if self.world_size == 1:
            return _copy
        resolved, kernel, wire = plan.config, plan._algorithm.kernel, plan._wire
        assert resolved.num_sm and resolved.timeout_s
        schedule = f"{source_digest(kernel)} {resolved.chunk_bytes} {resolved.num_sm}"
        signature = make_signature("all_reduce", self._refusals, x.numel(), x.dtype, op, wire.numerics, schedule)
        rest = kernel_arguments(plan, x.numel(), op)
        launch = self._link.bind(
            specialize_all_reduce(plan, op, alignment), signature, resolved.num_sm, resolved.timeout_s
        )
        return lambda source, target: launch((source, target, *rest))

    def _meet(self, collective: str) -> None:
        if (collective,) not in self._kernels:
            signature = make_signature(collective, self._refusals if collective != "close" else 0)
            self._kernels[collective,] = self._link.bind(specialize_idle(), signature, 1, self._timeout_s)
        launch = self._kernels[collective,]
        self._queue.run(lambda: launch(()))

    def _say_goodbye(self) -> None:
        if self.world_size == 1:
            return
        if self._device.type == "cpu":
            self._link.leave(make_signature("close", 0))
        elif isinstance(self._team, ProcessTeam):
            # Freed GPU memory may be handed out again, so the peers must be past their last write to it.
            self._meet("close")
            self._queue.synchronize()


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    target.detach().copy_(source.detach())
