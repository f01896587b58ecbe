"""A load points at memory instead of copying it, and an atomic skips the lanes that are off. Neither may show."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import assert_same_bits

import thinreduce as tr
from thinreduce.toolchain.frontend import lower
from thinreduce.toolchain.host.emitter import Emitter
from thinreduce.toolchain.specialization import specialize

SIZE = tl.constexpr(256)


@triton.jit
def shifted_kernel(x_ptr, out_ptr, shift, length):
    i = tl.arange(0, SIZE)
    x = tl.load(x_ptr + SIZE + i, mask=i < length, other=-1)
    tl.store(x_ptr + SIZE + shift + i, x * 2)
    tl.store(out_ptr + i, x)


@pytest.mark.parametrize("length", [256, 100])
@pytest.mark.parametrize("shift", [-256, -255, -1, 0, 1, 255, 256])
def test_a_store_that_overlaps_a_loaded_tile(shift, length):
    x, out = torch.arange(768, dtype=torch.int32), torch.zeros(256, dtype=torch.int32)
    loaded, expected = torch.where(torch.arange(256) < length, x[256:512], -1), x.clone()
    expected[256 + shift :][:256] = loaded * 2
    tr.launch(shifted_kernel, 1, x, out, shift, length)
    assert_same_bits(x, expected)
    assert_same_bits(out, loaded)


@triton.jit
def clear_unless(x_ptr, stop):
    if stop:
        return 0
    tl.store(x_ptr + tl.arange(0, SIZE), 0)
    return 1


@triton.jit
def overwriting_kernel(x_ptr, out_ptr, times, HOW: tl.constexpr):
    i = tl.arange(0, SIZE)
    x = tl.load(x_ptr + i)
    for _ in range(times):  # Its only use comes before the write, but the next trip's comes after it.
        tl.store(out_ptr + i, x)
        if HOW == "tile":
            tl.store(x_ptr + i, 0)
        elif HOW == "scattered":
            tl.store(x_ptr + (i ^ 5), 0)
        elif HOW == "scalar":
            tl.store(x_ptr + 7, 0)
        elif HOW == "atomic":
            tl.atomic_add(x_ptr + i, 1)
        else:
            clear_unless(x_ptr, times < 0)


@pytest.mark.parametrize("how", ["tile", "scattered", "scalar", "atomic", "call"])
def test_a_loop_that_overwrites_a_loaded_tile(how):
    original = torch.arange(256, dtype=torch.int32)
    x, out = original.clone(), torch.zeros_like(original)
    tr.launch(overwriting_kernel, 1, x, out, 2, how)
    assert not torch.equal(x, original)
    assert_same_bits(out, original)


@triton.jit
def handing_over_kernel(x_ptr, flag_ptr, out_ptr):
    i = tl.arange(0, SIZE)
    if tl.program_id(0) == 0:
        x = tl.load(x_ptr + i)
        tl.atomic_xchg(flag_ptr, 1)
        while tl.atomic_add(flag_ptr, 0) != 2:
            pass
        tl.store(out_ptr + i, x)
    else:
        while tl.atomic_add(flag_ptr, 0) != 1:
            pass
        tl.store(x_ptr + i, 0)
        tl.atomic_xchg(flag_ptr, 2)


def test_a_loaded_tile_whose_memory_is_handed_to_another_program():
    x, out = torch.arange(256, dtype=torch.int32), torch.zeros(256, dtype=torch.int32)
    tr.launch(handing_over_kernel, 2, x, torch.zeros(1, dtype=torch.int32), out)
    assert not x.any()
    assert_same_bits(out, torch.arange(256, dtype=torch.int32))


@triton.jit
def doubling_kernel(x_ptr, out_ptr):
    i = tl.arange(0, SIZE)
    tl.store(out_ptr + i, tl.load(x_ptr + i) * 2)
    tl.debug_barrier()


def test_a_tile_is_copied_only_if_its_store_overlaps_it():
    code = Emitter(lower(specialize(doubling_kernel, (torch.zeros(1),) * 2, 4, None))).emit()
    (copy,) = [line for line in code.splitlines() if "own(" in line]
    assert "overlap(" in copy


@triton.jit
def sparse_kernel(x_ptr, out_ptr, seed):
    i = tl.arange(0, 4)[:, None] * 32 + tl.arange(0, 32)[None, :]
    chosen = (i * seed // 3) % 5 == 0
    tl.store(out_ptr + i, tl.load(x_ptr + i, chosen, other=-i, volatile=True))
    tl.atomic_add(x_ptr + i, i, chosen)


@pytest.mark.parametrize("seed", [0, 7])
def test_atomics_with_a_mask(seed):
    i = torch.arange(128, dtype=torch.int32)
    x, out, chosen = i + 1000, torch.zeros_like(i), (i * seed // 3) % 5 == 0
    tr.launch(sparse_kernel, 1, x, out, seed)
    assert_same_bits(out, torch.where(chosen, i + 1000, -i))
    assert_same_bits(x, i + 1000 + i * chosen)
