"""Launches a Triton kernel wherever its tensors live."""

import copy
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from numbers import Integral
from typing import Any, Protocol

import torch
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction, KernelInterface

from .decorators import candidates
from .errors import DoesNotFitError
from .gpu import Gpu, GpuExecutable
from .host.executable import HostExecutable, host_variant
from .specialization import Specialization, bind, leaves, named_arguments, specialize, with_constant_ones

Grid = tuple[int, int, int]
LaunchGrid = int | Sequence[int] | Callable[[dict[str, Any]], int | Sequence[int]]

# The device decides the others.
_OPTIONS = CUDAOptions.__dataclass_fields__.keys() - {"arch", "backend_name", "warp_size"}
# The options of a `triton.Config`, and their least values.
_COUNTS = {"num_warps": 1, "num_stages": 0, "num_ctas": 1, "maxnreg": 1}
# For these, an autotuned kernel goes on to its next config. Triton also passes over a failure of ptxas, but that may
# strike one rank alone, as when its disk is full.
_MISFITS = (CompileTimeAssertionFailure, OutOfResources, DoesNotFitError)


class Executable(Protocol):
    def prepare(
        self,
        grid: Grid,
        arguments: Callable[..., Sequence[Any]],
        tensors: int = 0,
        threads: int = 1,
        while_waiting: Callable[[], None] | None = None,
    ) -> Callable[..., None]:
        """A function that launches the kernel on `tensors` tensors. Its calls must not overlap.

        `arguments` puts those among the kernel's other arguments, and must not look at them. `threads` and
        `while_waiting` concern only the CPU.
        """
        ...


# The race checker and the emulator set this, to get their own build of every kernel that is loaded in its context.
replacement_loader: ContextVar[Callable[[Specialization], Executable] | None] = ContextVar("loader", default=None)
# Under the emulator, calls on CPU tensors are planned for this GPU.
emulated_gpu: ContextVar[Gpu | None] = ContextVar("emulated_gpu", default=None)

_loaded: dict[tuple[Specialization, torch.device, str], Executable] = {}
# So that no launch compiles a variant again only to pass over it. They are copies, since a traceback would keep
# the launch's tensors alive.
_failures: dict[Any, Exception] = {}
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
    try:
        sizes = [*map(operator.index, grid if isinstance(grid, Iterable) else [grid])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or not all(0 <= size < 2**31 for size in sizes):
        raise ValueError(f"a grid is one to three program counts, not {grid!r}")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def device_of(args: Sequence[Any]) -> torch.device:
    devices = {arg.device for arg in leaves(args) if isinstance(arg, torch.Tensor)}
    if len(devices) != 1:
        raise ValueError(f"a kernel needs tensors on exactly one device, and got {sorted(map(str, devices))}")
    return devices.pop()


def launch(
    kernel: KernelInterface,
    grid: LaunchGrid,
    /,
    *args: Any,
    num_warps: int | None = None,
    maxnreg: int | None = None,
    **kwargs: Any,
) -> None:
    """Like `kernel[grid](*args, **kwargs)`, except that CPU tensors run natively on the CPU.

    An autotuned kernel is not timed. It takes its first config that compiles and fits, so that ranks agree.
    """
    if num_warps is not None:
        kwargs["num_warps"] = num_warps
    if maxnreg is not None:
        kwargs["maxnreg"] = maxnreg
    misfits = []
    for function, keywords in candidates(kernel, args, kwargs):
        keywords, options = _split_options(function.arg_names[len(args) :], keywords)
        sizes = full_grid(grid(named_arguments(function, args, keywords)) if callable(grid) else grid)
        try:
            bound = bind(function, args, keywords)
            executable = _load_for(function, bound, options)
        except _MISFITS as error:
            misfits.append(error)
            continue
        _run(executable, sizes, bound)
        return
    if len(misfits) > 1:
        misfits[0].add_note(f"That was the first of {len(misfits)} configs, and none of them can run.")
    raise misfits[0]


def bind_launch(
    kernel: JITFunction, examples: tuple[Any, ...], **options: Any
) -> Callable[[Grid, Sequence[Any]], None]:
    """Loads the kernel now, for launches that check nothing. Their arguments must specialize as the examples do.

    Specializing costs more than a small kernel, and `launch` does it every time.
    """
    executable = load(specialize(kernel, bind(kernel, examples, {}), **options), device_of(examples))
    return functools.partial(_run, executable)


def precompute_arguments(arguments: Callable[..., tuple[Any, ...]], tensors: int) -> Callable[..., tuple[Any, ...]]:
    """For a GPU's launcher, which calls `arguments` at every launch. Only the tuples that change are then built again.

    Any other GPU tensor is replaced with its address, because Triton would ask the driver where it is each time.
    """
    blanks = [object() for _ in range(tensors)]
    names = {id(blank): f"given{index}" for index, blank in enumerate(blanks)}
    example = arguments(*blanks)
    constants: dict[str, Any] = {"example": example}  # The tensors must outlive their addresses.
    return eval(f"lambda {', '.join(names.values())}: {_expression(example, names, constants)}", constants)


def _expression(value: Any, names: dict[int, str], constants: dict[str, Any]) -> str:
    """Python code that builds it from the objects in `names`, which go by id. The rest is added to `constants`."""
    if id(value) in names:
        return names[id(value)]
    if isinstance(value, tuple) and any(id(leaf) in names for leaf in leaves(value)):
        return f"({', '.join(_expression(item, names, constants) for item in value)},)"
    constants[name := f"constant{len(constants)}"] = _with_addresses(value)
    return name


def _with_addresses(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_with_addresses, value))
    return value.data_ptr() if isinstance(value, torch.Tensor) and value.is_cuda else value


def _run(executable: Executable, grid: Grid, args: Sequence[Any]) -> None:
    if programs := grid[0] * grid[1] * grid[2]:
        executable.prepare(grid, lambda: args, threads=min(programs, torch.get_num_threads()))()


def _split_options(parameters: Sequence[str], keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The kernel's own keywords, and the compiler's. As in Triton, a count such as `num_warps` can be both."""
    own, options = {}, {}
    for name, value in keywords.items():
        is_count = name in _COUNTS and isinstance(value, Integral) and int(value) >= _COUNTS[name]
        if name in parameters or name not in _OPTIONS:
            own[name] = value
            if is_count:
                options[name] = value
        elif value is not None:
            if name in _COUNTS and not is_count:
                raise ValueError(f"{name} must be an integer of at least {_COUNTS[name]}, not {value!r}")
            options[name] = tuple(value.items()) if isinstance(value, dict) else value
    return own, options


def _load_for(kernel: JITFunction, args: tuple[Any, ...], options: dict[str, Any]) -> Executable:
    general = specialize(kernel, args, **options)
    device = device_of(args)
    try:
        return _load_unless_known_to_fail(general, device)
    except CompilationError as error:
        # Triton makes a constant of every integer that is 1, and a descriptor's last stride has to be a constant.
        # Other kernels do without, which saves them a compile and keeps their arguments' types.
        failure, special = error, with_constant_ones(general, args)
        if special == general:
            raise
    executable = _load_unless_known_to_fail(special, device)
    _failures[_failure_key(general, device)] = copy.copy(failure)
    return executable


def _load_unless_known_to_fail(specialization: Specialization, device: torch.device) -> Executable:
    if _failures and (known := _failures.get(_failure_key(specialization, device))):
        raise copy.copy(known)
    try:
        return load(specialization, device)
    except _MISFITS as error:
        _failures[_failure_key(specialization, device)] = copy.copy(error)
        raise


def _failure_key(specialization: Specialization, device: torch.device) -> Any:
    return specialization, repr(specialization.constants), device, emulated_gpu.get()
