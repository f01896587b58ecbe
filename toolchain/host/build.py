"""Compiles C into shared libraries, which are kept in Triton's disk cache."""

import ctypes
import errno
import fcntl
import functools
import gc
import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import CacheManager, get_cache_manager

from ..errors import ToolchainError, naming_the_cache

_HERE = Path(__file__).parent
# With this folder, they are all the code between a kernel and its library. The audit and the checker are not.
_FRONT_END = ("accesses", "descriptors", "errors", "frontend", "intrinsics", "ir", "specialization")
_HEADERS = ("prelude.h", "vectors.h", "vector_casts.h", "libdevice.h")
_FLAGS = [
    *("-march=native", "-shared", "-fPIC", "-pthread", "-pipe", "-D_GNU_SOURCE", "-w", "-fno-strict-aliasing"),
    "-U_FORTIFY_SOURCE",  # Its longjmp cannot go to another stack.
    # Every operation rounds on its own, as on the GPU. Nothing reads errno or the floating-point flags.
    *("-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"),
]
# -O3 takes twice as long to compile, for kernels that are hardly faster.
_OPTIMIZE = ["-O2", "-ftree-vectorize"]
# The parts of -O3 that pay. Clang does these at -O2, and rejects the flags.
_GCC_OPTIMIZE = ["-fvect-cost-model=dynamic", "-funswitch-loops", "-fpeel-loops"]
_GCC_OPTIMIZE += ["-fschedule-insns", "-fsched-pressure"]  # A codec keeps more vectors alive than AVX2 has registers.
_POLL_S = 0.02
_LOCK_WAIT_S = 10.0  # Most kernels compile in less. The holder may have been stopped.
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


def lane_count() -> int:
    """The 32-bit lanes of a vector."""
    return int(_macros()["LANES"])


def cpu_info(*fields: str) -> str:
    """The first of these fields that the kernel reports for this CPU."""
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        name, _, value = line.partition(":")
        if name.strip() in fields:
            return value.strip()
    return platform.machine()


def load_library(
    key: str, generate: Callable[[], tuple[str, dict[str, Any]]], optimize: bool = True
) -> tuple[ctypes.CDLL, dict[str, Any]]:
    """The library and notes that `generate` describes. It is called unless the cache has them, intact, under `key`."""
    key = hashlib.sha256(f"{_toolchain_key()} {optimize} {key}".encode()).hexdigest()
    with naming_the_cache():
        cache = get_cache_manager(key)
        if (entry := _intact_entry(cache, key)) is None:
            with _exclusive(getattr(cache, "cache_dir", None)), _no_garbage_collection():
                entry = _intact_entry(cache, key) or _build(cache, key, *generate(), optimize)
    library, notes = entry
    try:
        return ctypes.CDLL(library), notes
    except OSError as error:
        raise ToolchainError(
            f"Cannot load a compiled kernel ({error}): set TRITON_CACHE_DIR to a folder that allows execution."
        ) from error


def _intact_entry(cache: CacheManager, key: str) -> tuple[str, dict[str, Any]] | None:
    """A corrupt library would crash the process that loads it, or compute wrong results."""
    with suppress(OSError, ValueError, TypeError):  # A missing file's path is None.
        library = cache.get_file("host.so")
        checksum, notes = json.loads(Path(cache.get_file("host.json")).read_text())
        if checksum == _checksum(key, Path(library).read_bytes(), notes):
            return library, notes
    return None


def _checksum(key: str, binary: bytes, notes: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([key, notes]).encode() + binary).hexdigest()


def _build(
    cache: CacheManager, key: str, code: str, notes: dict[str, Any], optimize: bool
) -> tuple[str, dict[str, Any]]:
    source = cache.put("".join((_HERE / name).read_text() for name in _HEADERS) + code, "host.c", binary=False)
    # Scratch files go inside the entry, so a process that is killed leaves none anywhere else.
    with tempfile.TemporaryDirectory(dir=Path(source).parent) as scratch:
        flags = _FLAGS + _optimization_flags(optimize)
        _run_compiler([*flags, source, "-o", f"{scratch}/host.so", "-lm"], TMPDIR=scratch)
        binary = Path(scratch, "host.so").read_bytes()
    library = cache.put(binary, "host.so")
    cache.put(json.dumps([_checksum(key, binary, notes), notes]), "host.json", binary=False)
    return library, notes


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Lowering makes so many objects that Python would scan all of PyTorch's too, which takes a third as long again."""
    with ExitStack() as cleanup:
        if gc.isenabled():
            cleanup.callback(gc.enable)
            gc.disable()
        yield


@contextmanager
def _exclusive(folder: str | None) -> Iterator[None]:
    """Lets one process compile while the other ranks wait. This only saves work, so it may fail to lock."""
    with ExitStack() as cleanup:
        with suppress(OSError):
            descriptor, deadline = os.open(folder or "", os.O_RDONLY), time.monotonic() + _LOCK_WAIT_S
            cleanup.callback(os.close, descriptor)
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child would keep it locked.
                    break
                time.sleep(_POLL_S)
        yield


def _optimization_flags(optimize: bool) -> list[str]:
    is_clang = "__clang__" in _macros()  # It may be installed under any name.
    if not optimize:
        return ["-O1"] if is_clang else []  # At -O0, clang 14 crashes on some vectors of 16 lanes.
    # For Intel's processors, both compilers would keep their own loops to half the width of ours.
    width = ["-mprefer-vector-width=512"] if lane_count() == 16 else []
    return _OPTIMIZE + width + ([] if is_clang else _GCC_OPTIMIZE)


@functools.cache
def _macros() -> dict[str, str]:
    """What vectors.h makes of this compiler and this processor."""
    lines = _run_compiler([*_FLAGS, "-dM", "-E", str(_HERE / "vectors.h")]).splitlines()
    return {name: value for name, _, value in (line.removeprefix("#define ").partition(" ") for line in lines)}


def _run_compiler(arguments: Sequence[str], **variables: str) -> str:
    command, environment = [*find_compiler(), *arguments], {**os.environ, "LC_ALL": "C", **variables}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_COMPILE_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"The C compiler did not run to its end: {error}") from error
    if done.returncode:
        for code in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(code) in done.stderr:
                raise OSError(code, os.strerror(code))
        raise ToolchainError(f"The C compiler failed: {shlex.join(command)}\n{done.stderr[-4000:]}")
    return done.stdout


@functools.cache
def _toolchain_key() -> str:
    """Changes with whatever shapes a library, and with nothing else. Nodes with different CPUs may share a cache."""
    tools = triton.__version__, triton.knobs.compilation.disable_line_info, compiler_version(), find_compiler()[1:]
    digest = hashlib.sha256(f"{tools} {cpu_info('flags', 'Features')}".encode())
    own = sorted(path for path in _HERE.iterdir() if path.suffix in (".py", ".c", ".h"))
    for path in own + [_HERE.with_name(f"{name}.py") for name in _FRONT_END]:
        digest.update(path.read_bytes())
    return digest.hexdigest()
