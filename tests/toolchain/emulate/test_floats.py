"""The emulator's number formats are written from their definitions, so PyTorch's are an independent check."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from helpers import assert_same_bits

from thinreduce.toolchain.emulate.floats import decode, encode, sum_to_odd

FORMATS = {"f16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def every_value(dtype):
    return torch.arange(2 ** (8 * dtype.itemsize)).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def hard_values(dtype):
    """Every finite value, the ties between neighbours, and the fp32 values on either side of each tie."""
    values = every_value(dtype).double()
    values = values[values.isfinite()].sort().values
    ties = ((values[1:] + values[:-1]) / 2).float()
    return torch.cat([values.float(), ties, *(ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf))])


def rounded(name, values, *arguments):
    with np.errstate(all="ignore"):
        return torch.from_numpy(decode(name, encode(name, values.double().numpy(), *arguments)))


@pytest.mark.parametrize(("name", "dtype"), FORMATS.items())
def test_every_code_is_decoded(name, dtype):
    values = every_value(dtype)
    assert_same_bits(torch.from_numpy(decode(name, values.view(torch.uint8).numpy())), values.double())


@pytest.mark.parametrize(("name", "dtype"), FORMATS.items())
def test_ties_round_to_even(name, dtype):
    values = hard_values(dtype)
    assert_same_bits(rounded(name, values), values.to(dtype).double())


@pytest.mark.parametrize(("name", "dtype"), FORMATS.items())
def test_directed_rounding_gives_the_neighbour_on_that_side(name, dtype):
    values, grid = hard_values(dtype).double(), every_value(dtype).double()
    grid = grid[grid.isfinite()].unique()
    below, above = grid[torch.searchsorted(grid, values, right=True) - 1], grid[torch.searchsorted(grid, values)]
    for rounding, expected in {"rm": below, "rp": above, "rz": below.where(values > 0, above)}.items():
        assert torch.equal(rounded(name, values, rounding), expected)


@pytest.mark.parametrize(("name", "dtype"), FORMATS.items())
def test_overflow_saturates_only_if_asked(name, dtype):
    values, largest = torch.tensor([3.4e38, -torch.inf, torch.nan]), torch.finfo(dtype).max
    assert_same_bits(rounded(name, values, "rn", True), torch.tensor([largest, -largest, torch.nan]).double())
    assert not rounded(name, values).isfinite().any()


def test_a_nan_has_the_bits_of_a_gpus():
    assert encode("f32", np.array([-np.nan])).view(np.uint32).tolist() == [0x7FFFFFFF]
    assert encode("bf16", np.array([-np.nan])).tolist() == [0x7FFF]


def test_a_fused_multiply_add_rounds_once():
    # The exact result lies just below a tie in fp32, and rounding it to fp64 would land on the tie.
    a, b, c = 1 + 2.0**-23, (1 - 2.0**-23) * 2.0**-24, 1 + 2.0**-23
    assert Fraction(a) * Fraction(b) < Fraction(2.0**-24) and np.float32(a * b + c) > c
    assert encode("f32", sum_to_odd(np.array([a * b]), np.array([c]))).tolist() == [c]
