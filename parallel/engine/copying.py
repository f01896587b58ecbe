"""Lets `copy.deepcopy` and `pickle` take a parallelized model. PyTorch refuses a module that FSDP has sharded.

Such a module is copied without FSDP's class, state and hooks, but with this rank's shards. The copy is then sharded by
the same recipe, on the meta device, and given those shards. None of that involves another rank.
"""

import copy
import functools
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.hooks import RemovableHandle

from ..integrations.accumulation import is_in_backward
from .parallel_dims import Layout
from .sharded_unit import Unit, parameters_in, reshard

_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_STATE_HOOKS = ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_LEFT_OUT = (STATE_KEY, REGISTRY_KEY, "__reduce_ex__", "__deepcopy__")


def prepare_for_copies(model: nn.Module) -> None:
    for module in model.modules():
        if any(isinstance(each, DTensor) for each in module.parameters(recurse=False)):
            # Attributes are copied in order, and this one must come before the parameters.
            attributes = {"_thinreduce_copy_without_gradients": _CopyWithoutGradients(module), **vars(module)}
            vars(module).clear()
            vars(module).update(attributes)
    if isinstance(model, FSDPModule):
        model.register_forward_hook(_ReshardOnceCopied())


class _CopyWithoutGradients:
    """A plain parameter's copy has no gradient. A DTensor copies its own, and fails on FSDP's views of one buffer."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __deepcopy__(self, memo: dict[int, Any]) -> "_CopyWithoutGradients":
        for parameter in self._module.parameters(recurse=False):
            grad, parameter.grad = parameter.grad, None
            try:
                copy.deepcopy(parameter, memo)  # The module's copy will find it in `memo`.
            finally:
                parameter.grad = grad
        return _CopyWithoutGradients(copy.deepcopy(self._module, memo))


class _ReshardOnceCopied:
    """An average pairs its shards with the model's, but FSDP leaves the root gathered until a backward pass.

    A model that was never copied stays as under `fully_shard`, where a program may call the root's layers afterwards.
    """

    def __init__(self, is_copied: bool = False) -> None:
        self._is_copied = is_copied

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ReshardOnceCopied":
        self._is_copied = True
        return _ReshardOnceCopied(is_copied=True)

    def __call__(self, model: nn.Module, *_: Any) -> None:
        if self._is_copied and not torch.is_grad_enabled() and not is_in_backward():
            torch.compiler.disable(reshard)(model)


def shard_copyably(unit: Unit, layout: Layout) -> None:
    """Both protocols look their methods up on the instance, so these come before those of FSDP's class."""
    plain_class = type(unit.module)
    unit.shard(layout)
    for owner, _ in unit.slots:
        vars(owner)["__reduce_ex__"] = functools.partial(_reduce_owner, owner)
    vars(unit.module).update(
        __reduce_ex__=functools.partial(_reduce_unit, plain_class, unit, layout), __deepcopy__=None
    )


def _reduce_owner(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    return _blank, (type(module),), _without_fsdp(module)


def _reduce_unit(plain_class: type, unit: Unit, layout: Layout, protocol: int) -> tuple[Any, ...]:
    reshard(unit.module)
    # Unpickling the handle keeps new hooks from taking the numbers of the old ones.
    return _blank_unit, (plain_class,), (_without_fsdp(unit.module), unit, layout, RemovableHandle(OrderedDict()))


def _without_fsdp(module: nn.Module) -> dict[str, Any]:
    """None keeps the place of FSDP's hook among the others."""
    state = {key: value for key, value in module.__getstate__().items() if key not in _LEFT_OUT}
    for name in _CALL_HOOKS:
        state[name] = OrderedDict((key, None if _is_of_fsdp(hook) else hook) for key, hook in state[name].items())
    for name in _STATE_HOOKS:
        state[name] = OrderedDict((key, hook) for key, hook in state[name].items() if not _is_of_fsdp(hook))
    return state


def _is_of_fsdp(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def _blank(module_class: Any) -> Any:
    return module_class.__new__(module_class)


def _blank_unit(module_class: Any) -> Any:
    module = _blank(module_class)
    vars(module)["__setstate__"] = functools.partial(_restore_unit, module)
    return module


def _restore_unit(module: Any, saved: tuple[dict[str, Any], Unit, Layout, Any]) -> None:
    state, unit, layout, _ = saved
    if unit.module is not module:
        raise TypeError("a sharded module has no shallow copy, since FSDP owns its parameters: use copy.deepcopy")
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    shards = parameters_in(unit.slots)
    stand_ins = {shard: _before_sharding(shard) for shard in shards}
    _assign(unit, [stand_ins[shard] for shard in shards])
    # FSDP would leave the root gathered after a call, and an average would then be written into that temporary.
    shard_copyably(replace(unit, keywords={"reshard_after_forward": True} | unit.keywords), layout)
    _assign(unit, shards)  # FSDP takes them over at the first call, as after `load_state_dict(assign=True)`.
    for hooks in (getattr(module, name) for name in _CALL_HOOKS):
        (old,) = [key for key, hook in hooks.items() if hook is None]
        (new,) = [key for key, hook in hooks.items() if _is_of_fsdp(hook)]
        hooks[old] = hooks.pop(new)


def _before_sharding(shard: Any) -> nn.Parameter:
    """FSDP puts its dimension of the mesh before that of tensor or expert parallelism."""
    whole, mesh = torch.empty(shard.shape, dtype=shard.dtype, device="meta"), shard.device_mesh
    if mesh.ndim > 1:
        whole = distribute_tensor(whole, mesh[mesh.mesh_dim_names[-1]], shard.placements[-1:], src_data_rank=None)
    return nn.Parameter(whole, shard.requires_grad)


def _assign(unit: Unit, parameters: list[Any]) -> None:
    for (owner, key), parameter in zip(unit.slots, parameters, strict=True):
        owner._parameters[key] = parameter
