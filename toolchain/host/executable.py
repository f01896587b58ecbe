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


def argument_packer(specialization: Specialization, header_words: int = 0) -> Callable[..., bytes]:
    """A function `pack(args, *header)` that lays out a kernel's run-time arguments as 64-bit words."""
    formats: list[str] = []
    words: list[str] = []

    def pattern(types: Any, name: str) -> str:
        """The target of an assignment that takes an argument apart."""
        if isinstance(types, tuple):
            return "[" + ", ".join(pattern(item, f"{name}_{index}") for index, item in enumerate(types)) + "]"
        if is_descriptor_type(types):
            for index, kind in enumerate(parameter_types(types)):
                pattern(kind, f"parameter_values({name})[{index}]")
        elif types != "constexpr":
            formats.append(_WORD_FORMATS.get(types, "q"))
            words.append(f"{name}.data_ptr()" if types.startswith("*") else name)
        return name

    # Generated, as Triton's own binder is, because walking the tuples would cost more than a small launch.
    target, header = pattern(specialization.types, "arg"), [f"header_{index}" for index in range(header_words)]
    layout = struct.Struct("=" + "q" * header_words + "".join(formats))
    scope: dict[str, Any] = {"layout": layout.pack, "parameter_values": parameter_values}
    exec(f"def pack(args, {', '.join(header)}): {target} = args; return layout({', '.join(header + words)})", scope)
    return scope["pack"]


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
        self._pack = argument_packer(specialization, header_words=6)
        self._runtime = load_runtime()

    def __call__(
        self,
        grid: tuple[int, int, int],
        args: Sequence[Any],
        threads: int = 1,
        while_waiting: Callable[[], None] | None = None,
    ) -> None:
        """Runs to the end. An exception from `while_waiting`, or Ctrl-C, drops the programs where they spin."""
        words = self._pack(args, self._address, self._frame_bytes, threads, *grid)
        launch = ctypes.c_void_p()
        try:
            outcome = self._runtime.tr_start(ctypes.byref(launch), words)
            while outcome == _PENDING:
                if while_waiting:
                    while_waiting()
                outcome = self._runtime.tr_resume(ctypes.byref(launch))
        finally:
            if launch:
                self._runtime.tr_cancel(ctypes.byref(launch))
        if outcome == _OUT_OF_MEMORY:
            raise MemoryError(f"no memory for a program's stack of {self._frame_bytes} bytes")
        if outcome:
            raise AssertionError(f"device assertion failed: {self._assertions[outcome - 1]}")
