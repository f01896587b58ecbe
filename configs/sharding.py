"""The collectives that one forward and backward pass should issue, by op and by sharding.

The names and the counts are those of TransformerEngine's distributed tests.
"""

import enum
from typing import Any

import torch

from .checks import require_positive_int

_MOST_RANKS = 8


class ShardingType(enum.Enum):
    """What is split: the batch (DP), the heads (TP_COL) or the rows of the scores (TP_ROW)."""

    DP = "dp"
    TP_COL = "tp_col"
    TP_ROW = "tp_row"
    DP_TP_COL = "dp_tp_col"
    DP_TP_ROW = "dp_tp_row"


class ShardingConfigs:
    """Each `*_refs` is a list of `(mesh_shape, mesh_names, sharding_type, [bias_type,] counts)`.

    `num_gpus` counts ranks, on any device, and is by default the number of GPUs. At most 8 are used.
    """

    def __init__(self, num_gpus: int | None = None) -> None:
        num_gpus = torch.cuda.device_count() if num_gpus is None else num_gpus
        if isinstance(num_gpus, int) and num_gpus < 2:
            raise ValueError(f"num_gpus must be 2 or more, not {num_gpus}")
        require_positive_int("num_gpus", num_gpus)
        self.device_count = ranks = min(num_gpus, _MOST_RANKS)
        self.softmax_types = ["scaled", "masked", "causal"]
        self.self_attn_bias_types = ["none", "pre_scale", "post_scale"]
        self.self_attn_mask_types = ["causal", "padding", "none"]
        self.cross_attn_mask_types = ["padding", "none"]

        meshes: list[tuple[Any, ...]] = [
            ((ranks, 1), ("dp", None), ShardingType.DP),
            ((ranks, 1), ("tp", None), ShardingType.TP_COL),
            ((ranks, 1), ("tp", None), ShardingType.TP_ROW),
        ]
        for shape, fewest in (((ranks // 2, 2), 4), ((2, ranks // 2), 6)):
            if ranks >= fewest and ranks % 2 == 0:
                meshes += [(shape, ("dp", "tp"), kind) for kind in (ShardingType.DP_TP_COL, ShardingType.DP_TP_ROW)]
        whole_rows = [mesh for mesh in meshes if not mesh[2].name.endswith("ROW")]

        # One all-reduce is the loss's. A parameter that the batch shares adds one, if the batch is split.
        self.layernorm_refs = [(*mesh, _counts(2 * _splits_batch(mesh))) for mesh in whole_rows]
        self.softmax_refs = [(*mesh, _counts(1)) for mesh in meshes]
        self.self_attn_refs = [
            (*mesh, bias, _counts(1 + (bias != "none" and _splits_batch(mesh))))
            for mesh in whole_rows
            for bias in self.self_attn_bias_types
        ]
        self.cross_attn_refs = [(*mesh, _counts(1)) for mesh in whole_rows]


def _splits_batch(mesh: tuple[Any, ...]) -> bool:
    return "dp" in mesh[1]


def _counts(all_reduces: int) -> dict[str, int]:
    return {"all-reduce": all_reduces, "other": 0}
