"""A process group that quantizes every large sum, and hands other calls to the NCCL or Gloo group that it wraps."""

import datetime
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from ....configs.backend import Policy
from ...communicator import Communicator
from ...errors import CommTimeoutError
from ...exactness import is_exact, never_traced
from ...tracing import OBSERVERS, IssuedCall, observed
from ...transport.streams import is_capturing
from ...transport.work import Work
from ..exemptions import Route
from .calls import METHODS, Call, Method, as_call, copy_arguments, count_values
from .quantizer import Quantizer
from .work import BackendWork, NcclWork

# Point-to-point calls are not here. Ranks need not issue them in one order with the collectives, so they never wait.
_ALWAYS_EXACT = ("allgather_coalesced", "barrier", "broadcast", "gather", "reduce", "scatter")
_BACKEND_TYPE = dist.ProcessGroup.BackendType
_Calls = list[tuple[Sequence[Any], Call | None]]  # Each one's operands, and its `Call` if it may be quantized.


class QuantizingGroup(dist.ProcessGroup):
    """It shares the backends of `plain`, so whatever it does not override runs on them directly.

    A call starts in the caller's thread if that cannot block. Otherwise it joins the backlog, and so does every
    call after it until the backlog is empty.
    """

    def __init__(self, plain: Any, policy: Policy) -> None:
        # Before torch 2.14, a subclass cannot hand its store to the base class.
        store = [plain.get_group_store()] if torch.__version__ >= "2.14" else []
        super().__init__(*store, plain.rank(), plain.size())  # type: ignore[call-arg]
        self.plain, self.quantizer = plain, Quantizer(self, plain, policy)
        self.bound_device_id = plain.bound_device_id  # Registering a backend hands it on.
        backends = {device: plain._get_backend(device) for device in plain._device_types}
        kinds = {
            each: _BACKEND_TYPE.GLOO if backends[each].name() == "gloo" else _BACKEND_TYPE.NCCL for each in backends
        }
        self._has_nccl = _BACKEND_TYPE.NCCL in kinds.values()
        self._set_default_backend(_BACKEND_TYPE.NCCL if self._has_nccl else _BACKEND_TYPE.GLOO)
        for device, kind in kinds.items():
            self._register_backend(device, kind, backends[device])
        self._set_group_desc(plain.group_desc)
        # For each collective that may be quantized. A rank's own size says nothing about an all-to-all.
        self._fewest_values: dict[str | None, int] = {
            each: 0 if each == "all_to_all" else policy.min_bytes // torch.float32.itemsize
            for each in policy.collectives
        }
        self._backlog, self._lock = self.quantizer.backlog, threading.RLock()
        self._running_exact: Any = None
        self._running_quantized: Work | None = None
        self._is_coalescing = False

    def get_group_store(self) -> dist.Store:
        self._backlog.drain()  # A communicator that it is setting up would pair with the caller's.
        return self.plain.get_group_store()

    def split_group(self, *args: Any, **kwargs: Any) -> Any:
        self._backlog.drain()
        return self.plain.split_group(*args, **kwargs)

    def monitored_barrier(self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False) -> None:
        if timeout and not self._backlog.ends_within(timeout.total_seconds()):
            raise CommTimeoutError(f"monitored_barrier: an earlier call did not end in {timeout.total_seconds():g} s")
        self._backlog.drain()
        self.plain.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)

    def shutdown(self) -> None:
        try:
            self.plain.shutdown()
        finally:
            self._running_exact = self._running_quantized = None

    def abort(self) -> None:
        self.plain.abort()

    def _start_coalescing(self, device: torch.device) -> None:
        self._backlog.drain()
        try:
            self.plain._start_coalescing(device)
        except RuntimeError:
            # Gloo cannot, and PyTorch would then queue this group's collectives for ever without running them.
            dist.distributed_c10d._world.pg_coalesce_state.pop(self, None)
            raise
        self._is_coalescing = True

    def _end_coalescing(self, device: torch.device) -> Any:
        self._is_coalescing = False
        return self._keep_exact(self.plain._end_coalescing(device), not is_capturing(device))

    def _issue(self, name: str, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a call that may be large enough."""
        # While NCCL coalesces, it would put off our own transfers too, but not the kernels that read them.
        if self._is_coalescing or (in_full := method.in_full(args, kwargs)) is None:
            return self._issue_exact(name, args, kwargs)
        *operands, opts = args = copy_arguments(name, in_full)
        each_call = method.calls(operands)
        calls = [self._admitted(as_call(method.collective, each, opts, self.size())) for each in each_call]
        if not (admitted := [call for call in calls if call]):
            return self._issue_exact(name, args, {})
        run = functools.partial(self._run, name, args, list(zip(each_call, calls, strict=True)), is_exact())
        device = admitted[0].inputs[0].device
        # Gloo's calls never run in the caller's thread either.
        if device.type == "cpu" or self._backlog or (opts.asyncOp and any(map(self._may_block, admitted))):
            if not is_capturing(device):
                return self._put_off(name, args, functools.partial(run, False))
        self._backlog.drain()
        (issued := Future[Work | None]()).set_result(run(opts.asyncOp))
        return BackendWork(issued, _tensors_in(args[0]), self._forget)

    def _issue_exact(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._backlog and not self._is_capturing():
            args = copy_arguments(name, args)
            return self._put_off(name, args, lambda: _wait(self._run_exact(name, args, kwargs)))
        self._backlog.drain()
        return self._run_exact(name, args, kwargs)

    def _put_off(self, name: str, args: tuple[Any, ...], call: Callable[[], Any]) -> BackendWork:
        tensors, uses_gpu = _tensors_in(args), self._has_nccl and torch.cuda.is_initialized()
        device = tensors[0].device if tensors else torch.device("cuda" if uses_gpu else "cpu")
        if OBSERVERS:  # They count the calls of the thread that issues them.
            observed(IssuedCall(None, name, tuple(tensors)), call)
        return BackendWork(self._backlog.add(call, device, tensors), _tensors_in(args[:1]), self._forget)

    def _admitted(self, call: Call | None) -> Call | None:
        if call is None:
            return None
        x, is_uneven = call.inputs[0], call.collective == "all_to_all"
        nbytes = self.quantizer.policy.min_bytes + 1 if is_uneven else call.nbytes
        if not self.quantizer.admits(call.collective, x.device, x.dtype, nbytes):
            return None
        if x.is_cuda and (is_exact() or call.may_be_complex or (self._votes(call) and is_capturing(x.device))):
            return None
        return call

    def _votes(self, call: Call) -> bool:
        """Ranks send different amounts in an all-to-all. For other calls, a vote is not worth holding a GPU's host."""
        return call.inputs[0].is_cpu or (call.collective == "all_to_all" and self.quantizer.policy.min_bytes > 0)

    def _may_block(self, call: Call) -> bool:
        only_launches = self.quantizer.never_blocks(call.collective, call.collective, call.inputs[0].device)
        return self._votes(call) or not (only_launches and call.is_direct)

    def _run(self, name: str, args: tuple[Any, ...], calls: _Calls, wants_exact: bool, async_op: bool) -> Work | None:
        """Returns what is left to wait for."""
        chosen = [(each, call, call and self._communicator(call, wants_exact)) for each, call in calls]
        if rest := [each for each, _, comm in chosen if not comm]:
            is_all = len(rest) == len(calls)
            _wait(self._run_exact(name, args if is_all else (*map(list, zip(*rest, strict=True)), args[-1]), {}))
        work = None
        for _, call, comm in chosen:
            if call and comm:
                self._follow_exact()
                config = self.quantizer.config(call.collective, comm.device)
                work = call.start(comm, config, async_op)
                dtype, splits = call.inputs[0].dtype, call.settings.get("input_split_sizes", ())
                self.quantizer.count(Route(comm, config), "unknown", call.collective, dtype, call.nbytes, splits)
                self._running_quantized = None if is_capturing(comm.device) else work
        return work

    def _communicator(self, call: Call, wants_exact: bool) -> Communicator | None:
        x, nbytes = call.inputs[0], call.nbytes
        if self._votes(call):
            self._follow_quantized()
            votes = torch.tensor([nbytes, wants_exact or call.may_be_complex], device=x.device)
            self.plain.allreduce(votes, dist.ReduceOp.MAX).wait()
            nbytes, wants_exact = votes.tolist()
        elif call.collective == "all_to_all":
            nbytes = 1  # This rank may have nothing to send, and others do.
        if wants_exact:
            return None
        return self.quantizer.communicator(call.collective, call.collective, x.device, x.dtype, nbytes)

    def _run_exact(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._running_quantized is not None:
            self._follow_quantized()
        work = getattr(self.plain, name)(*args, **kwargs)
        self.quantizer.ledger.exact_calls += 1
        can_follow = not (self._is_coalescing or self._is_capturing())
        return self._keep_exact(work, _is_async(args, kwargs) and can_follow)

    def _keep_exact(self, work: Any, must_follow: bool) -> Any:
        self._running_exact = work if must_follow else None
        return NcclWork(work, self._forget) if self._has_nccl and self._running_exact is not None else work

    def _forget(self, work: Any) -> None:
        """A work holds its outputs, which the caller may want to free, or may have to, in a graph's memory pool."""
        if self._running_exact is work:
            self._running_exact = None
        if self._running_quantized is work:
            self._running_quantized = None

    def _follow_quantized(self) -> None:
        """On a GPU, this and `_follow_exact` hold the stream and not the host. A graph cannot wait for outside work."""
        work, self._running_quantized = self._running_quantized, None
        if work is not None and not self._is_capturing():
            work.wait()

    def _follow_exact(self) -> None:
        work, self._running_exact = self._running_exact, None
        if work is None or self._is_capturing():
            return
        # The work's own `wait` belongs to the caller: NCCL's lets go of the tensors, and Gloo's may write the output.
        try:
            future = work.get_future()
        except RuntimeError:  # Some of Gloo's have none. It does not order its async calls either.
            return
        future.wait()

    def _is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_async(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return getattr(kwargs.get("opts", args[-1] if args else None), "asyncOp", True)


def _tensors_in(operands: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(operands) if isinstance(each, torch.Tensor)]


def _wait(work: Any) -> None:
    if work is not None:
        work.wait()


def _override(name: str) -> Callable[..., Any]:
    method = METHODS.get(name)
    collective, whole = (method.collective, method.whole_operand) if method else (None, 0)

    def override(self: QuantizingGroup, *args: Any, **kwargs: Any) -> Any:
        # Most calls are small, and this spares them the closer look.
        fewest = self._fewest_values.get(collective)
        with self._lock:
            if method and fewest is not None and len(args) > whole and count_values(args[whole]) >= fewest:
                work = self._issue(name, method, args, kwargs)
            else:
                work = self._issue_exact(name, args, kwargs)
        if isinstance(work, BackendWork) and not _is_async(args, kwargs):
            work.wait()  # Outside the lock, so that other threads can issue async calls.
        return work

    return override


for _name in (*METHODS, *_ALWAYS_EXACT):
    if hasattr(dist.ProcessGroup, _name):
        setattr(QuantizingGroup, _name, never_traced(_override(_name)))
