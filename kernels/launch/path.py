"""Chooses the transport, the islands and the algorithm of a call."""

from dataclasses import replace

import torch

from ...configs.algorithm import Algorithm
from ...configs.comm import CommConfig, name_of
from ..all_reduce.hierarchical import HIERARCHICAL
from ..all_reduce.low_latency import LOW_LATENCY
from ..all_reduce.one_shot import ONE_SHOT
from ..all_reduce.two_shot import TWO_SHOT
from ..all_reduce.two_shot_pcie import TWO_SHOT_PCIE
from .catalog import ALGORITHMS, algorithm_of, bits_per_value, codecs_of
from .collectives import Collective
from .resources import (
    NETWORK_ONE_SHOT_BYTES,
    Resources,
    defaults_of,
    room_for_tagged,
    tagged_wire,
    wanted_programs,
)

_ONE_SHOT_BYTES_OVER_PCIE = 32 << 10  # FlashInfer's crossover there.
_OVER_PROCESS_GROUP = {LOW_LATENCY: ONE_SHOT, TWO_SHOT_PCIE: TWO_SHOT}  # They differ only in how a kernel signals.


def choose_path(
    config: CommConfig,
    numel: int,
    dtype: torch.dtype,
    resources: Resources,
    collective: Collective,
    is_by_rows: bool,
    reasons: list[str],
) -> tuple[CommConfig, Algorithm]:
    """Settles the transport, the islands and the algorithm."""
    world_size, fused = resources.world_size, resources.can_signal
    if config.transport not in ("auto", resources.transport):
        raise ValueError(f"transport={config.transport!r} is not the communicator's, which is {resources.transport}")
    if resources.transport_reason:
        reasons.append(f"transport: {resources.transport_reason}")
    island_size = config.ranks_per_numa or resources.island_size
    if name_of(config.algorithm) == "hierarchical":
        island_size = island_size or resources.numa_size
    elif config.algorithm == "auto" and not collective.is_one_hop and not island_size:
        if island_size := resources.pcie_island_size:
            reasons.append(f"ranks_per_numa: the GPUs hang from {world_size // island_size} sockets")
    algorithm = algorithm_of(replace(config, ranks_per_numa=island_size), world_size)

    if collective.is_one_hop and algorithm not in ALGORITHMS.values():
        raise ValueError(
            f"{algorithm} is an all-reduce, so it cannot run {collective.name}: "
            "give this call, or the communicator of its layer or hook, a config with algorithm='auto'"
        )
    if collective.is_one_hop:
        algorithm = ONE_SHOT
        reasons.append(f"algorithm: {collective.name} always makes one hop, whatever the islands")
    elif algorithm is HIERARCHICAL:
        reasons.append(f"algorithm: {world_size // (island_size or 1)} islands of {island_size} ranks")
        if not fused and island_size != resources.island_size:
            raise ValueError(f"over a process group, give ranks_per_numa={island_size} when making the communicator")
    elif name_of(config.algorithm) == "hierarchical":
        reasons.append("algorithm: flat, because the ranks form no islands of several ranks")
    elif config.algorithm == "auto":
        algorithm, reason = _choose_flat(config, numel, dtype, resources, algorithm, is_by_rows)
        reasons.append(f"algorithm: {reason}")
    if not fused and algorithm in _OVER_PROCESS_GROUP:
        reasons.append(f"algorithm: {algorithm.name} needs symmetric memory")
        algorithm = _OVER_PROCESS_GROUP[algorithm]
    if not fused and algorithm not in ALGORITHMS.values():
        raise ValueError(f"{algorithm} is a kernel that signals its peers, so it needs transport='symmetric_memory'")
    choice = algorithm.name if algorithm in ALGORITHMS.values() else algorithm
    return replace(config, algorithm=choice, transport=resources.transport, ranks_per_numa=island_size), algorithm


def _choose_flat(
    config: CommConfig, numel: int, dtype: torch.dtype, resources: Resources, two_shot: Algorithm, is_by_rows: bool
) -> tuple[Algorithm, str]:
    """All of these give the same bits."""
    # A one-shot needs W times the workspace for the same chunk, so a chosen chunk size rules it out.
    limit = defaults_of(resources).one_shot_bytes // resources.world_size
    limit = _ONE_SHOT_BYTES_OVER_PCIE if resources.over_pcie else limit
    limit = limit if resources.can_signal else NETWORK_ONE_SHOT_BYTES // resources.world_size
    limit = 0 if config.chunk_bytes else limit
    if numel * dtype.itemsize >= limit:
        ranks, rounds_sums = resources.world_size, codecs_of(config)[1].bits
        if not rounds_sums and (ranks - 1) * bits_per_value(config, dtype) < 8 * dtype.itemsize:
            if ranks == 2 or not config.chunk_bytes:
                return ONE_SHOT, "one_shot sends least, because a two-shot's sums would travel unquantized"
        if resources.over_pcie and resources.can_signal:
            return TWO_SHOT_PCIE, "the GPUs are joined by PCIe, so few programs write to one peer at a time"
        return two_shot, f"a single hop is chosen below {limit} bytes" if limit else "two_shot sends least"
    wire = tagged_wire(config, dtype, resources)
    programs = min(wanted_programs(config, resources), room_for_tagged(resources, LOW_LATENCY, wire))
    # Each further step of low_latency costs a round trip, and a row takes several.
    if numel <= programs * wire.TILE and programs and resources.can_signal and not is_by_rows:
        return LOW_LATENCY, f"low_latency sends up to {programs * wire.TILE * dtype.itemsize} bytes in one step"
    return ONE_SHOT, f"one_shot is chosen below {limit} bytes"
