"""Errors of the toolchain, and how they point at a user's source."""

import errno
import linecache
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import triton

from .ir import Op, SourceLine
from .ptx import Instruction

_LIBRARY = (str(Path(triton.__file__).parent), str(Path(__file__).with_name("intrinsics.py")))


class ToolchainError(RuntimeError):
    """This node cannot build or run a kernel."""


class DoesNotFitError(ToolchainError):
    """A kernel, as it is configured, asks for more than the emulated GPU has."""


class UnsupportedOpError(NotImplementedError):
    """A kernel uses something that the CPU backend or the emulator lacks."""

    def __init__(self, op: Op | Instruction, detail: str = "") -> None:
        tool, name = ("CPU backend", op.name) if isinstance(op, Op) else ("emulator", op.opcode)
        what = f"{name} {detail}".strip()
        super().__init__(f"the {tool} does not support {what}\n{format_stack(op.stack)}")


@contextmanager
def naming_the_cache() -> Iterator[None]:
    """A failed write says neither that it was for the kernel cache, nor how to move that."""
    try:
        yield
    except OSError as error:
        folder, is_full = str(triton.knobs.cache.dir), error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        path = str(error.filename)  # In the cache, or a parent that could not be created.
        if not (path.startswith(folder) or folder.startswith(path) or (is_full and error.filename is None)):
            raise
        advice = "free some space" if is_full else "make it a writable folder"
        raise ToolchainError(
            f"Cannot write to the kernel cache {folder} ({error}): {advice}, or set TRITON_CACHE_DIR to another folder."
        ) from error


def format_stack(stack: Sequence[SourceLine], indent: str = "  ") -> str:
    """Source lines, innermost first, without the frames inside Triton's library."""
    lines = [f"{frame}: {linecache.getline(frame.file, frame.line).strip()}" for frame in user_frames(stack)]
    return "\n".join(indent + line for line in lines)


def user_frames(stack: Sequence[SourceLine]) -> Sequence[SourceLine]:
    return [frame for frame in stack if not frame.file.startswith(_LIBRARY)] or stack
