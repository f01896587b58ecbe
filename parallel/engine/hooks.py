"""Ways to change a module's call that survive copying and pickling.

A closure would tie a copy to its original, and cannot be pickled. So every function here, and every one that is given
to them, is a top-level function or a partial of one. For the same reason, they hold meshes and not process groups.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Change = Callable[[torch.Tensor], torch.Tensor]


def change_input(module: nn.Module, change: Change) -> Any:
    """Of the first tensor that the module is called with, by position or by keyword."""
    return module.register_forward_pre_hook(functools.partial(_changed_input, change), with_kwargs=True)


def change_output(module: nn.Module, change: Change) -> Any:
    """Of its result, or the first of them."""
    return module.register_forward_hook(functools.partial(_changed_output, change))


def change_rotations(attention: nn.Module, change: Change) -> None:
    """Of the rotary embedding's tensors, which Hugging Face's attention is called with."""
    attention.register_forward_pre_hook(functools.partial(_changed_rotations, change), with_kwargs=True)


def wrap_forward(caller: nn.Module, module: nn.Module, around: Callable[..., Any]) -> None:
    """The `forward` of `module`, which the caller calls, becomes `around(forward, ...)`, and keeps its signature.

    Hugging Face's `train` and `eval` may replace a layer's `forward`, so each call of the caller wraps it if need be.
    """
    _keep_wrapped(module, around)
    caller.register_forward_pre_hook(functools.partial(_keep_wrapped, module, around))


def _keep_wrapped(module: nn.Module, around: Callable[..., Any], *_: Any) -> None:
    inner: Any = module.forward
    while inner is not None:
        if isinstance(inner, functools.partial) and inner.func is around:
            return
        inner = getattr(inner, "__wrapped__", None)
    wrapper: Any = functools.partial(around, module.forward)
    wrapper.__wrapped__ = module.forward
    module.forward = wrapper


def substitute_parameters(module: nn.Module, make: Callable[[nn.Module], dict[str, Any]]) -> None:
    """During each call, the module's own code finds what `make` returns in place of its parameters.

    These are hooks, because Hugging Face's `train` and `eval` may replace a layer's `forward`.
    """
    originals: list[dict[str, Any]] = []
    module.register_forward_pre_hook(functools.partial(_substitute, make, originals))
    module.register_forward_hook(functools.partial(_restore, originals), prepend=True, always_call=True)


def _substitute(make: Callable[[nn.Module], dict[str, Any]], originals: list[Any], module: nn.Module, _: Any) -> None:
    substitutes = make(module)
    originals.append(dict(module._parameters))
    module._parameters.update(substitutes)


def _restore(originals: list[Any], module: nn.Module, *_: Any) -> None:
    if originals:  # An earlier hook may have raised.
        module._parameters.update(originals.pop())


def _changed_input(change: Change, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    tensors = (key for key, value in kwargs.items() if isinstance(value, torch.Tensor))
    key = "hidden_states" if "hidden_states" in kwargs else next(tensors)
    return args, kwargs | {key: change(kwargs[key])}


def _changed_output(change: Change, _: nn.Module, args: tuple[Any, ...], y: Any) -> Any:
    if isinstance(y, dict):  # A Hugging Face model's output.
        first = next(iter(y))
        y[first] = change(y[first])
        return y
    return (change(y[0]), *y[1:]) if isinstance(y, tuple) else change(y)


def _changed_rotations(change: Change, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, kwargs | {"position_embeddings": tuple(map(change, kwargs["position_embeddings"]))}
