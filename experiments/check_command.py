"""`thinreduce check`."""

import argparse
import itertools
from dataclasses import replace
from typing import Any

import torch

from ..configs.comm import CommConfig
from ..kernels.reference import (
    reference_all_gather,
    reference_all_reduce,
    reference_matmul_all_reduce,
    reference_permute,
    reference_reduce_scatter,
)
from ..parallel.checking import check
from ..parallel.communicator import Communicator
from ..toolchain.check.errors import CheckError
from .flags import add_config_flags, comma_list, configs_from, describe_config
from .user_files import as_config_fields, load_object
from .workload import WrongResultError

# Chunks per program, programs, tiles per piece, and whether it is in place. Eight chunks take every ring round twice.
_CALLS = [(8, 2, 1, False), (8, 2, 1, True), (1, 1, 1, False), (0, 1, 1, False), (4, 1, 2, True), (1, 3, 1, False)]


_EVERY_ALGORITHM = [
    CommConfig(),
    CommConfig(algorithm="one_shot"),
    CommConfig(algorithm="hierarchical", ranks_per_numa=2),
]


def mixed_calls(comm: Communicator) -> int:
    """Back-to-back all-reduces that wrap the rings, end in partial tiles and change the workspace's layout.

    Each is compared with the reference. Returns the number of calls.
    """
    plan = comm.explain(torch.empty(0, dtype=torch.bfloat16), replace(comm.config, chunk_bytes=None))
    tile, pieces = plan._wire.TILE, comm.world_size if plan._algorithm.sharded else 1
    generator = torch.Generator().manual_seed(0)
    for chunks, programs, piece_tiles, in_place in _CALLS:
        chunk_bytes = comm.config.chunk_bytes or 2 * tile * piece_tiles * pieces
        config = replace(comm.config, chunk_bytes=chunk_bytes, num_sm=comm.config.num_sm or programs)
        length = max(0, chunks * (config.num_sm or 1) * chunk_bytes // 2 - 77)
        inputs = torch.randn(comm.world_size, length, generator=generator).bfloat16()
        x = inputs[comm.rank].clone()
        result = comm.all_reduce(x, out=x if in_place else None, config=config)
        if not torch.equal(result, reference_all_reduce(inputs, comm.explain(x, config).config)):
            raise WrongResultError(f"the result for {length} elements differs from the reference")
    return len(_CALLS)


def other_collectives(comm: Communicator) -> int:
    """The same for reduce-scatter, all-gather and the fused RMSNorm, with rings that wrap."""
    ranks, hidden, generator = comm.world_size, 1000, torch.Generator().manual_seed(0)
    inputs = torch.randn(ranks, 32 * ranks, hidden, generator=generator).bfloat16()
    x, weight = inputs[comm.rank], torch.ones(hidden).bfloat16()
    config = comm.explain(x, replace(comm.config, chunk_bytes=4096 * ranks, num_sm=2)).config
    pairs = [
        (comm.reduce_scatter(x, config=config), reference_reduce_scatter(inputs, config)[comm.rank]),
        (
            comm.all_gather(x[:32], config=config),
            reference_all_gather(inputs[:, :32], config),
        ),
        (comm.all_reduce_rmsnorm(x, x, weight, config=config)[1], reference_all_reduce(inputs, config) + x),
    ]
    if not all(torch.equal(*pair) for pair in pairs):
        raise WrongResultError("a result differs from its reference")
    return len(pairs)


def overlapped_calls(comm: Communicator) -> int:
    """The same for a ring's hop and the fused GEMMs. Their small integers multiply exactly in any order."""
    ranks, generator = comm.world_size, torch.Generator().manual_seed(0)
    a = torch.randint(-4, 5, (ranks, 150 * ranks, 128), generator=generator).bfloat16()
    b = torch.randint(-4, 5, (ranks, 128, 128), generator=generator).bfloat16()
    config = replace(comm.config, algorithm="two_shot", chunk_bytes=4096, num_sm=2)
    own_a, own_b, shards = a[comm.rank], b[comm.rank], a[:, :150]
    targets = tuple((rank + 1) % ranks for rank in range(ranks))
    pairs = [
        (
            comm._permute(own_a, torch.empty_like(own_a), targets, config).wait(),
            reference_permute(a, targets, config)[comm.rank],
        ),
        (comm.matmul_all_reduce(own_a, own_b, config), reference_matmul_all_reduce(a, b, config)),
    ]
    if comm.explain(own_a, config, "matmul_all_reduce")._programs:  # type: ignore[attr-defined]
        pairs += [
            (
                comm._matmul("matmul_reduce_scatter", own_a, own_b, config),
                reference_reduce_scatter((a.float() @ b.float()).bfloat16(), config)[comm.rank],
            ),
            (
                comm._matmul("all_gather_matmul", shards[comm.rank], own_b, config)[1],
                reference_all_gather(shards, config),
            ),
        ]
    if not all(torch.equal(*pair) for pair in pairs):
        raise WrongResultError("a result differs from its reference")
    return len(pairs)


def all_collectives(comm: Communicator) -> int:
    calls = mixed_calls(comm) + other_collectives(comm)
    is_flat = comm.config.algorithm in ("auto", "two_shot") and not comm.config.ranks_per_numa
    return calls + (overlapped_calls(comm) if is_flat else 0)  # Those do not depend on the algorithm.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    what = "a Codec, Algorithm or CommConfig, or a function of a communicator (default: the built-in kernels)"
    add("target", nargs="?", metavar="FILE.py:NAME", help=what)
    add("--ranks", type=comma_list(int), default=[4], metavar="A,B", help="default: 4")
    add("--seed", type=comma_list(int), default=[0, 1], metavar="A,B", help="one schedule for each (default: 0,1)")
    add("--resident-programs", type=int, default=256, metavar="N", help="programs that fit on a GPU at once")
    add_config_flags(parser)


def run(target: str | None, ranks: list[int], seed: list[int], resident_programs: int, **flags: Any) -> int:
    given = load_object(target) if target else all_collectives
    fields = as_config_fields(given)
    if not fields and (not callable(given) or hasattr(type(given), "cache_key")):
        raise ValueError(f"{target} must be a Codec, an Algorithm, a CommConfig, or a function that launches kernels")
    fn = all_collectives if fields else given
    fields |= {name: values for name, values in flags.items() if values}
    configs = configs_from(fields) if fields or target else _EVERY_ALGORITHM
    for config, world_size, each_seed in itertools.product(configs, ranks, seed):
        if config in _EVERY_ALGORITHM and not fields and world_size % (config.ranks_per_numa or 1):
            continue
        print(f"{describe_config(config)}, {world_size} ranks, seed {each_seed}: ", end="", flush=True)
        try:
            check(fn, world_size, config, each_seed, resident_programs)
        except CheckError as error:
            print(f"{error.kind}\n\n{error}")
            return 1
        print("clean")
    return 0
