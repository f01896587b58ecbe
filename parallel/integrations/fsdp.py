"""Quantized collectives for a model that `fully_shard` has sharded."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ...configs.comm import CommConfig, overlapped
from ...kernels.launch.collectives import ALL_GATHER, REDUCE_SCATTER, Collective
from ...kernels.wire import DTYPES
from ..communicator import Communicator, end_process_on_failure, require_communicator, require_same_ranks
from ..exactness import exact
from .exemptions import Exempt, Exemptions, Route
from .fsdp_buffers import gradient_layout, parameter_layout, shard_length


def quantize_fsdp(
    model: nn.Module,
    comm: Communicator,
    *,
    gradients: bool | CommConfig = True,
    parameters: bool | CommConfig = True,
    exempt: Exempt = (),
) -> None:
    """Sends the gradients' reduce-scatter and the parameters' all-gather through `comm`, in every sharded module.

    The communicator must span the ranks that the parameters are sharded over. The optimizer's own shards stay exact.
    No scale spans two parameters, and small parameters travel exact. If it raises, the model is unchanged.

    Args:
        gradients: True for the communicator's config, another config, or False to leave the collective to PyTorch.
        parameters: Likewise.
        exempt: Parameters or modules whose values and gradients travel unquantized, or a function that picks the
            parameters.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    require_communicator(comm)
    for name, choice in (("gradients", gradients), ("parameters", parameters)):
        if not isinstance(choice, bool | CommConfig):
            raise TypeError(f"{name} must be True, False or a CommConfig, not {choice!r}")
    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not modules:
        raise ValueError("no module of this model is sharded: call fully_shard first")
    exemptions = Exemptions(exempt)
    sharded = [each.sharded_param for module in modules for group in _groups(module) for each in group.fsdp_params]
    if strangers := exemptions.listed.difference(model.parameters(), sharded):
        raise ValueError(
            f"exempt has a parameter of shape {tuple(strangers.pop().shape)} that is not in the model. fully_shard "
            "replaces parameters, so look them up after it"
        )
    collectives = [
        kind(module, comm, None if choice is True else choice, exemptions)
        for module in modules
        for kind, choice in ((_ReduceScatter, gradients), (_AllGather, parameters))
        if choice and _is_split(module)
    ]
    end_process_on_failure(comm)
    for collective in collectives:
        collective.install()


def quantize_unit(module: Any, gradients: Communicator | None, parameters: Communicator | None, exempt: Exempt) -> None:
    """For one sharded module, without those inside it. None leaves a collective to PyTorch."""
    for kind, comm in ((_ReduceScatter, gradients), (_AllGather, parameters)):
        if comm and _is_split(module):
            kind(module, comm, None, Exemptions(exempt)).install()


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # Older versions have at most one.


def _is_split(module: Any) -> bool:
    """Without parameters, or with a single shard, a module has neither collective."""
    return any(getattr(group.mesh_info, "shard_mesh_size", 1) > 1 for group in _groups(module))


class _Collective:
    """FSDP calls it on a side stream, and orders its own work after that stream. Making one changes nothing."""

    described: ClassVar[Collective]

    def __init__(self, module: Any, comm: Communicator, config: CommConfig | None, exemptions: Exemptions) -> None:
        self._module, self._comm, self._config = module, comm, overlapped(config or comm.config)
        self._group, *others = _groups(module)
        name = type(module).__name__
        if others:
            raise ValueError(f"{name} shards its parameters over several meshes, so FSDP takes no custom collective")
        require_same_ranks(comm, self._group.mesh_info.shard_process_group, f"in {name}, FSDP shards")
        if self._group.device != comm.device:
            raise ValueError(f"{name} is sharded on {self._group.device}, but the communicator is on {comm.device}")
        comm.raise_if_failed()
        # While a module is unsharded, it holds other objects than the optimizer does.
        self._exempt = {
            each
            for each in self._group.fsdp_params
            if each.sharded_param in exemptions
            or getattr(each._module_info.module, each._module_info.param_name) in exemptions.listed
        }
        # A config that the communicator cannot run raises now.
        length = sum(map(shard_length, self._group.fsdp_params)) * (1 if self.described.gathers else comm.world_size)
        sample = torch.empty(1, dtype=torch.float32, device=comm.device).expand(length)
        comm.explain(sample, self._config, self.described.name)

    def install(self) -> None:
        raise NotImplementedError

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _ReduceScatter(_Collective):
    described = REDUCE_SCATTER

    def install(self) -> None:
        self._module.set_force_sum_reduction_for_comms(True)  # FSDP then divides by itself, whatever its factor.
        self._module.set_custom_reduce_scatter(self)
        self._with_gradients: list[Any] = []
        self._group.post_backward = self._post_backward

    def _post_backward(self, *unused: Any) -> None:
        """The buffer leaves out parameters without a gradient, and FSDP has cleared all gradients when it calls us."""
        takes_unused = getattr(self._group, "reduce_scatter_unused_params", False)
        self._with_gradients = [
            each
            for each in self._group.fsdp_params
            if (whole := getattr(each, "_unsharded_param", None)) is not None
            and (
                whole.grad is not None
                or each.unsharded_accumulated_grad is not None
                or (takes_unused and whole.requires_grad)
            )
        ]
        type(self._group).post_backward(self._group, *unused)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        if input_tensor.dtype not in DTYPES:
            warnings.warn(f"gradients: reduced unquantized, since they are {input_tensor.dtype}", stacklevel=1)
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            with exact():
                scatter(output_tensor, input_tensor, op, group)
            return
        layout, factor = gradient_layout(self._with_gradients, self._exempt), self._group.gradient_divide_factor
        Route(self._comm, self._config, layout).reduce("reduce_scatter", input_tensor, output_tensor, op, factor)


class _AllGather(_Collective):
    described = ALL_GATHER

    def install(self) -> None:
        self._module.set_custom_all_gather(self)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
    ) -> Any:
        # With a number for reshard_after_forward, a subgroup gathers again what the forward pass has already decoded.
        is_subgroup = group.size() < self._comm.world_size
        if input_tensor.dtype not in DTYPES:
            warnings.warn(
                f"parameters: gathered unquantized where FSDP packs them as {input_tensor.dtype}, as it does mixed "
                "dtypes",
                stacklevel=1,
            )
        elif not is_subgroup:
            layout = parameter_layout(self._group.fsdp_params, self._exempt)
            Route(self._comm, self._config, layout).send("all_gather", input_tensor, output_tensor)
            return None
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        with exact():
            return gather(output_tensor, input_tensor, group, async_op)
