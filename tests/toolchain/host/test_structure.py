"""Shapes, reductions, memory and control flow on the CPU backend, against PyTorch."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import assert_same_bits, import_source

import thinreduce as tr

CUBE = """
import triton
import triton.language as tl

@triton.jit
def kernel(x_ptr, out_ptr):
    i, j, k = tl.arange(0, 4)[:, None, None], tl.arange(0, 8)[None, :, None], tl.arange(0, 64)[None, None, :]
    x = tl.load(x_ptr + i * 512 + j * 64 + k)
    y = {}
    tl.store(out_ptr + tl.arange(0, y.numel), tl.reshape(y, (y.numel,)))
"""
ON_A_CUBE = {
    "tl.sum(x, 0)": lambda x: x.sum(0),
    "tl.sum(x * 2, 1)": lambda x: (x * 2).sum(1),
    "tl.sum(x, 2)": lambda x: x.sum(2),
    "tl.max(x, 2)": lambda x: x.amax(2),
    "tl.min(x, 1, keep_dims=True) - x": lambda x: x.amin(1, keepdim=True) - x,
    "x - tl.max(x)": lambda x: x - x.max(),
    "tl.argmax(x, 2)": lambda x: x.argmax(2),
    "tl.argmin(x, 1)": lambda x: x.argmin(1),
    "tl.cumsum(x, 1)": lambda x: x.cumsum(1),
    "tl.cumsum(x, 2, reverse=True)": lambda x: x.flip(2).cumsum(2).flip(2),
    "tl.permute(x + 1, (2, 0, 1))": lambda x: (x + 1).permute(2, 0, 1),
    "tl.reshape(x * 3, (64, 32)).T": lambda x: (x * 3).reshape(64, 32).T,
    "tl.join(x, x * 2)": lambda x: torch.stack([x, x * 2], -1),
    "tl.split(tl.reshape(x, (32, 32, 2)))[1]": lambda x: x.reshape(32, 32, 2)[..., 1],
    "tl.broadcast_to(tl.sum(x, 1)[:, None, :], (4, 2, 64))": lambda x: x.sum(1, keepdim=True).expand(4, 2, 64),
    "tl.gather(x, (k * 5 + i + j) % 64, 2)": lambda x: x.gather(
        2, (torch.arange(64) * 5 + torch.arange(4)[:, None, None] + torch.arange(8)[:, None]) % 64
    ),
    "tl.flip(x + 1, 0) - tl.flip(x * 2, 1)": lambda x: (x + 1).flip(0) - (x * 2).flip(1),
    "tl.sum(tl.reshape(x + 1, (128, 4, 4)), 1)": lambda x: (x + 1).reshape(128, 4, 4).sum(1),
    "tl.sum(tl.reshape(x * 2, (8, 256)), 1)": lambda x: (x * 2).reshape(8, 256).sum(1),
    "tl.max(tl.reshape(x - 1, (2, 1024)), 1)": lambda x: (x - 1).reshape(2, 1024).amax(1),
    "tl.min(tl.reshape(x.to(tl.int8) * 9, (128, 16)), 1)": lambda x: (x.to(torch.int8) * 9).reshape(128, 16).amin(1),
    "tl.split(tl.reshape(x - 1, (1024, 2)))[0] + 1": lambda x: x.reshape(1024, 2)[:, 0],
    "tl.flip(x, 2)": lambda x: x.flip(2),
    "tl.sort(x, 2)": lambda x: x.sort(2).values,
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
@pytest.mark.parametrize("code", ON_A_CUBE)
@pytest.mark.integration
@pytest.mark.every_case
def test_shape_ops_and_reductions(tmp_path, code, dtype):
    # Whole numbers add up exactly in any order.
    x = torch.randint(1, 1000, (4, 8, 64)).mul(torch.randint(2, (4, 8, 64)) * 2 - 1).to(dtype)
    expected = ON_A_CUBE[code](x).to(dtype).flatten()
    out = torch.zeros_like(expected)
    tr.launch(import_source(tmp_path, "cube", CUBE.format(code)).kernel, 1, x, out)
    assert_same_bits(out, expected)


@triton.jit
def masked_copy_kernel(x_ptr, out_ptr, rows, columns, stride):
    row, column = tl.program_id(1) * 8 + tl.arange(0, 8)[:, None], tl.program_id(0) * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + row * stride + column, mask=(row < rows) & (column < columns), other=-1)
    tl.store(out_ptr + row * 48 + column, x, mask=row < rows + 1)


def test_masks_on_a_two_dimensional_grid():
    x, out = torch.randn(11, 50).bfloat16(), torch.zeros(16, 48, dtype=torch.bfloat16)
    tr.launch(masked_copy_kernel, (3, 2), x, out, 11, 37, 50)
    expected = torch.zeros_like(out)
    expected[:12] = -1
    expected[:11, :37] = x[:, :37]
    assert_same_bits(out, expected)


@triton.jit
def shift_kernel(x_ptr, order_ptr, out_ptr):
    i = tl.arange(0, 64)
    x = tl.load(x_ptr + i)
    tl.debug_barrier()
    tl.store(x_ptr + i + 1, x)
    tl.store(out_ptr + tl.load(order_ptr + i), x)


def test_a_load_is_complete_before_a_later_store():
    x, order, out = torch.arange(65.0), torch.randperm(64), torch.zeros(64)
    tr.launch(shift_kernel, 1, x, order, out)
    assert x[1:].tolist() == out[order].tolist() == list(range(64))


@triton.jit
def loops_kernel(x_ptr, out_ptr, n):
    i = tl.arange(0, 8)
    square = i[:, None] * 8 + i[None, :]
    a = tl.load(x_ptr + square)
    b = a * 2
    count = 0
    pointers = out_ptr + square
    for step in range(n, 0, -2):
        before = count
        count += step
        a, b = b + before, a.T
        b = b.T + b
    while count > 3:
        if count % 2 == 0:
            a, b = b, a
        else:
            a += tl.load(x_ptr + square)
        count //= 3
        pointers += 64
    tl.store(pointers, a - b)


@pytest.mark.parametrize("n", [0, 2, 7, 12])
def test_loop_carried_values_update_together(n):
    x, out = torch.randint(-9, 9, (8, 8), dtype=torch.int32), torch.zeros(4, 8, 8, dtype=torch.int32)
    tr.launch(loops_kernel, 1, x, out, n)
    a, b, count, place = x, x * 2, 0, 0
    for step in range(n, 0, -2):
        a, b, count = b + count, a + a.T, count + step
    while count > 3:
        a, b = (b, a) if count % 2 == 0 else (a + x, b)
        count, place = count // 3, place + 1
    assert_same_bits(out[place], a - b)


@triton.jit
def capped(x, limit):
    if limit < 0:
        return x
    return tl.minimum(x, limit)


@triton.jit(noinline=True)
def doubled(value):
    return value * 2


@triton.jit
def early_return_kernel(out_ptr, limit):
    if tl.program_id(0) == 1:
        return
    x = tl.arange(0, 4)
    for _ in range(doubled(1 + tl.program_id(0))):
        x = capped(x + 1, limit)
    tl.store(out_ptr + tl.program_id(0) * 4 + tl.arange(0, 4), x)


@pytest.mark.parametrize(
    ("limit", "expected"), [(-1, [2, 3, 4, 5, 0, 0, 0, 0, 6, 7, 8, 9]), (4, [2, 3, 4, 4] + [0] * 4 + [4] * 4)]
)
def test_early_returns_and_calls(limit, expected):
    out = torch.zeros(12, dtype=torch.int32)
    tr.launch(early_return_kernel, 3, out, limit)
    assert out.tolist() == expected


@triton.jit
def atomics_kernel(integers, floats, halves, old):
    program, i = tl.program_id(0), tl.arange(0, 4)
    tl.store(old + program, tl.atomic_add(integers, 1))
    tl.atomic_max(integers + 1, program - 5)
    tl.atomic_min(integers + 2, program - 5)
    tl.atomic_or(integers + 3, 1 << (program % 8))
    tl.atomic_and(integers + 4, ~(1 << (program % 4)))
    tl.atomic_xor(integers + 5, program)
    tl.atomic_add(floats + i, 0.5, mask=i < 3)
    tl.atomic_max(floats + 4, program * 0.25)
    tl.atomic_add(halves + i, 1.0, mask=(i == 0) & (program < 100))
    while tl.atomic_cas(integers + 6, 0, 1) != 0:
        pass
    tl.store(integers + 7, tl.load(integers + 7) + 2)
    tl.debug_barrier()
    tl.atomic_xchg(integers + 6, 0)


def test_atomics_across_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    programs = 20_001
    integers, old = torch.tensor([0, -99, 99, 0, -1, 0, 0, 0], dtype=torch.int32), torch.zeros(programs).int()
    floats, halves = torch.zeros(5), torch.zeros(4).half()
    tr.launch(atomics_kernel, programs, integers, floats, halves, old)
    assert integers.tolist() == [programs, programs - 6, -5, 255, -16, programs - 1, 0, 2 * programs]
    assert sorted(old.tolist()) == list(range(programs))
    assert floats.tolist() == [programs / 2] * 3 + [0, (programs - 1) / 4]
    assert halves.tolist() == [100, 0, 0, 0]


@triton.jit
def relay_kernel(turn_ptr, order_ptr):
    """The last program must go first."""
    mine = tl.num_programs(0) - 1 - tl.program_id(0)
    while tl.atomic_add(turn_ptr, 0, sem="acquire") != mine:
        pass
    tl.store(order_ptr + mine, tl.program_id(0))
    tl.atomic_xchg(turn_ptr, mine + 1, sem="release")


def test_programs_of_a_launch_make_progress_together():
    turn, order = torch.zeros(1).int(), torch.zeros(100).int()
    tr.launch(relay_kernel, 100, turn, order)
    assert order.tolist() == list(range(99, -1, -1))


@triton.jit
def arguments_kernel(out, small, large, real, flag, pair, nothing, FACTOR: tl.constexpr = 3):
    tl.store(out, small * FACTOR)
    tl.store(out + 1, large)
    tl.store(out + 2, real)
    tl.store(out + 3, tl.where(flag, pair[0], tl.load(pair[1])))
    if nothing is None:
        tl.store(out + 4, tl.num_programs(2))


def test_argument_kinds():
    out = torch.zeros(5, dtype=torch.float64)
    tr.launch(arguments_kernel, (1, 1, 2), out, -7, 2**40, 0.5, False, (1, torch.tensor([9])), None, FACTOR=2)
    assert out.tolist() == [-14, 2**40, 0.5, 9, 2]


@triton.jit
def annotated_kernel(out, real: tl.float64, unsigned: tl.uint32, wide: tl.int64):
    tl.store(out, real)
    tl.store(out + 1, (unsigned - 6) >> 1)
    tl.store(out + 2, wide << 40)


def test_annotations_set_the_types_of_scalars():
    out = torch.zeros(3, dtype=torch.float64)
    tr.launch(annotated_kernel, 1, out, 0.1, 5, 1)
    assert out.tolist() == [0.1, 2**31 - 1, 2**40]


@triton.jit
def dot_kernel(a_ptr, b_ptr, out_ptr, M: tl.constexpr, K: tl.constexpr, N: tl.constexpr):
    m, k, n = tl.arange(0, M), tl.arange(0, K), tl.arange(0, N)
    a, b = tl.load(a_ptr + m[:, None] * K + k[None, :]), tl.load(b_ptr + n[:, None] * K + k[None, :]).T
    out_ptr += m[:, None] * N + n[None, :]
    tl.store(out_ptr, tl.dot(a, b, tl.load(out_ptr), out_dtype=out_ptr.dtype.element_ty))


@pytest.mark.parametrize(
    ("dtype", "total", "shape"),
    [
        (torch.float32, torch.float32, (16, 32, 64)),
        (torch.bfloat16, torch.float32, (32, 16, 16)),
        (torch.float8_e4m3fn, torch.float32, (16, 32, 32)),
        (torch.int8, torch.int32, (16, 64, 32)),
    ],
)
def test_dot_adds_the_product_to_its_accumulator(dtype, total, shape):
    m, k, n = shape
    a, b, start = (torch.randint(-8, 9, size) for size in ((m, k), (n, k), (m, n)))
    tr.launch(dot_kernel, 1, a.to(dtype), b.to(dtype), out := start.to(total), m, k, n)
    assert torch.equal(out.long(), start + a @ b.T)


@triton.jit
def below_kernel(x_ptr, out_ptr, first, limit):
    offsets = tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)[None, :]
    mask = first + offsets < limit
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets, mask, other=-1.0) + 1, offsets < 63)


@pytest.mark.parametrize(("first", "limit"), [(0, 64), (0, 63), (5, 5), (2**31 - 40, 2**31 - 20), (2**31 - 10, 0)])
def test_a_mask_that_is_judged_by_its_last_element(first, limit):
    """In the last two cases the offsets wrap around, so the last is below the limit and others are not."""
    x, out = torch.arange(64.0), torch.zeros(64)
    tr.launch(below_kernel, 1, x, out, first, limit)
    mask = (first + torch.arange(64)).int() < limit
    assert torch.equal(out, torch.where(mask, x + 1, 0) * (torch.arange(64) < 63))
