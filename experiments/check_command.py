"""`thinreduce check`."""

import argparse
import itertools
from dataclasses import replace
from typing import Any

import torch

from ..configs.comm import CODEC_NAMES
from ..kernels.reference import reference_all_reduce
from ..parallel.checking import check
from ..parallel.communicator import Communicator
from ..toolchain.check.errors import CheckError
from .flags import add_config_flags, comma_list, configs_from, describe_config
from .user_files import as_config_fields, load_object
from .workload import WrongResultError

# Chunks per program, programs, tiles per piece, and whether it is in place. Eight chunks take every ring round twice.
_CALLS = [(8, 2, 1, False), (8, 2, 1, True), (1, 1, 1, False), (0, 1, 1, False), (4, 1, 2, True), (1, 3, 1, False)]


def mixed_calls(comm: Communicator) -> int:
    """Back-to-back all-reduces that wrap the rings, end in partial tiles and change the workspace's layout.

    Each is compared with the reference. Returns the number of calls.
    """
    tile = comm.explain(torch.empty(0, dtype=torch.bfloat16), replace(comm.config, chunk_bytes=None))._wire.TILE
    generator = torch.Generator().manual_seed(0)
    for chunks, programs, piece_tiles, in_place in _CALLS:
        chunk_bytes = comm.config.chunk_bytes or 2 * tile * piece_tiles * comm.world_size
        config = replace(comm.config, chunk_bytes=chunk_bytes, num_sm=comm.config.num_sm or programs)
        length = max(0, chunks * (config.num_sm or 1) * chunk_bytes // 2 - 77)
        inputs = torch.randn(comm.world_size, length, generator=generator).bfloat16()
        x = inputs[comm.rank].clone()
        result = comm.all_reduce(x, out=x if in_place else None, config=config)
        if not torch.equal(result, reference_all_reduce(inputs, config)):
            raise WrongResultError(f"the result for {length} elements differs from the reference")
    return len(_CALLS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    what = "a Codec, Algorithm or CommConfig, or a function of a communicator (default: the built-in kernels)"
    add("target", nargs="?", metavar="FILE.py:NAME", help=what)
    add("--ranks", type=comma_list(int), default=[4], metavar="A,B", help="default: 4")
    add("--seed", type=comma_list(int), default=[0, 1], metavar="A,B", help="one schedule for each (default: 0,1)")
    add("--resident-programs", type=int, default=256, metavar="N", help="programs that fit on a GPU at once")
    add_config_flags(parser)


def run(target: str | None, ranks: list[int], seed: list[int], resident_programs: int, **flags: Any) -> int:
    given = load_object(target) if target else mixed_calls
    fields = as_config_fields(given)
    if not fields and (not callable(given) or hasattr(type(given), "cache_key")):
        raise ValueError(f"{target} must be a Codec, an Algorithm, a CommConfig, or a function that launches kernels")
    fn = mixed_calls if fields else given
    defaults = {"codec": list(CODEC_NAMES)} if fn is mixed_calls else {}
    configs = configs_from(defaults | fields | {name: values for name, values in flags.items() if values})
    for config, world_size, each_seed in itertools.product(configs, ranks, seed):
        print(f"{describe_config(config)}, {world_size} ranks, seed {each_seed}: ", end="", flush=True)
        try:
            check(fn, world_size, config, each_seed, resident_programs)
        except CheckError as error:
            print(f"{error.kind}\n\n{error}")
            return 1
        print("clean")
    return 0
