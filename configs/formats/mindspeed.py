"""Translates a MindSpeed-LLM training file, which has keys and defaults of its own, into a config's fields."""

from collections.abc import Mapping
from typing import Any

from ..checks import nearest_name, require_known_keys, require_mapping, require_positive_int
from ..engine.module_patterns import checked_patterns
from .config_files import errors_in

_LAYERS, _EXPERTS = ["model.layers.{*}"], ["model.layers.{*}.mlp.experts"]
# Each key of the `parallel` section: the field that it sets, and its default.
_PARALLEL: dict[str, tuple[str, Any]] = {
    "fsdp_size": ("fully_shard_parallel_size", 1),
    "tp_size": ("tensor_parallel_size", 1),
    "cp_size": ("context_parallel_size", 1),
    "ep_size": ("expert_parallel_size", 1),
    "ep_fsdp_size": ("expert_fully_shard_parallel_size", 1),
    "cp_type": ("context_parallel_type", "ulysses"),
    "recompute": ("recompute", False),
    "recompute_modules": ("recompute_plan", _LAYERS),
    "fsdp_modules": ("fsdp_plan.apply_modules", [*_LAYERS, "model.embed_tokens", "lm_head"]),
    "ignored_modules": ("fsdp_plan.ignored_modules", []),
    "param_dtype": ("fsdp_plan.param_dtype", "bf16"),
    "reduce_dtype": ("fsdp_plan.reduce_dtype", "fp32"),
    "num_to_forward_prefetch": ("fsdp_plan.num_to_forward_prefetch", 1),
    "num_to_backward_prefetch": ("fsdp_plan.num_to_backward_prefetch", 1),
    "tp_colwise": ("tp_plan.colwise_parallel", [f"*.{name}_proj" for name in ("q", "k", "v", "gate", "up")]),
    "tp_rowwise": ("tp_plan.rowwise_parallel", ["*.o_proj", "*.down_proj"]),
    "ep_modules": ("ep_plan.apply_modules", _EXPERTS),
    "ep_fsdp_modules": ("ep_plan.apply_efsdp_modules", []),
    "ep_dispatcher": ("ep_plan.dispatcher", "eager"),
    "comm_plan": ("comm_plan", None),
}
_SHARDING = {"reshard_after_forward": True, "shard_placement_fn": None}
_SWITCHES = {
    "recompute_modules": ["recompute"],
    "tp_colwise": ["tp_size"],
    "tp_rowwise": ["tp_size"],
    "ep_modules": ["ep_size", "ep_fsdp_size"],
}
_MODEL = {
    **{name: name for name in ("quant_format", "quant_recipe", "quant_apply_modules", "quant_ignored_modules")},
    **{name: name for name in ("converters", "quant_gmm", "gemm_gradient_accumulation_fusion")},
    "quant_block_size": "block_size",
    "quant_converters": "converters",
    "quant_recipe_name": "quant_recipe",
}


def settings_of_trainer_file(document: Mapping[str, Any]) -> dict[str, Any]:
    if "parallel" not in document and (typos := [key for key in document if nearest_name(key, ["parallel"], 0.8)]):
        require_known_keys(typos, ["parallel"], "section")
    parallel, model = (_section(document, name) for name in ("parallel", "model"))
    settings: dict[str, Any] = {}
    with errors_in("parallel"):
        require_known_keys(parallel, [*_PARALLEL, *_SHARDING])
        for key, (field, default) in _PARALLEL.items():
            value = parallel.get(key, default if _is_switched_on(key, parallel) else None)
            if key.endswith("_size"):
                require_positive_int(key, value)
            plan, _, name = field.rpartition(".")
            (settings.setdefault(plan, {}) if plan else settings)[name] = value
        patterns = checked_patterns("fsdp_modules", settings["fsdp_plan"]["apply_modules"])
    keywords = {key: parallel.get(key, default) for key, default in _SHARDING.items()}
    settings["fsdp_plan"]["apply_modules"] = {
        pattern: keywords | ({"shard_placement_fn": None} if position else {})
        for position, pattern in enumerate(patterns)
    }
    with errors_in("model"):
        require_known_keys([key for key in model if str(key).startswith("quant_")], _MODEL)
    quantization = {field: model[key] for key, field in _MODEL.items() if key in model}
    defaults = {"quant_ignored_modules": ["lm_head"]} if quantization.get("quant_recipe") else {}
    return settings | {"quantization_plan": defaults | quantization}


def _is_switched_on(key: str, parallel: Mapping[str, Any]) -> bool:
    """A default for something that is off would only draw a warning that it has no effect."""
    switches = _SWITCHES.get(key)
    return not switches or any(parallel.get(each, _PARALLEL[each][1]) != _PARALLEL[each][1] for each in switches)


def _section(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    """These files write Python's None, which YAML reads as text. Like null, it leaves the default."""
    require_mapping(name, section := document.get(name) or {})
    return {key: value for key, value in section.items() if value not in (None, "None")}
