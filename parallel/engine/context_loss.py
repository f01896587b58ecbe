"""Under context parallelism, the mean of the ranks' losses must be the loss of the whole sequence.

For Hugging Face's causal loss, each rank takes its part of the labels. Any other loss may shift, weigh or ignore labels
in ways of its own, so every rank computes it on the whole sequence.
"""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh

from .all_to_all import Route, start_all_to_all, wait_for
from .guard.borders import released
from .guard.parts import Guard
from .hooks import change_output
from .parallel_dims import Layout


def own_part(x: torch.Tensor, mesh: DeviceMesh, dim: int = 1) -> torch.Tensor:
    if x.shape[dim] % mesh.size():
        raise ValueError(f"context_parallel_size={mesh.size()} does not divide a sequence of {x.shape[dim]} tokens")
    return x.chunk(mesh.size(), dim)[mesh.get_local_rank()].contiguous()


class ContextLoss:
    """Making one adds its hooks. The `decoder` gives the hidden states that the model's head takes."""

    def __init__(self, model: Any, decoder: Any, is_pack: bool, guard: Guard | None, layout: Layout) -> None:
        self._mesh, self._is_pack, self._guard = layout.axis("cp"), is_pack, guard
        self._names = list(inspect.signature(model.forward).parameters)
        self._replaced: dict[str, Any] | None = None
        self._gathers = False
        model.register_forward_pre_hook(self._begin, with_kwargs=True)
        model.register_forward_hook(self._end, always_call=True)
        change_output(decoder, self._after_decoder)

    def _begin(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kwargs = dict(zip(self._names, args, strict=False)) | kwargs
        _require_whole_sequences(model, kwargs, self._is_pack)
        has_labels = kwargs.get("labels") is not None
        self._gathers = has_labels and not _has_causal_loss(model)
        if has_labels and not self._gathers:
            self._replaced = {key: each for key, each in vars(model).items() if key == "_loss_function"}
            model.loss_function = functools.partial(_loss_of_part, self._mesh, self._guard, model.loss_function)

    def _after_decoder(self, x: torch.Tensor) -> torch.Tensor:
        if not self._gathers:
            return x
        x = released(self._guard, x)
        copies = x.expand(self._mesh.size(), *x.shape)
        return wait_for(start_all_to_all(copies, Route(self._mesh, None))).movedim(0, 1).flatten(1, 2)

    def _end(self, model: Any, _: Any, result: Any) -> Any:
        gathered, self._gathers = self._gathers, False
        if self._replaced is not None:
            del model._loss_function
            vars(model).update(self._replaced)
            self._replaced = None
        if gathered and getattr(result, "logits", None) is not None and isinstance(result, dict):
            result.logits = own_part(result.logits, self._mesh)  # type: ignore[attr-defined]
        return result


def _require_whole_sequences(model: Any, kwargs: dict[str, Any], is_pack: bool) -> None:
    keeps_all = isinstance(kept := kwargs.get("logits_to_keep", 0), int) and kept == 0
    has_cache = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    if kwargs.get("use_cache") or has_cache or not keeps_all:
        raise ValueError("context_parallel_size is for whole sequences: it cannot generate, or use a cache")
    balances = kwargs.get("output_router_logits", getattr(model.config, "output_router_logits", False))
    if balances and kwargs.get("attention_mask") is not None:
        raise ValueError("context_parallel_size: the routers' balancing loss cannot take an attention_mask")
    if is_pack and (kwargs.get("position_ids") is None or kwargs.get("attention_mask") is not None):
        raise ValueError("cp_plan.is_pack needs position_ids that restart with each sequence, and no attention_mask")


def _has_causal_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    forward, loss = inspect.unwrap(model.forward), getattr(model, "loss_function", None)
    is_built_in = getattr(forward, "__module__", "").startswith("transformers.")
    return (
        is_built_in and "loss_function" in forward.__code__.co_names and getattr(loss, "func", loss) is ForCausalLMLoss
    )


def _loss_of_part(mesh: DeviceMesh, guard: Guard | None, loss: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    bound = inspect.signature(loss).bind(*args, **kwargs)
    bound.apply_defaults()
    given, ignored = bound.arguments, bound.arguments["ignore_index"]
    # A part's last token predicts the next part's first, so the labels are shifted before they are cut.
    if (targets := given["shift_labels"]) is None:
        targets = F.pad(given["labels"][:, 1:], (0, 1), value=ignored)
    if (count := given["num_items_in_batch"]) is None:
        count = (targets != ignored).sum()
    # With this count, the mean of the ranks' losses is the sequence's, however the padding falls.
    given.update(shift_labels=own_part(targets, mesh), num_items_in_batch=count / mesh.size())
    given["logits"] = released(guard, given["logits"])
    return loss(*bound.args, **bound.kwargs)
