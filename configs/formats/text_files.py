"""Reads a file up to a size limit and turns it into text, for every reader."""

import os

from ..units import format_bytes

FilePath = str | os.PathLike[str]

MAX_PROSE_BYTES = 256 << 20  # For the texts that language models are run on.
# Given every code page, chardet would sometimes guess an exotic one for a file with a single accent in it.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")


def read_bytes(path: FilePath, max_bytes: int) -> bytes:
    with open(path, "rb") as file:
        # A pipe has no size to ask for, so it has to be read first.
        if os.fstat(file.fileno()).st_size > max_bytes or len(data := file.read(max_bytes + 1)) > max_bytes:
            raise ValueError(f"{path}: larger than the limit of {format_bytes(max_bytes)}")
    return data


def read_text(path: FilePath, max_bytes: int) -> str:
    """Line endings stay as they are, and a byte that is not valid in the file's encoding becomes U+FFFD."""
    try:
        import chardet  # Not at the top, because the GPU report runs without it.
    except ImportError:
        raise OSError(f"cannot read {path} without the chardet package: run pip install chardet") from None

    data = read_bytes(path, max_bytes)
    encoding = chardet.detect(data, max_bytes=max_bytes, include_encodings=_ENCODINGS)["encoding"]
    return data.decode(encoding or "utf-8", errors="replace")  # chardet names none if control characters abound.
