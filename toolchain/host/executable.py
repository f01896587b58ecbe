"""A kernel compiled for this CPU, and its launcher."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..descriptors import is_descriptor_type, parameter_types, parameter_values
from ..frontend import lower
from ..specialization import Specialization
from .build import load_library
from .emitter import Emitter

_PENDING, _OUT_OF_MEMORY = -1, -2
_WORD_FORMATS = {"fp32": "f4x", "fp64": "d", "u64": "Q"}
_FRONT_END_OPTIONS = ("sanitize_overflow", "supported_fp8_dtypes")


@functools.cache
def load_runtime() -> ctypes.CDLL:
    library, _ = load_library("runtime", lambda: (Path(__file__).with_name("runtime.c").read_text(), {}))
    return library


def argument_words(specialization: Specialization) -> tuple[Callable[[Sequence[Any]], list[Any]], str]:
    """A function that lists a kernel's run-time arguments, and the `struct` format that gives each 64 bits."""
    formats: list[str] = []

    def expressions(types: Any, path: str) -> list[str]:
        if isinstance(types, tuple):
            return [code for index, item in enumerate(types) for code in expressions(item, f"{path}[{index}]")]
        if types == "constexpr":
            return []
        if is_descriptor_type(types):
            return expressions(tuple(parameter_types(types)), f"parameter_values({path})")
        formats.append(_WORD_FORMATS.get(types, "q"))
        return [f"{path}.data_ptr()" if types.startswith("*") else path]

    # Generated, as Triton's own binder is, because walking the tuples would cost more than a small launch.
    words = ", ".join(expressions(specialization.types, "args"))
    return eval(f"lambda args: [{words}]", {"parameter_values": parameter_values}), "".join(formats)


def host_variant(specialization: Specialization) -> Specialization:
    """Drops what only a GPU compiler uses, so that such variants share one library."""
    options = dict(specialization.other_options)
    if "ir_override" in options:
        raise ValueError("ir_override replaces a kernel's code for a GPU, so the CPU backend cannot follow it")
    kept = tuple((name, options[name]) for name in _FRONT_END_OPTIONS if name in options)
    return replace(specialization, aligned=(), num_warps=1, maxnreg=None, other_options=kept)


def cache_key(specialization: Specialization) -> str:
    return f"{specialization.source().hash()} {specialization.options()}"


class HostExecutable:
    def __init__(self, specialization: Specialization) -> None:
        def generate() -> tuple[str, dict[str, Any]]:
            emitter = Emitter(lower(specialization))
            return emitter.emit(), {"frame_bytes": emitter.out.frame_bytes, "assertions": emitter.assertions}

        self._library, notes = load_library(cache_key(specialization), generate)
        self._address = ctypes.cast(self._library.kernel, ctypes.c_void_p).value
        self._frame_bytes, self._assertions = notes["frame_bytes"], notes["assertions"]
        self._list_words, formats = argument_words(specialization)
        self._pack = struct.Struct(f"=6q{formats}").pack
        self._runtime = load_runtime()

    def prepare(
        self,
        grid: tuple[int, int, int],
        arguments: Callable[..., Sequence[Any]],
        tensors: int = 0,
        threads: int = 1,
        while_waiting: Callable[[], None] | None = None,
    ) -> Callable[..., None]:
        """A launch runs to the end. Ctrl-C, or an exception from `while_waiting`, drops its spinning programs."""
        args = arguments(*map(_Later, range(tensors)))
        values = [self._address, self._frame_bytes, threads, *grid, *self._list_words(args)]
        blanks = [(at, int(each)) for at, each in enumerate(values) if type(each) is _Later] if tensors else []
        words = (ctypes.c_uint64 * len(values)).from_buffer_copy(self._pack(*values))
        vars(words)["args"] = args  # The tensors must outlive their addresses.
        runtime, start = self._runtime, self._runtime.tr_start
        handle, address = ctypes.byref(running := ctypes.c_void_p()), ctypes.byref(words)

        def launch(*given: Any) -> None:
            for at, index in blanks:
                words[at] = given[index].data_ptr()
            try:
                if not (outcome := start(handle, address)):
                    return
                while outcome == _PENDING:
                    if while_waiting:
                        while_waiting()
                    outcome = runtime.tr_resume(handle)
            except BaseException:
                if running:
                    runtime.tr_cancel(handle)
                raise
            if outcome == _OUT_OF_MEMORY:
                raise MemoryError(f"no memory for a program's stack of {self._frame_bytes} bytes")
            if outcome:
                raise AssertionError(f"device assertion failed: {self._assertions[outcome - 1]}")

        return launch


class _Later(int):
    """Stands for the tensor that a launch will get at this position."""

    def data_ptr(self) -> "_Later":
        return self
