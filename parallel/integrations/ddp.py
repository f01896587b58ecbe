"""A communication hook for DistributedDataParallel."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ...configs.comm import overlapped
from ...kernels.wire import DTYPES
from ..communicator import Communicator, counting_refusal, dispatcher_of, end_process_on_failure, require_communicator
from ..error_feedback import ErrorFeedback, require_scaler, reset_unless
from ..exactness import exact
from ..transport.work import future_of
from .accumulation import accumulating, is_in_backward
from .exemptions import BufferLayout, Exempt, Exemptions, Route, is_small, require_layout, split_buffer


class DDPState:
    """The settings of `ddp_hook`, for one model.

    Args:
        error_feedback: Whether what quantizing drops from one step is added to the next. It costs 4 bytes and a
            little more per parameter. A step with a gradient that is not finite leaves nothing behind.
        exempt: Parameters or modules whose gradients travel unquantized, or a function that picks the parameters.
            Small parameters always do.
        scaler: The loss scaler, whose changes of scale error feedback then follows.
    """

    def __init__(
        self,
        comm: Communicator,
        error_feedback: bool = False,
        exempt: Exempt = (),
        *,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        require_communicator(comm)
        require_scaler(scaler)
        end_process_on_failure(comm)
        self.comm, self.error_feedback = comm, error_feedback
        self._exemptions, self._residuals = Exemptions(exempt), _Residuals(scaler)
        self._positions: dict[nn.Parameter, int] = {}  # Where DDP has no buckets, they stand for the buckets' indices.


def ddp_hook(state: Communicator | DDPState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients during the backward pass: `ddp.register_comm_hook(comm, tr.ddp_hook)`."""
    state = state if isinstance(state, DDPState) else DDPState(state)
    if isinstance(bucket, tuple):
        return _average_one(state, *bucket)
    index = bucket.index() if state.error_feedback else None
    return _average(state, bucket.buffer(), bucket.parameters(), index, is_joined=not is_in_backward())


@torch._disable_dynamo
def _average_one(state: DDPState, grad: torch.Tensor, parameter: nn.Parameter) -> torch.futures.Future[torch.Tensor]:
    """The Python reducer of compiled DDP passes single gradients, and expects each to be averaged in place."""
    index = state._positions.setdefault(parameter, len(state._positions)) if state.error_feedback else None
    values = torch.view_as_real(grad.detach()) if grad.is_complex() else grad.detach()
    buffer = values if values.is_sparse else values.contiguous().view(-1)
    future = _average(state, buffer, [parameter], index)
    averaged = future.wait()
    if values.is_sparse:
        grad.copy_(averaged)
    elif not values.is_contiguous():
        values.copy_(averaged.view_as(values))
    return future


def _average(
    state: DDPState, buffer: torch.Tensor, parameters: Sequence[Any], index: int | None, is_joined: bool = False
) -> torch.futures.Future[torch.Tensor]:
    """`index` says whose residuals to use, and is None without error feedback."""
    comm, config = state.comm, overlapped(state.comm.config)
    with counting_refusal(comm):
        is_finite = None if index is None else state._residuals.begin_bucket(index, comm.device)
        is_exact = [each in state._exemptions for each in parameters]
        if index is None and not buffer.is_sparse:  # Error feedback already keeps what rounding drops from a sum.
            # A joined rank cannot know what the others do in this pass, only what they have done.
            is_exact = [*map(operator.or_, is_exact, accumulating(parameters, ever=True, is_joined=is_joined))]
        layout = layout_of_bucket(buffer, parameters, is_exact)
        if not (layout or buffer.is_sparse):
            warnings.warn(f"gradients: averaged unquantized, since they are {buffer.dtype}", stacklevel=1)
        feedback = None
        if index is not None and layout and not (first := split_buffer(layout, config)[0]).is_exact:
            feedback = state._residuals.feedback_for(
                index, parameters, (first, comm.rank, dispatcher_of(comm).resources)
            )
    if layout:
        future = average_bucket(Route(comm, config, layout), buffer, feedback)
    else:
        future = average_exactly(buffer, dispatcher_of(comm).rendezvous.group, comm.world_size)
    if is_finite is None:
        return future

    def note_if_finite(done: torch.futures.Future[torch.Tensor]) -> torch.Tensor:
        is_finite.copy_(_all_finite(done.value()))
        return done.value()

    return future.then(note_if_finite)


def layout_of_bucket(buffer: torch.Tensor, parameters: Sequence[torch.Tensor], is_exact: list[bool]) -> BufferLayout:
    """Empty for a bucket that must be left to PyTorch."""
    if buffer.is_sparse or buffer.dtype not in DTYPES:
        return ()
    # A bucket holds complex numbers as pairs of reals, which `bucket.gradients()` overlooks.
    pairs = zip(parameters, is_exact, strict=True)
    layout = tuple((each.numel() * (1 + each.is_complex()), is_named or is_small(each)) for each, is_named in pairs)
    require_layout(layout, len(buffer), "DDP")
    return layout


def average_bucket(
    route: Route, buffer: torch.Tensor, feedback: ErrorFeedback | None = None, exact_group: Any = None
) -> torch.futures.Future[torch.Tensor]:
    """Given `exact_group`, the exact message travels there, overlapped with the quantized one instead of after it."""
    comm, config, layout = route
    with counting_refusal(comm):
        calls = [(message, message.pack(buffer)) for message in split_buffer(layout, config)]
    overlapping = None
    for message, values in calls:
        if message.is_exact and not message.is_whole and exact_group:
            overlapping = average_exactly(values, exact_group, comm.world_size)
        else:
            own = None if message.is_exact else feedback
            work = comm.all_reduce(values, "avg", values, message.config_from(config), async_op=True, feedback=own)

    def finish() -> torch.Tensor:
        if overlapping:
            overlapping.wait()
        for message, values in calls:
            message.unpack(values, buffer)
        return buffer

    return future_of(work, finish)  # Calls end in order, so the last stands for both.


def average_exactly(buffer: torch.Tensor, group: Any, divisor: float) -> torch.futures.Future[torch.Tensor]:
    with exact():
        work = dist.all_reduce(buffer.div_(divisor), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def _all_finite(gradients: torch.Tensor) -> torch.Tensor:
    values = gradients._values() if gradients.is_sparse else gradients
    if values.is_complex() or not values.numel():
        return values.isfinite().all()
    return torch.stack(values.aminmax()).isfinite().all()  # One pass, with no temporary of the bucket's size.


class _Entry(NamedTuple):
    parameters: Sequence[nn.Parameter]
    layout: Any
    feedback: ErrorFeedback


class _Residuals:
    """The error feedback of all of a model's buckets.

    A loss scaler skips a step if any gradient is not finite. The other buckets' residuals would then make up for the
    error of gradients that were never applied, and that tend to be huge.
    """

    def __init__(self, scaler: torch.amp.GradScaler | None) -> None:
        self._scaler = scaler
        self._entries: dict[int, _Entry] = {}
        self._are_finite: dict[int, torch.Tensor] = {}
        self._last_index = -1

    def begin_bucket(self, index: int, device: torch.device) -> torch.Tensor:
        """Returns the boolean in which to note whether the bucket's average is finite."""
        # Indices rise within a backward pass, and DDP has waited for every bucket before the next pass begins.
        if index <= self._last_index:
            verdicts = list(self._are_finite.values())
            reset_unless(torch.stack(verdicts).all(), [entry.feedback for entry in self._entries.values()])
            for verdict in verdicts:
                verdict.fill_(True)
        if index not in self._are_finite:
            self._are_finite[index] = torch.ones((), dtype=torch.bool, device=device)
        self._last_index = index
        return self._are_finite[index]

    def feedback_for(self, index: int, parameters: Sequence[nn.Parameter], layout: Any) -> ErrorFeedback:
        """A residual fits only the bucket and the rank that it came from.

        DDP rebuilds its buckets after the first step, and all ranks may load the model that one has saved.
        """
        entry = self._entries.get(index)
        if not entry or (entry.layout, [*map(id, entry.parameters)]) != (layout, [*map(id, parameters)]):
            entry = self._entries[index] = _Entry(parameters, layout, ErrorFeedback(scaler=self._scaler))
        return entry.feedback
