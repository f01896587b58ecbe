"""The tile and the programs of an algorithm in tagged words, whose room is an inbox of fixed size."""

from typing import Any, NamedTuple

import torch
from triton import next_power_of_2

from ...configs.algorithm import Algorithm
from ...configs.comm import CommConfig, within_sm_budget
from ...configs.units import cdiv
from ..wire import Tiling, Wire
from ..workspace_layout import tagged_words
from .catalog import hops_of, largest_group_of, wire_of
from .resources import SMALL_MESSAGE_TILE, Resources, defaults_of

# The words of a batch of packets, and their addresses, must fit the registers.
_TILES = SMALL_MESSAGE_TILE, 2048, 4096
_FEEDBACK_TILES = _TILES[:2]
_BATCH_VALUES = 8 * 2048


class TaggedLaunch(NamedTuple):
    wire: Wire
    programs: int  # The most that can run, or 0 if not even one has room.
    step_values: int  # What they take in one step. Each further step costs a round trip.


def plan_tagged(
    config: CommConfig, algorithm: Algorithm, numel: int, dtype: torch.dtype, resources: Resources, **extras: Any
) -> TaggedLaunch:
    """The smallest tile that takes the message in one step, or else most of it. `extras` are fields of `Tiling`."""
    ranks, tiles = resources.world_size, _FEEDBACK_TILES if extras.get("has_feedback") else _TILES
    team, pieces = algorithm.programs_per_chunk(ranks), ranks if algorithm.sharded else 1
    # The few programs that suit a long message on PCIe would only add steps to a short one.
    wanted = min(config.num_sm or within_sm_budget(config, resources.default_sm), resources.max_sm)

    def launch_with(tile: int) -> TaggedLaunch:
        tile = max(tile, largest_group_of(config))
        batch = min(8, next_power_of_2(ranks), cdiv(_BATCH_VALUES, tile))
        wire = wire_of(config, Tiling(dtype, tile, resources.device_type, tagged=True, largest_batch=batch, **extras))
        room = tagged_words(ranks) // (algorithm.slots * max(hop.TAGGED_WORDS for hop in hops_of(algorithm, wire)))
        programs = min(wanted, team * min(room, max(1, wanted // team)))
        return TaggedLaunch(wire, programs, programs * pieces * tile // team)

    if config.chunk_bytes:
        fitting = [tile for tile in tiles if tile * pieces * dtype.itemsize <= config.chunk_bytes]
        launches = [launch_with(tile) for tile in reversed(fitting or tiles[:1])]
        return next((each for each in launches if each.programs), launches[-1])
    launches = [launch_with(tile) for tile in (tiles if defaults_of(resources).spreads_small_messages else tiles[:1])]
    return max(launches, key=lambda each: min(each.step_values, numel))
