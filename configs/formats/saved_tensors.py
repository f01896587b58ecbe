"""Reads the tensors that a user saved, one per rank. No file can make it run code."""

import io
import os
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..comm import MOST_LOCAL_RANKS
from ..units import format_bytes

MAX_BYTES = 64 << 30  # Of all ranks together.
MAX_PICKLE_BYTES = 256 << 10  # All of a .pt file but its tensors' values. Each tensor takes about 100 bytes.
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_TOO_MUCH_PICKLE = f"what it holds besides tensor values is over the limit of {format_bytes(MAX_PICKLE_BYTES)}"


def load_inputs(source: Any) -> tuple[list[torch.Tensor], str]:
    """One flat tensor per rank, and a name for them.

    `source` is a file or tensor with the ranks stacked along dim 0, or a list with a file or tensor per rank.
    """
    items = list(source) if isinstance(source, list | tuple) else [source]
    names = [Path(item).name for item in items if isinstance(item, str | os.PathLike)]
    name = " ".join(names[:1] + ["..."] * (len(names) > 1)) or "tensors"
    _require_within_limit(sum(os.stat(item).st_size for item in items if isinstance(item, str | os.PathLike)), name)
    _load(items, name, "meta")  # Every check runs on the shapes alone first, so a wrong file's values are never read.
    return _load(items, name, "cpu"), name


def _load(items: list[Any], name: str, device: str) -> list[torch.Tensor]:
    loaded = [_read(Path(item), device) if isinstance(item, str | os.PathLike) else item for item in items]
    per_rank = _unstack(loaded[0], name, device) if len(loaded) == 1 else loaded
    _require_within_limit(sum(map(_dense_bytes, per_rank)), name)
    tensors = [_as_tensor(value, f"rank {rank} of {name}", device) for rank, value in enumerate(per_rank)]
    if not tensors or not tensors[0].numel():
        raise ValueError(f"{name} holds no values")
    for rank, tensor in enumerate(tensors):
        if (tensor.shape, tensor.dtype) != (tensors[0].shape, tensors[0].dtype):
            raise ValueError(
                f"{name}: rank {rank} is {tensor.dtype} {tuple(tensor.shape)}, "
                f"but rank 0 is {tensors[0].dtype} {tuple(tensors[0].shape)}"
            )
    return [tensor.reshape(-1) for tensor in tensors]


def _require_within_limit(size_bytes: int, name: str) -> None:
    if size_bytes > MAX_BYTES:
        raise ValueError(f"{name}: {format_bytes(size_bytes)} of input is over the limit of {format_bytes(MAX_BYTES)}")


def _dense_bytes(value: Any) -> int:
    """An expanded view is far larger than its file."""
    return value.numel() * value.itemsize if isinstance(value, torch.Tensor) else 0


def _read(path: Path, device: str) -> Any:
    with path.open("rb") as file:
        start = file.read(MAX_PICKLE_BYTES)
    try:
        if start.startswith(b"\x93NUMPY"):
            return np.load(path, mmap_mode="r", allow_pickle=False)
        if start.startswith(b"PK\x03\x04"):
            _check_archive(path, start)
        elif start and _LEGACY_MAGIC not in start[:32]:
            raise ValueError("it is text, or has some other format. Write it with torch.save or numpy.save")
        if device == "cpu":
            return torch.load(path, map_location=device, weights_only=True)
        with torch.serialization.skip_data():
            source = path if start.startswith(b"PK") else io.BytesIO(start)  # The older format's pickle comes first.
            return torch.load(source, map_location=device, weights_only=True)
    except zipfile.BadZipFile:
        reason = "it is damaged or cut short"
    except (EOFError, IndexError, struct.error):  # The pickle ends early.
        reason = "it is empty or cut short" if len(start) < MAX_PICKLE_BYTES else _TOO_MUCH_PICKLE
    except pickle.UnpicklingError:
        reason = "it holds something other than tensors, and unpickling that could run code"
    except Exception as error:  # Both loaders raise all kinds of errors for a damaged file.
        reason = str(error).partition("\n")[0] or "it is damaged"
    raise ValueError(f"cannot read {path} as a .pt or .npy file of tensors: {reason}")


def _check_archive(path: Path, start: bytes) -> None:
    # Listing a data set's archive is slow, and torch.save writes its pickle first.
    if b"/data.pkl" not in start[:1024]:
        raise ValueError("it is an .npz archive or another zip file, so save one array with numpy.save or torch.save")
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    _require_within_limit(sum(member.file_size for member in members), "unpacked")
    if any(member.file_size > MAX_PICKLE_BYTES for member in members if member.filename.endswith("/data.pkl")):
        raise ValueError(_TOO_MUCH_PICKLE)


def _unstack(value: Any, name: str, device: str) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    _require_within_limit(_dense_bytes(value), name)
    stacked = _as_tensor(value, name, device)
    if stacked.dim() < 2 or len(stacked) > MOST_LOCAL_RANKS:
        raise ValueError(
            f"{name} has shape {tuple(stacked.shape)}: a single input needs its ranks, at most {MOST_LOCAL_RANKS}, "
            "stacked along dim 0; otherwise give one input per rank"
        )
    return list(stacked)


def _as_tensor(value: Any, name: str, device: str) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        if value.dtype.kind != "f":
            raise ValueError(f"{name} has dtype {value.dtype}, not a floating-point one")
        if device == "meta":
            return torch.empty(value.shape, dtype=torch.half if value.itemsize == 2 else torch.float, device=device)
        value = torch.from_numpy(np.array(value, np.float16 if value.itemsize == 2 else np.float32))
    if isinstance(value, dict):
        raise ValueError(f"{name} is a dict with the keys {list(value)[:5]}: save the tensor itself")
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        raise ValueError(f"{name} is a {type(value).__name__}, not a dense tensor")
    if not value.is_floating_point():
        raise ValueError(f"{name} has dtype {value.dtype}, not a floating-point one")
    return value.detach().to(device, value.dtype if value.itemsize == 2 else torch.float32)
