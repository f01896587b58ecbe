"""Spare threads load a copy of a tile that is smaller than their block. That is a race only if they use it."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import assert_same_bits

import thinreduce as tr


def launch(kernel, *args, num_warps=4, arch=90):
    tr.emulate(lambda comm: tr.launch(kernel, 1, *args, num_warps=num_warps), 1, arch=arch)


@triton.jit
def double_kernel(x_ptr, n, rounds, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    offsets = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for _ in range(rounds):
        tl.store(x_ptr + offsets, tl.load(x_ptr + offsets, mask=offsets < n) * 2, mask=offsets < n)


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "num_warps"),
    [
        (1, 64, torch.float32, 4),
        (4, 4, torch.bfloat16, 1),
        *(
            pytest.param(*case, marks=pytest.mark.integration)
            for case in [
                (1, 1, torch.int64, 4),
                (1, 2, torch.float16, 2),
                (16, 1, torch.int8, 4),
                (1, 32, torch.float64, 8),
                (8, 16, torch.float16, 16),
            ]
        ),
    ],
    ids=str,
)
def test_a_masked_update_in_a_loop(rows, columns, dtype, num_warps):
    x, n = torch.randint(1, 4, (rows * columns,)).to(dtype), max(1, rows * columns - 1)
    expected = torch.cat([x[:n] * 32, x[n:]])
    launch(double_kernel, x, n, 5, rows, columns, num_warps=num_warps)
    assert_same_bits(x, expected)


@triton.jit
def update_kernel(x_ptr, out_ptr, CASE: tl.constexpr):
    at, threads = x_ptr + tl.arange(0, 16), tl.arange(0, 128)
    if CASE == "scalar":
        tl.store(x_ptr, tl.load(x_ptr) + 1)
    elif CASE == "store, then load":
        tl.store(at, 7)
        tl.store(out_ptr + tl.arange(0, 16), tl.load(at, volatile=True))
    elif CASE == "masked by its values":
        tl.store(at, 9, mask=tl.load(at) > 5)
    elif CASE == "masked by its zeros":
        tl.store(at, 9, mask=tl.load(at) == 0)
    elif CASE == "atomic":
        tl.atomic_add(at, tl.load(at), sem="relaxed")
    elif CASE == "reduced in its own warp":
        x = tl.load(at)
        tl.store(at, x - tl.max(x))
    elif CASE == "selected away":
        first = tl.load(x_ptr)
        tl.store(x_ptr, first + 1)
        tl.store(out_ptr + threads, tl.where(threads == 0, first + 5, 0))
    elif CASE == "dropped after a barrier":
        x = tl.load(at)
        tl.store(at, x + 1)
        tl.debug_barrier()
        tl.store(out_ptr + tl.arange(0, 16), x)


X, ZEROS = torch.arange(16), torch.zeros(16)
# What x and the start of out hold afterwards.
UPDATES = {
    "scalar": (X + (X == 0), ZEROS),
    "store, then load": (ZEROS + 7, ZEROS + 7),
    "masked by its values": (X.where(X <= 5, 9), ZEROS),
    "masked by its zeros": (X.where(X != 0, 9), ZEROS),
    "atomic": (2 * X, ZEROS),
    "reduced in its own warp": (X - 15, ZEROS),
    "selected away": (X + (X == 0), 5 * (X == 0)),
    "dropped after a barrier": (X + 1, X),
}


@pytest.mark.parametrize("case", UPDATES)
def test_a_copy_that_is_dropped_is_no_race(case):
    x, out = X.int(), torch.zeros(128, dtype=torch.int32)
    launch(update_kernel, x, out, case, num_warps=1 if case == "reduced in its own warp" else 4)
    assert [x.tolist(), out[:16].tolist()] == [each.tolist() for each in UPDATES[case]]


@triton.jit
def racing_kernel(x_ptr, out_ptr, USE: tl.constexpr):
    threads = tl.arange(0, 128)
    tl.store(x_ptr + 1, tl.load(x_ptr + 1) + 1)  # A harmless race, which must not be the one that is reported.
    first = tl.load(x_ptr)
    tl.store(x_ptr, first + 1)
    if USE == "value":
        tl.store(out_ptr + threads, first * 3 + threads)
    elif USE == "value in one thread":
        tl.store(out_ptr + threads, tl.where(threads == 77, first, 0))
    elif USE == "value after a barrier":
        tl.debug_barrier()
        tl.store(out_ptr + threads, first)
    elif USE == "condition":
        tl.store(out_ptr + threads, tl.where(first > 0, first, -1))
    elif USE == "address":
        tl.store(out_ptr + first + threads, 1)
    elif USE == "mask":
        tl.store(out_ptr + threads, 1, mask=first > 100)
    elif USE == "branch":
        if first > 100:
            tl.store(out_ptr + threads, 1)
    elif USE == "atomic":
        tl.atomic_add(out_ptr + threads, first, sem="relaxed")
    elif USE == "reduction":
        tl.store(out_ptr, tl.sum(first.to(tl.float32) * threads).to(tl.int32))
    elif USE == "shuffle":
        text: tl.constexpr = "shfl.sync.bfly.b32 $0, $1, 1, 31, -1;"
        tl.store(out_ptr, tl.inline_asm_elementwise(text, "=r,r", [first], tl.int32, is_pure=False, pack=1))
    elif USE == "shared memory":
        tl.store(out_ptr + threads, tl.gather(first + threads, 127 - threads, 0))


USES = ["value", "value in one thread", "value after a barrier", "condition", "address", "mask", "branch", "atomic"]


@pytest.mark.parametrize(
    ("use", "num_warps"), [*((use, 4) for use in [*USES, "reduction", "shared memory"]), ("shuffle", 1)]
)
def test_a_copy_that_is_used_is_a_race(use, num_warps):
    x, out = torch.zeros(2, 256, dtype=torch.int32)
    with pytest.raises(tr.RaceError, match=r"(?s)x_ptr, bytes 0 to 4.*first = tl.load\(x_ptr\)") as caught:
        launch(racing_kernel, x, out, use, num_warps=num_warps)
    assert caught.value.kind == "barrier_in_program"


@triton.jit
def shift_kernel(x_ptr):
    at = x_ptr + tl.arange(0, 64)
    tl.store(at, tl.load(at + 1))


def test_the_threads_that_store_a_small_tile_can_still_race():
    with pytest.raises(tr.RaceError, match="Missing barrier inside a program"):
        launch(shift_kernel, torch.arange(65.0))
