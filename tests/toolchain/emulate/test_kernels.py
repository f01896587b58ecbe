"""Kernels of the kind that users write, against PyTorch."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import assert_same_bits
from random_kernels import random_kernel

import thinreduce as tr


def launch(kernel, grid, *args, arch=90):
    tr.emulate(lambda comm: tr.launch(kernel, grid, *args), 1, arch=arch)


@triton.jit
def axpy_kernel(x_ptr, y_ptr, out_ptr, alpha, n):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x, y = tl.load(x_ptr + offsets, mask=offsets < n), tl.load(y_ptr + offsets, mask=offsets < n)
    tl.store(out_ptr + offsets, alpha * x.to(tl.float32) + y, mask=offsets < n)


@pytest.mark.parametrize(("dtype", "arch"), [(torch.bfloat16, 100), (torch.float16, 80)], ids=str)
def test_a_masked_elementwise_kernel(dtype, arch):
    x, y, out = torch.randn(3, 2500).to(dtype)
    launch(axpy_kernel, 3, x, y, out, 0.3, 2500, arch=arch)
    assert_same_bits(out, (0.3 * x.float() + y).to(dtype))


@triton.jit
def softmax_kernel(x_ptr, out_ptr, n):
    columns = tl.arange(0, 1024)
    x = tl.load(x_ptr + tl.program_id(0) * n + columns, mask=columns < n, other=-float("inf"))
    powers = tl.exp(x - tl.max(x))
    tl.store(out_ptr + tl.program_id(0) * n + columns, powers / tl.sum(powers), mask=columns < n)


def test_a_softmax():
    x, out = torch.randn(2, 3, 781)
    launch(softmax_kernel, 3, x, out, 781)
    torch.testing.assert_close(out, x.softmax(1), rtol=2e-6, atol=0)


@triton.jit
def histogram_kernel(x_ptr, counts_ptr, totals_ptr):
    x = tl.load(x_ptr + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 256 + tl.arange(0, 256))
    tl.atomic_add(counts_ptr + x, 1, sem="relaxed")
    tl.atomic_add(totals_ptr + x, x.to(tl.float32), sem="relaxed")


def test_atomics_on_one_address_all_count():
    x, counts, totals = torch.randint(10, (1536,)), torch.zeros(10, dtype=torch.int32), torch.zeros(10)
    launch(histogram_kernel, (2, 3), x, counts, totals)
    assert counts.tolist() == x.bincount().tolist() and torch.equal(totals, counts * torch.arange(10.0))


@triton.jit
def matmul_kernel(a_ptr, b_ptr, out_ptr, k):
    tile = tl.arange(0, 64)
    total = tl.zeros((64, 64), out_ptr.dtype.element_ty)
    for start in range(0, k, 64):
        a = tl.load(a_ptr + tile[:, None] * k + start + tile[None, :])
        b = tl.load(b_ptr + (start + tile[:, None]) * 64 + tile[None, :])
        total = tl.dot(a, b, total, out_dtype=total.dtype)
    tl.store(out_ptr + tile[:, None] * 64 + tile[None, :], total)


@pytest.mark.parametrize(
    ("dtype", "arch"),
    [
        (torch.bfloat16, 90),
        *(
            pytest.param(*pair, marks=pytest.mark.integration)
            for pair in [(torch.float16, 80), (torch.int8, 80), (torch.int8, 90), (torch.float32, 90)]
        ),
    ],
    ids=str,
)
def test_a_pipelined_matmul(dtype, arch):
    a, b = torch.randint(-8, 9, (64, 256)), torch.randint(-8, 9, (256, 64))
    out = torch.empty(64, 64, dtype=torch.float32 if dtype.is_floating_point else torch.int32)
    launch(matmul_kernel, 1, a.to(dtype), b.to(dtype), out, 256, arch=arch)
    assert torch.equal(out.long(), a @ b)


def test_tcgen05_is_unsupported():
    a = torch.ones(64, 64).bfloat16()
    with pytest.raises(tr.UnsupportedOpError, match=r"the emulator does not support (tcgen05|mbarrier|elect)"):
        launch(matmul_kernel, 1, a, a, torch.empty(64, 64), 64, arch=100)


# Triton 3.7's own GPU passes fail or take minutes on about one random kernel in five. They compile these.
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[] if seed == 12 else pytest.mark.integration) for seed in range(10, 20)]
)
def test_random_kernels(tmp_path, seed):
    arch = [80, 89, 90, 100, 120][seed % 5]
    random_kernel(seed, for_gpu=True).check(tmp_path, lambda *arguments: launch(*arguments, arch=arch))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"arch": 75}, ValueError, "arch must be one of 80, 89, 90, 100, 120"),
        ({"arch": "90"}, ValueError, "arch must be one of"),
        ({"seed": 0.5}, TypeError, "seed must be an integer"),
        ({"buffers": torch.ones(2)}, TypeError, "buffers must be a list of tensors"),
        ({"buffers": [torch.ones(2), 7]}, TypeError, r"buffers\[1\] must be a dense tensor"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        tr.emulate(lambda comm: None, **arguments)
