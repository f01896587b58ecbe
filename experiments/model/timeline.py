"""The modelled timeline of a call: the marks of its emulated programs, replayed with a system's times."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ...configs.units import cdiv
from ...kernels.launch.plan import LaunchDescriptor
from .counts import BATCH, emulate_shapes
from .critical_path import Mark, Program, Work, replay
from .systems import System

Times = dict[Program, list[tuple[str, float]]]  # Each mark's name and time, in microseconds.
MOST_EMULATED_TILES = 4096


def model_plan(system: System, plan: LaunchDescriptor, prices: Work) -> Times:
    """Programs with as many chunks are alike, so only a few are emulated. Long pieces are scaled from short ones."""
    programs, shards, tiles = (
        plan.config.num_sm or 1,
        plan.world_size if plan.algorithm.sharded else 1,
        plan.piece_tiles,
    )
    shard_tiles = cdiv(plan.numel, plan.wire.TILE * shards)
    tiles, chunks = min(tiles, shard_tiles), cdiv(shard_tiles, tiles)
    team = min(programs, plan.algorithm.programs_per_chunk(plan.world_size))
    chunks_of = [cdiv(chunks - program // team, programs // team) for program in range(programs)]
    lengths = [tiles] if tiles <= 3 * BATCH else [BATCH, 2 * BATCH]
    if (emulated := sum(set(chunks_of)) * sum(lengths) * shards * plan.world_size) > MOST_EMULATED_TILES:
        raise ValueError(
            f"this timeline would emulate {emulated} tiles, and the limit is {MOST_EMULATED_TILES}: "
            "take a shorter message, fewer ranks, or more SMs"
        )
    times: Times = {}
    for count in set(chunks_of):
        first, *second = emulate_shapes(plan, [(count, each) for each in lengths], system.architecture)
        marks = _extrapolated(first, second[0], tiles / BATCH - 1) if second else first
        for (rank, number), own in model_calls(system, [marks], prices, programs, team).items():
            times |= {(rank, program): own for program in range(number, programs, team) if chunks_of[program] == count}
    return times


def model_calls(
    system: System,
    calls: Iterable[Mapping[Program, Sequence[Mark]]],
    prices: Work,
    programs: int | None = None,
    team: int = 1,
) -> Times:
    """One after another. `programs` share each link equally, and are by default those that have marks.

    In each hop, only one program of a `team` sends to a given rank.
    """
    times: Times = {}
    starts_us: dict[int, float] = {}
    for marks in calls:
        link_of = functools.partial(_link, system, programs or 1 + max(number for _, number in marks), team)
        moments = replay(marks, prices, link_of, starts_us)
        for program, own in marks.items():
            times.setdefault(program, []).extend(
                (mark.name, at.time_us) for mark, at in zip(own, moments[program], strict=True)
            )
            starts_us[program[0]] = max(starts_us.get(program[0], 0), moments[program][-1].time_us + system.launch_us)
    return times


def _link(system: System, programs: int, team: int, sender: int, receiver: int) -> tuple[str, float]:
    name, gbps = "own", system.link_gbps
    if (size := system.island_size) and sender // size != receiver // size:
        name, gbps = "between islands", system.between_islands_gbps / size
    if team > 1:  # Each peer gets its part of the link, which one program of each team shares.
        return f"{name} to {receiver}", programs / team * (team - 1) / gbps / 1e3
    return name, programs / gbps / 1e3


def _extrapolated(
    short: Mapping[Program, Sequence[Mark]], long: Mapping[Program, Sequence[Mark]], factor: float
) -> dict[Program, list[Mark]]:
    """`short`, plus so many times what `long` has more."""

    def grown(before: float, after: float) -> float:
        return max(after, before + factor * (after - before))

    def mark(before: Mark, after: Mark) -> Mark:
        sent = {rank: grown(Counter(before.sent)[rank], count) for rank, count in after.sent.items()}
        return after._replace(work=Work(*map(grown, before.work, after.work)), sent=sent)

    if any([each.name for each in short[program]] != [each.name for each in own] for program, own in long.items()):
        raise ValueError(
            "this kernel's spans depend on a piece's length: lower chunk_bytes, to 12 tiles per piece or fewer"
        )
    return {program: list(map(mark, short[program], own)) for program, own in long.items()}
