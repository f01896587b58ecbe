"""Compiles C into shared libraries, which are kept in Triton's disk cache."""

import ctypes
import fcntl
import functools
import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager

from ..errors import ToolchainError

_HERE = Path(__file__).parent
_FLAGS = [
    # -O3 takes twice as long to compile, for kernels that are hardly faster.
    *(
        "-O2",
        "-ftree-vectorize",
        "-fvect-cost-model=dynamic",
        "-funswitch-loops",
        "-fpeel-loops",
        "-march=native",
        "-shared",
        "-fPIC",
        "-pthread",
        "-D_GNU_SOURCE",
        "-w",
        "-fno-strict-aliasing",
    ),
    # Every operation rounds on its own, as on the GPU. Nothing reads errno or the floating-point flags.
    *("-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"),
]
_HEADERS = ("prelude.h", "vectors.h")
_COMPILE_TIMEOUT_S = 600


def find_compiler() -> list[str]:
    """The command that compiles C. Like Triton, it honours $CC."""
    if chosen := shlex.split(os.environ.get("CC", "")):
        if shutil.which(chosen[0]) is None:
            raise ToolchainError(f"CC names {chosen[0]!r}, which is not a program: unset CC, or point it at gcc.")
        return chosen
    for name in ("gcc", "clang", "cc"):
        if path := shutil.which(name):
            return [path]
    raise ToolchainError("No C compiler was found: install gcc (`apt install build-essential`), or set CC to one.")


def compiler_version() -> str:
    return _run_compiler(["--version"]).splitlines()[0]


def cpu_info(*fields: str) -> str:
    """The first of these fields that the kernel reports for this CPU."""
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        name, _, value = line.partition(":")
        if name.strip() in fields:
            return value.strip()
    return platform.machine()


def load_library(key: str, generate: Callable[[], tuple[str, dict[str, Any]]]) -> tuple[ctypes.CDLL, dict[str, Any]]:
    """The library and notes that `generate` describes. It is called only when the cache has nothing under `key`."""
    cache = get_cache_manager(hashlib.sha256(f"{_toolchain_key()} {key}".encode()).hexdigest())
    with _exclusive(getattr(cache, "cache_dir", None)):
        library, notes = cache.get_file("host.so"), cache.get_file("host.json")
        if library is None or notes is None:
            code, details = generate()
            source = cache.put("".join((_HERE / name).read_text() for name in _HEADERS) + code, "host.c", binary=False)
            with tempfile.TemporaryDirectory() as folder:
                _run_compiler([*_FLAGS, source, "-o", f"{folder}/host.so", "-lm"])
                library = cache.put(Path(folder, "host.so").read_bytes(), "host.so")
            notes = cache.put(json.dumps(details), "host.json", binary=False)
    try:
        return ctypes.CDLL(library), json.loads(Path(notes).read_text())
    except (OSError, ValueError) as error:
        raise ToolchainError(
            f"Cannot load a compiled kernel ({error}): delete {Path(library).parent}, "
            "or set TRITON_CACHE_DIR to a folder that allows execution."
        ) from error


@contextmanager
def _exclusive(folder: str | None) -> Iterator[None]:
    """Lets one process compile while its fellow ranks wait. This only saves work, so it may fail to lock."""
    with ExitStack() as cleanup:
        with suppress(OSError):
            descriptor = os.open(folder or "", os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _run_compiler(arguments: list[str]) -> str:
    command = [*find_compiler(), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_TIMEOUT_S)
    if done.returncode:
        raise ToolchainError(f"The C compiler failed: {shlex.join(command)}\n{done.stderr[-4000:]}")
    return done.stdout


@functools.cache
def _toolchain_key() -> str:
    """Changes with whatever shapes the machine code, since machines with different CPUs may share a cache."""
    digest = hashlib.sha256(f"{triton.__version__} {compiler_version()} {cpu_info('flags', 'Features')}".encode())
    for path in sorted(_HERE.parent.rglob("*")):
        if path.suffix in (".py", ".c", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
