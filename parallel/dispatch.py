"""Turns a call's arguments into a function that runs it. Nothing here sends anything, so any error is a refusal.

Checking, planning and compiling happen once for arguments that are alike. A warm call only looks the result up.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ..configs.comm import CommConfig, config_or_default, exact_config, with_default_timeout
from ..kernels.context import NO_CONTEXT, Context, with_codecs
from ..kernels.fused.rmsnorm import Norm, all_reduce_rmsnorm_kernel, rmsnorm_kernel
from ..kernels.launch.arguments import (
    aligned_and_plain,
    is_plain,
    plain,
    require_factors,
    require_norm,
    require_op,
    require_output,
    require_tensor,
)
from ..kernels.launch.channel_tables import ChannelTables, require_channels, tables_of
from ..kernels.launch.collectives import ALL_REDUCE, ALL_TO_ALL, WITH_GEMM, Collective
from ..kernels.launch.gemm_plan import plan_gemm
from ..kernels.launch.plan import LaunchDescriptor, plan_call
from ..kernels.launch.resources import Resources
from ..kernels.launch.specializations import gemm_call, rmsnorm_arguments, specialize_call, stand_in_residuals
from ..kernels.launch.splits import Splits, SplitSizes, bounds_of, input_sizes, row_length_of, split_sizes
from ..kernels.launch.stage_kernels import STAGE_REGISTERS
from ..toolchain.launcher import bind_launch, device_of, full_grid
from ..toolchain.specialization import bind, leaves, source_digest, stand_in
from .error_feedback import ErrorFeedback, attach, residuals_for_call
from .exactness import is_exact
from .transport.protocol import BoundAllToAll, BoundCollective, Transport
from .transport.rendezvous import Rendezvous
from .transport.signature import Signature, make_signature
from .transport.streams import allocate_lasting, hold_for_stream
from .transport.topology import fit_clusters
from .tuning import Tuning

# A call that is ready to run: its function, its result, and the function's arguments, which are all that it touches.
BoundCall = tuple[Callable[..., None], Any, tuple[torch.Tensor, ...]]
_Allocator = Callable[[torch.Tensor], torch.Tensor]  # Makes the output for an input.
_Bound = TypeVar("_Bound")
_Layout = dict[str, int]  # Of a call's residuals. It is empty if the call has none.
_MOST_CACHED = 8192
_UNEVEN_BYTES = 16 << 20  # The ranks of an all-to-all differ in size, so all settle `codec="auto"` for this one.


class Dispatcher:
    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        config: CommConfig,
        timeout_s: float,
        transport: Transport,
        tuning: Tuning,
    ) -> None:
        self.rendezvous, self.device, self.config, self.timeout_s = rendezvous, device, config, timeout_s
        self.transport, self._tuning = transport, tuning
        self.resources: Resources = tuning.resources
        self._cache: dict[tuple[Any, ...], Any] = {}
        self._scaled = weakref.WeakKeyDictionary[ChannelTables, dict[tuple[Any, ...], Any]]()  # A cache for each.
        self._refusals = 0
        # The calls so far whose codec has a context. It is on the device, so that a graph's replays count too.
        self._calls = allocate_lasting(device, lambda: torch.zeros(1, dtype=torch.int64, device=device))
        # A codec's tables outlive the cache, because a graph or a call on another stream may read them.
        self._contexts: dict[str, Context] = {}
        self._scales_in_graphs: dict[int, torch.Tensor] = {}

    def count_refusal(self) -> None:
        # The peers may have made the call. The count is in every signature, so they cannot pair it with the next one.
        self._refusals += 1
        self.clear_cache()

    def clear_cache(self) -> None:
        self._cache.clear()
        self._scaled.clear()

    def _cached(
        self,
        binder: Callable[..., _Bound],
        settings: tuple[Any, ...],
        tensors: tuple[torch.Tensor, ...] = (),
        scales: torch.Tensor | None = None,
    ) -> _Bound:
        """`binder(self, *settings, *tensors)`, which gets the tables of any channel scales as `scales=`.

        What it returns must not refer to those tables or to the tensors.
        """
        cache, tables = self._cache, None if scales is None else tables_of(scales)
        if tables:
            cache = self._scaled.get(tables) or self._scaled.setdefault(tables, {})
        try:
            key: tuple[Any, ...] = binder, is_exact(), settings
            for x in tensors:  # These are all the facts that a binder may ask of a tensor.
                alignment = address % 16 == 0 if (address := x.data_ptr()) else None
                key += x.shape, x.is_contiguous() or x.stride(), x.dtype, x.device, x.is_neg(), alignment
            if bound := cache.get(key):
                return bound
        except (AttributeError, RuntimeError, TypeError):
            key = ()  # The binder names the argument that cannot be described.
        bound = binder(self, *settings, *tensors, **({"scales": tables} if tables else {}))
        if len(cache) >= _MOST_CACHED:
            cache.clear()
        if key:
            cache[key] = bound
        return bound

    def collective(
        self,
        collective: Collective,
        x: torch.Tensor,
        op: str,
        out: torch.Tensor | None,
        config: CommConfig | None,
        feedback: ErrorFeedback | None = None,
        targets: tuple[int, ...] = (),
        channel_scales: torch.Tensor | None = None,
    ) -> BoundCall:
        """In a permute, rank r sends to `targets[r]`."""
        settings = collective, op, config, targets, feedback is not None, out is x
        tensors = (x,) if out is None or out is x else (x, out)
        allocate, staging, layout = self._cached(Dispatcher._bind_collective, settings, tensors, channel_scales)
        if out is None:
            run, out = staging.apart, allocate(x)
        else:
            run = staging.call_for(x, out)
        if feedback is not None:
            run = self._with_feedback(run, feedback, layout, op)
        return run, out, (x, out)

    def all_to_all(
        self,
        x: torch.Tensor,
        output_split_sizes: SplitSizes,
        input_split_sizes: SplitSizes,
        out: torch.Tensor | None,
        config: CommConfig | None,
    ) -> BoundCall:
        """The sizes may be new at every call, so they are checked each time, and are no part of the cache's key."""
        row_length, longest, run = self.prepare_all_to_all(x, out, config)
        ranks, (rows, *row_shape) = self.resources.world_size, x.shape
        sent = input_sizes(input_split_sizes, rows, ranks)
        received = split_sizes(output_split_sizes, rows if out is None else len(out), ranks, "output_split_sizes")
        if ranks == 1 and sent != received:
            raise ValueError(f"the only rank sends {sent[0]} row(s) to itself, and expects {received[0]}")
        if max(*sent, *received) * row_length > longest:
            raise ValueError(f"a part has more than the {longest} values that the kernels can index with this config")
        splits = Splits(bounds_of(sent, row_length), bounds_of(received, row_length))
        staging = _Staging(functools.partial(run, splits), x, out, works_in_place=False)
        if out is None:
            out = x.new_empty(sum(received), *row_shape)
        else:
            require_output(out, x, torch.Size((sum(received), *row_shape)))
        return staging.call_for(x, out), out, (x, out)

    def prepare_all_to_all(
        self, x: torch.Tensor, out: torch.Tensor | None, config: CommConfig | None
    ) -> tuple[int, int, BoundAllToAll]:
        """The length of a row and of the longest possible part, and the call for any number of such rows."""
        self.output_shape(ALL_TO_ALL, x)
        if out is not None:
            require_tensor("out", out)
            row_length_of(out, "out")
        row_length = row_length_of(x)
        return row_length, *self._cached(
            Dispatcher._bind_all_to_all, (x.dtype, row_length, _alignments(x, out), config)
        )

    def all_to_all_plan(
        self, x: torch.Tensor, input_split_sizes: SplitSizes, config: CommConfig | None
    ) -> LaunchDescriptor:
        self.output_shape(ALL_TO_ALL, x)
        row_length, sent = row_length_of(x), input_sizes(input_split_sizes, len(x), self.resources.world_size)
        del sent[self.rendezvous.rank]
        return self._uneven_plan(x.dtype, config).for_parts([rows * row_length for rows in sent])

    def rmsnorm(
        self,
        x: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        config: CommConfig | None,
        channel_scales: torch.Tensor | None,
        feedback: ErrorFeedback | None,
    ) -> BoundCall:
        settings, tensors = (eps, config, feedback is not None), (x, residual, weight)
        allocate, run, layout = self._cached(Dispatcher._bind_rmsnorm, settings, tensors, channel_scales)
        y, new_residual = allocate(x), allocate(x)
        if feedback is not None:
            run = self._with_feedback(run, feedback, layout, "sum")
        return run, (y, new_residual), (x, y, residual, new_residual, weight)

    def gemm(
        self,
        collective: Collective,
        a: torch.Tensor,
        b: torch.Tensor,
        config: CommConfig | None,
        channel_scales: torch.Tensor | None,
    ) -> BoundCall:
        """An all-gather's result is the product and the gathered `a`. Only in an all-reduce may `a` be no matrix."""
        shapes, is_transposed, run = self._cached(Dispatcher._bind_gemm, (collective, config), (a, b), channel_scales)
        outputs = tuple(a.new_empty(shape) for shape in shapes)

        def action(a: torch.Tensor, b: torch.Tensor, *outputs: torch.Tensor) -> None:
            matrix = aligned_and_plain(a.detach()).view(math.prod(a.shape[:-1]), len(b))
            run(matrix, aligned_and_plain(b.detach().T if is_transposed else b.detach()), *outputs)

        return action, outputs if collective.gathers else outputs[0], (a, b, *outputs)

    def kernel(
        self, kernel: Any, grid: int | tuple[int], args: tuple[Any, ...], kwargs: dict[str, Any], num_warps: int
    ) -> BoundCall:
        """Not cached, because a notebook may have redefined what the kernel calls."""
        args, (programs, *others) = bind(kernel, args, kwargs, skip=1), full_grid(grid)
        if others != [1, 1] or not 1 <= programs <= self.resources.max_sm:
            raise ValueError(f"grid must be one count from 1 to {self.resources.max_sm}, not {grid!r}")
        if any(isinstance(arg, torch.Tensor) for arg in leaves(args)) and device_of(args) != self.device:
            raise ValueError(f"the tensors are on {device_of(args)}, the communicator on {self.device}")
        signature = make_signature("launch", self._refusals, schedule=f"{source_digest(kernel)} {programs}")
        specialization = specialize_call(kernel, args, num_warps)
        prepare = self.transport.bind_kernel(specialization, signature, programs, self.timeout_s)
        return prepare(lambda: args, 0), None, ()

    def barrier(self) -> BoundCall:
        return self._cached(Dispatcher._bind_barrier, ())

    def _bind_barrier(self) -> BoundCall:
        return self.transport.bind_barrier(make_signature("barrier", self._refusals), self.timeout_s), None, ()

    def output_shape(self, collective: Collective, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Size:
        """It checks both tensors."""
        require_tensor("x", x)
        if x.device != self.device:
            raise ValueError(f"x is on {x.device}, but the communicator is on {self.device}")
        shape = collective.output_shape(x, self.resources.world_size)
        if out is not None:
            require_output(out, x, shape)
        return shape

    def plan(
        self,
        collective: Collective,
        numel: int,
        dtype: torch.dtype,
        config: CommConfig | None,
        channels: int = 0,
        feedback: bool = False,
    ) -> LaunchDescriptor:
        """`numel` is the input's length."""
        larger = numel * self.resources.world_size if collective.gathers and not collective.scatters else numel
        config, reasons = self._resolve(config, larger * dtype.itemsize, dtype)
        if not (collective.is_one_hop or feedback):
            plan = self._tuning.all_reduce_plan(config, numel, dtype, channels)
        else:
            plan = plan_call(config, numel, dtype, self.resources, collective, channels=channels, feedback=feedback)
        return replace(plan, reasons=(*reasons, *plan.reasons))

    def message_plan(
        self, collective: Collective, numel: int, dtype: torch.dtype, config: CommConfig
    ) -> LaunchDescriptor:
        """For a count of every call's bytes. `numel` is the larger tensor's length, and an all-to-all ignores it."""
        return self._cached(Dispatcher._message_plan, (collective, numel, dtype, config))

    def _message_plan(
        self, collective: Collective, numel: int, dtype: torch.dtype, config: CommConfig
    ) -> LaunchDescriptor:
        if collective.uneven:
            return self._uneven_plan(dtype, config)
        return self.plan(collective, numel // self.resources.world_size if collective.gathers else numel, dtype, config)

    def gemm_plan(
        self,
        collective: Collective,
        shape: torch.Size,
        dtype: torch.dtype,
        config: CommConfig | None,
        channels: int = 0,
    ) -> LaunchDescriptor:
        """`shape` is that of the collective's input."""
        config, reasons = self._resolve(config, shape.numel() * dtype.itemsize, dtype)
        plan = plan_gemm(config, math.prod(shape[:-1]), shape[-1], dtype, self.resources, collective, channels)
        return replace(plan, reasons=(*plan.reasons, *reasons))

    def _bind_collective(
        self,
        collective: Collective,
        op: str,
        config: CommConfig | None,
        targets: tuple[int, ...],
        feedback: bool,
        is_in_place: bool,
        x: torch.Tensor,
        out: torch.Tensor | None = None,
        scales: ChannelTables | None = None,
    ) -> tuple[_Allocator, "_Staging", _Layout]:
        out = x if is_in_place else out
        shape, channels = self.output_shape(collective, x, out), require_channels(scales, x.shape)
        require_op(op)
        plan = self.plan(collective, x.numel(), x.dtype, config, channels=channels, feedback=feedback)
        signature = self._signature(collective.name, x.numel(), x.dtype, op, plan, targets, scales)
        run = self._bind_plan(self._with_context(plan, scales), op, signature, _alignments(x, out), targets)
        return _allocator(x, shape), _Staging(run, x, out), self._layout(plan)

    def _bind_all_to_all(
        self, dtype: torch.dtype, row_length: int, aligned: tuple[bool, ...], config: CommConfig | None
    ) -> tuple[int, BoundAllToAll]:
        plan = self._with_context(self._uneven_plan(dtype, config))
        if self.resources.world_size == 1:
            return plan.longest_part, lambda splits, source, target: _copy(source, target)
        signature = self._signature(ALL_TO_ALL.name, row_length, dtype, "sum", plan, ())
        run = self.transport.bind_all_to_all(plan, row_length, aligned, signature)
        return plan.longest_part, self._with_upkeep(plan, run)

    def _uneven_plan(self, dtype: torch.dtype, config: CommConfig | None) -> LaunchDescriptor:
        return self.plan(ALL_TO_ALL, _UNEVEN_BYTES // dtype.itemsize, dtype, config)

    def _layout(self, plan: LaunchDescriptor) -> _Layout:
        return {"rank": self.rendezvous.rank, **plan.ownership()._asdict()} if plan.wire.HAS_FEEDBACK else {}

    def _with_feedback(
        self, run: Callable[..., None], feedback: ErrorFeedback, layout: _Layout, op: str
    ) -> Callable[..., None]:
        if not isinstance(feedback, ErrorFeedback):
            raise TypeError(f"feedback must be an ErrorFeedback, not {type(feedback).__name__}")
        if not layout:
            return run
        attach(feedback, layout, self.device)
        return lambda *tensors: run(
            *tensors, *residuals_for_call(feedback, layout, self.device, op, self._add_up_exactly)
        )

    def _add_up_exactly(self, x: torch.Tensor) -> None:
        run, _, tensors = self.collective(ALL_REDUCE, x, "sum", x, CommConfig("none"))
        run(*tensors)
        self.transport.raise_if_failed()

    def _bind_rmsnorm(
        self,
        eps: float,
        config: CommConfig | None,
        feedback: bool,
        x: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        scales: ChannelTables | None = None,
    ) -> tuple[_Allocator, Callable[..., None], _Layout]:
        """The function is `run(source, target, residual, new_residual, weight, ...)`."""
        self.output_shape(ALL_REDUCE, x)
        require_norm(x, residual, weight, eps)
        hidden, eps, channels = len(weight), float(eps), require_channels(scales, x.shape)
        plan = self.plan(ALL_REDUCE, x.numel(), x.dtype, config, channels, feedback)
        plan = self._with_context(plan, scales)
        signature = self._signature("all_reduce_rmsnorm", x.numel(), x.dtype, "sum", plan, (hidden, eps), scales)
        rows, dtypes = x.numel() // hidden, (x.dtype, x.dtype, x.dtype, weight.dtype)
        if self.resources.can_signal and self.resources.world_size > 1:
            assert plan.config.num_sm and plan.config.timeout_s
            arguments = rmsnorm_arguments(plan, eps, hidden)
            examples = *map(stand_in, (x.dtype, *dtypes)), *stand_in_residuals(plan)
            kernel = specialize_call(all_reduce_rmsnorm_kernel, arguments(*examples), plan.wire.num_warps)
            fused = self.transport.bind_kernel(kernel, signature, plan.config.num_sm, plan.config.timeout_s)
            run = self._with_upkeep(plan, fused(arguments, len(examples)))
            return _allocator(x, x.shape), _aligning(run, x, residual, weight), self._layout(plan)

        def norm_arguments(target: torch.Tensor, *tensors: torch.Tensor) -> tuple[Any, ...]:
            return target, Norm._make((*tensors, eps, hidden))

        with self.transport.compiling():
            empties = (torch.empty(1, dtype=dtype, device=self.device) for dtype in dtypes)
            normalize = bind_launch(rmsnorm_kernel, norm_arguments(*empties), maxnreg=STAGE_REGISTERS)
        all_reduce = self._bind_plan(plan, "sum", signature)

        def in_two_steps(source: torch.Tensor, target: torch.Tensor, *tensors: torch.Tensor) -> None:
            all_reduce(source, target, *tensors[3:])
            normalize((rows, 1, 1), norm_arguments(target, *tensors[:3]))

        return _allocator(x, x.shape), _aligning(in_two_steps, x, residual, weight), self._layout(plan)

    def _bind_gemm(
        self,
        collective: Collective,
        config: CommConfig | None,
        a: torch.Tensor,
        b: torch.Tensor,
        scales: ChannelTables | None = None,
    ) -> tuple[list[tuple[int, ...]], bool, Callable[..., None]]:
        """The outputs' shapes, whether `b` is stored transposed, and `run(a, b as stored, *outputs)`."""
        shape = self.output_shape(collective, a)
        require_factors(a, b)
        m, (k, n), is_transposed = math.prod(a.shape[:-1]), b.shape, not b.is_contiguous() and b.T.is_contiguous()
        shapes = [(*shape[:-1], n), shape] if collective.gathers else [(*shape[:-1], n)]
        sent = torch.Size((m, k if collective.gathers else n))
        plan = self._with_context(
            self.gemm_plan(collective, sent, a.dtype, config, require_channels(scales, sent)), scales
        )
        signature = self._signature(WITH_GEMM[collective], sent.numel(), a.dtype, "sum", plan, sent, scales)
        if plan.gemm is None:
            return shapes, is_transposed, _gemm_apart(self._bind_plan(plan, "sum", signature), is_transposed)

        assert plan.config.timeout_s
        call = functools.partial(gemm_call, plan, self.resources.world_size, (m, k, n), is_transposed)
        kernel = specialize_call(*call(*[stand_in(a.dtype)] * 4), plan.gemm.num_warps)
        cluster_size, _ = fit_clusters(plan.config, plan.gemm.programs, self.device)
        fused = self.transport.bind_kernel(kernel, signature, plan.gemm.programs, plan.config.timeout_s, cluster_size)
        return shapes, is_transposed, self._with_upkeep(plan, fused(lambda *given: call(*given)[1], 2 + len(shapes)))

    def _bind_plan(
        self,
        plan: LaunchDescriptor,
        op: str,
        signature: Signature,
        aligned: Sequence[bool] = (True, True),
        targets: tuple[int, ...] = (),
    ) -> BoundCollective:
        if self.resources.world_size == 1:
            return _copy
        return self._with_upkeep(plan, self.transport.bind_collective(plan, op, aligned, signature, targets))

    def _with_context(self, plan: LaunchDescriptor, scales: ChannelTables | None = None) -> LaunchDescriptor:
        wire, context = plan.wire, NO_CONTEXT
        if scales and wire.CHANNEL_ALIGNMENT:
            context = allocate_lasting(self.device, functools.partial(scales.context, self.device, wire.dtype))
        if wire.HAS_CONTEXT:
            if wire.numerics not in self._contexts:
                make = functools.partial(with_codecs, NO_CONTEXT, wire, self.device, self._calls)
                self._contexts[wire.numerics] = allocate_lasting(self.device, make)
            own = self._contexts[wire.numerics]
            context = context._replace(calls_ptr=own.calls_ptr, codec=own.codec, gather_codec=own.gather_codec)
        return replace(plan, context=context)

    def _with_upkeep(self, plan: LaunchDescriptor, run: Callable[..., None]) -> Callable[..., None]:
        """Counts the call if its codec has a context, and keeps its channel scales for as long as a GPU needs them."""
        steps: list[Callable[[], Any]] = []
        if plan.wire.HAS_CONTEXT:
            steps.append(functools.partial(torch.inference_mode()(self._calls.add_), 1))
            with self.transport.compiling():
                torch.zeros_like(self._calls).add_(1)  # Loads its kernel.
        if plan.wire.CHANNEL_ALIGNMENT and self.device.type == "cuda":
            tables = plan.context.scales_ptr, plan.context.inverses_ptr
            steps.append(functools.partial(hold_for_stream, tables, self._scales_in_graphs, set()))

        def run_with_steps(*arguments: Any) -> None:
            run(*arguments)
            for step in steps:
                step()

        return run_with_steps if steps else run

    def _resolve(
        self, config: CommConfig | None, nbytes: int, dtype: torch.dtype
    ) -> tuple[CommConfig, tuple[str, ...]]:
        """With its timeout and its codec settled, and the reason for the latter."""
        config = self.config if config is None else config_or_default(config)
        config = with_default_timeout(exact_config(config) if is_exact() else config, self.timeout_s)
        return self._tuning.with_codec(config, nbytes, dtype)

    def _signature(
        self,
        name: str,
        numel: int,
        dtype: torch.dtype,
        op: str,
        plan: LaunchDescriptor,
        details: object,
        scales: ChannelTables | None = None,
    ) -> Signature:
        config = plan.config
        schedule = source_digest(plan.algorithm.kernel), config.chunk_bytes, config.num_sm, config.ranks_per_numa
        numerics = f"{plan.wire.numerics} {scales and scales.digest}"
        name += " with feedback" if plan.wire.HAS_FEEDBACK else ""
        return make_signature(
            name, self._refusals, numel, dtype, op, numerics, f"{schedule} {plan.wire.TILE} {details}"
        )


def _alignments(*tensors: torch.Tensor | None) -> tuple[bool, ...]:
    """New tensors and staged copies are aligned."""
    return tuple([each is None or not each.data_ptr() % 16 or not is_plain(each) for each in tensors])


def _allocator(x: torch.Tensor, shape: torch.Size) -> _Allocator:
    if shape == x.shape and x.is_contiguous() and min(shape, default=2) > 1:
        return torch.empty_like  # It is the quickest, but would copy the arbitrary strides of a shorter dimension.
    if shape == x.shape:
        return functools.partial(torch.empty_like, memory_format=torch.contiguous_format)
    return lambda x: x.new_empty(shape)


class _Staging:
    """For tensors like these. It gives the collective plain ones that are apart, or the same memory if it allows."""

    def __init__(
        self, collective: BoundCollective, x: torch.Tensor, out: torch.Tensor | None, works_in_place: bool = True
    ) -> None:
        self._x_bytes, self._out_bytes = x.nbytes, 0 if out is None else out.nbytes
        self._works_in_place = works_in_place and self._x_bytes == self._out_bytes
        self._overlapping = functools.partial(_copying_input, collective)
        self.apart = collective if is_plain(x) else self._overlapping  # The call for tensors that do not overlap.
        if out is not None and not is_plain(out):
            self.apart = self._overlapping = functools.partial(_copying_output, collective)

    def call_for(self, x: torch.Tensor, out: torch.Tensor) -> BoundCollective:
        distance = out.data_ptr() - x.data_ptr()
        if -self._out_bytes < distance < self._x_bytes and (distance or not self._works_in_place):
            return self._overlapping
        return self.apart


def _copying_input(collective: BoundCollective, x: torch.Tensor, *others: torch.Tensor) -> None:
    collective(x.detach().clone(memory_format=torch.contiguous_format), *others)


def _copying_output(collective: BoundCollective, x: torch.Tensor, out: torch.Tensor, *residuals: torch.Tensor) -> None:
    collective(plain(x), target := torch.empty_like(out, memory_format=torch.contiguous_format), *residuals)
    with torch.inference_mode():
        out.copy_(target)


def _aligning(run: Callable[..., None], *inputs: torch.Tensor) -> Callable[..., None]:
    """For an RMSNorm with inputs like these.

    Another alignment would compile to another order of summation, and the ranks would disagree.
    """
    if all(is_plain(each) and not each.data_ptr() % 16 for each in inputs):
        return run
    return lambda x, y, residual, new_residual, weight, *residuals: run(
        aligned_and_plain(x), y, aligned_and_plain(residual), new_residual, aligned_and_plain(weight), *residuals
    )


def _gemm_apart(collective: BoundCollective, is_transposed: bool) -> Callable[..., None]:
    @torch.inference_mode()
    def run(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, gathered: torch.Tensor | None = None) -> None:
        b = b.T if is_transposed else b
        if gathered is None:
            # Writing to a given tensor also keeps autocast from changing the dtype.
            collective(torch.mm(a, b, out=a.new_empty(len(a), b.shape[1])), out)
        else:
            collective(a, gathered)
            torch.mm(gathered, b, out=out)

    return run


@torch.inference_mode()  # In it, any tensor can be written.
def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    target.view(-1).copy_(source.view(-1))
