"""Spare threads load a copy of a tile that is smaller than their block. That is a race only if it has an effect."""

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
def function_kernel(x_ptr, table_ptr, FUNCTION: tl.constexpr, N: tl.constexpr):
    at = x_ptr + tl.arange(0, N)
    x = tl.load(at)
    if FUNCTION == "normalize":
        x /= tl.sum(x)
    elif FUNCTION == "softmax":
        x = tl.softmax(x)
    elif FUNCTION == "cumsum":
        x = tl.cumsum(x)
    elif FUNCTION == "reverse cumsum":
        x = tl.cumsum(x, reverse=True)
    elif FUNCTION == "integer maximum":
        x -= tl.max(x.to(tl.int32))
    elif FUNCTION == "sort":
        x = tl.sort(x)
    elif FUNCTION == "log":
        x = tl.log(x)
    elif FUNCTION == "erf":
        x = tl.erf(x / 8)
    elif FUNCTION == "sin":
        x = tl.sin(x)
    elif FUNCTION == "division":
        x = (2**40 + 5) // x.to(tl.int64) % 1000 + 1000 // x.to(tl.int64)
    elif FUNCTION == "lookup":
        x = tl.load(table_ptr + x.to(tl.int32))
    elif FUNCTION == "masked lookup":
        x = tl.load(table_ptr + x.to(tl.int32), mask=x < 5, other=-1)
    elif FUNCTION == "loop":
        for _ in range(tl.max(x).to(tl.int32)):
            x += 1
    tl.store(at, x)


TABLE = torch.arange(10.0).flip(0)
FUNCTIONS = {
    "normalize": lambda x: x / x.sum(),
    "softmax": lambda x: x.softmax(0),
    "cumsum": lambda x: x.cumsum(0),
    "reverse cumsum": lambda x: x.flip(0).cumsum(0).flip(0),
    "integer maximum": lambda x: x - x.max(),
    "sort": lambda x: x.sort().values,
    "log": torch.log,
    "erf": lambda x: torch.erf(x / 8),
    "sin": torch.sin,
    "division": lambda x: (2**40 + 5) // x.long() % 1000 + 1000 // x.long(),
    "lookup": lambda x: TABLE[x.long()],
    "masked lookup": lambda x: TABLE[x.long()].where(x < 5, -1),
    "loop": lambda x: x + x.max(),
}


@pytest.mark.parametrize(
    ("function", "n", "arch"),
    [
        pytest.param(function, n, arch, marks=[] if (function, n) == ("normalize", 32) else pytest.mark.integration)
        for function in FUNCTIONS
        for n, arch in [(4, 80), (16, 100), (32, 90), (64, 90)]
    ],
)
def test_a_copy_may_pass_through_shuffles_branches_and_addresses(function, n, arch):
    x = torch.randint(1, 10, (n,)).float()
    expected = FUNCTIONS[function](x).float()
    launch(function_kernel, x, TABLE, function, n, arch=arch)
    torch.testing.assert_close(x, expected)


@pytest.mark.integration
def test_a_lookup_by_a_copy_must_stay_in_bounds():
    with pytest.raises(tr.RaceError, match="table_ptr has 40 bytes") as caught:
        launch(function_kernel, torch.full((16,), 10.0), TABLE, "lookup", 16)
    assert caught.value.kind == "out_of_bounds"


@triton.jit
def assembly_kernel(x_ptr, out_ptr, TEXT: tl.constexpr):
    threads = tl.arange(0, 128)
    first = tl.load(x_ptr)
    tl.store(x_ptr, first + 1)
    operands = [first, threads, (out_ptr + threads).to(tl.int64)]
    tl.inline_asm_elementwise(TEXT, "=&r,r,r,l", operands, tl.int32, is_pure=False, pack=1)


def run_assembly(text, storing):
    """The copy is $1, and is zero, so `p` is false. $0 starts as 7, and is stored by the threads below `storing`."""
    x, out = torch.zeros(2, 256, dtype=torch.int32)
    start = ".reg .pred p, q; .reg .b32 a; .reg .b64 at; mov.b32 $0, 7; setp.ne.s32 p, $1, 0;"
    end = f"done: setp.lt.u32 q, $2, {storing}; @q st.global.b32 [$3], $0;"
    launch(assembly_kernel, x, out, f"{{ {start} {text} {end} }}")
    return out[0].item()


# Each puts $0 in doubt in the threads that hold a copy, and leaves this in thread 0.
INFLUENCES = {
    "@!p bra done; mov.b32 $0, 1;": 7,
    "@p bra done; mov.b32 $0, 1;": 1,
    "@p mov.b32 $0, 1;": 7,
    "@!p mov.b32 $0, 1;": 1,
    "mov.b32 a, 0; again: add.s32 $0, $0, 1; add.s32 a, a, 1; setp.lt.s32 q, a, $1; @q bra again;": 8,
    "table: .branchtargets done, one; brx.idx $1, table; one: mov.b32 $0, 1;": 7,
    "@!p bra last; bra far; last: add.s32 $0, $0, 1; bra done; far: mov.b32 $0, 1; bra last;": 8,
    "mad.wide.s32 at, $1, 4, $3; ld.global.b32 $0, [at+512];": 0,
    "@!p ld.global.b32 $0, [$3+512];": 0,
    "shfl.sync.idx.b32 $0, $2, $1, 31, -1;": 0,
}
# These hand another lane's copy to thread 0.
EXCHANGES = [
    "vote.sync.ballot.b32 $0, p, -1;",
    "redux.sync.add.s32 $0, $1, -1;",
    "shfl.sync.down.b32 $0, $1, 1, 31, -1;",
    "@p bra done; shfl.sync.down.b32 $0, $2, 1, 31, -1;",
]
EFFECTS = [
    "@p exit;",
    "@p trap;",
    "@p bar.sync 1;",
    "bar.sync $1;",
    "@!p bra done; trap;",
    "@!p bra done; exit;",
    "@!p bra done; bar.sync 1;",
    "@!p bra done; atom.global.add.u32 a, [$3], 1;",
    "@!p bra done; setp.eq.u32 q, $2, 99; @q bra far; bra done; far: st.global.b32 [$3], 1;",
    "table: .branchtargets done, one; brx.idx $1, table; one: trap;",
]


@pytest.mark.integration
@pytest.mark.parametrize("text", INFLUENCES)
def test_what_a_copy_decides_is_a_race_only_if_it_is_stored(text):
    assert run_assembly(text, storing=1) == INFLUENCES[text]
    with pytest.raises(tr.RaceError, match=r"(?s)Missing barrier inside a program.*thread 1 of"):
        run_assembly(text, storing=2)


@pytest.mark.integration
@pytest.mark.parametrize("text", EXCHANGES)
def test_a_copy_is_followed_to_other_lanes(text):
    assert run_assembly(text, storing=0) == 0
    with pytest.raises(tr.RaceError, match="Missing barrier inside a program"):
        run_assembly(text, storing=1)


@pytest.mark.integration
@pytest.mark.parametrize("text", EFFECTS)
def test_a_copy_must_not_decide_whether_an_effect_happens(text):
    with pytest.raises(tr.RaceError, match="Missing barrier inside a program"):
        run_assembly(text, storing=0)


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
