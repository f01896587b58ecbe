"""What changes how a module computes, on one rank: recomputation, and MXFP8 matmuls."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

from ...configs.engine.plans import LINEAR_CONVERTER, QuantizeConfig
from ..layers.mxfp8_linear import is_native, mxfp8_linear
from .guard.borders import Trusted, keeping_marks
from .parallel_dims import Layout
from .steps import Planning, is_within, outermost


def plan_recomputation(planning: Planning) -> None:
    patterns = planning.config.recompute_plan
    if not planning.config.recompute:
        if patterns:
            planning.no_effect("recompute_plan", "recompute is off")
        return
    if not patterns:
        raise ValueError("recompute needs a recompute_plan that names the modules")
    for name in outermost(planning.callable_matches("recompute_plan", patterns)):
        planning.wrap(name, "recomputed", _checkpointed)
    planning.turn_cache_off()


def _checkpointed(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return keeping_marks(checkpoint, forward, *args, use_reentrant=False, **kwargs)


def plan_mxfp8(planning: Planning) -> None:
    plan = planning.config.quantization_plan
    if plan.quant_recipe is None:
        if plan != QuantizeConfig():
            planning.no_effect("quantization_plan", "its quant_recipe is not set")
        return
    for field in ("quant_gmm", "gemm_gradient_accumulation_fusion", "extra_args"):
        if getattr(plan, field):
            planning.no_effect(f"quantization_plan.{field}", "only the matmuls of nn.Linear are replaced")
    if set(plan.converters) - {LINEAR_CONVERTER}:
        planning.no_effect("quantize.moe.mx in quantization_plan.converters", "only nn.Linear is converted")
    if plan.converters and LINEAR_CONVERTER not in plan.converters:
        return
    chosen = planning.matching(
        "quantization_plan.quant_apply_modules", plan.quant_apply_modules or ["model.layers.{*}"]
    )
    ignored = planning.matching("quantization_plan.quant_ignored_modules", plan.quant_ignored_modules)
    # A subclass may have a forward of its own.
    linears = [name for name, module in planning.modules.items() if type(module).forward is nn.Linear.forward]
    names = [name for name in linears if is_within(name, chosen) and not is_within(name, ignored)]
    if not names:
        raise ValueError("quantization_plan.quant_apply_modules: no nn.Linear is among these modules")
    gradients = torch.float8_e5m2 if plan.quant_format == "HYBRID" else torch.float8_e4m3fn
    native = is_native(planning.device, gradients)
    if not native:
        planning.warnings.append(
            "quantization_plan: MXFP8 is emulated, which rounds alike but is slower than bf16. "
            "It is native only for E4M3, from sm_100 on"
        )
    description = f"MXFP8 matmuls, {'native in bf16' if native else 'emulated'}"
    for name in names:
        # The guard cannot follow the kernels that quantize.
        trusted = Trusted(name, None) if planning.sizes.cp > 1 else None
        planning.add(name, description, _use_mxfp8, gradients, trusted=trusted)


def _use_mxfp8(layer: Any, gradients: torch.dtype, layout: Layout) -> None:
    layer.forward = functools.partial(_mxfp8_forward, layer, gradients)


def _mxfp8_forward(layer: Any, gradients: torch.dtype, input: Any) -> torch.Tensor:
    weight = layer.weight
    if isinstance(weight, DTensor):
        is_column = weight.placements == (Shard(0),)
        own = input.to_local(grad_placements=[Partial()] if is_column else None)
        y = _Distribute.apply(mxfp8_linear(own, weight.to_local(), gradients), weight.device_mesh, is_column)
    else:
        y = mxfp8_linear(input, weight, gradients)
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


class _Distribute(torch.autograd.Function):
    """A column-wise layer's result is a shard. A row-wise layer's is a partial sum, with the whole sum's gradient."""

    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, mesh: Any, is_column: bool) -> DTensor:
        ctx.gradient_placement = Shard(y.dim() - 1) if is_column else Replicate()
        placement = ctx.gradient_placement if is_column else Partial()
        return DTensor.from_local(y.detach(), mesh, [placement], run_check=False)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[torch.Tensor | None, ...]:
        return grad.redistribute(placements=[ctx.gradient_placement]).to_local(), None, None
