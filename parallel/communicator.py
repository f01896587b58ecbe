"""The collectives."""

from typing import Any

import torch
import torch.distributed as dist

from ..configs.checks import require_choice
from ..configs.comm import CommConfig
from ..kernels.arguments import gathered_shape, require_factors, require_tensor, shard_shape
from ..kernels.plan import Plan
from ..kernels.specializations import specialize_call
from ..toolchain.launcher import device_of, full_grid
from ..toolchain.specialization import bind, leaves, source_digest
from .endpoint import Bound, Endpoint
from .feedback import ErrorFeedback
from .gemm_calls import COLLECTIVE_OF
from .link import Link
from .queues import Work
from .signature import make_signature
from .staging import dense, require_output, run_staged


class Communicator(Endpoint):
    """Quantized collectives between the ranks of a process group. Creating and closing one are collective.

    Args:
        group: Any process group; by default the whole world. Only its store is used, so any backend will do.
        device: Where this rank's tensors live. By default the current GPU, or the CPU if there is none.
        config: The settings of calls that bring none of their own.
        workspace_bytes: The memory that each rank sets aside. It limits `chunk_bytes` times `num_sm`, and never the
            length of a message. By default it is enough for `config`.
        tuning: The table that `thinreduce tune` wrote: True for the default one, its path, or False. Rank 0's counts.
    """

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
        return self._issue("all_reduce", self._collective, async_op, "all_reduce", x, op, out, config, feedback)

    def reduce_scatter(
        self,
        x: torch.Tensor,
        op: str = "sum",
        out: torch.Tensor | None = None,
        config: CommConfig | None = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's part, along dim 0, of the sum or average. It is quantized once, where an all-reduce is twice."""
        return self._issue("reduce_scatter", self._collective, async_op, "reduce_scatter", x, op, out, config)

    def all_gather(
        self, x: torch.Tensor, out: torch.Tensor | None = None, config: CommConfig | None = None, async_op: bool = False
    ) -> Any:
        """Every rank's `x`, joined along dim 0. This rank's own part is quantized too, so all ranks agree."""
        return self._issue("all_gather", self._collective, async_op, "all_gather", x, "sum", out, config)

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
        return self._issue("all_reduce_rmsnorm", self._rmsnorm, async_op, x, residual, weight, eps, config)

    def matmul_all_reduce(
        self, a: torch.Tensor, b: torch.Tensor, config: CommConfig | None = None, async_op: bool = False
    ) -> Any:
        """`all_reduce(a @ b)` for a matrix `b`, such as `weight.T`.

        Over symmetric memory it is one launch, whose epilogue quantizes each tile and pushes it to its owner.
        """
        return self._matmul("matmul_all_reduce", a, b, config, async_op)

    def explain(self, x: torch.Tensor, config: CommConfig | None = None, collective: str = "all_reduce") -> Plan:
        """The path that a collective takes for `x`, and why. It involves no peer, and raises what the call would.

        For "matmul_all_reduce", `x` stands for the product.
        """
        if collective == "matmul_all_reduce":
            shape = self._output_shape("all_reduce", x) or torch.Size([1])
            return self._calls.gemm_plan(collective, shape, x.dtype, config)
        self._output_shape(collective, x)
        return self._calls.plan(collective, x.numel(), x.dtype, config, tuned=True)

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
        self._issue("launch", self._own_kernel, False, kernel, grid, args, kwargs, num_warps)

    def barrier(self) -> None:
        """Holds this rank until all have arrived. Over symmetric memory on a GPU, it holds the stream, not the host."""
        self._issue("barrier", lambda: (self._calls.barrier(), None, ()), False)

    def _permute(self, x: torch.Tensor, out: torch.Tensor, targets: tuple[int, ...], config: CommConfig) -> Work:
        """Starts sending `x` from each rank r into `out` on rank `targets[r]`. Both are contiguous."""

        def bind_call() -> Bound:
            self._output_shape("all_reduce", x)
            kernel = self._calls.collective("permute", x, "sum", out, config, targets)
            return lambda: kernel(x, out), out, (x, out)

        return self._issue("permute", bind_call, True)

    def _matmul(
        self, name: str, a: torch.Tensor, b: torch.Tensor, config: CommConfig | None, async_op: bool = False
    ) -> Any:
        """An "all_gather_matmul" also returns the gathered `a`. Only in an all-reduce may `a` be no matrix."""

        def bind_call() -> Bound:
            shape = self._output_shape(COLLECTIVE_OF[name], a)
            require_factors(a, b)
            outputs = [a.new_empty((*shape[:-1], b.shape[1]))]
            if name == "all_gather_matmul":
                outputs.append(a.new_empty(shape))
            action = self._calls.gemm(name, a, b, config, outputs)
            return action, outputs[0] if len(outputs) == 1 else tuple(outputs), (a, b, *outputs)

        return self._issue(name, bind_call, async_op)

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
    ) -> Bound:
        shape = self._output_shape(name, x)
        if out is None:
            # Of the two, the first is quicker.
            target = (
                torch.empty_like(x, memory_format=torch.contiguous_format) if shape == x.shape else x.new_empty(shape)
            )
        else:
            require_output(target := out, x, shape)
        kernel = None if feedback is None else self._calls.with_feedback(x, op, config, feedback, self.rank)
        launch = kernel or self._calls.collective(name, x, op, target, config)
        return lambda: run_staged(launch, x, target), target, (x, target)

    def _rmsnorm(
        self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, config: CommConfig | None
    ) -> Bound:
        shape = self._output_shape("all_reduce", x)
        kernel = self._calls.rmsnorm(x, residual, weight, eps, config)
        y, new_residual = x.new_empty(shape), x.new_empty(shape)

        def action() -> None:
            # Another alignment would compile to another order of summation, and the ranks would disagree.
            kernel(dense(x), y, dense(residual), new_residual, dense(weight))

        return action, (y, new_residual), (x, residual, weight, y, new_residual)

    def _own_kernel(
        self, kernel: Any, grid: int | tuple[int], args: tuple[Any, ...], kwargs: dict[str, Any], num_warps: int
    ) -> Bound:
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


def require_communicator(comm: Any) -> None:
    if not isinstance(comm, Communicator):
        raise TypeError(f"comm must be a Communicator, not {type(comm).__name__}")


def require_same_ranks(comm: Communicator, group: dist.ProcessGroup, subject: str) -> None:
    own = getattr(comm._team, "group", None)
    if own is not group:
        ours, theirs = own and dist.get_process_group_ranks(own), dist.get_process_group_ranks(group)
        if ours != theirs:
            raise ValueError(f"{subject} over the ranks {theirs}, but the communicator has {ours or 'threads'}")
