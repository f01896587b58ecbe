"""Shows the guard the calls that never reach `Part.__torch_function__`, through which a part would lose its mark."""

import functools
import inspect
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from .part_length import refuse_lengths_except_as_sizes
from .parts import Part, flattened, operands, remember_saved_marks, splits_of

_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")


class EscapeWatcher(TorchFunctionMode):
    """Sees ops that take only the length of a part, or take a part as data or under a `torch.func` transform."""

    def __init__(self) -> None:
        super().__init__()
        _patch_pytorch()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or Part in types or func.__name__ == "__get__":
            return func(*args, **kwargs or {})
        if _takes_part_as_data(func.__name__, args, kwargs or {}):
            return Part.__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs or {})


# The compiler may trace through it, but must not compile it as a function of its own, once for every op.
skip_code(EscapeWatcher.__torch_function__.__code__)


@torch.compiler.disable
def _takes_part_as_data(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Raises for the other two ways of escape."""
    values = flattened(*args, *kwargs.values())
    if torch._C._are_functorch_transforms_active():
        for guard in (each for x in operands(values) for each in splits_of(torch.func.debug_unwrap(x))):
            raise guard.error("a torch.func transform may mix the parts")
    if Part in map(type, values):
        return name in _CONSTRUCTORS
    refuse_lengths_except_as_sizes(name, values)
    return False


@functools.cache
def _patch_pytorch() -> None:
    """These calls offer no hook. For arguments that are not parts, they behave as before."""
    _follow_calls(torch.jit.ScriptFunction, "TorchScript")
    _follow_calls(torch.ScriptMethod, "TorchScript")
    _follow_calls(type(torch.autograd.Variable), "Variable")
    save = FunctionCtx.save_for_backward

    @functools.wraps(save)
    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        save(ctx, *tensors)
        remember_saved_marks(ctx, tensors)

    FunctionCtx.save_for_backward = save_for_backward  # type: ignore[method-assign, assignment]


def _follow_calls(owner: Any, name: str) -> None:
    call = inspect.getattr_static(owner, "__call__")

    def unhooked(*args: Any, **kwargs: Any) -> Any:
        with torch.jit.optimized_execution(False):  # A fused kernel would hide its ops.
            return call(*args, **kwargs)

    def followed(*args: Any, **kwargs: Any) -> Any:
        if Part in map(type, flattened(*args, *kwargs.values())):
            return Part.__torch_function__(unhooked, (Part,), args, kwargs)
        return call(*args, **kwargs)

    unhooked.__name__, owner.__call__ = name, followed
