"""Channel scales for a whole model: those of every layer that `QuantizedRowwiseParallel` has split."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ...configs.formats.channel_scales_file import read_scales, write_scales
from ...configs.formats.config_files import FilePath, errors_in
from ...kernels.codecs.calibration import ChannelStatistics
from ...kernels.launch.channel_tables import checked_scales
from .dtensor_styles import scales_for

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")  # Of torch.compile and of activation checkpointing.


def calibrate(model: nn.Module, batches: Iterable[Any], *, skip_tokens: int = 1) -> dict[str, torch.Tensor]:
    """Runs the model on sample batches with exact sums, and gives each row-parallel layer its channel scales.

    Every rank calls it, as for a forward pass. It returns the scales by the layers' names. A layer that the batches
    never reach keeps what it had.

    Args:
        batches: Each is the model's argument, a tuple or list of arguments, or a mapping of keywords.
        skip_tokens: As in `channel_scales`.
    """
    if isinstance(batches, torch.Tensor | Mapping):
        batches = [batches]
    layers = _scalable_layers(model)
    statistics = {name: ChannelStatistics(skip_tokens) for name in layers}
    with ExitStack() as undo, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for name, layer in layers.items():
            undo.callback(setattr, layer, "_channel_statistics", None)
            layer._channel_statistics = statistics[name]
        for batch in batches:
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*batch if isinstance(batch, tuple | list) else [batch])
    found = {}
    for name, each in statistics.items():
        if each.has_samples:
            with errors_in(name or "the model"):
                found[name] = scales_for(layers[name], each.scales(), layers[name]._comm_config)
    if not found:
        raise ValueError(
            f"batches is empty, or no row-parallel layer gets more than skip_tokens={skip_tokens} in the second to "
            "last dimension. If that is the batch, as in [tokens, batch, channels], pass skip_tokens=0"
        )
    for name, scales in found.items():
        layers[name].channel_scales = scales
    return found


def save_channel_scales(model: nn.Module, path: FilePath) -> None:
    """Writes YAML, or JSON if the name ends in .json. One rank is enough, and the file suits any number of ranks."""
    scales = {name: layer.channel_scales for name, layer in _scalable_layers(model).items()}
    if all(each is None for each in scales.values()):
        raise ValueError("the model has no channel scales yet: call thinreduce.calibrate first")
    write_scales(path, {name: None if each is None else checked_scales(each) for name, each in scales.items()})


def load_channel_scales(model: nn.Module, path: FilePath) -> None:
    """Every rank calls it. If the file does not fit the model, nothing changes."""
    layers, stored = _scalable_layers(model), read_scales(path)
    with errors_in(path):
        if missing := [name for name in layers if name not in stored]:
            raise ValueError(f"the file lacks the model's row-parallel layer {missing[0]!r}")
        if extra := [name for name in stored if name not in layers]:
            raise ValueError(f"the model has no quantized row-parallel layer {extra[0]!r}")
        for name, layer in layers.items():
            if (scales := stored[name]) is not None:
                with errors_in(name):
                    stored[name] = scales_for(layer, scales, layer._comm_config)
    for name, layer in layers.items():
        layer.channel_scales = stored[name]


def _scalable_layers(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    layers = {
        ".".join(part for part in name.split(".") if part not in _WRAPPERS): module
        for name, module in model.named_modules()
        if "_channel_statistics" in vars(module)
    }
    if not layers:
        raise ValueError(
            "the model has no layer that QuantizedRowwiseParallel has split. With thinreduce.parallelize, that needs "
            "tensor parallelism and comm_plan.activations"
        )
    return layers
