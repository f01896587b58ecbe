"""Error feedback: what quantizing drops from one call is added to the next, so that no bias builds up."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..configs.comm import CommConfig
from ..kernels.packed import dequantize, quantize

STATE_VERSION = 1
Collective = Callable[[torch.Tensor, torch.Tensor], None]


class ErrorFeedback:
    """The residuals of one tensor on one rank. Pass the same object to every `all_reduce` of that tensor.

    An all-reduce rounds twice, so there are two: one for this rank's input, and one for its shard of the sum. Without
    the second, a small value beside large ones would be dropped from the sum for ever.
    """

    def __init__(self) -> None:
        self._layout: dict[str, int] = {}
        self._residuals: dict[str, torch.Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        """A copy, for this rank's checkpoint. It holds only tensors and integers."""
        residuals = {name: tensor.clone() for name, tensor in self._residuals.items()}
        return {"format_version": STATE_VERSION, "layout": dict(self._layout), "residuals": residuals}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.keys() != {"format_version", "layout", "residuals"}:
            raise ValueError("this is not the state_dict of an ErrorFeedback")
        if state["format_version"] > STATE_VERSION:
            raise ValueError(f"this state has format version {state['format_version']}, and needs a newer thinreduce")
        self._layout = dict(state["layout"])
        self._residuals = {name: tensor.clone() for name, tensor in state["residuals"].items()}

    def _attach(self, x: torch.Tensor, rank: int, world_size: int, group_size: int) -> None:
        """Ties it to a tensor at the first call, and refuses another one later."""
        layout = {"numel": x.numel(), "rank": rank, "world_size": world_size, "group_size": group_size}
        for name, value in self._layout.items():
            if value != layout[name]:
                raise ValueError(f"this ErrorFeedback was made for {name} {value}, not {layout[name]}")
        shard = shard_length(x.numel(), world_size, group_size)
        self._layout = layout
        for name, length in (("input", shard * world_size), ("sum", shard)):
            kept = self._residuals.get(name)
            self._residuals[name] = (
                torch.zeros(length, dtype=torch.float32, device=x.device) if kept is None else kept.to(x.device)
            )

    def _all_reduce(
        self, x: torch.Tensor, out: torch.Tensor, config: CommConfig, reduce_scatter: Collective, all_gather: Collective
    ) -> None:
        """The two halves of a two-shot, on fp32 values, with a residual added before each."""
        values = self._residuals["input"].clone()
        values[: x.numel()] += x.detach().view(-1)
        _keep_what_is_dropped(self._residuals["input"], values, config)
        shard = torch.empty_like(self._residuals["sum"])
        reduce_scatter(values, shard)
        shard += self._residuals["sum"]
        _keep_what_is_dropped(self._residuals["sum"], shard, config)
        all_gather(shard, values)
        out.detach().view(-1).copy_(values[: x.numel()])


def shard_length(numel: int, world_size: int, group_size: int) -> int:
    """Whole groups, so that they are the groups of a plain all-reduce."""
    return -(-numel // (world_size * group_size)) * group_size


def _keep_what_is_dropped(residual: torch.Tensor, values: torch.Tensor, config: CommConfig) -> None:
    # A group that is not finite decodes to NaN throughout, and starts afresh.
    torch.nan_to_num(values - dequantize(quantize(values, config)), 0.0, 0.0, 0.0, out=residual)
