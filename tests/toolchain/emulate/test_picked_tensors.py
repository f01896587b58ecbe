"""A kernel may choose between its tensors at run time. LLVM then selects a parameter, or uses a jump table."""

import pytest
import torch
import triton
import triton.language as tl

import thinreduce as tr


def launch(kernel, grid, *args):
    tr.emulate(lambda comm: tr.launch(kernel, grid, *args), 1)


@triton.jit
def pick_kernel(first_ptr, second_ptr, out_ptr, first_scale, second_scale, shift):
    at = tl.arange(0, 128)
    if tl.program_id(0) == 0:
        x, scale = tl.load(first_ptr + shift + at), first_scale
    else:
        x, scale = tl.load(second_ptr + shift + at), second_scale
    tl.store(out_ptr + tl.program_id(0) * 128 + at, x * scale)


def test_a_branch_picks_a_tensor_and_a_scalar():
    x, out = torch.randn(2, 2, 128)
    launch(pick_kernel, 2, *x, out, 2.0, -4.0, 0)
    assert torch.equal(out, x * torch.tensor([[2], [-4]]))


def test_a_picked_tensor_cannot_be_overrun_into_its_neighbour():
    x, out = torch.randn(2, 2, 128)
    with pytest.raises(tr.RaceError, match="first_ptr has 512 bytes") as caught:
        launch(pick_kernel, 1, *x, out, 2.0, -4.0, 16)
    assert caught.value.kind == "out_of_bounds"


@triton.jit
def switch_kernel(x_ptr, a_ptr, b_ptr, c_ptr, d_ptr, e_ptr, f_ptr):
    at, choice = tl.arange(0, 128), tl.program_id(0)
    x = tl.load(x_ptr + at)
    if choice == 0:
        tl.store(a_ptr + at, x)
    elif choice == 1:
        tl.store(b_ptr + at, x + 1)
    elif choice == 2:
        tl.store(c_ptr + at, x * x)
    elif choice == 3:
        tl.atomic_add(d_ptr + at, x, sem="relaxed")
    elif choice == 4:
        tl.store(e_ptr + at, -x)
    else:
        tl.store(f_ptr + at, x * 3)


def test_a_chain_of_branches_stores_to_one_of_many_tensors():
    x, out = torch.randn(128), torch.zeros(6, 128)
    launch(switch_kernel, 6, x, *out)
    assert torch.equal(out, torch.stack([x, x + 1, x * x, x, -x, x * 3]))
    with pytest.raises(tr.RaceError, match="c_ptr has 508 bytes"):
        launch(switch_kernel, 6, x, *out[:2], torch.zeros(127), *out[3:])


@triton.jit
def interleave_kernel(a_ptr, b_ptr, c_ptr, shift, ATOMIC: tl.constexpr):
    at = tl.arange(0, 128)
    pointers = tl.where(at % 3 == 1, a_ptr, tl.where(at % 3 == 0, b_ptr, c_ptr)) + shift + at
    if ATOMIC:
        tl.atomic_add(pointers, 1, sem="relaxed")
    else:
        tl.store(pointers, tl.load(pointers) + 1)


@pytest.mark.parametrize("atomic", [False, True])
def test_each_element_picks_its_own_tensor(atomic):
    # The last element of a and the first of b are both picked, and are neighbours in memory.
    x = torch.randint(100, (3, 128), dtype=torch.int32)
    expected = x + (torch.arange(128) % 3 == torch.tensor([[1], [0], [2]]))
    launch(interleave_kernel, 1, *x, 0, atomic)
    assert torch.equal(x, expected)
    with pytest.raises(tr.RaceError, match="c_ptr has 512 bytes"):
        launch(interleave_kernel, 1, *x, 16, atomic)


@triton.jit
def concatenate_kernel(a_ptr, b_ptr, c_ptr, out_ptr, half, shift):
    at = tl.arange(0, 128)
    x = tl.load(tl.where(at < half, a_ptr + at, b_ptr + (at - half)))
    tl.store(out_ptr + at, x + tl.load(b_ptr + shift + at % 64))


def test_only_the_picked_tensors_may_share_an_access():
    x, out = torch.randn(3, 64), torch.zeros(128)
    launch(concatenate_kernel, 1, *x, out, 64, 0)
    assert torch.equal(out, (x[:2] + x[1]).flatten())
    with pytest.raises(tr.RaceError, match="out of bounds"):
        launch(concatenate_kernel, 1, *x, out, 64, 16)


@triton.jit
def pick_and_overrun_kernel(a_ptr, b_ptr, out_ptr, shift):
    at = tl.arange(0, 128)
    x = tl.load(tl.where(at < 64, a_ptr + at, b_ptr + (at - 64)))
    tl.store(out_ptr + at, x + tl.load(a_ptr + shift + at % 64))


def test_a_pick_does_not_excuse_another_access_that_runs_from_one_into_the_other():
    with pytest.raises(tr.RaceError, match=r"(?s)a_ptr has 256 bytes.*a_ptr \+ shift") as caught:
        launch(pick_and_overrun_kernel, 1, *torch.randn(2, 64), torch.zeros(128), 16)
    assert caught.value.kind == "out_of_bounds"


@triton.jit
def exchange_pointers_kernel(a_ptr, b_ptr, out_ptr):
    at = tl.arange(0, 128)
    addresses = tl.where(at < 64, a_ptr + at, b_ptr + (at - 64)).to(tl.int64)
    tl.store(out_ptr + at, tl.load(tl.gather(addresses, 127 - at, 0).to(a_ptr.dtype)))


@pytest.mark.integration
def test_picked_pointers_may_pass_through_shared_memory():
    x, out = torch.randn(2, 64), torch.zeros(128)
    launch(exchange_pointers_kernel, 1, *x, out)
    assert torch.equal(out, x.flatten().flip(0))


@triton.jit
def rotate_kernel(a_ptr, b_ptr, c_ptr, rounds):
    at = tl.arange(0, 32)
    for _ in range(rounds):
        tl.store(b_ptr + at, tl.load(a_ptr + at) + 1)
        a_ptr, b_ptr, c_ptr = b_ptr, c_ptr, a_ptr


def test_a_loop_swaps_its_tensors():
    x = torch.zeros(3, 32)
    launch(rotate_kernel, 1, *x, 7)
    assert torch.equal(x, torch.tensor([[6.0], [7.0], [5.0]]).expand(3, 32))
