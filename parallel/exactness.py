"""Switches quantization off for a block of code."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
# PyTorch carries its own thread-local state into autograd's threads, where a GPU's backward pass runs.
_STATE: Any = torch._C
_KEY = "thinreduce.exact"
_CAN_REMOVE = hasattr(_STATE, "_remove_obj_from_tls")


def never_traced(function: _Function) -> _Function:
    """Dynamo compiles neither it nor what it calls. `torch.compiler.disable` would take seconds to import Dynamo."""
    frames = _STATE._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@contextmanager
@never_traced
def exact() -> Iterator[None]:
    """Nothing that this thread issues inside the block is quantized.

    Nor is anything in a backward pass that it starts there, or in a callback that it gives to a future there. All
    ranks must enter it for the same calls. It also works as a decorator.
    """
    _carry_into_callbacks()
    was_exact = is_exact()
    _set_exact(True)
    try:
        yield
    finally:
        _set_exact(was_exact)


def _set_exact(value: bool) -> None:
    if value != is_exact():
        _STATE._stash_obj_in_tls(_KEY, value)
        # An object that is left there needs the interpreter when its thread exits. Older releases cannot remove one.
        if not value and _CAN_REMOVE:
            _STATE._remove_obj_from_tls(_KEY)


@functools.cache
def _carry_into_callbacks() -> None:
    """A callback runs in the caller's thread if its future is already done, and else in another. Ranks would differ."""
    for name in ("then", "add_done_callback"):
        setattr(_STATE.Future, name, _carrying(getattr(_STATE.Future, name)))


def _carrying(add_callback: Callable[..., Any]) -> Callable[..., Any]:
    @never_traced
    def add(future: Any, callback: Callable[[Any], Any]) -> Any:
        return add_callback(future, functools.partial(_call_back, callback, is_exact()))

    return add


def _call_back(callback: Callable[[Any], Any], must_be_exact: bool, future: Any) -> Any:
    was_exact = is_exact()
    _set_exact(must_be_exact)
    try:
        return callback(future)
    finally:
        _set_exact(was_exact)


def _stashed_value() -> bool:
    return _STATE._is_key_in_tls(_KEY) and _STATE._get_obj_in_tls(_KEY)


# Every call asks, and the first form runs no Python.
is_exact: Callable[[], bool] = functools.partial(_STATE._is_key_in_tls, _KEY) if _CAN_REMOVE else _stashed_value
