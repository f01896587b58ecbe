"""The file of a model's channel scales: for each layer, the exponents of its powers of two."""

from collections.abc import Mapping
from typing import Any

import torch

from ..checks import require_mapping
from ..units import format_bytes
from .config_files import MAX_BYTES, FilePath, errors_in, read_document, write_document

FORMAT_VERSION = 1
_COMMENT = "Channel scales, as exponents of two. `thinreduce.load_channel_scales` reads them."
_LINE_BREAKS = 1.1  # What YAML's line breaks and indents add, at most.


def write_scales(path: FilePath, scales: Mapping[str, torch.Tensor | None]) -> None:
    """One string per layer, because a model has more channels than a document may have values."""
    layers = {
        name: None if each is None else " ".join(map(str, (each.frexp().exponent - 1).tolist()))
        for name, each in scales.items()
    }
    if sum(len(name) + len(text or "") for name, text in layers.items()) * _LINE_BREAKS > MAX_BYTES:
        raise ValueError(f"{path}: these scales are over the limit of {format_bytes(MAX_BYTES)}")
    write_document(path, {"format_version": FORMAT_VERSION, "exponents": layers}, _COMMENT)


def read_scales(path: FilePath) -> dict[str, torch.Tensor | None]:
    document = read_document(path)
    with errors_in(path):
        version = document.get("format_version")
        if not isinstance(version, int) or "exponents" not in document:
            raise ValueError("not a file of channel scales: it needs an integer format_version, and exponents")
        if version > FORMAT_VERSION:
            raise ValueError(f"format version {version} needs a newer thinreduce")
        require_mapping("exponents", document["exponents"])
        return {str(name): _parsed(name, text) for name, text in document["exponents"].items()}


def _parsed(name: Any, text: Any) -> torch.Tensor | None:
    if text is None:
        return None
    try:
        return torch.tensor([int(each) for each in str(text).split()], dtype=torch.float64, device="cpu").exp2()
    except (ValueError, OverflowError):
        raise ValueError(f"the exponents of {name} must be integers with spaces between them") from None
