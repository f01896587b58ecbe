"""A process group that quantizes large sums, and hands every other call to the NCCL or Gloo group that it wraps."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ....configs.backend import BackendOptions
from ....configs.comm import CommConfig, overlapped, with_default_timeout
from ...communicator import Communicator, dispatcher_of, end_process_on_failure, leave
from ...errors import CommSetupError
from ...exactness import is_exact, never_traced
from ...transport.work import Work
from .calls import METHODS, Call, Method, as_call, count_values
from .report import Ledger
from .work import BackendWork, NcclWork

# Point-to-point calls are not here. Ranks need not issue them in one order with the collectives, so they never wait.
_ALWAYS_EXACT = ("allgather_coalesced", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "scatter")
_BACKEND_TYPES = {"gloo": dist.ProcessGroup.BackendType.GLOO, "nccl": dist.ProcessGroup.BackendType.NCCL}
LEDGERS: list[Ledger] = []


class QuantizingGroup(dist.ProcessGroup):
    """It shares the backends of `plain`, so whatever it does not override runs on them directly."""

    def __init__(self, plain: Any, ranks: Sequence[int], options: BackendOptions) -> None:
        # Before torch 2.14, a subclass cannot hand its store to the base class.
        store = [plain.get_group_store()] if torch.__version__ >= "2.14" else []
        super().__init__(*store, plain.rank(), plain.size())  # type: ignore[call-arg]
        self.plain, self.options, self.ledger = plain, options, Ledger(tuple(ranks))
        LEDGERS.append(self.ledger)
        self.bound_device_id = plain.bound_device_id  # Registering a backend hands it on.
        kinds = {device: _BACKEND_TYPES[plain._get_backend(device).name()] for device in plain._device_types}
        self._has_nccl = _BACKEND_TYPES["nccl"] in kinds.values()
        self._set_default_backend(_BACKEND_TYPES["nccl" if self._has_nccl else "gloo"])
        for device, kind in kinds.items():
            self._register_backend(device, kind, plain._get_backend(device))
        self._set_group_desc(plain.group_desc)
        self._device_names = {device.type for device in kinds}
        # For each collective that may be quantized. A rank's own size says nothing about an all-to-all.
        fewest = int(options.min_bytes) // torch.float32.itemsize
        self._fewest_values: dict[str | None, int | None] = {}
        if plain.size() > 1:
            self._fewest_values = {
                "all_reduce": fewest,
                "reduce_scatter": fewest,
                "all_gather": fewest if options.all_gather else None,
                "all_to_all": 0 if options.all_to_all else None,
            }
        self._communicators: dict[torch.device, Communicator] = {}
        self._running_exact: Any = None
        self._running_quantized: Work | None = None
        self._is_coalescing = False

    def get_group_store(self) -> dist.Store:
        return self.plain.get_group_store()

    def split_group(self, ranks: list[int], *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """DeviceMesh makes its groups this way when the default group is bound to a device."""
        if (plain := self.plain.split_group(ranks, *args, **kwargs)) is None:
            return None
        return QuantizingGroup(plain, [self.ledger.ranks[rank] for rank in ranks], self.options)

    def shutdown(self) -> None:
        try:
            while self._communicators:
                leave(self._communicators.popitem()[1])
        finally:
            self._running_exact = self._running_quantized = None
            self.plain.shutdown()

    def abort(self) -> None:
        for comm in self._communicators.values():
            comm.abort()
        self.plain.abort()

    def _start_coalescing(self, device: torch.device) -> None:
        try:
            self.plain._start_coalescing(device)
        except RuntimeError:
            # Gloo cannot, and PyTorch would then queue this group's collectives for ever without running them.
            dist.distributed_c10d._world.pg_coalesce_state.pop(self, None)
            raise
        self._is_coalescing = True

    def _end_coalescing(self, device: torch.device) -> Any:
        self._is_coalescing = False
        return self._keep_exact(self.plain._end_coalescing(device), not _is_capturing())

    def _route(self, name: str, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Every rank must decide alike, so nothing but the op, dtype, size and group may count."""
        # While NCCL coalesces, it would put off our own transfers too, but not the kernels that read them.
        if kwargs or not hasattr(args[-1], "asyncOp") or self._is_coalescing or is_exact():
            return self._run_exact(name, args, kwargs)
        *operands, opts = args
        each_call = method.calls(operands)
        calls = [self._chosen(as_call(method.collective, each, opts, len(self.ledger.ranks))) for each in each_call]
        if not any(calls):
            return self._run_exact(name, args, kwargs)
        if rest := [each for each, call in zip(each_call, calls, strict=True) if call is None]:
            work = self._run_exact(name, (*map(list, zip(*rest, strict=True)), opts), {})
            if work is not None:
                work.wait()
        work = self._run_quantized([call for call in calls if call], opts.asyncOp)
        outputs = [each[0] if isinstance(each[0], list | tuple) else [each[0]] for each in each_call]
        return BackendWork(work, [tensor for side in outputs for tensor in side], self._forget)

    def _chosen(self, call: Call | None) -> Call | None:
        if call is None:
            return None
        floor, device = int(self.options.min_bytes), call.inputs[0].device
        is_uneven = call.collective == "all_to_all"
        if (not is_uneven and call.nbytes < max(floor, 1)) or device.type not in self._device_names:
            return None
        if device.type == "cuda" and _is_capturing():
            comm = self._communicators.get(device)
            if comm is None or not dispatcher_of(comm).transport.can_be_captured or (is_uneven and floor):
                return None
        if is_uneven and floor and self._largest(call.nbytes, device) < floor:
            return None
        return call if device in self._communicators or self._connect(device) else None

    def _largest(self, nbytes: int, device: torch.device) -> int:
        """Ranks send different amounts in an all-to-all, and none knows the others'."""
        self._follow_quantized()
        size = torch.tensor([nbytes], device=device)
        self.plain.allreduce(size, dist.ReduceOp.MAX).wait()
        return int(size)

    def _run_exact(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._running_quantized is not None:
            self._follow_quantized()
        work = getattr(self.plain, name)(*args, **kwargs)
        self.ledger.exact_calls += 1
        is_async = getattr(args[-1] if args else kwargs.get("opts"), "asyncOp", True)
        can_follow = not (self._is_coalescing or (self._has_nccl and _is_capturing()))
        return self._keep_exact(work, is_async and can_follow)

    def _keep_exact(self, work: Any, must_follow: bool) -> Any:
        self._running_exact = work if must_follow else None
        return NcclWork(work, self._forget) if self._has_nccl and self._running_exact is not None else work

    def _forget(self, work: Any) -> None:
        """A work holds its outputs, which the caller may want to free, or may have to, in a graph's memory pool."""
        if self._running_exact is work:
            self._running_exact = None
        if self._running_quantized is work:
            self._running_quantized = None

    def _run_quantized(self, calls: list[Call], async_op: bool) -> Work | None:
        self._follow_exact()
        work = None
        for call in calls:
            comm = self._communicators[device := call.inputs[0].device]
            work = call.start(comm, self._config(device), async_op)
            self.ledger.record(comm, call)
        self._running_quantized = None if _is_capturing() else work
        return work

    def _follow_quantized(self) -> None:
        """On a GPU, this and `_follow_exact` hold the stream and not the host. A graph cannot wait for outside work."""
        work, self._running_quantized = self._running_quantized, None
        if work is not None and not _is_capturing():
            work.wait()

    def _follow_exact(self) -> None:
        work, self._running_exact = self._running_exact, None
        if work is None or _is_capturing():
            return
        # The work's own `wait` belongs to the caller: NCCL's lets go of the tensors, and Gloo's may write the output.
        try:
            future = work.get_future()
        except RuntimeError:  # Some of Gloo's have none. It does not order its async calls either.
            return
        future.wait()

    def _connect(self, device: torch.device) -> bool:
        """Most groups never make a quantized call, and so never need a workspace."""
        try:
            with torch.inference_mode(False):
                self._communicators[device] = Communicator(self, device, self._config(device))
            end_process_on_failure(self._communicators[device])
        except CommSetupError as error:  # Every rank gets it, as when Gloo's ranks share a GPU.
            if self.options.config.transport != "auto":
                raise
            warnings.warn(f"this group's calls on {device.type} stay exact: {error}", stacklevel=1)
            self._device_names.remove(device.type)
        return device in self._communicators

    def _config(self, device: torch.device) -> CommConfig:
        """A program may change the group's timeout at any time."""
        backend = self.plain._get_backend(device)
        timeout = getattr(backend, "wrapped_pg", backend).options._timeout
        return with_default_timeout(overlapped(self.options.config), timeout.total_seconds())


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _override(name: str) -> Callable[..., Any]:
    method = METHODS.get(name)
    collective, whole = (method.collective, method.whole_operand) if method else (None, 0)

    def override(self: QuantizingGroup, *args: Any, **kwargs: Any) -> Any:
        # Most calls are small, and this spares them the closer look.
        fewest = self._fewest_values.get(collective)
        if method and fewest is not None and len(args) > whole and count_values(args[whole]) >= fewest:
            return self._route(name, method, args, kwargs)
        return self._run_exact(name, args, kwargs)

    return override


for _name in (*METHODS, *_ALWAYS_EXACT):
    if hasattr(dist.ProcessGroup, _name):
        setattr(QuantizingGroup, _name, never_traced(_override(_name)))
