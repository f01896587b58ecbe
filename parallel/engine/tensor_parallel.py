"""Tensor parallelism: column-wise and row-wise layers whose parameters are DTensors."""

import functools
from collections import Counter
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

from ...configs.comm import CommConfig, name_codecs
from ...configs.engine.plans import TPPlanConfig
from ..integrations.dtensor_styles import NEEDS_WHOLE_OUTPUTS, QuantizedRowwiseParallel
from ..integrations.layer_sums import share_carry
from ..integrations.residual_stream import NO_STREAM
from .declared_plan import declared_layers
from .guard.borders import Held, Trusted, trust_attention_kernels
from .guard.parts import Guard, with_summed_gradient
from .hooks import change_input, substitute_parameters
from .parallel_dims import Layout
from .placement import SEQUENCE, distribute, moved
from .sequence_parallel import plan_sequence_parallel
from .steps import Planning, is_within, outermost, parent_of, without_numbers
from .trial.split_activations import NEEDS_INPUTS, proposed_by_shapes, verified_pairs
from .trial.split_check import SplitCheck


def plan_tensor_parallel(planning: Planning) -> None:
    plan, ranks, traffic = planning.config.tp_plan, planning.sizes.tp, planning.config.comm_plan.activations
    if planning.config.comm_plan.carry and (ranks == 1 or not traffic):
        planning.no_effect("comm_plan.carry", "no tensor-parallel activations are quantized")
    if ranks == 1:
        for field in ["tp_plan"] * (plan != TPPlanConfig()) + ["comm_plan.activations"] * bool(traffic):
            planning.no_effect(field, "tensor_parallel_size is 1")
        return
    if isinstance(plan, TPPlanConfig):
        (columns, rows, norms), declared = _named_layers(planning, plan), None
    else:
        (columns, rows, declared), norms = declared_layers(planning), []
    columns, rows = _without_unsplittable(planning, columns, rows, _faults_of_shape(planning, columns, rows))
    check = SplitCheck(planning, columns + rows, norms)
    if check.problem and planning.example_inputs is not None:
        raise ValueError(f"example_inputs: the model cannot be tried with them: {check.problem}")
    columns, rows = _without_unsplittable(planning, columns, rows, check.unsplittable)
    if declared is not None and all(without_numbers(name) == name for name in columns + rows):
        planning.warnings.append(f"tp_plan: the model's own plan splits only {' and '.join(columns + rows)}")

    pairs = verified_pairs(check, _proposals(planning, columns, rows, declared), columns, rows)
    _report_gathering(planning, pairs.gathered, warns=declared is None or check.problem is not None)
    # Under sequence parallelism, parts outlive the call of a pair's module.
    owners = _stack_owners(planning)
    splitting = [*owners, *(name for name in pairs.layers if not is_within(name, owners))] if norms else [*pairs.layers]
    guard = planning.new_guard("tp", splitting, owners)
    for name in pairs.summed:
        planning.add(name, "gradients summed over tp", _sum, guard)
    for name in pairs.layers if guard else ():
        planning.add(name, "", trust_attention_kernels)
    scattering = plan_sequence_parallel(planning, norms, check, pairs, guard)
    for name in columns + rows:
        module, is_column = planning.modules[name], name in columns
        is_paired, scatters = name in pairs.layers.get(parent_of(name), ()), parent_of(name) in scattering
        quantized = traffic if isinstance(module, nn.Linear) else None
        description = f"{'column' if is_column else 'row'}-wise over tp"
        description += ", with a whole output" * (is_column and not is_paired)
        description += ", reduce-scattered along the sequence" * (scatters and not is_column)
        description += f", sent as {name_codecs(quantized)}" if quantized else ""
        split = _split_columns if is_column else _split_rows
        inner, outer = Held.FEATURES if is_paired else Held.WHOLE, Held.SEQUENCE if scatters else Held.WHOLE
        trusted = Trusted(name, guard, Held.WHOLE, inner) if is_column else Trusted(name, guard, inner, outer)
        planning.add(name, description, split, is_paired, scatters, quantized, trusted=trusted)
    planning.with_split_activations = list(pairs.layers)
    if planning.config.comm_plan.carry and traffic:
        _plan_carry(
            planning, check, [name for name in rows if isinstance(planning.modules[name], nn.Linear)], scattering
        )


def _plan_carry(planning: Planning, check: SplitCheck, rows: list[str], scattering: list[str]) -> None:
    if any(parent_of(name) in scattering for name in rows):
        raise ValueError(f"comm_plan.carry cannot go with tp_plan.sequence_parallel: {NEEDS_WHOLE_OUTPUTS}")
    if check.problem:
        planning.no_effect("comm_plan.carry", f"the model cannot be tried ({check.problem}). {NEEDS_INPUTS}")
    elif (first_layer := check.start_of_stream(rows)) is None:
        planning.no_effect("comm_plan.carry", NO_STREAM)
    else:
        layers = {name: planning.modules[name] for name in rows}
        description = "carries the error from each row-wise layer to the next"
        planning.add("", description, lambda model, layout: share_carry(layers, True, first_layer))


def _stack_owners(planning: Planning) -> list[str]:
    """Such as a language model without its head."""
    stacks = outermost([name for name, module in planning.modules.items() if isinstance(module, nn.ModuleList)])
    return list(map(planning.caller_of, stacks))


def _named_layers(planning: Planning, plan: TPPlanConfig) -> tuple[list[str], list[str], list[str]]:
    columns, rows, norms = (planning.matching(f"tp_plan.{name}", patterns) for name, patterns in vars(plan).items())
    if not (columns or rows or norms):
        raise ValueError(
            f"tensor_parallel_size={planning.sizes.tp} needs a tp_plan that names the modules to split, or is 'auto'"
        )
    counts = Counter(columns + rows + norms)
    if twice := [name for name in columns + rows if counts[name] > 1]:
        raise ValueError(f"tp_plan: {twice[0]} is matched by more than one of its lists")
    return columns, rows, norms


def _faults_of_shape(planning: Planning, columns: list[str], rows: list[str]) -> dict[str, str]:
    ranks, faults = planning.sizes.tp, {}
    owners = Counter(id(each) for module in planning.modules.values() for each in module._parameters.values())
    for name in columns + rows:
        module = planning.modules[name]
        if not isinstance(module, nn.Linear | nn.Embedding):
            faults[name] = f"is a {type(module).__name__}, not an nn.Linear or an nn.Embedding"
        elif "weight" not in module._parameters:
            faults[name] = "computes its weight, as a parametrization does"
        elif (features := module.weight.shape[int((name in columns) == isinstance(module, nn.Embedding))]) % ranks:
            faults[name] = f"cannot be split: tensor_parallel_size={ranks} does not divide the {features} features"
        elif owners[id(module.weight)] > 1:
            faults[name] = "shares its weight with another module, and splitting would untie them"
        elif getattr(module, "max_norm", None) is not None:
            faults[name] = "has a max_norm, which needs whole rows"
    return faults


def _without_unsplittable(
    planning: Planning, columns: list[str], rows: list[str], faults: dict[str, str]
) -> tuple[list[str], list[str]]:
    """A layer that the user named is refused. One that the model's own plan names is left whole."""
    for name, fault in faults.items():
        if isinstance(planning.config.tp_plan, TPPlanConfig):
            raise ValueError(f"tp_plan.{'colwise' if name in columns else 'rowwise'}_parallel: {name} {fault}")
        planning.leave_whole(name, fault)
    if planning.config.tp_plan == "auto" and faults.keys() >= {*columns, *rows}:
        reason = next((f": {name} {fault}" for name, fault in faults.items()), "")
        raise ValueError(f"tp_plan is 'auto', but no layer of the model's own plan can be split{reason}")
    return [name for name in columns if name not in faults], [name for name in rows if name not in faults]


def _proposals(
    planning: Planning, columns: list[str], rows: list[str], declared: list[str] | None
) -> dict[str, list[str]]:
    """For each module, the children between which activations might stay split."""
    proposals = {}
    for parent in dict.fromkeys(map(parent_of, columns)):
        if declared is None:
            layers = proposed_by_shapes(planning, parent, columns, rows)
            _require_whole_heads(planning, parent, [name for name in layers if name in columns])
        else:
            layers = [name for name in planning.children(parent) if name in declared and name in columns + rows]
        if {name in columns for name in layers} == {True, False}:
            proposals[parent] = layers
    return proposals


def _require_whole_heads(planning: Planning, parent: str, columns: list[str]) -> None:
    ranks, head_size = planning.sizes.tp, getattr(planning.modules[parent], "head_dim", None)
    for name in columns:
        if head_size and (heads := planning.modules[name].out_features // head_size) % ranks:
            raise ValueError(f"tensor_parallel_size={ranks} does not divide the {heads} heads of {name}")


def _report_gathering(planning: Planning, reasons: dict[str, str], warns: bool) -> None:
    for name in reasons:
        planning.add(name, "computes on whole activations")
    for name in {without_numbers(name): name for name in reversed(reasons)}.values() if warns else ():
        planning.warnings.append(
            f"tp_plan: {without_numbers(name) or 'the model'} gathers its activations, which is right but slower. "
            f"They cannot be kept split, because {reasons[name]}"
        )


def _split_columns(module: Any, is_paired: bool, scatters: bool, traffic: CommConfig | None, layout: Layout) -> None:
    mesh, whole = layout.axis("tp"), Replicate()
    if not scatters and (comm := layout.communicator("tp", traffic)):
        change_input(module, functools.partial(moved, source=whole, target=whole, mesh=mesh, comm=comm))
    parameters = dict.fromkeys(("weight", "bias"), Shard(0 if isinstance(module, nn.Linear) else 1))
    distribute(module, mesh, parameters, whole, whole, Shard(-1) if is_paired else whole)


def _split_rows(module: Any, is_paired: bool, scatters: bool, traffic: CommConfig | None, layout: Layout) -> None:
    mesh, whole = layout.axis("tp"), Replicate()
    given, output = Shard(-1) if is_paired else whole, SEQUENCE if scatters else whole
    if comm := layout.communicator("tp", traffic):
        style = QuantizedRowwiseParallel(comm, input_layouts=given, output_layouts=output)
        parallelize_module(module, mesh, style, src_data_rank=None)
    elif isinstance(module, nn.Linear):
        distribute(module, mesh, {"weight": Shard(1)}, given, Shard(-1), output)
    else:
        distribute(module, mesh, {"weight": Shard(0)}, given, whole, output)


def _sum(module: nn.Module, guard: Guard | None, layout: Layout) -> None:
    if not guard:  # A guard does so for whatever meets a part.
        substitute_parameters(module, functools.partial(_with_summed_gradients, layout.axis("tp")))


def _with_summed_gradients(mesh: DeviceMesh, module: nn.Module) -> dict[str, Any]:
    """FSDP swaps the parameters, so they are looked up at each call."""
    return {name: with_summed_gradient(each, mesh) for name, each in module.named_parameters(recurse=False)}
