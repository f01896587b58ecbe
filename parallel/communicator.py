"""The collectives."""

import contextlib
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

from ..configs.checks import require_choice, require_positive_int
from ..configs.comm import CommConfig, config_or_default
from ..kernels.arguments import gathered_shape, require_tensor, shard_shape
from ..kernels.plan import Plan
from ..kernels.specializations import specialize_call
from ..toolchain.launcher import device_of, full_grid
from ..toolchain.specialization import bind, leaves, source_digest
from .calls import Calls
from .errors import CommError
from .feedback import ErrorFeedback
from .link import Link
from .queues import CpuQueue, CudaQueue
from .setup import connect
from .signature import make_signature
from .staging import dense, require_output, run_staged
from .teams import ProcessTeam, Team, ThreadTeam
from .topology import resolve_device

# A call that is ready to run: its action, its result, and the tensors that it touches.
_Bound = tuple[Callable[[], None], Any, tuple[torch.Tensor, ...]]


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

        self._device, self._config, self._resources, self._transport = connect(self._team, settings)
        self._closed = False
        self._timeout_s = self._config.timeout_s or self._team.default_timeout_s
        self._reported = False  # Whether the caller knows that the communicator has failed.
        on_cpu = self._device.type == "cpu"
        self._queue = CpuQueue(self.abort, self._raise_failure) if on_cpu else CudaQueue(self._device, self.abort)
        self._lock = threading.RLock()
        self._calls = Calls(self._transport, self._resources, self._config, self._timeout_s)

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

    def all_reduce(
        self,
        x: torch.Tensor,
        op: str = "sum",
        out: torch.Tensor | None = None,
        config: CommConfig | None = None,
        async_op: bool = False,
        feedback: ErrorFeedback | None = None,
    ) -> Any:
        """The sum or average ("avg") of every rank's `x`, with the same bits on all ranks. `out=x` works in place.

        Autograd does not record any collective. With `async_op` a collective returns a `Work`, and its tensors must be
        left alone until `wait()` on that.
        """
        return self._issue(self._collective, async_op, "all_reduce", x, op, out, config, feedback)

    def reduce_scatter(
        self,
        x: torch.Tensor,
        op: str = "sum",
        out: torch.Tensor | None = None,
        config: CommConfig | None = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's part, along dim 0, of the sum or average. It is quantized once, where an all-reduce is twice."""
        return self._issue(self._collective, async_op, "reduce_scatter", x, op, out, config)

    def all_gather(
        self, x: torch.Tensor, out: torch.Tensor | None = None, config: CommConfig | None = None, async_op: bool = False
    ) -> Any:
        """Every rank's `x`, joined along dim 0. This rank's own part is quantized too, so all ranks agree."""
        return self._issue(self._collective, async_op, "all_gather", x, "sum", out, config)

    def all_reduce_rmsnorm(
        self,
        x: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float = 1e-6,
        config: CommConfig | None = None,
        async_op: bool = False,
    ) -> Any:
        """`(rms_norm(r) * weight, r)` as new tensors, with `r = all_reduce(x) + residual`, over the last dimension."""
        return self._issue(self._rmsnorm, async_op, x, residual, weight, eps, config)

    def explain(self, x: torch.Tensor, config: CommConfig | None = None, collective: str = "all_reduce") -> Plan:
        """The path that a collective takes for `x`, and why. It involves no peer, and raises what the call would."""
        self._output_shape(collective, x)
        return self._calls.plan(collective, x.numel(), x.dtype, config)

    def prepare(
        self,
        x: torch.Tensor,
        op: str = "sum",
        out: torch.Tensor | None = None,
        config: CommConfig | None = None,
        collective: str = "all_reduce",
    ) -> None:
        """Compiles and loads the kernel of this call, as before a graph capture. It involves no peer."""
        with self._lock:
            self.raise_if_failed()
            self._collective(collective, x, op, out, config)

    def launch(self, kernel: Any, grid: int | tuple[int], /, *args: Any, num_warps: int = 4, **kwargs: Any) -> None:
        """Runs `kernel(comm, *args, **kwargs)` as a collective call, with `grid` programs on every rank.

        Inside it, `workspace`, `signal` and `wait` take that first argument.
        """
        self._issue(self._own_kernel, False, kernel, grid, args, kwargs, num_warps)

    def barrier(self) -> None:
        """Holds this rank until all have arrived. Over symmetric memory on a GPU, it holds the stream, not the host."""
        self._issue(lambda: (self._calls.barrier(), None, ()), False)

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

    def _gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, through the host."""
        return self._team.gather(value, self._timeout_s)

    def _issue(self, bind_call: Callable[..., _Bound], async_op: bool, *arguments: Any) -> Any:
        with self._lock:
            self.raise_if_failed()
            try:
                action, result, tensors = bind_call(*arguments)
            except Exception:
                self._calls.count_refusal()
                raise
            if async_op:
                return self._queue.submit(action, result, tensors)
            try:
                self._queue.run(action)
            except CommError:
                self._reported = True
                raise
            return result

    def _output_shape(self, collective: str, x: torch.Tensor) -> torch.Size:
        require_tensor("x", x)
        if x.device != self._device:
            raise ValueError(f"x is on {x.device}, but the communicator is on {self._device}")
        if collective == "all_reduce":
            return x.shape
        require_choice("collective", collective, ("all_reduce", "reduce_scatter", "all_gather"))
        return (shard_shape if collective == "reduce_scatter" else gathered_shape)(x, self.world_size)

    def _collective(
        self,
        name: str,
        x: torch.Tensor,
        op: str,
        out: torch.Tensor | None,
        config: CommConfig | None,
        feedback: ErrorFeedback | None = None,
    ) -> _Bound:
        shape = self._output_shape(name, x)
        if out is None:
            target = x.new_empty(shape)
        else:
            require_output(target := out, x, shape)
        kernel = None if feedback is None else self._calls.with_feedback(x, op, config, feedback, self.rank)
        launch = kernel or self._calls.collective(name, x, op, target, config)
        return lambda: run_staged(launch, x, target), target, (x, target)

    def _rmsnorm(
        self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, config: CommConfig | None
    ) -> _Bound:
        shape = self._output_shape("all_reduce", x)
        kernel = self._calls.rmsnorm(x, residual, weight, eps, config)
        y, new_residual = x.new_empty(shape), x.new_empty(shape)

        def action() -> None:
            # Another alignment would compile to another order of summation, and the ranks would disagree.
            kernel(dense(x), y, dense(residual), new_residual, dense(weight))

        return action, (y, new_residual), (x, residual, weight, y, new_residual)

    def _own_kernel(
        self, kernel: Any, grid: int | tuple[int], args: tuple[Any, ...], kwargs: dict[str, Any], num_warps: int
    ) -> _Bound:
        if not isinstance(self._transport, Link):
            raise ValueError(f"a kernel can signal only over symmetric memory: {self._resources.transport_reason}")
        bound, (programs, *others) = bind(kernel, args, kwargs, skip=1), full_grid(grid)
        if others != [1, 1] or not 1 <= programs <= self._resources.max_sm:
            raise ValueError(f"grid must be one count from 1 to {self._resources.max_sm}, not {grid!r}")
        if any(isinstance(arg, torch.Tensor) for arg in leaves(bound)) and device_of(bound) != self._device:
            raise ValueError(f"the tensors are on {device_of(bound)}, the communicator on {self._device}")
        signature = make_signature("launch", self._calls.refusals, schedule=f"{source_digest(kernel)} {programs}")
        launch = self._transport.bind(specialize_call(kernel, bound, num_warps), signature, programs, self._timeout_s)
        return lambda: launch(bound), None, ()
