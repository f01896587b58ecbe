"""Seeded random kernels on the CPU backend, against PyTorch."""

import pytest
from random_kernels import random_kernel

import thinreduce as tr


def seeds(count, quick):
    return [pytest.param(seed, marks=[] if seed in quick else pytest.mark.integration) for seed in range(count)]


@pytest.mark.parametrize("seed", seeds(40, quick=[1, 3, 4, 5]))
def test_random_kernels(tmp_path, seed):
    random_kernel(seed).check(tmp_path)


def checked_launch(kernel, grid, *tensors):
    def rank(comm):
        copies = [tensor.clone() for tensor in tensors]  # The checker runs this once per schedule.
        tr.launch(kernel, grid, *copies)
        return copies

    for tensor, result in zip(tensors, tr.check(rank, 1)[0], strict=True):
        tensor.copy_(result)


@pytest.mark.parametrize("seed", seeds(8, quick=[1]))
def test_random_kernels_under_the_race_checker(tmp_path, seed):
    random_kernel(seed).check(tmp_path, checked_launch)
