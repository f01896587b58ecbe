"""A model's calibration: each row-parallel layer's channel scales and codecs, and whether to carry the error."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..checks import as_bool, require_known_keys, require_mapping
from ..comm import CommConfig, is_portable
from ..units import format_bytes
from .config_files import MAX_BYTES, FilePath, errors_in, read_document, write_document

FORMAT_VERSION = 2
CODEC_FIELDS = ("codec", "gather_codec", "group_size")  # What a layer chooses. The rest is its communicator's.
_COMMENT = """For `thinreduce.load_channel_scales`, or the launcher's --calibration.
Channel scales are given as exponents of two."""
_LINE_BREAKS = 1.1  # What YAML's line breaks and indents add, at most.
_KEYS_BYTES = 120  # Of a layer's keys and codecs, at most.


class LayerCalibration(NamedTuple):
    scales: torch.Tensor | None = None
    codecs: CommConfig | None = None  # Only its `CODEC_FIELDS` count.


@dataclass(frozen=True)
class Calibration:
    """
    Attributes:
        carry: None for a file of version 1, which has only scales.
        first_layer: The one with which a forward pass begins, if that is known.
    """

    layers: Mapping[str, LayerCalibration]
    carry: bool | None = False
    first_layer: str | None = None


def write_calibration(path: FilePath, calibration: Calibration) -> None:
    layers = {}
    for name, layer in calibration.layers.items():
        with errors_in(name):
            layers[name] = _as_data(layer)
    size = sum(len(name) + _KEYS_BYTES + len(each.get("exponents", "")) for name, each in layers.items())
    if size * _LINE_BREAKS > MAX_BYTES:
        raise ValueError(f"{path}: these scales are over the limit of {format_bytes(MAX_BYTES)}")
    start = {} if calibration.first_layer is None else {"first_layer": calibration.first_layer}
    document = {"format_version": FORMAT_VERSION, "carry": bool(calibration.carry), **start, "layers": layers}
    write_document(path, document, _COMMENT)


def read_calibration(path: FilePath) -> Calibration:
    document = read_document(path)
    with errors_in(path):
        version = document.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(f"format version {version} needs a newer thinreduce")
        key = "exponents" if isinstance(version, int) and version < FORMAT_VERSION else "layers"
        if not isinstance(version, int) or key not in document:
            raise ValueError(f"not a file of channel scales: it needs an integer format_version, and {key}")
        require_mapping(key, entries := document[key])
        if version < FORMAT_VERSION:
            return Calibration({str(name): _layer(name, {"exponents": text}) for name, text in entries.items()}, None)
        require_known_keys(document, ["format_version", "carry", "first_layer", "layers"])
        layers, first = {str(name): _layer(name, each) for name, each in entries.items()}, document.get("first_layer")
        if not layers:
            raise ValueError("layers is empty")
        if first is not None and (first := str(first)) not in layers:
            raise ValueError(f"first_layer is {first!r:.80}, which is not among the layers")
        return Calibration(layers, as_bool("carry", document.get("carry", False)), first)


def _as_data(layer: LayerCalibration) -> dict[str, Any]:
    if layer.codecs and not is_portable(layer.codecs):
        raise ValueError("a file can name only built-in codecs")
    data = {field: value for field in CODEC_FIELDS if (value := getattr(layer.codecs, field, None))}
    if layer.scales is not None:
        # One string, because a model has more channels than a document may have values.
        data["exponents"] = " ".join(map(str, (layer.scales.frexp().exponent - 1).tolist()))
    return data


def _layer(name: Any, entry: Any) -> LayerCalibration:
    with errors_in(str(name)):
        require_mapping("a layer", entry := {} if entry is None else entry)
        require_known_keys(entry, [*CODEC_FIELDS, "exponents"])
        chosen = {field: entry[field] for field in CODEC_FIELDS if entry.get(field) is not None}
        if chosen and "codec" not in chosen:
            raise ValueError(f"{next(iter(chosen))} needs a codec")
        codecs = CommConfig(**chosen) if chosen else None
    if (text := entry.get("exponents")) is None:
        return LayerCalibration(None, codecs)
    try:
        exponents = torch.tensor([int(each) for each in str(text).split()], dtype=torch.float64, device="cpu")
    except (ValueError, OverflowError):
        raise ValueError(f"the exponents of {name} must be integers with spaces between them") from None
    return LayerCalibration(exponents.exp2(), codecs)
