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
    for name in columns + rows:
        _require_splittable(planning, name, name in columns)
    pairs = {parent: _paired_layers(planning, parent, columns, rows) for parent in map(parent_of, columns)}
    paired = [name for layers in pairs.values() for name in layers]
    for parent, layers in pairs.items():
        if layers:
            _plan_other_children(planning, parent, layers, columns, rows)

    inner = {*paired, *(name for name in planning.modules if name.endswith(_PER_HEAD_NORMS))}
    wholly_split = [name for name in pairs if pairs[name] and inner.issuperset(planning.children(name))]
    scattering = plan_sequence_parallel(planning, norms, wholly_split)
    for name in columns + rows:
        module, is_column = planning.modules[name], name in columns
        is_paired, scatters = name in paired, parent_of(name) in scattering
        quantized = traffic if isinstance(module, nn.Linear) else None
        description = f"{'column' if is_column else 'row'}-wise over tp"
        description += ", with a whole output" * (is_column and not is_paired)
        description += ", reduce-scattered along the sequence" * (scatters and not is_column)
        description += f", sent as {name_of(quantized.codec)}" if quantized else ""
        apply = functools.partial(_split_columns if is_column else _split_rows, module, is_paired, scatters, quantized)
        planning.steps.append(Step(name, description, apply))


def _require_splittable(planning: Planning, name: str, is_column: bool) -> None:
    module, ranks = planning.modules[name], planning.sizes.tp
    field = f"tp_plan.{'colwise' if is_column else 'rowwise'}_parallel"
    if not isinstance(module, nn.Linear | nn.Embedding):
        raise ValueError(f"{field}: {name} is a {type(module).__name__}, not an nn.Linear or an nn.Embedding")
    features = module.weight.shape[int(is_column == isinstance(module, nn.Embedding))]
    if features % ranks:
        raise ValueError(f"tensor_parallel_size={ranks} does not divide the {features} features of {name}")
    if sum(each is module.weight for other in planning.modules.values() for each in other._parameters.values()) > 1:
        raise ValueError(f"{field}: {name} shares its weight with another module, and splitting would untie them")


def _paired_layers(planning: Planning, parent: str, columns: list[str], rows: list[str]) -> list[str]:
    """The children between which activations stay split: a row-wise layer, and column-wise ones that fill its input.

    Any other layer gives and takes whole tensors, which is always right. A fused QKV projection is one such.
    """
    layers = {name: planning.modules[name] for name in planning.children(parent)}
    linears = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    own_columns, paired = [name for name in linears if name in columns], set()
    for row in (name for name in linears if name in rows):
        width = layers[row].in_features
        if filling := [name for name in own_columns if layers[name].out_features == width]:
            # Keys and values may be narrower than the queries.
            earlier = [name for name in own_columns if linears.index(name) < linears.index(row)]
            paired |= {row, *filling, *(name for name in earlier if layers[name].out_features < width)}
    return [name for name in linears if name in paired]


def _plan_other_children(
    planning: Planning, parent: str, paired: list[str], columns: list[str], rows: list[str]
) -> None:
    """A parameter that meets split activations would get only a part of its gradient."""
    modules, ranks = planning.modules, planning.sizes.tp
    column = next(modules[name] for name in paired if name in columns)
    head_size = getattr(modules[parent], "head_dim", None)
    if head_size and (own := next((key for key, _ in modules[parent].named_parameters(recurse=False)), None)):
        raise ValueError(f"tp_plan: {parent}.{own} belongs to the heads, and cannot be split with them")
    for child in planning.children(parent):
        module = modules[child]
        shapes = [each.shape for each in module.parameters()]
        # Outside attention, what has the model's width lies before or after the pair, unless it is shaped like a gate.
        is_outside = any(column.in_features in shape for shape in shapes) and column.weight.shape not in shapes
        if child in paired:
            if head_size and child in columns and (heads := module.out_features // head_size) % ranks:
                raise ValueError(f"tensor_parallel_size={ranks} does not divide the {heads} heads of {child}")
        elif head_size and child.endswith(_PER_HEAD_NORMS) and set(shapes) == {(head_size,)}:
            planning.steps.append(Step(child, "gradients summed over tp", functools.partial(_sum_gradients, module)))
        elif head_size or not (is_outside or child in columns + rows):
            raise ValueError(f"tp_plan: {child} is left whole, although the activations around it are split")


def _split_columns(module: Any, is_paired: bool, scatters: bool, traffic: CommConfig | None, layout: Layout) -> None:
    mesh = layout.axis("tp")
    if not scatters and (comm := layout.communicator("tp", traffic)):
        change_input(module, lambda x: moved(x, Replicate(), Replicate(), mesh, comm))
    parallelize_module(
        module, mesh, ColwiseParallel(output_layouts=None if is_paired else Replicate()), src_data_rank=None
    )


def _split_rows(module: Any, is_paired: bool, scatters: bool, traffic: CommConfig | None, layout: Layout) -> None:
    layouts: dict[str, Any] = {
        "input_layouts": Shard(-1) if is_paired else Replicate(),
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
