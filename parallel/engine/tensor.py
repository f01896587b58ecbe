"""Tensor parallelism, with PyTorch's column-wise and row-wise styles."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ...configs.comm import CommConfig, name_of
from ...configs.engine_plans import TPPlanConfig
from ..styles import QuantizedRowwiseParallel
from .layout import Layout
from .sequence import SEQUENCE, moved, plan_sequence_parallel
from .steps import Planning, Step, change_input, parent_of, using_parameters

# Splitting these in contiguous blocks would give a rank all of one projection, and none of another.
_FUSED_PROJECTIONS = ("qkv_proj", "gate_up_proj")
_PER_HEAD_NORMS = ("q_norm", "k_norm", "q_layernorm", "k_layernorm")


def plan_tensor_parallel(planning: Planning) -> None:
    plan, ranks, traffic = planning.config.tp_plan, planning.sizes.tp, planning.config.comm_plan.activations
    if ranks == 1:
        for field in ["tp_plan"] * (plan != TPPlanConfig()) + ["comm_plan.activations"] * bool(traffic):
            planning.no_effect(field, "tensor_parallel_size is 1")
        return
    columns, rows, norms = (planning.matching(f"tp_plan.{name}", patterns) for name, patterns in vars(plan).items())
    if not (columns or rows or norms):
        raise ValueError(f"tensor_parallel_size={ranks} needs a tp_plan that names the modules to split")
    if twice := [name for name in columns + rows if (columns + rows + norms).count(name) > 1]:
        raise ValueError(f"tp_plan: {twice[0]} is matched by more than one of its lists")
    # Activations stay split between a module's column-wise and row-wise children. Any other layer is made whole.
    paired = [name for name in dict.fromkeys(map(parent_of, columns)) if name in map(parent_of, rows)]
    for name in columns + rows:
        _require_splittable(planning, name, name in columns, parent_of(name) in paired)
    for name in paired:
        _plan_attention(planning, name, columns, rows)

    inner = {*columns, *rows, *(name for name in planning.modules if name.endswith(_PER_HEAD_NORMS))}
    wholly_split = [name for name in paired if inner.issuperset(planning.children(name))]
    scattering = plan_sequence_parallel(planning, norms, wholly_split)
    for name in columns + rows:
        module, is_column = planning.modules[name], name in columns
        is_paired, scatters = parent_of(name) in paired, parent_of(name) in scattering
        quantized = traffic if isinstance(module, nn.Linear) else None
        description = f"{'column' if is_column else 'row'}-wise over tp"
        description += ", with a whole output" * (is_column and not is_paired)
        description += ", reduce-scattered along the sequence" * (scatters and not is_column)
        description += f", sent as {name_of(quantized.codec)}" if quantized else ""
        apply = functools.partial(_split_columns if is_column else _split_rows, module, is_paired, scatters, quantized)
        planning.steps.append(Step(name, description, apply))


def _require_splittable(planning: Planning, name: str, is_column: bool, is_paired: bool) -> None:
    module, ranks = planning.modules[name], planning.sizes.tp
    field = f"tp_plan.{'colwise' if is_column else 'rowwise'}_parallel"
    if not isinstance(module, nn.Linear | nn.Embedding):
        raise ValueError(f"{field}: {name} is a {type(module).__name__}, not an nn.Linear or an nn.Embedding")
    if is_column and is_paired and name.endswith(_FUSED_PROJECTIONS):
        raise ValueError(f"{field}: {name} holds several projections side by side, so it cannot be cut into blocks")
    features = module.weight.shape[int(is_column == isinstance(module, nn.Embedding))]
    if features % ranks:
        raise ValueError(f"tensor_parallel_size={ranks} does not divide the {features} features of {name}")
    if sum(each is module.weight for other in planning.modules.values() for each in other._parameters.values()) > 1:
        raise ValueError(f"{field}: {name} shares its weight with another module, and splitting would untie them")


def _plan_attention(planning: Planning, name: str, columns: list[str], rows: list[str]) -> None:
    attention, ranks = planning.modules[name], planning.sizes.tp
    if not (head_size := getattr(attention, "head_dim", None)):
        return
    if own := next((key for key, _ in attention.named_parameters(recurse=False)), None):
        raise ValueError(f"tp_plan: {name}.{own} belongs to the heads, and cannot be split with them")
    for child in planning.children(name):
        module = planning.modules[child]
        if child in columns and (heads := module.out_features // head_size) % ranks:
            raise ValueError(f"tensor_parallel_size={ranks} does not divide the {heads} heads of {child}")
        if child.endswith(_PER_HEAD_NORMS) and all(each.shape == (head_size,) for each in module.parameters()):
            planning.steps.append(Step(child, "gradients summed over tp", functools.partial(_sum_gradients, module)))
        elif child not in columns + rows:
            raise ValueError(f"tp_plan: {child} is left whole, although the heads of {name} are split")


def _split_columns(module: Any, is_paired: bool, scatters: bool, traffic: CommConfig | None, layout: Layout) -> None:
    mesh = layout.axis("tp")
    if not scatters and (comm := layout.communicator("tp", traffic)):
        change_input(module, lambda x: moved(x, Replicate(), Replicate(), mesh, comm))
    parallelize_module(
        module, mesh, ColwiseParallel(output_layouts=None if is_paired else Replicate()), src_data_rank=None
    )


def _split_rows(module: Any, is_paired: bool, scatters: bool, traffic: CommConfig | None, layout: Layout) -> None:
    takes_shards = is_paired and isinstance(module, nn.Linear)
    layouts: dict[str, Any] = {
        "input_layouts": Shard(-1) if takes_shards else Replicate(),
        "output_layouts": SEQUENCE if scatters else Replicate(),
    }
    comm = layout.communicator("tp", traffic)
    style = QuantizedRowwiseParallel(comm, **layouts) if comm else RowwiseParallel(**layouts)
    parallelize_module(module, layout.axis("tp"), style, src_data_rank=None)


def _sum_gradients(norm: nn.Module, layout: Layout) -> None:
    """Each rank applies the norm to its own heads. FSDP swaps the parameters, so they are looked up at each call."""
    group, forward = layout.group("tp"), norm.forward

    def summed(grad: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := grad.clone(), group=group)
        return total

    def with_summed_gradients(*args: Any, **kwargs: Any) -> Any:
        views = {name: each.view_as(each) for name, each in norm.named_parameters(recurse=False)}
        for view in views.values():
            if view.requires_grad:
                view.register_hook(summed)
        with using_parameters(norm, views):
            return forward(*args, **kwargs)

    norm.forward = with_summed_gradients
