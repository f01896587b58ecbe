"""Block pointers and tensor descriptors, on shapes that end in partial blocks."""

import functools

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import thinreduce as tr

RUNS = [
    pytest.param(tr.run_ranks, id="cpu"),
    pytest.param(tr.check, id="check", marks=pytest.mark.integration),
    pytest.param(functools.partial(tr.emulate, arch=80), id="emulate", marks=pytest.mark.integration),
]


@triton.jit
def column_sums_kernel(x_ptr, out_ptr, rows, columns):
    block = tl.make_block_ptr(x_ptr, (rows, columns), (columns, 1), (0, 16 * tl.program_id(0)), (8, 16), (1, 0))
    total = tl.zeros((16,), tl.float32)
    for _ in tl.range(0, rows, 8, num_stages=2):
        total += tl.sum(tl.load(block, boundary_check=(0, 1), padding_option="zero"), 0)
        block = tl.advance(block, (8, 0))
    out = tl.make_block_ptr(out_ptr, (columns,), (1,), (16 * tl.program_id(0),), (16,), (0,))
    tl.store(out, total, boundary_check=(0,))


@pytest.mark.skipif(triton.__version__.startswith("3.9"), reason="Triton 3.9 has no block pointers")
@pytest.mark.filterwarnings("ignore:.*make_block_ptr")
@pytest.mark.parametrize("run", RUNS)
def test_block_pointers(run):
    x, out = torch.randint(100, (19, 21)).float(), torch.zeros(32)
    run(lambda comm: tr.launch(column_sums_kernel, 2, x, out[:21], 19, 21), 1)
    assert torch.equal(out, torch.cat([x.sum(0), torch.zeros(11)]))


def fit_blocks(args):
    args["a"].block_shape = args["out"].block_shape = [args["BLOCK"]] * 2


@triton.autotune([triton.Config({"BLOCK": block}, pre_hook=fit_blocks) for block in (16, 32)], key=["k"])
@triton.jit
def persistent_matmul_kernel(a, b_ptr, out, k, stride_k, stride_n, BLOCK: tl.constexpr):
    """`stride_n` is 1, and compiles only as a constant."""
    b = tl.make_tensor_descriptor(b_ptr, [k, out.shape[1]], [stride_k, stride_n], [BLOCK, BLOCK])
    across = tl.cdiv(out.shape[1], BLOCK)
    for tile in tl.range(tl.program_id(0), tl.cdiv(out.shape[0], BLOCK) * across, tl.num_programs(0), flatten=True):
        row, column = tile // across * BLOCK, tile % across * BLOCK
        total = tl.zeros((BLOCK, BLOCK), tl.float32)
        for start in range(0, k, BLOCK):
            total = tl.dot(a.load([row, start]), b.load([start, column]), total)
        out.store([row, column], total)


def multiply(run):
    a, b, out = torch.randint(-8, 9, (19, 40)).half(), torch.randint(-8, 9, (40, 24)).half(), torch.zeros(32, 32)
    left, result = (TensorDescriptor.from_tensor(each, [1, 1]) for each in (a, out[:19, :24]))
    run(lambda comm: tr.launch(persistent_matmul_kernel, 3, left, b, result, 40, *b.stride()), 1)
    assert torch.equal(out, torch.nn.functional.pad(a.float() @ b.float(), (0, 8, 0, 13)))


@pytest.mark.parametrize("run", RUNS)
def test_descriptors_from_the_host_and_the_device(run):
    multiply(run)


@pytest.mark.integration
def test_the_emulator_has_no_tma():
    with pytest.raises(tr.UnsupportedOpError, match=r"cp\.async\.bulk\.tensor.*arch=80"):
        multiply(tr.emulate)


@triton.jit
def add_corner_kernel(source, target):
    target.atomic_add([0, 0], source.load([-1, 4]))


@pytest.mark.integration
def test_the_checker_finds_a_descriptor_that_is_larger_than_its_tensor():
    source = TensorDescriptor(torch.zeros(2, 8), [3, 8], [8, 1], [4, 8])
    target = TensorDescriptor.from_tensor(torch.zeros(4, 8), [4, 8])
    with pytest.raises(tr.RaceError, match=r"(?s)out of bounds.*source has 64 bytes.*source\.load"):
        tr.check(lambda comm: tr.launch(add_corner_kernel, 1, source, target), 1)


def test_padding_and_atomics():
    x, total = torch.randn(3, 8), torch.ones(4, 8)
    source, target = TensorDescriptor.from_tensor(x, [4, 8], "nan"), TensorDescriptor.from_tensor(total, [4, 8])
    tr.launch(add_corner_kernel, 1, source, target)
    expected = 1 + torch.nn.functional.pad(x[:, 4:], (0, 4, 1, 0), value=torch.nan)
    torch.testing.assert_close(total, expected, rtol=0, atol=0, equal_nan=True)
