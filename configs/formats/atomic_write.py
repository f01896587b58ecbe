"""Writes that cannot corrupt what a file already holds, even when the disk is full or the process is interrupted."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path


def replace_file(path: Path, data: bytes) -> None:
    """Leaves either the old file or the whole new one. It writes through links, and keeps the file's permissions."""
    with _naming(path):
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            path.write_bytes(data)
            return
        target = path.resolve()
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("xb") as file:
                if target.exists():
                    target.open("r+b").close()  # Fails if it is read-only, which the rename would not.
                    shutil.copymode(target, partial)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # Some file systems report a full disk only here.
            partial.replace(target)
        finally:
            with suppress(OSError):
                partial.unlink()


def append_whole(file: FileIO, data: bytes) -> None:
    """Appends all of `data` to an unbuffered file, or none of it."""
    size = os.fstat(file.fileno()).st_size
    try:
        with _naming(file.name):
            while data:
                data = data[file.write(data) :]
    except BaseException:
        with suppress(OSError):  # A pipe cannot take anything back.
            file.seek(file.truncate(size))
        raise


@contextmanager
def _naming(path: object) -> Iterator[None]:
    """A failed write names no file, or the temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
