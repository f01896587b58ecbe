"""One module under `fully_shard`, which shards even over one rank. Its hook averages over the replicas.

Unlike the all-reduce of PyTorch's hybrid sharding, that hook can be quantized.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from ...configs.comm import CommConfig
from ...configs.engine.plans import CommPlanConfig
from ...kernels.wire import DTYPES
from ..integrations.exemptions import BufferLayout, Route
from ..integrations.fsdp import quantize_unit
from ..integrations.fsdp_buffers import gradient_layout
from .parallel_dims import Layout
from .unused_gradients import GradientUse, reduced_among

Slot = tuple[nn.Module, str]  # Where a parameter is kept. Sharding replaces the parameter itself.


@dataclass(eq=False)
class Unit:
    """All that it takes to shard the module, so that a copy can be sharded alike.

    Attributes:
        slots: Of its own parameters: neither those that FSDP ignores, nor those of a unit inside it.
        prefetches: Only in the root, for the whole model: a module, a direction, and the modules to gather ahead.
    """

    module: Any
    slots: list[Slot]
    exempt: list[Slot]
    keywords: dict[str, Any]
    shards: str
    replicas: str
    traffic: CommPlanConfig
    use: GradientUse
    prefetches: list[tuple[Any, str, list[nn.Module]]] = field(default_factory=list)

    def shard(self, layout: Layout) -> None:
        module, others = self.module, set(self.module.parameters()) - set(parameters_in(self.slots))
        fully_shard(module, mesh=layout.axis(self.shards), ignored_params=others, **self.keywords)
        exempt = parameters_in(self.exempt)
        gradients = layout.communicator(self.shards, self.traffic.gradients)
        quantize_unit(module, gradients, layout.communicator(self.shards, self.traffic.parameters), exempt)
        if self.slots:
            self.use.watch_sharded(group := module._get_fsdp_state()._fsdp_param_group)
            self._average_replicas(layout, group.fsdp_params, set(exempt))
        for each, direction, ahead in self.prefetches:
            getattr(each, f"set_modules_to_{direction}_prefetch")(ahead)

    def _average_replicas(self, layout: Layout, records: list[Any], exempt: set[nn.Parameter]) -> None:
        # An expert's gradient already sums the tokens of all the ranks in its ep group.
        divisor = layout.sizes.ep if self.shards == "efsdp" else 1
        if divisor * layout.group(self.replicas).size() == 1:
            return
        exempt_records = {each for each in records if each.sharded_param in exempt}

        def hook(grad: torch.Tensor) -> None:
            if grad.is_cuda:
                # FSDP allocated it on another stream, which could reuse the memory while this one still reduces it.
                grad.record_stream(torch.cuda.current_stream(grad.device))
            parts = gradient_layout(reduced_among(records), exempt_records)
            average_over(layout, self.replicas, self.traffic.gradients, grad, parts, divisor)

        self.module.set_all_reduce_hook(hook)


def average_over(
    layout: Layout, axis: str, traffic: CommConfig | None, grad: torch.Tensor, parts: BufferLayout, divisor: int = 1
) -> None:
    """In place. `parts` says which parameters' gradients `grad` holds."""
    is_quantized = grad.dtype in DTYPES and not all(is_exact for _, is_exact in parts)
    group, comm = layout.group(axis), layout.communicator(axis, traffic if is_quantized else None)
    if (before := divisor * (1 if comm else group.size())) > 1:
        grad.div_(before)
    if comm:
        Route(comm, comm.config, parts).send("all_reduce", grad, grad, op="avg")
    elif group.size() > 1:
        dist.all_reduce(grad, group=group)


def reshard(model: nn.Module) -> None:
    """Puts the shards back in the modules. After a forward pass, the root holds gathered temporaries instead."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def slots_of(module: nn.Module) -> list[Slot]:
    return [(each, key) for each in module.modules() for key, value in each._parameters.items() if value is not None]


def parameters_in(slots: list[Slot]) -> list[Any]:
    return [module._parameters[key] for module, key in slots]
