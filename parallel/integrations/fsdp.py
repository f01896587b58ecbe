"""Quantized collectives for a model that `fully_shard` has sharded.

FSDP hands a collective one flat buffer, and does not say where each parameter lies in it. That comes from its private
parameter group, and is checked against the buffer's length.
"""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ...configs.comm import CommConfig, exact_config, overlapped
from ...kernels.catalog import codec_of, gather_config_of, group_size_of
from ...kernels.launch.collectives import ALL_GATHER, REDUCE_SCATTER, Collective
from ...kernels.wire import DTYPES
from ..communicator import Communicator, count_refusal, end_process_on_failure, require_communicator, require_same_ranks
from .exemptions import Exempt, Exemptions, Message, split_buffer

# The length of each tensor in a rank's shard of a buffer, and whether it is exempt.
_Layout = tuple[tuple[int, bool], ...]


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
    If it raises, the model is unchanged.

    Args:
        gradients: True for the communicator's config, another config, or False to leave the collective to PyTorch.
        parameters: Likewise. No two parameters share a scale, so one with small values survives next to any other.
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


def send_gradients(module: Any, comm: Communicator, config: CommConfig | None = None, exempt: Exempt = ()) -> None:
    """For one sharded module, without those inside it."""
    if _is_split(module):
        _ReduceScatter(module, comm, config, Exemptions(exempt)).install()


def send_parameters(module: Any, comm: Communicator, config: CommConfig | None = None, exempt: Exempt = ()) -> None:
    """For one sharded module, without those inside it."""
    if _is_split(module):
        _AllGather(module, comm, config, Exemptions(exempt)).install()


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
        self._plans: dict[tuple[_Layout, torch.dtype], list[Message]] = {}
        # A config that the communicator cannot run raises now.
        self._group_size(sum(map(_shard_length, self._group.fsdp_params)), torch.float32)

    def install(self) -> None:
        raise NotImplementedError

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _send(self, layout: _Layout, source: torch.Tensor, target: torch.Tensor, **keywords: Any) -> None:
        """Of `source` and `target`, one is a shard, and the other has a row for each rank."""
        try:
            messages = self._messages(layout, source)
            calls = [(message, message.pack(source), message.room_for(target)) for message in messages]
        except BaseException:
            count_refusal(self._comm)
            raise
        collective = getattr(self._comm, self.described.name)
        for message, sent, received in calls:
            config = exact_config(self._config) if message.is_exact else self._config
            collective(sent.view(-1), out=received.view(-1), config=config, **keywords)
            message.unpack(received, target)

    def _messages(self, layout: _Layout, source: torch.Tensor) -> list[Message]:
        if (messages := self._plans.get((layout, source.dtype))) is None:
            lengths, are_exempt = zip(*layout, strict=True)
            if sum(lengths) != source.shape[-1]:
                raise RuntimeError(
                    f"FSDP's buffer has {source.shape[-1]} values per rank, and its parameters {sum(lengths)}: "
                    f"thinreduce does not know how torch {torch.__version__} lays them out"
                )
            messages = split_buffer(lengths, are_exempt, self._group_size(sum(lengths), source.dtype))
            if len(self._plans) >= 16:  # The parameters that have a gradient may differ at every step.
                self._plans.clear()
            self._plans[layout, source.dtype] = messages
        return messages

    def _group_size(self, shard_length: int, dtype: torch.dtype) -> int:
        length = shard_length if self.described.gathers else shard_length * self._comm.world_size
        stand_in = torch.empty(1, dtype=dtype, device=self._comm.device).expand(length)
        config = self._comm.explain(stand_in, self._config, self.described.name).config
        config = gather_config_of(config) if self.described.gathers else config
        return group_size_of(config) if codec_of(config).bits else 1


class _ReduceScatter(_Collective):
    described = REDUCE_SCATTER

    def install(self) -> None:
        self._module.set_force_sum_reduction_for_comms(True)  # FSDP then divides by itself, whatever its factor.
        self._module.set_custom_reduce_scatter(self)
        self._with_gradients: list[Any] = []
        if self._exempt:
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
            scatter(output_tensor, input_tensor, op, group)
            return
        layout: _Layout = ((len(output_tensor), False),)
        if self._exempt:
            layout = tuple((_shard_length(each), each in self._exempt) for each in self._with_gradients)
        # The other two come only if the user has turned set_force_sum_reduction_for_comms off again.
        is_average, is_scaled = op == dist.ReduceOp.AVG, op == dist.ReduceOp.PREMUL_SUM
        self._send(layout, input_tensor.view(group.size(), -1), output_tensor, op="avg" if is_average else "sum")
        if is_scaled:
            output_tensor.div_(self._group.gradient_divide_factor)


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
            layout = tuple(
                (length, each in self._exempt) for each in self._group.fsdp_params for length in _gathered_lengths(each)
            )
            self._send(layout, input_tensor, output_tensor.view(group.size(), -1))
            return None
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return gather(output_tensor, input_tensor, group, async_op)


def _shard_length(parameter: Any) -> int:
    return parameter.padded_sharded_param_size.numel()


def _gathered_lengths(parameter: Any) -> list[int]:
    """A tensor subclass with `fsdp_pre_all_gather` sends tensors of its own choice."""
    if hasattr(parameter._sharded_local_tensor, "fsdp_pre_all_gather"):
        return [size.numel() for size in parameter._extensions_data.all_gather_input_sizes]
    return [_shard_length(parameter)]
