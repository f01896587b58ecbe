"""Hugging Face's `save_pretrained`, for a model whose parameters are DTensors."""

import functools
import inspect
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..errors import CommTimeoutError
from ..transport.rendezvous import ProcessRendezvous, all_or_none
from .sharded_unit import reshard

_WRITING_TIMEOUT_S = 3600.0


def gather_when_saved(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        if _takes_state_dict(module) and any(isinstance(each, DTensor) for each in module.parameters()):
            vars(module)["save_pretrained"] = functools.partial(_save_pretrained, module, device)


def _takes_state_dict(module: Any) -> bool:
    save = getattr(type(module), "save_pretrained", None)
    return save is not None and "state_dict" in inspect.signature(save).parameters


def _save_pretrained(model: Any, device: torch.device, /, *args: Any, **kwargs: Any) -> None:
    """Collective, unless it is given a `state_dict` that is already whole. The files exist when it returns."""
    save = type(model).save_pretrained
    call = inspect.signature(save).bind(model, *args, **kwargs)
    if (parts := call.arguments.get("state_dict")) is None:
        reshard(model)
        parts = model.state_dict(keep_vars=True)
    elif not any(isinstance(each, DTensor) for each in parts.values()):
        return save(*call.args, **call.kwargs)

    world = ProcessRendezvous(None)
    try:
        world.gather(None, world.default_timeout_s)
    except CommTimeoutError as error:
        error.add_note("Every rank must call save_pretrained, since each holds only a part of the weights.")
        raise
    call.arguments["state_dict"] = _gathered(parts, device, keeps=world.rank == 0)

    def write() -> None:
        if world.rank == 0:
            save(*call.args, **call.kwargs)

    all_or_none(world, write, _WRITING_TIMEOUT_S, "could not save the model")


@torch.no_grad()
def _gathered(parts: dict[str, Any], device: torch.device, keeps: bool) -> dict[str, Any]:
    """On the CPU, with one whole tensor at a time on the device. Tied weights stay one tensor."""
    wholes: dict[int, Any] = {}
    for part in parts.values():
        if id(part) not in wholes:
            whole = cast(DTensor, part.to(device)).full_tensor() if isinstance(part, DTensor) else part
            wholes[id(part)] = (whole.detach().cpu() if torch.is_tensor(whole) else whole) if keeps else None
    return {name: wholes[id(part)] for name, part in parts.items()}
