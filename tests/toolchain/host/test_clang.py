"""Clang's builds give the same bits as gcc's. Run as a script, this file saves the results of the compiler in $CC."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import assert_same_bits, random_inputs

import thinreduce as tr
from thinreduce.toolchain.host.build import compiler_version


def ragged_inputs(world_size):
    """With groups of every magnitude, and some that are not finite."""
    inputs = [x * torch.logspace(-40, 30, 24)[:, None].bfloat16() for x in random_inputs(world_size, (24, 200))]
    inputs[0][3, 7], inputs[1][9, 0] = torch.nan, torch.inf
    return inputs


def all_reduces(run, codecs):
    inputs, configs = ragged_inputs(2), map(tr.CommConfig, codecs)
    return [run(lambda comm: comm.all_reduce(inputs[comm.rank]), 2, config=config)[0] for config in configs]


def other_collectives():
    inputs, (a, b) = ragged_inputs(4), random_inputs(2, (128, 128))

    def rank(comm):
        x = inputs[comm.rank]
        return [
            comm.all_reduce(x, config=tr.CommConfig("int8", "one_shot")),
            comm.all_reduce(x, config=tr.CommConfig("int8", "hierarchical", ranks_per_numa=2)),
            comm.reduce_scatter(x),
            comm.all_gather(x),
            *comm.all_reduce_rmsnorm(a, b, b[0]),
            comm.matmul_all_reduce(a, b),
        ]

    return tr.run_ranks(rank, 4)[0]


CASES = {
    "round_trip": lambda: [tr.dequantize(tr.quantize(ragged_inputs(2)[0], tr.CommConfig("int4")))],
    "codecs": lambda: all_reduces(tr.run_ranks, tr.CODECS),
    "collectives": other_collectives,
    "checker": lambda: all_reduces(tr.check, ["int4"]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.integration
def test_clang_gives_the_bits_of_gcc(tmp_path, case):
    if not shutil.which("clang"):
        pytest.skip("clang is not installed")
    if "clang" in compiler_version():
        pytest.skip("this process compiles with clang too, so there is nothing to compare with")
    # A process keeps the kernels that it has loaded, so another compiler needs another process.
    environment = {**os.environ, "CC": "clang", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, case, tmp_path / "results.pt"], env=environment, check=True, timeout=500)
    for found, expected in zip(torch.load(tmp_path / "results.pt"), CASES[case](), strict=True):
        assert_same_bits(found, expected)


if __name__ == "__main__":
    torch.save(CASES[sys.argv[1]](), sys.argv[2])
