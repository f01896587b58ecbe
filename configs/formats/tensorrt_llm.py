"""Finds and reads the `mapping` block that TensorRT-LLM writes into `config.json`."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ..checks import as_bool, nearest_name, require_mapping, require_positive_int
from ..mapping.sizes import SWITCHES, WORLD_FACTORS
from .config_files import FilePath, dotted, errors_in, find_blocks, read_document

# Newer releases write these. Each is off at the values listed, as it is when null.
_NEWER_KEYS: dict[str, tuple[Any, ...]] = {
    "enable_lm_head_tp_in_adp": (False,),
    "dwdp_size": (0, 1),
    "dwdp_rank": (0,),
    "helix_repurposed_cp_size": (0, 1),
    "helix_repurposed_cp_config": ({},),
    "pp_partition": (),
    "dp_size": (1,),
}
_TYPO_LIKENESS = 0.8


def read_block(path: FilePath) -> Mapping[str, Any]:
    """A checkpoint has it at the top and an engine under `pretrained_config`. A file may also be just the block."""

    def has_sizes(block: Mapping[Any, Any]) -> bool:
        return any(name in block for name in ("world_size", *WORLD_FACTORS))

    document = read_document(path)
    with errors_in(path):
        blocks = find_blocks(document, lambda key, block: key == "mapping" and has_sizes(block))
        blocks = blocks or find_blocks(document, lambda key, block: key == "mapping" or (not key and has_sizes(block)))
        if not blocks:
            raise ValueError(
                "there is no 'mapping' block, as in the config.json of a TensorRT-LLM checkpoint or engine"
            )
        first, *others = blocks.values()
        if any(other != first for other in others):
            raise ValueError(
                f"the blocks {' and '.join(map(dotted, blocks))} differ: pass one of them to Mapping.from_dict"
            )
    return first


def arguments_of(block: Mapping[str, Any], valid: Sequence[str], prefix: str = "") -> dict[str, Any]:
    """The keywords of a `Mapping`. A null counts as omitted."""
    require_mapping("mapping", block)
    arguments = {}
    for key, value in block.items():
        if key in valid:
            if value is not None:
                arguments[key] = as_bool(key, value) if key in SWITCHES else value
        elif key not in _NEWER_KEYS:
            nearest = nearest_name(key, valid, _TYPO_LIKENESS)
            if nearest and nearest not in block:
                raise ValueError(f"unknown key {key!r}. Did you mean {nearest!r}?")
            # If the name that it resembles is there too, it is more likely a newer release's key than a typo.
            hint = f" (the nearest is {nearest!r})" if nearest else ""
            warnings.warn(f"{prefix}ignoring the unknown key {key!r}{hint}", stacklevel=3)
        elif value is not None and value not in _NEWER_KEYS[key]:
            warnings.warn(f"{prefix}ignoring {key}={value!r}, which this Mapping does not lay out", stacklevel=3)
    return arguments


def with_world_size(arguments: dict[str, Any]) -> dict[str, Any]:
    """An omitted `world_size` is the product of TP, PP and CP."""
    factors = {name: arguments.get(name, 1) for name in WORLD_FACTORS}
    for name, size in factors.items():
        require_positive_int(name, size)
    return {"world_size": math.prod(factors.values())} | arguments


def warn_if_order_is_open(path: FilePath, arguments: Mapping[str, Any]) -> None:
    """No key says whether TP or CP varies fastest. But `auto_parallel` was removed before the two were swapped."""
    order_matters = arguments.get("tp_size", 1) > 1 and arguments.get("cp_size", 1) > 1
    if order_matters and "cp_innermost" not in arguments and "auto_parallel" not in arguments:
        warnings.warn(
            f"{path} does not say whether TP or CP varies fastest, so TP is assumed. "
            "Newer releases of TensorRT-LLM mean CP: set cp_innermost either way",
            stacklevel=3,
        )
