"""Resolves a config into the launch that one call makes. Ranks that make the same call get the same plan."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..configs.algorithm import Algorithm
from ..configs.comm import CommConfig, name_of
from ..toolchain.specialization import Int32, Int64
from . import layout
from .catalog import algorithm_of, codec_of, group_size_of
from .wire import DTYPES, Wire


class _Defaults(NamedTuple):
    tile: int
    chunk_bytes: int
    workspace_bytes: int
    spreads_small_messages: bool


_DEFAULTS = {
    # A tile's temporaries stay in L1 and a ring in L2. More programs cost a thread each, so they wait for more chunks.
    "cpu": _Defaults(2048, 256 << 10, 32 << 20, spreads_small_messages=False),
    # 8 warps with 32 values per thread. These have not been tuned on a GPU.
    "cuda": _Defaults(8192, 256 << 10, 128 << 20, spreads_small_messages=True),
}
_SMALLEST_TILE = 512
_HALF_ALIGNMENT = 256
_MOST_CHUNKS = 2**layout.COUNT_BITS.value - 16  # Per program. An algorithm's last steps count a little further.
_MOST_TILES = 2**30


@dataclass(frozen=True)
class Resources:
    """What all ranks of a communicator have agreed that they have."""

    device_type: str
    world_size: int
    default_sm: int
    max_sm: int
    workspace_bytes: int | None = None  # None: as much as it takes.

    @property
    def half_bytes(self) -> int:
        """The data bytes that one call may use."""
        total = 2**62 if self.workspace_bytes is None else self.workspace_bytes
        return (total - layout.CONTROL_BYTES) // 2 // _HALF_ALIGNMENT * _HALF_ALIGNMENT


@dataclass(frozen=True)
class Plan:
    """The path that a call takes.

    Attributes:
        config: The config with every choice made.
        reasons: Why each field has a value that was not asked for.
        workspace_bytes: The smallest workspace that this path fits.
        wire_bytes: What a rank sends to its peers, averaged over the ranks.
    """

    config: CommConfig
    reasons: tuple[str, ...]
    workspace_bytes: int
    wire_bytes: int
    _algorithm: Algorithm = field(repr=False)
    _wire: Wire = field(repr=False)
    _piece_tiles: int = field(repr=False)

    def __str__(self) -> str:
        config = self.config
        summary = (
            f"{name_of(config.algorithm)} over {config.transport}, {name_of(config.codec)} in groups of "
            f"{config.group_size}: {config.num_sm} program(s), chunks of {config.chunk_bytes} bytes, "
            f"{self.wire_bytes} bytes sent per rank"
        )
        return "\n- ".join([summary, *self.reasons])


def default_tile(device_type: str, group_size: int) -> int:
    return max(_DEFAULTS[device_type].tile, group_size)


def plan_all_reduce(config: CommConfig, numel: int, dtype: torch.dtype, resources: Resources) -> Plan:
    world_size, defaults = resources.world_size, _DEFAULTS[resources.device_type]
    algorithm, group_size = algorithm_of(config), group_size_of(config)
    if config.ranks_per_numa and world_size % config.ranks_per_numa:
        raise ValueError(f"ranks_per_numa={config.ranks_per_numa} does not divide the {world_size} ranks")
    reasons = ["one rank returns its input unquantized"] if world_size == 1 else []
    if config.algorithm == "auto":
        reasons.append(f"algorithm: {algorithm.name} sends the fewest bytes")

    piece_values = (config.chunk_bytes or defaults.chunk_bytes) // (world_size * dtype.itemsize)
    tile = default_tile(resources.device_type, group_size)
    while config.chunk_bytes and tile > max(piece_values, group_size, _SMALLEST_TILE):
        tile //= 2
    wire = Wire(codec_of(config), dtype, group_size, tile)
    piece_tiles = max(1, piece_values // tile)
    programs = min(config.num_sm or resources.default_sm, resources.max_sm)
    if config.num_sm and programs < config.num_sm:
        reasons.append(f"num_sm: capped at {programs}, because programs that spin must all be resident")

    # What the caller left open gives way to the workspace. What the caller asked for must fit.
    unit_bytes = algorithm.slots * world_size * wire.PACKET_BYTES
    room = resources.half_bytes // unit_bytes
    if config.chunk_bytes is None:
        piece_tiles = max(1, min(piece_tiles, room // programs))
    if config.num_sm is None:
        programs = max(1, min(programs, room // piece_tiles))
    if programs * piece_tiles > room:
        raise ValueError(
            f"chunk_bytes={config.chunk_bytes} with num_sm={config.num_sm} needs "
            f"workspace_bytes={_workspace_bytes(programs * piece_tiles * unit_bytes)}, and the communicator has "
            f"{resources.workspace_bytes}"
        )

    tiles = -(-numel // tile)
    shard_tiles = -(-tiles // world_size)
    if config.chunk_bytes is None and defaults.spreads_small_messages:
        piece_tiles = max(1, min(piece_tiles, -(-shard_tiles // programs)))
    chunks = max(1, -(-shard_tiles // piece_tiles))
    if chunks < programs:
        programs = chunks
        reasons.append(f"num_sm: the message has only {chunks} chunk(s)")
    if chunks > programs * _MOST_CHUNKS or tiles > _MOST_TILES:
        raise ValueError(f"{numel} elements make too many chunks to count: raise chunk_bytes or num_sm")

    chunk_bytes = piece_tiles * tile * world_size * dtype.itemsize
    if config.chunk_bytes not in (None, chunk_bytes):
        reasons.append(f"chunk_bytes: rounded to whole tiles of {tile} values for each of {world_size} ranks")
    resolved = replace(
        config,
        algorithm=algorithm.name if config.algorithm == "auto" else config.algorithm,
        transport="symmetric_memory",
        group_size=group_size,
        chunk_bytes=chunk_bytes,
        num_sm=programs,
    )
    needed = _workspace_bytes(programs * piece_tiles * unit_bytes)
    wire_bytes = 2 * (world_size - 1) * tiles * (wire.CODE_BYTES + wire.scale_bytes) // world_size
    return Plan(resolved, tuple(reasons), needed, wire_bytes, algorithm, wire, piece_tiles)


def kernel_arguments(plan: Plan, numel: int, op: str) -> tuple[Any, ...]:
    """An algorithm's arguments after its two tensors."""
    return Int64(numel), Int32(plan._piece_tiles), tl.constexpr(op == "avg"), tl.constexpr(plan._wire)


def workspace_for(config: CommConfig, resources: Resources) -> int:
    """A workspace that suits `config` at every length and dtype, and is no smaller than the device's default."""
    needs = [_DEFAULTS[resources.device_type].workspace_bytes]
    if config.chunk_bytes or config.num_sm:
        long_message = resources.max_sm * (config.chunk_bytes or _DEFAULTS[resources.device_type].chunk_bytes)
        long_message = max(long_message, resources.max_sm * resources.world_size * default_tile("cuda", 1))
        needs += [plan_all_reduce(config, long_message, dtype, resources).workspace_bytes for dtype in DTYPES]
    return max(needs)


def _workspace_bytes(half_bytes: int) -> int:
    return layout.CONTROL_BYTES + 2 * -(-half_bytes // _HALF_ALIGNMENT) * _HALF_ALIGNMENT
