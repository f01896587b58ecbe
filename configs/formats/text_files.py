"""Reads a file up to a size limit and turns it into text, for every reader."""

import codecs
import itertools
import os
from collections.abc import Callable, Iterator

from ..units import format_bytes

FilePath = str | os.PathLike[str]

BLOCK_BYTES = 1 << 20
MAX_PROSE_BYTES = 256 << 20  # For the texts that language models are run on.
# Given every code page, chardet would sometimes guess an exotic one for a file with a single accent in it.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")


def read_bytes(path: FilePath, max_bytes: int) -> bytes:
    return b"".join(_blocks(path, max_bytes))


def read_text(path: FilePath, max_bytes: int, check_start: Callable[[str], object] | None = None) -> str:
    """Line endings stay as they are, and a byte that is not valid in the file's encoding becomes U+FFFD.

    `check_start` gets the first block, and raises if the file is of the wrong kind, so that the rest is never read.
    """
    blocks = _blocks(path, max_bytes)
    data = bytearray(next(blocks, b""))
    if check_start:
        check_start(data.decode(_encoding(path, data), errors="replace"))
    for block in blocks:
        data += block
    return data.decode(_encoding(path, data), errors="replace")


def stream_text(path: FilePath, max_bytes: int) -> Iterator[str]:
    """The text block by block, in the encoding of the first."""
    blocks = _blocks(path, max_bytes)
    first = next(blocks, b"")
    return codecs.iterdecode(itertools.chain([first], blocks), _encoding(path, first), errors="replace")


def _blocks(path: FilePath, max_bytes: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        size, done = os.fstat(file.fileno()).st_size, 0  # A pipe has no size to ask for, so it has to be counted.
        while size <= max_bytes and (block := file.read(BLOCK_BYTES)) and (done := done + len(block)) <= max_bytes:
            yield block
    if max(size, done) > max_bytes:
        raise ValueError(f"{path}: larger than the limit of {format_bytes(max_bytes)}")


def _encoding(path: FilePath, data: bytes | bytearray) -> str:
    try:
        import chardet  # Not at the top, because the GPU report runs without it.
    except ImportError:
        raise OSError(f"cannot read {path} without the chardet package: run pip install chardet") from None

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    return found or "utf-8"  # chardet names none if control characters abound.
