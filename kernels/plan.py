"""Resolves a config into the launch that one call makes. Ranks that make the same call get the same plan."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..configs.algorithm import Algorithm
from ..configs.comm import CommConfig, name_of
from . import layout
from .catalog import ALGORITHMS, algorithm_of, codec_of, group_size_of
from .hierarchical import HIERARCHICAL
from .one_shot import ONE_SHOT
from .wire import DTYPES, Wire


class _Defaults(NamedTuple):
    tile: int
    chunk_bytes: int
    workspace_bytes: int
    spreads_small_messages: bool
    one_shot_bytes: int  # The most that a rank may receive in a one-shot, unquantized, for "auto" to choose it.
    network_chunk_bytes: int


_DEFAULTS = {
    # A tile's temporaries stay in L1 and a ring in L2. More programs cost a thread each, so they wait for more chunks.
    "cpu": _Defaults(2048, 256 << 10, 32 << 20, False, one_shot_bytes=0, network_chunk_bytes=1 << 20),
    # 8 warps with 32 values per thread. Kraken's crossover is 150 KB on 8 GPUs. None of this is tuned on a GPU.
    "cuda": _Defaults(8192, 256 << 10, 128 << 20, True, one_shot_bytes=8 * 150_000, network_chunk_bytes=16 << 20),
}
_UNENCODED_CHUNK_BYTES = 16 << 20  # With no codec to run beside the network, more chunks would only cost time.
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
    transport: str = "symmetric_memory"
    transport_reason: str = ""
    island_size: int | None = None  # What "auto" uses: the communicator's own setting, or the ranks of a machine.
    numa_size: int | None = None  # What "hierarchical" uses without that.
    machines: int = 1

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
    _collective: str = field(repr=False)
    _numel: int = field(repr=False)  # Of a shard, where the collective has shards.
    _algorithm: Algorithm = field(repr=False)
    _wire: Wire = field(repr=False)
    _piece_tiles: int = field(repr=False)

    def __str__(self) -> str:
        config = self.config
        summary = (
            f"{self._collective} by {name_of(config.algorithm)} over {config.transport}, {name_of(config.codec)} in "
            f"groups of {config.group_size}: {config.num_sm or 'any number of'} program(s), chunks of "
            f"{config.chunk_bytes} bytes, {self.wire_bytes} bytes sent per rank"
        )
        return "\n- ".join([summary, *self.reasons])


def default_tile(device_type: str, group_size: int) -> int:
    return max(_DEFAULTS[device_type].tile, group_size)


def plan_call(
    config: CommConfig, numel: int, dtype: torch.dtype, resources: Resources, collective: str = "all_reduce"
) -> Plan:
    """`numel` is the input's length."""
    world_size = resources.world_size
    reasons = ["one rank returns its input unquantized"] if world_size == 1 else []
    config, algorithm = _choose_path(config, numel * dtype.itemsize, resources, collective, reasons)
    numel = numel // world_size if collective == "reduce_scatter" else numel
    shards = world_size if algorithm.sharded else 1
    # A chunk is counted in the larger tensor, which outside an all-reduce has a piece for every rank.
    pieces = shards if collective == "all_reduce" else world_size

    fused, defaults = resources.transport == "symmetric_memory", _DEFAULTS[resources.device_type]
    wanted_bytes = config.chunk_bytes or (defaults.chunk_bytes if fused else defaults.network_chunk_bytes)
    if not (fused or config.chunk_bytes or collective == "all_reduce" or codec_of(config).bits):
        wanted_bytes = _UNENCODED_CHUNK_BYTES
    piece_values, group_size = wanted_bytes // (pieces * dtype.itemsize), group_size_of(config)
    tile = default_tile(resources.device_type, group_size)
    while fused and config.chunk_bytes and tile > max(piece_values, group_size, _SMALLEST_TILE):
        tile //= 2
    wire = Wire(codec_of(config), dtype, group_size, tile)
    tiles, piece_tiles = -(-numel // tile), max(1, piece_values // tile)
    shard_tiles = -(-tiles // shards)
    if tiles > _MOST_TILES:
        raise ValueError(f"{numel} elements are more than the kernels can index")

    programs, needed = None, 0
    if fused:
        unit_bytes = algorithm.slots * world_size * wire.PACKET_BYTES
        programs, piece_tiles = _fit(config, resources, unit_bytes, piece_tiles, shard_tiles, reasons)
        needed = workspace_bytes_for_half(programs * piece_tiles * unit_bytes)
    elif config.num_sm:
        reasons.append("num_sm: not used, because the stage kernels take one program per tile")
    chunk_bytes = piece_tiles * tile * pieces * dtype.itemsize
    if config.chunk_bytes not in (None, chunk_bytes):
        reasons.append(f"chunk_bytes: rounded to {pieces} piece(s) of whole tiles of {tile} values")
    resolved = replace(config, group_size=group_size, chunk_bytes=chunk_bytes, num_sm=programs)

    # A process group sends whole packets, and equal parts to every rank.
    sent = tiles * (wire.CODE_BYTES + wire.scale_bytes) if fused else shard_tiles * shards * wire.PACKET_BYTES
    receivers = min(1, world_size - 1) if collective == "permute" else world_size - 1
    wire_bytes = (2 if algorithm.sharded else 1) * receivers * sent // shards
    return Plan(resolved, tuple(reasons), needed, wire_bytes, collective, numel, algorithm, wire, piece_tiles)


def _choose_path(
    config: CommConfig, nbytes: int, resources: Resources, collective: str, reasons: list[str]
) -> tuple[CommConfig, Algorithm]:
    """Settles the transport, the islands and the algorithm."""
    world_size, fused = resources.world_size, resources.transport == "symmetric_memory"
    if config.transport not in ("auto", resources.transport):
        raise ValueError(f"transport={config.transport!r} is not the communicator's, which is {resources.transport}")
    if resources.transport_reason:
        reasons.append(f"transport: {resources.transport_reason}")
    island_size = config.ranks_per_numa or resources.island_size
    if name_of(config.algorithm) == "hierarchical":
        island_size = island_size or resources.numa_size
    algorithm = algorithm_of(replace(config, ranks_per_numa=island_size), world_size)

    if collective in ("reduce_scatter", "all_gather", "permute"):
        algorithm = ONE_SHOT
        reasons.append(f"algorithm: {collective} always makes one hop, whatever the islands")
    elif algorithm is HIERARCHICAL:
        reasons.append(f"algorithm: {world_size // (island_size or 1)} islands of {island_size} ranks")
        if not fused and island_size != resources.island_size:
            raise ValueError(f"over a process group, give ranks_per_numa={island_size} when making the communicator")
    elif name_of(config.algorithm) == "hierarchical":
        reasons.append("algorithm: flat, because the ranks form no islands of several ranks")
    elif config.algorithm == "auto":
        # A one-shot needs W times the workspace for the same chunk, so a chosen chunk size rules it out.
        limit = _DEFAULTS[resources.device_type].one_shot_bytes // world_size if fused and not config.chunk_bytes else 0
        algorithm = ONE_SHOT if nbytes < limit else algorithm
        reasons.append("algorithm: " + (f"one_shot is chosen below {limit} bytes" if limit else "two_shot sends least"))
    if not fused and algorithm not in ALGORITHMS.values():
        raise ValueError(f"{algorithm} is a kernel that signals its peers, so it needs transport='symmetric_memory'")
    choice = algorithm.name if algorithm in ALGORITHMS.values() else algorithm
    return replace(config, algorithm=choice, transport=resources.transport, ranks_per_numa=island_size), algorithm


def _fit(
    config: CommConfig, resources: Resources, unit_bytes: int, piece_tiles: int, shard_tiles: int, reasons: list[str]
) -> tuple[int, int]:
    """The programs and the tiles per piece. `unit_bytes` is the workspace that one program needs per tile."""
    programs = min(config.num_sm or resources.default_sm, resources.max_sm)
    if config.num_sm and programs < config.num_sm:
        reasons.append(f"num_sm: capped at {programs}, because programs that spin must all be resident")

    # What the caller left open gives way to the workspace. What the caller asked for must fit.
    room = resources.half_bytes // unit_bytes
    if config.chunk_bytes is None:
        piece_tiles = max(1, min(piece_tiles, room // programs))
    if config.num_sm is None:
        programs = max(1, min(programs, room // piece_tiles))
    if programs * piece_tiles > room:
        needed = workspace_bytes_for_half(programs * piece_tiles * unit_bytes)
        raise ValueError(
            f"chunk_bytes={config.chunk_bytes} with num_sm={config.num_sm} needs workspace_bytes={needed}, "
            f"and the communicator has {resources.workspace_bytes}"
        )

    if config.chunk_bytes is None and _DEFAULTS[resources.device_type].spreads_small_messages:
        piece_tiles = max(1, min(piece_tiles, -(-shard_tiles // programs)))
    chunks = max(1, -(-shard_tiles // piece_tiles))
    if chunks < programs:
        programs = chunks
        reasons.append(f"num_sm: the message has only {chunks} chunk(s)")
    if chunks > programs * _MOST_CHUNKS:
        raise ValueError("the message has too many chunks to count: raise chunk_bytes or num_sm")
    return programs, piece_tiles


def workspace_for(config: CommConfig, resources: Resources) -> int:
    """A workspace that suits `config` at every length and dtype, and is no smaller than the device's default."""
    defaults, world_size = _DEFAULTS[resources.device_type], resources.world_size
    needs = [defaults.workspace_bytes]
    if config.chunk_bytes or config.num_sm:
        # Enough elements to give every program a chunk.
        length = resources.max_sm * max(config.chunk_bytes or defaults.chunk_bytes, world_size * defaults.tile)
        needs += [plan_call(config, length, dtype, resources).workspace_bytes for dtype in DTYPES]
    return max(needs)


def workspace_bytes_for_half(half_bytes: int) -> int:
    return layout.CONTROL_BYTES + 2 * -(-half_bytes // _HALF_ALIGNMENT) * _HALF_ALIGNMENT
