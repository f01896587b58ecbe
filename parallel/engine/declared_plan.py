"""`tp_plan="auto"`: the layers that a Hugging Face model's own tensor-parallel plan names."""

from torch import nn

from .steps import Planning, is_within, outermost, without_numbers

# Whether each of its styles is column-wise.
_IS_COLUMN = {
    **dict.fromkeys(("colwise", "unit_colwise", "packed_colwise", "colwise_gather_output", "embedding_colwise"), True),
    **dict.fromkeys(("rowwise", "unit_rowwise", "packed_rowwise", "rowwise_split_input", "embedding_rowwise"), False),
}
_WHOLE_STYLES = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "all_reduce", "sequence_parallel")
_PAIRED_STYLES = ("colwise", "unit_colwise", "rowwise", "unit_rowwise")


def declared_layers(planning: Planning) -> tuple[list[str], list[str], list[str]]:
    """The column-wise layers, the row-wise ones, and those of both that are declared to keep activations split."""
    styles: dict[str, str] = {}
    for name, module in planning.modules.items():
        # The plan of a model that lies inside another, as in a wrapper, is relative to it.
        plan = getattr(module, "_tp_plan", None)
        if isinstance(plan, dict):
            for inner, _ in module.named_modules():
                if style := plan.get(inner) or plan.get(without_numbers(inner).replace("{*}", "*")):
                    styles.setdefault(f"{name}.{inner}".lstrip("."), style)
    if not styles:
        raise ValueError(
            f"tp_plan is 'auto', but {type(planning.modules['']).__name__} declares no tensor-parallel plan. "
            "Name its layers in a TPPlanConfig"
        )
    layers, unknown = {}, []
    for name, module in planning.modules.items():
        if styles.get(name) in _IS_COLUMN and isinstance(module, nn.Linear | nn.Embedding):
            layers[name] = styles[name]
        elif name in styles and styles[name] not in _WHOLE_STYLES:
            unknown.append(name)
    experts = planning.matching("ep_plan.apply_modules", planning.config.ep_plan.apply_modules)
    for name in outermost(unknown):
        if not is_within(name, experts):
            planning.leave_whole(name, f"has the style {styles[name]!r}, which the engine does not apply to it")
    return (
        [name for name, style in layers.items() if _IS_COLUMN[style]],
        [name for name, style in layers.items() if not _IS_COLUMN[style]],
        [name for name, style in layers.items() if style in _PAIRED_STYLES],
    )
