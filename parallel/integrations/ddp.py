"""A communication hook for DistributedDataParallel."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ...configs.codec import has_context
from ...configs.comm import exact_config, overlapped
from ...kernels.catalog import codecs_of
from ...kernels.wire import DTYPES
from ..communicator import Communicator, count_refusal, dispatcher_of, end_process_on_failure, require_communicator
from ..error_feedback import ErrorFeedback, require_scaler, reset_unless
from ..transport.work import future_of
from .exemptions import Exempt, Exemptions, Message, split_buffer


class DDPState:
    """The settings of `ddp_hook`, for one model.

    Args:
        error_feedback: Whether what quantizing drops from one step is added to the next. It costs 4 bytes and a
            little more per parameter. A step with a gradient that is not finite leaves nothing behind.
        exempt: Parameters or modules whose gradients travel unquantized, or a function that picks the parameters.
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
        if error_feedback and comm.config.codec != "auto" and any(map(has_context, codecs_of(comm.config))):
            raise ValueError("error_feedback cannot go with a codec that has a context")
        end_process_on_failure(comm)
        self.comm, self.error_feedback = comm, error_feedback
        self._exemptions, self._residuals = Exemptions(exempt), _Residuals(scaler)
        self._positions: dict[nn.Parameter, int] = {}  # Where DDP has no buckets, they stand for the buckets' indices.


def ddp_hook(state: Communicator | DDPState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients during the backward pass: `ddp.register_comm_hook(comm, tr.ddp_hook)`."""
    state = state if isinstance(state, DDPState) else DDPState(state)
    if isinstance(bucket, tuple):
        return _average_one(state, *bucket)
    return _average(state, bucket.buffer(), bucket.parameters(), bucket.index() if state.error_feedback else None)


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
    state: DDPState, buffer: torch.Tensor, parameters: Sequence[Any], index: int | None
) -> torch.futures.Future[torch.Tensor]:
    """`index` says whose residuals to use, and is None without error feedback."""
    comm = state.comm
    try:
        is_finite = None if index is None else state._residuals.begin_bucket(index, comm.device)
        calls = [(message, message.pack(buffer)) for message in _messages(state, buffer, parameters)]
        feedback = None
        if index is not None and calls and not calls[0][0].is_exact:
            feedback = state._residuals.feedback_for(index, parameters, (calls[0][0], comm.rank, comm.world_size))
    except BaseException:
        count_refusal(comm)
        raise

    def finish(result: torch.Tensor) -> torch.Tensor:
        for message, values in calls:
            message.unpack(values, result)
        if is_finite is not None:
            is_finite.copy_(_all_finite(result))
        return result

    if not calls:
        group = dispatcher_of(comm).rendezvous.group
        exact = dist.all_reduce(buffer.div_(comm.world_size), group=group, async_op=True)
        return exact.get_future().then(lambda done: finish(done.value()[0]))
    quantized = overlapped(comm.config)
    for message, values in calls:
        config, own = (exact_config(quantized), None) if message.is_exact else (quantized, feedback)
        work = comm.all_reduce(values, "avg", values, config, async_op=True, feedback=own)
    return future_of(work, lambda: finish(buffer))  # Calls end in order, so the last stands for both.


def _messages(state: DDPState, buffer: torch.Tensor, parameters: Sequence[nn.Parameter]) -> list[Message]:
    """There are none for a bucket that is left to PyTorch."""
    if buffer.is_sparse:
        return []
    if buffer.dtype not in DTYPES:
        warnings.warn(f"gradients: averaged unquantized, since they are {buffer.dtype}", stacklevel=1)
        return []
    are_exempt = [parameter in state._exemptions for parameter in parameters]
    if len(set(are_exempt)) == 1:
        return split_buffer([len(buffer)], are_exempt[:1])
    # A bucket holds complex numbers as pairs of reals, which `bucket.gradients()` overlooks.
    lengths = [parameter.numel() * (2 if parameter.is_complex() else 1) for parameter in parameters]
    if sum(lengths) != len(buffer):
        raise RuntimeError(
            f"DDP's bucket has {len(buffer)} values, and its parameters {sum(lengths)}: "
            f"thinreduce does not know how torch {torch.__version__} lays them out"
        )
    return split_buffer(lengths, are_exempt)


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
