"""`thinreduce emulate`."""

import argparse
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import torch

from ...configs.comm import CommConfig
from ...configs.formats.saved_tensors import load_inputs
from ...parallel.checking import run_emulated
from ...parallel.communicator import Communicator
from ...toolchain.check.errors import CheckError
from ...toolchain.check.scheduler import Launch
from ...toolchain.emulate.block import Block
from ...toolchain.gpu import GPUS
from ...toolchain.specialization import leaves
from ..harness.arguments import parse_dtype
from ..harness.cells import describe_config
from ..harness.checked_calls import FOR_EMULATOR, CheckedCalls, Sizes, all_collectives
from ..harness.collectives import all_reduce_is_exact
from .check import add_target_arguments, load_target
from .flags import architecture_list, comma_list

_MOST_GEMM_ROWS_ON_SM_100 = 32  # Larger tiles use tcgen05, which the emulator lacks.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add = parser.add_argument
    add("--arch", type=architecture_list, default=[90], metavar="A,B", help="80, 89, 90 (default), 100, 120")
    add("--seed", type=comma_list(int), default=[0], metavar="A,B", help="one schedule for each (default: 0)")
    what = "all-reduce these: one .pt or .npy per rank, or one with ranks stacked"
    add("--input", nargs="+", metavar="FILE", help=what)
    add("-d", "--dtype", help="bf16, fp16 or fp32 (default: bf16, or the input's)")


def run(
    ranks: list[int] | None, arch: list[int], seed: list[int], input: list[str] | None, dtype: str | None, **flags: Any
) -> int:
    if unknown := [each for each in arch if each not in GPUS]:
        raise ValueError(f"architectures must be among {', '.join(map(str, GPUS))}, not {unknown[0]}")
    chosen, element = load_target(**flags), parse_dtype(dtype) if dtype else None
    if chosen.fn and (input or dtype):
        raise ValueError(f"{flags['target']} is a function, which makes its own tensors: leave out --input and --dtype")
    inputs = _read_inputs(input, ranks, element) if input else None
    if inputs:
        chosen, ranks = chosen._replace(configs=chosen.configs or [CommConfig()]), [len(inputs)]
    for (config, world_size), each_arch, each_seed in itertools.product(chosen.cases(ranks or [4]), arch, seed):
        print(f"{describe_config(config)}, {world_size} ranks, sm_{each_arch}, seed {each_seed}: ", end="", flush=True)
        sizes = sizes_for(each_arch, world_size, element or torch.bfloat16)
        built_in = partial(_all_reduce, inputs=inputs) if inputs else partial(all_collectives, sizes=sizes)
        try:
            fn = chosen.fn or built_in
            launches = run_emulated(fn, world_size, config, each_arch, each_seed, buffers=chosen.buffers)[1]
        except CheckError as error:
            print(f"{error.kind}\n\n{error}")
            return 1
        verdict = "equal to the references" if all_reduce_is_exact(config, world_size) else "within the tolerance"
        print("clean" if chosen.fn else f"clean, and {verdict}")
        if each_arch == 100 and not (chosen.fn or inputs):
            print(f"GEMMs had at most {_MOST_GEMM_ROWS_ON_SM_100} rows, since tcgen05 is not emulated.")
        print(describe_counts(launches), end="\n\n")
    return 0


def _all_reduce(comm: Communicator, inputs: list[torch.Tensor]) -> None:
    CheckedCalls(comm).run("all_reduce", inputs, x=inputs[comm.rank].clone())


def sizes_for(arch: int, world_size: int, dtype: torch.dtype) -> Sizes:
    rows = max(1, _MOST_GEMM_ROWS_ON_SM_100 // max(1, world_size) - 1) if arch == 100 else FOR_EMULATOR.gemm_rows
    return replace(FOR_EMULATOR, gemm_rows=rows, dtype=dtype)


def describe_counts(launches: Sequence[Launch]) -> str:
    """A row for each of rank 0's launches. Fences, barriers and trips are the most that one of its programs made."""
    rows = [["rank 0's launch", "tensor bytes", "programs", "system fences", "barriers", "memory trips", "bytes to"]]
    for launch in launches:
        if launch.rank == 0 and launch.description.name != "leave_kernel":
            counts = [astuple(program.counts)[:3] for program in launch.finished if isinstance(program, Block)]
            arguments = launch.args[1:] if launch.description.call else launch.args
            tensors = [each.nbytes for each in leaves(arguments) if torch.is_tensor(each)]
            numbers = max(tensors, default=0), len(counts), *map(max, zip(*counts, strict=True))
            rows.append([launch.description.name, *map(str, numbers), _describe_bytes(launch)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), sent]) for name, *numbers, sent in rows
    ]
    return "\n".join(["Counted from the emulated PTX, not measured on a GPU:", *lines])


def _describe_bytes(launch: Launch) -> str:
    sent: Counter[str] = Counter()
    for region, count in sorted(launch.bytes_written.items(), key=lambda pair: (pair[0].owner or 0, pair[0].name)):
        if region.is_declared or region.owner not in (None, launch.rank):
            sent[region.name if region.is_declared else f"rank {region.owner}"] += count
    return ", ".join(f"{name}: {count}" for name, count in sent.items()) or "-"


def _read_inputs(files: list[str], ranks: list[int] | None, dtype: torch.dtype | None) -> list[torch.Tensor]:
    inputs, name = load_inputs(files)
    if ranks and ranks != [len(inputs)]:
        raise ValueError(f"{name} holds the tensors of {len(inputs)} rank(s): leave out --ranks")
    if len(inputs) < 2:
        raise ValueError(f"{name} holds one rank's tensor, and a single rank launches no kernel")
    return [x.to(dtype) for x in inputs] if dtype else inputs
