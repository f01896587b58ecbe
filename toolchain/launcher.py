"""Launches a Triton kernel wherever its tensors live."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from triton.runtime.jit import JITFunction

from .gpu import GpuExecutable
from .host.executable import HostExecutable, host_variant
from .specialization import Specialization, bind, leaves, require_kernel, specialize

Grid = tuple[int, int, int]


class Executable(Protocol):
    def __call__(
        self, grid: Grid, args: Sequence[Any], threads: int = 1, while_waiting: Callable[[], None] | None = None
    ) -> None: ...


# The race checker sets this, to get its own build of every kernel that is loaded in its context.
replacement_loader: ContextVar[Callable[[Specialization], Executable] | None] = ContextVar("loader", default=None)

_loaded: dict[tuple[Specialization, torch.device, str], Executable] = {}
_recent: dict[Any, tuple[JITFunction, Executable]] = {}
# Ranks that are threads all want the same kernel at once, and one compile serves them all.
compile_lock = threading.Lock()


def load(
    specialization: Specialization,
    device: torch.device,
    while_compiling: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Executable:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"kernels run on cpu and cuda tensors, not on {device.type}")
    if device.type == "cpu":
        if replacement := replacement_loader.get():
            return replacement(specialization)
        specialization = host_variant(specialization)
    # 1, 1.0 and True are equal as keys, but not as constants.
    key = (specialization, device, repr(specialization.constants))
    if key not in _loaded:
        with while_compiling(), compile_lock:
            if key not in _loaded:
                on_cpu = device.type == "cpu"
                _loaded[key] = HostExecutable(specialization) if on_cpu else GpuExecutable(specialization, device)
    return _loaded[key]


def full_grid(grid: int | Sequence[int]) -> Grid:
    sizes = [grid] if isinstance(grid, int) else list(grid)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int) and 0 <= size < 2**31 for size in sizes):
        raise ValueError(f"a grid is one to three program counts, not {grid!r}")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def device_of(args: Sequence[Any]) -> torch.device:
    devices = {arg.device for arg in leaves(args) if isinstance(arg, torch.Tensor)}
    if len(devices) != 1:
        raise ValueError(f"a kernel needs tensors on exactly one device, and got {sorted(map(str, devices))}")
    return devices.pop()


def launch(
    kernel: JITFunction,
    grid: int | Sequence[int],
    /,
    *args: Any,
    num_warps: int = 4,
    maxnreg: int | None = None,
    **kwargs: Any,
) -> None:
    """Like `kernel[grid](*args, **kwargs)`, except that CPU tensors run natively on the CPU."""
    require_kernel(kernel)
    sizes, loader = full_grid(grid), replacement_loader.get()
    # Binding and specializing cost more than a small kernel, so a launch like an earlier one skips them.
    may_change = kernel.__module__ == "__main__"  # A notebook may have redefined what it calls.
    key = (
        None
        if kwargs or loader or may_change
        else (id(kernel), num_warps, maxnreg, *map(_likeness, args, kernel.params))
    )
    if len(args) != len(kernel.params) or (executable := _recent.get(key, (None, None))[1]) is None:
        args = bind(kernel, args, kwargs)
        executable = load(specialize(kernel, args, num_warps, maxnreg), device_of(args))
        if key and None not in key[3:] and len(key) == 3 + len(args):
            _recent[key] = kernel, executable  # Holding the kernel keeps its id from being reused.
    if programs := sizes[0] * sizes[1] * sizes[2]:
        executable(sizes, args, min(programs, torch.get_num_threads()))


def _likeness(arg: Any, param: Any) -> Any:
    """Equal for arguments that specialize alike, or None if that is not quick to tell."""
    if param.is_constexpr:
        return (type(arg), arg) if isinstance(arg, int | str) else getattr(arg, "__dict__", {}).get("cache_key")
    if isinstance(arg, torch.Tensor):
        return arg.dtype, arg.device, arg.data_ptr() % 16 == 0
    return (arg % 16 == 0, arg.bit_length() < 32) if type(arg) is int and 0 <= arg < 2**63 else None
