"""The places in PyTorch and transformers where a call's meaning is known."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from ...exactness import exact
from .patching import when_imported

# For each library's module, our own module and its function. Ours are imported late too, since some need DTensor.
_PLACES = {
    "torch.nn.parallel.distributed": ("ddp", "recognise_ddp"),
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": ("fsdp", "recognise_fsdp"),
    "torch.distributed.tensor.parallel.style": ("row_parallel", "recognise_pytorch_style"),
    "transformers.distributed.tensor_parallel": ("row_parallel", "recognise_transformers_styles"),
}


def recognise() -> None:
    for place, (module, function) in _PLACES.items():
        when_imported(place, functools.partial(_call, module, function))


def _call(module: str, function: str, place: Any) -> None:
    getattr(importlib.import_module(f".{module}", __package__), function)(place)


@functools.cache
def keep_checkpoints_exact() -> None:
    """For a group that quantizes every all-gather. These two are how PyTorch collects whole parameters."""
    when_imported("torch.distributed._state_dict_utils", lambda module: _make_exact(module, "_iterate_state_dict"))
    when_imported("torch.distributed.tensor._api", lambda module: _make_exact(module.DTensor, "full_tensor"))


def _make_exact(owner: Any, name: str) -> None:
    function: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(function)
    def run_exactly(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The block would be a graph break, and no checkpoint is compiled.
            return function(*args, **kwargs)
        with exact():
            return function(*args, **kwargs)

    setattr(owner, name, run_exactly)
