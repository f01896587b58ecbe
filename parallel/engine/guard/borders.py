"""The hooks that mark parts where a split begins, and unmark them for code that the engine itself has made right."""

import enum
import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.overrides import _get_current_function_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...integrations.accumulation import is_in_backward
from ...integrations.dtensor_styles import Unviewed
from ...transport.streams import is_capturing
from ..hooks import change_input
from ..parallel_dims import Layout
from ..randomness import own_random_numbers
from .escapes import EscapeWatcher
from .parts import Guard, Part, Splits, marked, operands, plain, split_along, splits_of
from .split_rules import Place

Apply = Callable[[Layout], object]
_eager = torch.compiler.disable(reason="thinreduce checks split activations, unless parallelize has guard=False")


class Held(enum.Enum):
    """What a rank has of a tensor."""

    WHOLE = "whole"
    FEATURES = "split along the features"
    SEQUENCE = "split along the sequence"
    DISTRIBUTED = "a DTensor"  # Whole, but fit only to be passed on to a column-wise layer.


DIMS = {Held.FEATURES: -1, Held.SEQUENCE: 1}


def arrived(guard: Guard, held: Held, place: str, x: torch.Tensor) -> Splits:
    """Requires that `x` is held in that way, and returns how other axes have split it."""
    places = splits_of(x).get(guard, frozenset())
    if held not in DIMS and places:
        raise guard.error(f"{place} must be whole, and is a part")
    if held in DIMS and Place(DIMS[held] % x.dim()) not in places and (places or guard.is_strict):
        raise guard.error(f"{place} must be {held.value}, and is not")
    return {other: each for other, each in splits_of(x).items() if other is not guard}


def left(guard: Guard | None, held: Held, others: Splits, x: torch.Tensor) -> torch.Tensor:
    if isinstance(x, DTensor):
        vars(x)["_splits"] = others  # For the column-wise layers that take it.
        return x
    x = marked(_Alias.apply(x) if isinstance(x, AsyncCollectiveTensor) else x, others)
    return split_along(guard, DIMS[held], x) if guard and held in DIMS else x


class _Alias(Unviewed):
    """The same memory in a tensor that is not a view, on which FSDP could lose its hook, and is not pending.

    A collective's pending result cannot be marked, and compiled code that takes one gives it no gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return (x.wait() if isinstance(x, AsyncCollectiveTensor) else x).detach()


@_eager
def across(guard: Guard, arrives: Held, leaves: Held, place: str, move: Any, x: torch.Tensor) -> torch.Tensor:
    """`move(x)`, which changes how `x` is held."""
    others = arrived(guard, arrives, place, x)
    return left(guard, leaves, others, move(plain(x)))


def _all_plain(value: Any) -> Any:
    return tuple(map(_all_plain, value)) if type(value) is tuple else plain(value)


class Trusted:
    """A module that computes on plain tensors. `guard` checks what it `takes`, and marks what it `gives`.

    Other axes split its result as they split its input. With `draws`, all that it computes on is split, so its random
    numbers are the rank's own.
    """

    def __init__(
        self, name: str, guard: Guard | None, takes: Held = Held.WHOLE, gives: Held = Held.WHOLE, draws: bool = False
    ) -> None:
        self._place, self._guard, self._takes, self._gives = f"the input of {name}", guard, takes, gives
        self._draws = draws
        self._calls: list[tuple[Splits, ExitStack]] = []

    def around(self, module: nn.Module, apply: Apply) -> Apply:
        """A step whose hooks enclose those that `apply` adds."""

        def enclosed(layout: Layout) -> None:
            module.register_forward_pre_hook(self._enter, with_kwargs=True)
            apply(layout)
            module.register_forward_hook(self._leave, always_call=True)
            # After these hooks' graph breaks, DTensors would cross between graphs, which fails for an embedding.
            vars(module)["_call_impl"] = functools.partial(eagerly, nn.Module._call_impl, module)

        return enclosed

    @_eager
    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        x, stack = operands(*args, *kwargs.values())[0], ExitStack()
        others = arrived(self._guard, self._takes, self._place, x) if self._guard else splits_of(x)
        if self._draws and module.training and not is_capturing(x.device):
            stack.enter_context(own_random_numbers(x.device, [each.coordinate for each in splits_of(x)]))
        self._calls.append((others, stack))
        return _all_plain(args), {key: _all_plain(each) for key, each in kwargs.items()}

    @_eager
    def _leave(self, module: nn.Module, args: Any, result: Any) -> Any:
        if not self._calls:  # An earlier hook has raised.
            return None
        others, stack = self._calls.pop()
        stack.close()
        if isinstance(result, tuple):
            return (left(self._guard, self._gives, others, result[0]), *result[1:])
        return result if result is None else left(self._guard, self._gives, others, result)


@_eager
def eagerly(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.compile` would break its graph at every op on a part."""
    return forward(*args, **kwargs)


@_eager
def watched(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a module whose own code holds parts."""
    with nullcontext() if isinstance(_get_current_function_mode(), EscapeWatcher) else EscapeWatcher():
        return forward(*args, **kwargs)


def keeping_marks(checkpoint: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Inside another checkpoint, or if activations are offloaded, a checkpoint's inputs come back as plain tensors."""
    if any(isinstance(each, Part) for each in args):
        forward = functools.partial(_with_marks, forward, list(map(splits_of, args)))
    return checkpoint(forward, *args, **kwargs)


def _with_marks(forward: Any, splits: list[Splits], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*(marked(x, each) if each else x for x, each in zip(args, splits, strict=True)), **kwargs)


def restore_marks(block: nn.Module, guard: Guard, layout: Layout) -> None:
    """For a block that takes a part of the sequence, and that the user or Hugging Face may checkpoint."""
    change_input(block, functools.partial(_as_sequence_part, guard))
    block.register_forward_pre_hook(_keep_marks_in_checkpoint)


@_eager
def _as_sequence_part(guard: Guard, x: torch.Tensor) -> torch.Tensor:
    if guard in splits_of(x):
        arrived(guard, Held.SEQUENCE, "the input of a block", x)
    return split_along(guard, 1, x)


def _keep_marks_in_checkpoint(block: Any, _: Any) -> None:
    checkpoint = getattr(block, "_gradient_checkpointing_func", None)
    if checkpoint and getattr(checkpoint, "func", None) is not keeping_marks:
        block._gradient_checkpointing_func = functools.partial(keeping_marks, checkpoint)


def close_after_call(module: nn.Module, name: str, guard: Guard) -> None:
    """If no such module is calling it, its results are plain tensors, and what it leaves behind is the user's."""
    module.register_forward_pre_hook(functools.partial(_begin, name, guard))
    module.register_forward_hook(functools.partial(_end, name, guard), always_call=True)


@_eager
def _begin(name: str, guard: Guard, module: nn.Module, _: Any) -> None:
    if (guard.outermost is None or not name) and not is_in_backward():
        guard.outermost = name


@_eager
def _end(name: str, guard: Guard, module: nn.Module, _: Any, result: Any) -> Any:
    if guard.outermost != name or is_in_backward():
        return None
    guard.outermost, guard.is_open = None, False
    if not any(guard in splits_of(each) for each in tree_leaves(result)):
        return None
    if guard.axis == "tp":
        # Hugging Face's extra results are documented to be this rank's. A layer's are for its caller to ignore.
        required = (
            [each for key, each in result.items() if not _is_extra(key)] if isinstance(result, Mapping) else result
        )
        for x in tree_leaves(required)[: 1 if name or hasattr(module, "config") else None]:
            arrived(guard, Held.WHOLE, f"the result of {name or 'the model'}", x)
    return tree_map_only(Part, functools.partial(released, guard), result)


def _is_extra(key: Any) -> bool:
    return str(key).endswith(("attentions", "hidden_states"))


@_eager
def released(guard: Guard | None, x: torch.Tensor) -> torch.Tensor:
    """`x` without this guard's mark. The original keeps it, since a checkpoint or later code may still take that."""
    others = {other: each for other, each in splits_of(x).items() if other is not guard and other.is_open}
    return marked(_Alias.apply(plain(x)), others) if isinstance(x, Part) else x


def trust_attention_kernels(module: nn.Module, layout: Layout) -> None:
    """For Hugging Face's attention. Its kernels from outside PyTorch, such as FlashAttention, keep heads apart."""
    if hasattr(getattr(module, "config", None), "_attn_implementation"):
        module.register_forward_pre_hook(_wrap_attention_kernel)


def _wrap_attention_kernel(module: Any, _: Any) -> None:
    """The kernel can be chosen at any time. For a model that is not split, the wrapper changes nothing."""
    if (name := module.config._attn_implementation) not in (None, "eager", "sdpa"):
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        if getattr(attend := ALL_ATTENTION_FUNCTIONS.get(name), "__module__", "").startswith("transformers."):
            ALL_ATTENTION_FUNCTIONS[name] = functools.partial(attend_by_heads, attend)


def attend_by_heads(attend: Any, module: Any, q: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """The queries are [batch, heads, tokens, size], and the result is [batch, tokens, heads, size]."""
    if not isinstance(q, Part):
        return attend(module, q, *args, **kwargs)
    splits = {}
    for guard, places in splits_of(q).items():
        if Place(dim := 1 if guard.axis == "tp" else 2) not in places:
            raise guard.error("the queries are split along another dimension than attention expects")
        splits[guard] = frozenset({Place(3 - dim)})
    coordinates = [guard.coordinate for guard in splits]
    with own_random_numbers(q.device, coordinates) if kwargs.get("dropout") else nullcontext():
        y, weights = attend(module, plain(q), *map(plain, args), **{key: plain(each) for key, each in kwargs.items()})
    return marked(y, splits), weights
