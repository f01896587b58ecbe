"""Error feedback: what quantizing drops from one call is added to the next, so that no bias builds up."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ..configs.comm import CommConfig
from ..configs.units import cdiv
from ..kernels.launch.packed import dequantize, quantize
from .transport.protocol import BoundCollective

STATE_VERSION = 1
_LAYOUT = ("numel", "rank", "world_size", "group_size")


class ErrorFeedback:
    """The residuals of one tensor on one rank. Pass the same object to every `all_reduce` of that tensor.

    An all-reduce rounds twice, so there are two: one for this rank's input, and one for its shard of the sum. Without
    the second, a small value next to large ones would be dropped from the sum for ever.

    Args:
        scaler: For gradients that still have this scaler's factor in them. The residuals then grow with its scale, and
            are dropped when that falls, as it does after a skipped step.
    """

    def __init__(self, *, scaler: torch.amp.GradScaler | None = None) -> None:
        require_scaler(scaler)
        self._scaler = scaler
        self._scale: torch.Tensor | None = None  # The scaler's, at the last call.
        self._layout: dict[str, int] = {}
        self._residuals: dict[str, torch.Tensor] = {}

    @torch.inference_mode()
    def reset(self) -> None:
        """Drops the residuals. Call it when the last result was thrown away, so that its error is not made up for."""
        for residual in self._residuals.values():
            residual.zero_()

    def state_dict(self) -> dict[str, Any]:
        """A copy, for this rank's checkpoint. It holds only tensors and integers."""
        residuals = _carried_over(self, _current_scale(self))
        return {"format_version": STATE_VERSION, "layout": dict(self._layout), "residuals": residuals}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.keys() != {"format_version", "layout", "residuals"}:
            raise ValueError("this is not the state_dict of an ErrorFeedback")
        version, layout, residuals = state["format_version"], state["layout"], state["residuals"]
        if isinstance(version, int) and version > STATE_VERSION:
            raise ValueError(f"this state has format version {version}, and needs a newer thinreduce")
        if version != STATE_VERSION or not isinstance(layout, Mapping) or not isinstance(residuals, Mapping):
            raise ValueError(
                "this state is corrupt: it needs format version 1, and a dict each for layout and residuals"
            )
        if layout and (layout.keys() != set(_LAYOUT) or not _is_possible(*(layout[name] for name in _LAYOUT))):
            raise ValueError(f"this state is corrupt: {dict(layout)} is not a layout of {', '.join(_LAYOUT)}")
        lengths = _residual_lengths(layout) if layout else {}
        if residuals.keys() != lengths.keys():
            raise ValueError(f"this state is corrupt: its residuals are {list(residuals)}, not {list(lengths)}")
        for name, each in residuals.items():
            is_vector = isinstance(each, torch.Tensor) and each.is_floating_point() and each.shape == (lengths[name],)
            if not is_vector or each.is_meta or each.layout is not torch.strided or not each.isfinite().all():
                raise ValueError(f"this state is corrupt: residual {name!r} is not {lengths[name]} finite numbers")
        # A checkpoint that was cast as a whole has residuals in 16 bits.
        self._residuals = {name: each.detach().to(torch.float32, copy=True) for name, each in residuals.items()}
        self._layout, self._scale = dict(layout), None


def require_scaler(scaler: Any) -> None:
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")


def attach(feedback: ErrorFeedback, x: torch.Tensor, rank: int, world_size: int, group_size: int) -> None:
    """Ties it to a tensor at the first call, and raises for another one later."""
    layout = dict(zip(_LAYOUT, (x.numel(), rank, world_size, group_size), strict=True))
    for name, value in feedback._layout.items():
        if value != layout[name]:
            raise ValueError(f"this ErrorFeedback was made for {name} {value}, not {layout[name]}")
    if not feedback._layout:
        lengths = _residual_lengths(layout)
        feedback._residuals = {name: x.new_zeros(length, dtype=torch.float32) for name, length in lengths.items()}
        feedback._layout = layout
    elif feedback._residuals["sum"].device != x.device:
        feedback._residuals = {name: each.to(x.device) for name, each in feedback._residuals.items()}
        feedback._scale = None if feedback._scale is None else feedback._scale.to(x.device)


@torch.inference_mode()  # In it, any tensor can be written.
def all_reduce_with_feedback(
    feedback: ErrorFeedback,
    configs: Sequence[CommConfig],
    halves: Sequence[BoundCollective],
    raise_if_failed: Callable[[], None],
    x: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """The two halves of a two-shot, on fp32 values, with a residual added before each. `configs` have their codecs."""
    residuals, (reduce_scatter, all_gather) = feedback._residuals, halves
    if x.is_cuda:
        # An async call runs on a side stream, and may outlive the residuals' owner.
        for state in (*residuals.values(), feedback._scale):
            if state is not None:
                state.record_stream(torch.cuda.current_stream(x.device))
    carried = _carried_over(feedback, scale := _current_scale(feedback))
    values, shard = carried["input"], torch.empty_like(carried["sum"])
    values[: x.numel()] += x.view(-1)
    dropped = {"input": values - dequantize(quantize(values, configs[0]))}
    reduce_scatter(values, shard)
    shard += carried["sum"]
    dropped["sum"] = shard - dequantize(quantize(shard, configs[1]))
    all_gather(shard, values)
    out.view(-1).copy_(values[: x.numel()])
    raise_if_failed()  # A failed call leaves the residuals as they were.
    # A group that is not finite decodes to NaN throughout, and starts afresh. One copy changes both or neither.
    torch._foreach_copy_(list(residuals.values()), [dropped[name].nan_to_num_(0.0, 0.0, 0.0) for name in residuals])
    if scale is not None:
        # In place, so that the replays of a CUDA graph see it.
        feedback._scale = scale if feedback._scale is None else feedback._scale.copy_(scale)


@torch.inference_mode()
def reset_unless(is_kept: torch.Tensor, feedbacks: Iterable[ErrorFeedback]) -> None:
    """`reset`, decided by a boolean on the device, for which the host does not wait."""
    for feedback in feedbacks:
        for residual in feedback._residuals.values():
            residual.mul_(is_kept)


def _current_scale(feedback: ErrorFeedback) -> torch.Tensor | None:
    if feedback._scaler is None or not feedback._residuals:
        return None
    # get_scale() would wait for the GPU. A scaler makes its state at first use, and later writes to it.
    with torch.inference_mode(False):
        return feedback._scaler.scale(feedback._residuals["sum"].new_ones(()))


def _carried_over(feedback: ErrorFeedback, scale: torch.Tensor | None) -> dict[str, torch.Tensor]:
    """Copies of the residuals, for a call at this loss scale."""
    if scale is None or feedback._scale is None:
        return {name: each.clone() for name, each in feedback._residuals.items()}
    growth = (scale / feedback._scale).nan_to_num(0.0, 0.0)  # A scale can fall to zero.
    factor = torch.where(growth >= 1, growth, 0.0)
    return {name: each * factor for name, each in feedback._residuals.items()}


def shard_length(numel: int, world_size: int, group_size: int) -> int:
    """Whole groups, so that they are the groups of a plain all-reduce."""
    return cdiv(numel, world_size * group_size) * group_size


def _residual_lengths(layout: Mapping[str, int]) -> dict[str, int]:
    shard = shard_length(layout["numel"], layout["world_size"], layout["group_size"])
    return {"input": shard * layout["world_size"], "sum": shard}


def _is_possible(numel: Any, rank: Any, world_size: Any, group_size: Any) -> bool:
    are_counts = all(isinstance(each, int) and each >= 0 for each in (numel, rank, world_size, group_size))
    return are_counts and rank < world_size and group_size > 0
