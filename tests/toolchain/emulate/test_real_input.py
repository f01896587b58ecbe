"""A real model's tensors through the code that an H100 would run."""

import runpy
from pathlib import Path

import pytest
from helpers import assert_same_bits

import thinreduce as tr


@pytest.mark.integration
def test_gpt2s_partial_sums():
    capture = runpy.run_path(str(Path(tr.__file__).parent / "examples" / "gpt2_partial_sums.py"))["capture"]
    text = "A tensor-parallel layer leaves each rank with a partial sum, and an all-reduce adds them up. " * 2
    x = capture("openai-community/gpt2", text, ranks=2, tokens=32)
    assert x.shape == (2, 24, 32, 768) and x.abs().max() > 1000 * x.abs().median()  # It has GPT-2's outliers.
    for config in (tr.CommConfig("fp8_e4m3"), tr.CommConfig("int8")):
        results = tr.emulate(lambda comm: comm.all_reduce(x[comm.rank]), 2, config, arch=90)
        for result in results:
            assert_same_bits(result, tr.reference_all_reduce(x, config))
