"""The rules between the sizes of a `Mapping`."""

import math
from typing import Any

from ..checks import require_positive_int

_DERIVE = -1
_DERIVABLE = ("moe_cluster_size", "moe_tp_size", "moe_ep_size", "attn_tp_size", "attn_cp_size")
SWITCHES = ("auto_parallel", "enable_attention_dp", "cp_innermost")
WORLD_FACTORS = ("tp_size", "pp_size", "cp_size")


def resolve_sizes(given: dict[str, Any]) -> dict[str, int]:
    """Checks a mapping's fields, and returns the sizes that may be left as -1, filled in."""
    for name in SWITCHES:
        if not isinstance(given[name], bool):
            raise TypeError(f"{name} must be True or False, not {given[name]!r}")
    for name in (*WORLD_FACTORS, "world_size", "gpus_per_node"):
        require_positive_int(name, given[name])
    for name in _DERIVABLE:
        if given[name] != _DERIVE:
            require_positive_int(f"{name}, unless it is -1 (derive),", given[name])
    if (island := given["ranks_per_numa"]) is not None:
        require_positive_int("ranks_per_numa", island)
        if given["gpus_per_node"] % island:
            raise ValueError(f"ranks_per_numa ({island}) must divide gpus_per_node ({given['gpus_per_node']})")

    factors = {name: given[name] for name in WORLD_FACTORS}
    if not given["auto_parallel"]:
        _complete(factors, "world_size", given["world_size"])
    elif set(factors.values()) != {1}:
        raise ValueError(f"auto_parallel needs sizes of 1, not {_listed(factors)}")

    if given["attn_cp_size"] not in (_DERIVE, 1):
        raise ValueError(f"attn_cp_size must be 1, not {given['attn_cp_size']}: only Ulysses attention is laid out")
    attention = {"attn_tp_size": given["attn_tp_size"], "attn_cp_size": 1}
    return _moe_sizes(given) | _complete(attention, "tp_size * cp_size", given["tp_size"] * given["cp_size"])


def _moe_sizes(given: dict[str, Any]) -> dict[str, int]:
    sizes = {name: given[name] for name in ("moe_tp_size", "moe_ep_size", "moe_cluster_size")}
    if sizes["moe_cluster_size"] == _DERIVE:
        sizes["moe_cluster_size"] = 1
    if sizes["moe_tp_size"] == sizes["moe_ep_size"] == _DERIVE:
        sizes["moe_ep_size"] = 1
    sizes = _complete(sizes, "tp_size", given["tp_size"])
    for name, size in {"cp_size": given["cp_size"], "moe_cluster_size": sizes["moe_cluster_size"]}.items():
        if sizes["moe_ep_size"] > 1 and size > 1:
            raise ValueError(f"moe_ep_size={sizes['moe_ep_size']} cannot be combined with {name}={size}")
    return sizes


def _complete(factors: dict[str, int], total_name: str, total: int) -> dict[str, int]:
    """Factors whose product is `total`. At most one is left to derive."""
    known = {name: size for name, size in factors.items() if size != _DERIVE}
    product = math.prod(known.values())
    if known == factors and product != total:
        raise ValueError(f"{total_name} is {total}, but must be {product}, the product of {_listed(known)}")
    if total % product:
        raise ValueError(f"{total_name} is {total}, but must be a multiple of {product}, for {_listed(known)}")
    return {name: known.get(name, total // product) for name in factors}


def _listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
