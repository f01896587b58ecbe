"""Quantized collectives for a model that `fully_shard` has sharded."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ..configs.comm import CommConfig
from ..kernels.wire import DTYPES
from .communicator import Communicator, require_communicator, require_same_ranks


def quantize_fsdp(
    model: nn.Module, comm: Communicator, *, gradients: bool | CommConfig = True, parameters: bool | CommConfig = True
) -> None:
    """Sends the gradients' reduce-scatter and the parameters' all-gather through `comm`, in every sharded module.

    Each keyword is True for the communicator's config, another config, or False to leave it to PyTorch. The
    communicator must span the ranks that the parameters are sharded over. The optimizer's own shards stay exact.
    """
    require_communicator(comm)
    for name, choice in (("gradients", gradients), ("parameters", parameters)):
        if not isinstance(choice, bool | CommConfig):
            raise TypeError(f"{name} must be True, False or a CommConfig, not {choice!r}")
    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not modules:
        raise ValueError("no module of this model is sharded: call fully_shard first")
    for module in modules:
        if gradients:
            send_gradients(module, comm, None if gradients is True else gradients)
        if parameters:
            send_parameters(module, comm, None if parameters is True else parameters)


def send_gradients(module: Any, comm: Communicator, config: CommConfig | None = None) -> None:
    if comm.world_size > 1:
        module.set_force_sum_reduction_for_comms(True)  # FSDP then divides by itself, whatever its factor.
        module.set_custom_reduce_scatter(_ReduceScatter(comm, config))


def send_parameters(module: Any, comm: Communicator, config: CommConfig | None = None) -> None:
    module.set_custom_all_gather(_AllGather(comm, config))


@dataclass(frozen=True)
class _Collective:
    """FSDP calls it on a side stream, and orders its own work after that stream."""

    comm: Communicator
    config: CommConfig | None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        require_same_ranks(self.comm, group, "FSDP shards")
        if op != dist.ReduceOp.SUM:
            raise ValueError("quantize_fsdp needs set_force_sum_reduction_for_comms to stay on")
        self.comm.reduce_scatter(input_tensor, "sum", output_tensor, self.config)


class _AllGather(_Collective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
    ) -> Any:
        require_same_ranks(self.comm, group, "FSDP shards")
        if input_tensor.dtype in DTYPES:
            self.comm.all_gather(input_tensor, output_tensor, self.config)
            return None
        warnings.warn(
            f"parameters: gathered unquantized where FSDP packs them as {input_tensor.dtype}, as it does mixed dtypes",
            stacklevel=1,
        )
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return gather(output_tensor, input_tensor, group, async_op)
