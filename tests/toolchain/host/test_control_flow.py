"""The backend reuses and defers computations. Neither may cross a jump or a store that changes the answer."""

import pytest
import torch
import triton
import triton.language as tl

import thinreduce as tr


@triton.jit
def max_or_sum_kernel(x_ptr, out_ptr, want_max):
    x = tl.load(x_ptr + tl.arange(0, 4))
    if want_max != 0:
        tl.store(out_ptr, tl.max(x, 0))
        return
    tl.store(out_ptr, tl.sum(x, 0))


@triton.jit
def max_or_zero(x, want_max):
    if want_max != 0:
        return tl.max(x, 0)
    return 0.0


@triton.jit
def sum_after_call_kernel(x_ptr, out_ptr, want_max):
    x = tl.load(x_ptr + tl.arange(0, 4))
    for _ in range(2):  # Triton cannot inline a function with two returns into a loop.
        x += 1
        tl.store(out_ptr, max_or_zero(x, want_max) + tl.sum(x, 0))


@pytest.mark.parametrize(
    ("kernel", "want_max", "expected"),
    [
        (max_or_sum_kernel, 1, 4),
        (max_or_sum_kernel, 0, 10),
        (sum_after_call_kernel, 1, 24),
        (sum_after_call_kernel, 0, 18),
    ],
)
def test_reductions_on_both_sides_of_an_early_return(kernel, want_max, expected):
    out = torch.zeros(1)
    tr.launch(kernel, 1, torch.tensor([1.0, 2.0, 3.0, 4.0]), out, want_max)
    assert out.item() == expected


@triton.jit
def address_of_larger(a, b):
    return tl.where(tl.load(a.to(tl.pointer_type(tl.int32))) > tl.load(b.to(tl.pointer_type(tl.int32))), a, b)


@triton.jit
def reduce_then_clear_kernel(x_ptr, out_ptr):
    pointers = x_ptr + tl.arange(0, 2)[:, None] * 2 + tl.arange(0, 2)[None, :]
    larger = tl.reduce(pointers.to(tl.int64), 1, address_of_larger)
    tl.debug_barrier()
    tl.store(pointers, 0)
    tl.store(out_ptr + tl.arange(0, 2), (larger - x_ptr.to(tl.int64)) // 4)


def test_a_reduction_that_loads_is_complete_before_a_later_store():
    out = torch.zeros(2, dtype=torch.int64)
    tr.launch(reduce_then_clear_kernel, 1, torch.tensor([9, 1, 2, 8], dtype=torch.int32), out)
    assert out.tolist() == [0, 3]
