"""FSDP2's gradients, and on request the parameters that it gathers for a pass. FSDP still does all the arithmetic."""

import functools
import inspect
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ....configs.meanings import GRADIENTS, PARAMETERS
from ...exactness import exact
from ..backend.quantizer import quantizer_of
from ..fsdp_buffers import gradient_layout, parameter_layout
from .interrupts import deferring_ctrl_c
from .patching import with_all_reduce

_DECODED: weakref.WeakSet[Any] = weakref.WeakSet()  # The units whose latest gather was quantized.


def recognise_fsdp(module: Any) -> None:
    plain_reduce, plain_unshard = module.foreach_reduce, module.FSDPParamGroup.unshard
    signature = inspect.signature(plain_reduce)

    @functools.wraps(plain_reduce)
    def foreach_reduce(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        groups = filter(None, (given["reduce_scatter_group"], given["all_reduce_group"]))
        if not (quantizers := [*filter(None, map(quantizer_of, groups))]):
            return plain_reduce(*args, **kwargs)
        gradients = _Gradients(given["reduce_scatter_comm"], given["fsdp_params"], given["gradient_divide_factor"])
        if type(gradients.plain) is module.DefaultReduceScatter:
            given["reduce_scatter_comm"] = gradients
        else:
            quantizers[0].explain(GRADIENTS, "the program has its own reduce-scatter")
        if given["all_reduce_group"] is None:
            return plain_reduce(**given)
        with torch.no_grad():
            return with_all_reduce(inspect.unwrap(plain_reduce), gradients.all_reduce)(**given)

    @functools.wraps(plain_unshard)
    def unshard(self: Any, *args: Any, **kwargs: Any) -> None:
        gather = self._all_gather_comm
        # Outside a pass, the program gathers parameters in order to read or save them.
        is_idle = self._training_state is module.TrainingState.IDLE
        if is_idle and self in _DECODED:  # A pass may have left its copy in place.
            _DECODED.remove(self)
            self.wait_for_unshard()
            self._to_sharded()
        if type(gather) is module.DefaultAllGather and not is_idle:
            self._all_gather_comm = _Parameters(gather, self)
        try:
            plain_unshard(self, *args, **kwargs)
        finally:
            self._all_gather_comm = gather

    module.foreach_reduce, module.FSDPParamGroup.unshard = foreach_reduce, unshard


class _Gradients:
    """The collectives of one reduction."""

    def __init__(self, plain: Any, records: list[Any], divide_factor: Any) -> None:
        self.plain, self.allocate = plain, plain.allocate
        self._layout, self._divide_factor = gradient_layout(records), divide_factor

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any) -> None:
        self._reduce("reduce_scatter", input_tensor, output_tensor, group, op)

    def all_reduce(self, tensor: torch.Tensor, op: Any, group: Any) -> None:
        """Between the replicas of hybrid sharding."""
        self._reduce("all_reduce", tensor, tensor, group, op)

    def _reduce(self, collective: str, source: torch.Tensor, target: torch.Tensor, group: Any, op: Any) -> None:
        quantizer = quantizer_of(group)
        if quantizer and (route := quantizer.route(GRADIENTS, collective, source, self._layout)):
            with deferring_ctrl_c(route.comm.device):
                route.reduce(collective, source, target, op, self._divide_factor)
            return
        # Gloo lacks this op, and may be standing in for NCCL.
        divides_after = op == dist.ReduceOp.PREMUL_SUM and target.is_cpu
        plain = dist.all_reduce if collective == "all_reduce" else functools.partial(self.plain, target)
        with exact():
            plain(source, group=group, op=dist.ReduceOp.SUM if divides_after else op)
        if divides_after:
            target.div_(self._divide_factor)


class _Parameters:
    def __init__(self, plain: Any, unit: Any) -> None:
        self._plain, self._unit, self.allocate = plain, unit, plain.allocate

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool) -> Any:
        quantizer = quantizer_of(group)
        if quantizer is None or PARAMETERS not in quantizer.policy.configs:
            return self._plain(output_tensor, input_tensor, group, async_op)
        # With a number for reshard_after_forward, a subgroup gathers again what the forward pass has already decoded.
        if group is self._unit.mesh_info.shard_process_group:
            layout = parameter_layout(self._unit.fsdp_params)
            if route := quantizer.route(PARAMETERS, "all_gather", output_tensor, layout):
                _DECODED.add(self._unit)
                with deferring_ctrl_c(route.comm.device):
                    route.send("all_gather", input_tensor, output_tensor)
                return None
        with exact():
            return self._plain(output_tensor, input_tensor, group, async_op)
