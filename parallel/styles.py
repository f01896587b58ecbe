"""A row-parallel style for PyTorch's `parallelize_module`, whose partial sums travel quantized."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import RowwiseParallel

from . import ops
from .communicator import Communicator, require_communicator, require_same_ranks


class QuantizedRowwiseParallel(RowwiseParallel):
    """`RowwiseParallel` for an `nn.Linear`, with its keywords. `comm` must span the mesh's ranks.

    A replicated output is all-reduced. A sharded one is reduce-scattered, and its gradient is all-gathered.
    """

    def __init__(
        self,
        comm: Communicator,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        require_communicator(comm)
        super().__init__(input_layouts=input_layouts, output_layouts=output_layouts, use_local_output=use_local_output)
        self._comm = comm

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, nn.Linear):
            raise TypeError(f"QuantizedRowwiseParallel takes an nn.Linear, not {type(module).__name__}")
        require_same_ranks(self._comm, device_mesh.get_group(), "the mesh is")
        return super()._apply(module, device_mesh)

    def _prepare_output_fn(  # type: ignore[override]
        self, layouts: Any, use_local_output: bool, module: nn.Module, output: DTensor, mesh: DeviceMesh
    ) -> Any:
        if output.placements == (Partial(),) and not layouts[0].is_partial():
            partial, (layout,) = output.to_local(grad_placements=[Replicate()]), layouts
            if isinstance(layout, Shard):
                total = ops.reduce_scatter(partial.transpose(0, layout.dim), self._comm)
                total = total.transpose(0, layout.dim).contiguous()
            else:
                total = ops.all_reduce(partial, self._comm, backward="identity")
            if use_local_output:
                return total
            output = DTensor.from_local(total, mesh, layouts, run_check=False)
        return RowwiseParallel._prepare_output_fn(layouts, use_local_output, module, output, mesh)


def redistribute(x: DTensor, target: Placement, comm: Communicator | None) -> DTensor:
    """`x.redistribute` on a mesh of one dimension, through `comm` if there is one. It has no gradient."""
    (source,), local, mesh = x.placements, x.to_local(), x.device_mesh
    if comm and source == Partial() and target == Replicate():
        local = comm.all_reduce(local)
    elif comm and source == Partial() and isinstance(target, Shard):
        local = _along(target.dim, comm.reduce_scatter, local)
    elif comm and isinstance(source, Shard) and target == Replicate():
        local = _along(source.dim, comm.all_gather, local)
    else:
        return x.redistribute(mesh, [target])
    return DTensor.from_local(local, mesh, [target], run_check=False)


def _along(dim: int, collective: Any, x: torch.Tensor) -> torch.Tensor:
    return collective(x.transpose(0, dim)).transpose(0, dim).contiguous()
