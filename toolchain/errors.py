"""Errors of the toolchain, and how they point at a user's source."""

import linecache
from collections.abc import Sequence
from pathlib import Path

import triton

from .ir import Op, SourceLine

_LIBRARY = (str(Path(triton.__file__).parent), str(Path(__file__).with_name("intrinsics.py")))


class ToolchainError(RuntimeError):
    """This machine cannot build or run a kernel."""


class UnsupportedOpError(NotImplementedError):
    """A kernel uses something that the CPU backend lacks."""

    def __init__(self, op: Op, detail: str = "") -> None:
        what = f"{op.name} {detail}".strip()
        super().__init__(f"the CPU backend does not support {what}\n{format_stack(op.stack)}")


def format_stack(stack: Sequence[SourceLine], indent: str = "  ") -> str:
    """Source lines, innermost first, without the frames inside Triton's library."""
    lines = [f"{frame}: {linecache.getline(frame.file, frame.line).strip()}" for frame in user_frames(stack)]
    return "\n".join(indent + line for line in lines)


def user_frames(stack: Sequence[SourceLine]) -> Sequence[SourceLine]:
    return [frame for frame in stack if not frame.file.startswith(_LIBRARY)] or stack
