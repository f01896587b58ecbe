"""Resolves a config into the launch of a GEMM that is fused with a collective, or into the reason that it cannot be."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from ..configs.comm import CommConfig
from .chunks import RING_SLOTS
from .float_codecs import NONE
from .gemm import BLOCK_COLUMNS
from .one_shot import ONE_SHOT
from .plan import Plan, Resources, plan_call, workspace_bytes_for_half
from .two_shot import TWO_SHOT
from .wire import Wire

_BLOCK_ROWS = 64  # With 128, the codecs and the accumulator together spill registers.
_SHORT_BLOCK_ROWS = 32  # For the few tokens of a decoding step.
_COLUMNS: int = BLOCK_COLUMNS.value


@dataclass(frozen=True, repr=False)
class GemmPlan(Plan):
    """`config.num_sm` counts the programs that communicate. With no `_programs`, nothing is fused."""

    _programs: int = 0
    _block_rows: int = 0
    _warps: int = 8


def plan_gemm_reduce(
    config: CommConfig, rows: int, columns: int, dtype: torch.dtype, resources: Resources, collective: str
) -> GemmPlan:
    """The all-reduce or reduce-scatter of a product of this shape."""
    plan, ranks = plan_call(config, rows * columns, dtype, resources, collective), resources.world_size
    codec, group = plan._wire.codec, _COLUMNS if plan._wire.codec is NONE else plan._wire.GROUP
    if obstacle := _obstacle(resources):
        return _apart(plan, obstacle)
    if plan._algorithm not in (TWO_SHOT, ONE_SHOT):
        return _apart(plan, f"the fused kernel is a two-shot, not {plan._algorithm.name}")
    if codec is not NONE and (_COLUMNS % group or columns % group):
        return _apart(plan, f"group_size {group} must divide both {_COLUMNS} and the {columns} columns")

    bands = ranks if collective == "reduce_scatter" else 1
    block_rows = _block_rows(rows // bands, dtype, resources)
    wire = Wire(codec, dtype, group, block_rows * _COLUMNS)
    tiles = bands * -(-(rows // bands) // block_rows) * -(-columns // _COLUMNS)
    program_bytes = RING_SLOTS.value * (ranks + 1) * wire.PACKET_BYTES
    wanted = min(config.num_sm or _all_programs(resources), resources.max_sm, max(1, tiles))
    if not (programs := min(wanted, resources.half_bytes // program_bytes)):
        return _apart(plan, f"that needs workspace_bytes={workspace_bytes_for_half(program_bytes)}")
    reasons = [f"chunk_bytes: a chunk is one tile of the product, {block_rows} by {_COLUMNS}, sent from the epilogue"]
    if programs < wanted:
        reasons.append(
            f"num_sm: {wanted} would need workspace_bytes={workspace_bytes_for_half(wanted * program_bytes)}"
        )
    hops = 2 if collective == "all_reduce" else 1
    return _extended(
        plan,
        config=replace(plan.config, algorithm="two_shot", num_sm=programs, chunk_bytes=wire.TILE * dtype.itemsize),
        reasons=tuple(reasons),
        workspace_bytes=workspace_bytes_for_half(programs * program_bytes),
        wire_bytes=hops * (ranks - 1) * tiles * (wire.CODE_BYTES + wire.scale_bytes) // ranks,
        _wire=wire,
        _programs=programs,
        _block_rows=block_rows,
        _warps=wire.num_warps,
    )


def plan_gather_gemm(
    config: CommConfig, shard_rows: int, depth: int, dtype: torch.dtype, resources: Resources
) -> GemmPlan:
    """The all-gather of shards of this shape."""
    if obstacle := _obstacle(resources) or ("a rank has room for only one program" * (resources.max_sm < 2)):
        return _apart(plan_call(config, shard_rows * depth, dtype, resources, "all_gather"), obstacle)
    # Movers and multipliers spin, so all must be resident together.
    plan = plan_call(config, shard_rows * depth, dtype, replace(resources, max_sm=resources.max_sm // 2), "all_gather")
    movers = plan.config.num_sm or 1
    programs = min(resources.max_sm, movers + _all_programs(resources))
    return _extended(plan, _programs=programs, _block_rows=_block_rows(shard_rows, dtype, resources))


def _obstacle(resources: Resources) -> str | None:
    if resources.world_size == 1:
        return "there is one rank"
    return None if resources.transport == "symmetric_memory" else "a kernel can signal only over symmetric memory"


def _all_programs(resources: Resources) -> int:
    return resources.max_sm if resources.device_type == "cuda" else resources.default_sm


def _block_rows(rows: int, dtype: torch.dtype, resources: Resources) -> int:
    # An fp32 operand takes twice the registers.
    is_short = rows <= _SHORT_BLOCK_ROWS or (dtype == torch.float32 and resources.device_type == "cuda")
    return _SHORT_BLOCK_ROWS if is_short else _BLOCK_ROWS


def _apart(plan: Plan, obstacle: str) -> GemmPlan:
    return _extended(plan, reasons=(f"not fused with the GEMM, because {obstacle}", *plan.reasons))


def _extended(plan: Plan, **changes: Any) -> GemmPlan:
    return GemmPlan(**{field.name: getattr(plan, field.name) for field in fields(plan)} | changes)
