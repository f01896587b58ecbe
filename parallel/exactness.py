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
    """Nothing that this thread issues inside the block is quantized, nor anything in a backward pass that it starts.

    All ranks must enter it for the same calls. It also works as a decorator.
    """
    was_exact = is_exact()
    _STATE._stash_obj_in_tls(_KEY, True)
    try:
        yield
    finally:
        _STATE._stash_obj_in_tls(_KEY, was_exact)
        # An object that is left there needs the interpreter when its thread exits. Older releases cannot remove one.
        if not was_exact and _CAN_REMOVE:
            _STATE._remove_obj_from_tls(_KEY)


def _stashed_value() -> bool:
    return _STATE._is_key_in_tls(_KEY) and _STATE._get_obj_in_tls(_KEY)


# Every call asks, and the first form runs no Python.
is_exact: Callable[[], bool] = functools.partial(_STATE._is_key_in_tls, _KEY) if _CAN_REMOVE else _stashed_value
