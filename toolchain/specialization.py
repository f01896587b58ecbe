"""Turns a kernel and its arguments into what Triton's compiler needs, the same way for every destination."""

import functools
import gc
import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import CodeType, ModuleType
from typing import Any

import torch
import triton.language as tl
from triton.compiler import ASTSource
from triton.compiler.errors import CompilationError
from triton.runtime.jit import JITCallable, JITFunction, TensorWrapper, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

_ALIGNMENT = 16
# Triton parses a function to hash it and to compile it, and Python 3.11's parser fails when threads overlap in it.
_parser_lock = threading.RLock()


class _Source(ASTSource):
    generation = 0  # Counts the corrupt cache entries that were passed over.
    was_lowered = False  # It stays so when Triton finds the kernel in its cache.

    def hash(self) -> str:
        # Triton's hash leaves out file names, which our reports quote and the audit matches.
        functions = [self.fn, *(value for value in self.constants.values() if isinstance(value, JITFunction))]
        files = [function.fn.__code__.co_filename for function in functions]
        return hashlib.sha256(f"{super().hash()} {files} {self.generation}".encode()).hexdigest()

    def make_ir(self, *args: Any) -> Any:
        self.was_lowered = True
        with _parsing():
            try:
                return super().make_ir(*args)
            except CompilationError as error:
                # Triton prints the cause first, and then every caller, so the last lines would name only the outermost.
                innermost = error
                while isinstance(innermost.__cause__, CompilationError):
                    innermost = innermost.__cause__
                if innermost is not error:
                    error.add_note(f"The cause is {innermost}\n{innermost.__cause__ or ''}".rstrip())
                raise


@contextmanager
def _parsing() -> Iterator[None]:
    """The program's own threads may parse too, and only a garbage collection lets one interrupt another."""
    with _parser_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def source_digest(function: JITFunction) -> str:
    """Changes with the source of a jit function and of all that it calls, and is the same in every process."""
    with _parsing():
        if not _is_settled(function):
            for each in call_graph(function, skip=_is_settled):
                if each.__module__ == "__main__":
                    _forget_if_stale(each)
                _hash_after_callees(each)
        return function.cache_key


def call_graph(function: JITFunction, skip: Callable[[JITFunction], bool] = lambda _: False) -> list[JITFunction]:
    """The jit functions that it can reach, each after those that it calls, and itself last."""
    seen, order = set(), []

    def visit(caller: JITFunction) -> None:
        seen.add(id(caller))
        for callee in _named_by(caller):
            if isinstance(callee, JITCallable) and id(callee) not in seen and not skip(callee):
                visit(callee)
        order.append(caller)

    visit(function)
    return order


def _hash_after_callees(function: JITFunction) -> None:
    """Triton would mix in the globals of the callees that it has hashed before, ordered by name and then by address.

    Their own digests cover those, so they are hidden meanwhile.
    """
    callees = {id(each): (each, each.used_global_vals) for each in _named_by(function) if isinstance(each, JITCallable)}
    callees.pop(id(function), None)
    try:
        for callee, _ in callees.values():
            callee.used_global_vals = {}
        _ = function.cache_key
    finally:
        for callee, used in callees.values():
            callee.used_global_vals = used


def _is_settled(function: JITFunction) -> bool:
    return function.hash is not None and function.__module__ != "__main__"


def _named_by(function: JITFunction) -> list[Any]:
    """Directly, or as attributes of a module. Names in a comprehension count too."""
    code, scope = function.fn.__code__, function.get_capture_scope()
    codes = [code, *(each for each in code.co_consts if isinstance(each, CodeType))]
    names = [name for each in codes for name in (*each.co_names, *each.co_freevars)]
    named = [scope.get(name) for name in names]
    return named + [vars(each).get(name) for each in named if isinstance(each, ModuleType) for name in names]


def _forget_if_stale(function: JITFunction) -> None:
    """Triton keeps a function's digest for good, but a notebook may redefine what the function uses."""
    named = _named_by(function)
    used = [repr(each) for each in named if isinstance(each, tl.constexpr)]
    used += [each.hash for each in named if isinstance(each, JITCallable) and each is not function]
    if vars(function).setdefault("_used", used) != used:
        vars(function)["_used"], function.hash, function.used_global_vals = used, None, {}


class Int32(int):
    """An argument that is always 32 bits wide, and whose value never causes a recompile."""

    triton_type = "i32"


class Int64(int):
    """An argument that is always 64 bits wide, and whose value never causes a recompile."""

    triton_type = "i64"


@dataclass(frozen=True)
class Specialization:
    """One compilable variant of a kernel. Arguments are addressed by path, since tuples may nest."""

    kernel: JITFunction
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    aligned: tuple[tuple[int, ...], ...]
    num_warps: int
    debug: bool
    maxnreg: int | None
    digests: tuple[str, ...]  # Of the functions' sources.
    other_options: tuple[tuple[str, Any], ...] = ()  # Of Triton's compiler, such as `num_stages`.

    def source(self) -> ASTSource:
        signature = dict(zip(self.kernel.arg_names, self.types, strict=True))
        hints = {path: [["tt.divisibility", _ALIGNMENT]] for path in self.aligned}
        return _Source(self.kernel, signature, dict(self.constants), hints)

    def options(self) -> dict[str, Any]:
        # A fused multiply-add rounds once where the CPU and the references round twice.
        own = {"num_warps": self.num_warps, "debug": self.debug, "maxnreg": self.maxnreg, "enable_fp_fusion": False}
        return own | dict(self.other_options)


def stand_in(dtype: torch.dtype, aligned: bool = True) -> torch.Tensor:
    """Takes a tensor's place when only its dtype and alignment matter."""
    return torch.empty(2, dtype=dtype, device="cpu")[0 if aligned else 1 :]


def require_kernel(kernel: Any, role: str = "kernel") -> None:
    if not isinstance(kernel, JITFunction):
        raise TypeError(
            f"{role} must be a plain @triton.jit function, not {type(kernel).__name__} "
            "(only thinreduce.launch takes autotuned kernels, and TRITON_INTERPRET=1 is not supported)"
        )


def bind(kernel: JITFunction, args: Sequence[Any], kwargs: Mapping[str, Any], skip: int = 0) -> tuple[Any, ...]:
    """Orders the arguments, and wraps each so that it carries its parameter's annotation.

    The first `skip` parameters are left out, for callers that supply them on the device.
    """
    require_kernel(kernel)
    named = named_arguments(kernel, [*[None] * skip, *args], kwargs)
    return tuple(_annotated(named[param.name], param) for param in kernel.params[skip:])


def named_arguments(kernel: JITFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        bound = kernel.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{kernel.__name__}: {error}") from None
    bound.apply_defaults()
    return bound.arguments


def _annotated(value: Any, param: Any) -> Any:
    if param.is_constexpr:
        return tl.constexpr(value)
    kind = param.annotation_type
    if isinstance(value, int | float) and kind and not kind.startswith("*"):
        return _typed(kind)(value)
    return value


@functools.cache
def _typed(kind: str) -> type:
    """A number that keeps the type it was annotated with, such as "u32"."""
    if kind in ("fp16", "bf16") or kind.startswith("fp8"):
        raise TypeError(f"a scalar parameter cannot be annotated {kind}: pass an fp32, and cast it in the kernel")
    return type(kind, (float if kind.startswith("fp") else int,), {"triton_type": kind})


def specialize(
    kernel: JITFunction,
    args: Sequence[Any],
    num_warps: int = 4,
    maxnreg: int | None = None,
    debug: bool = False,
    **other_options: Any,
) -> Specialization:
    """Describes bound arguments. As in Triton, pointers and plain integers are specialized on alignment."""
    if num_warps not in (1, 2, 4, 8, 16, 32):
        raise ValueError(f"num_warps must be a power of two from 1 to 32, not {num_warps!r}")
    constants: list[tuple[tuple[int, ...], Any]] = []
    aligned: list[tuple[int, ...]] = []

    def describe(value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, tuple):
            return _like(value, [describe(item, (*path, index)) for index, item in enumerate(value)])
        if value is None or isinstance(value, tl.constexpr | JITFunction):
            constants.append((path, value.value if isinstance(value, tl.constexpr) else value))
            return "constexpr"
        if hasattr(value, "triton_type"):
            return value.triton_type
        if not isinstance(value, torch.Tensor | TensorWrapper | TensorDescriptor | int | float):
            raise TypeError(f"a kernel cannot take a {type(value).__name__} unless its parameter is a tl.constexpr")
        number = value.data_ptr() if isinstance(value, torch.Tensor | TensorWrapper) else value
        if type(number) is int and number % _ALIGNMENT == 0:
            aligned.append(path)
        return mangle_type(value)

    types = describe(tuple(args), ())
    # Triton keeps the digests, so hashing the result needs no parser.
    digests = tuple(map(source_digest, (kernel, *(value for _, value in constants if isinstance(value, JITFunction)))))
    debug = debug or bool(kernel.debug)
    options = tuple(sorted(other_options.items()))
    return Specialization(kernel, types, tuple(constants), tuple(aligned), num_warps, debug, maxnreg, digests, options)


def with_constant_ones(specialization: Specialization, args: Sequence[Any]) -> Specialization:
    """The variant in which, as in Triton, each plain integer that is 1 is a constant."""
    constants = list(specialization.constants)

    def retype(kind: Any, value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(kind, tuple):
            return _like(kind, [retype(kind[index], item, (*path, index)) for index, item in enumerate(value)])
        if type(value) is not int or value != 1 or specialization.kernel.params[path[0]].do_not_specialize:
            return kind
        constants.append((path, 1))
        return "constexpr"

    types = retype(specialization.types, args, ())
    return replace(specialization, types=types, constants=tuple(constants))


def _like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A named tuple stays one."""
    return original._make(items) if hasattr(original, "_make") else tuple(items)


def leaves(nested: Sequence[Any]) -> Iterator[Any]:
    """The items of nested tuples, in order. A descriptor or a reinterpreted tensor gives the tensor under it."""
    for item in nested:
        if isinstance(item, tuple):
            yield from leaves(item)
        elif isinstance(item, TensorDescriptor | TensorWrapper):
            yield from leaves([item.base])
        else:
            yield item
