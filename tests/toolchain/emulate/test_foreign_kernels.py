"""An all-reduce in the style of published symmetric-memory kernels, which uses nothing of thinreduce's signalling."""

import pytest
import torch
import triton
import triton.language as tl

import thinreduce as tr

RANKS, PROGRAMS, BLOCK = 3, 2, 512
# Thread t raises a flag on rank t, then waits for rank t's flag and lowers it. The other threads skip both loops.
BARRIER = """{{
    .reg .pred %skips, %again;
    .reg .b32 %thread, %old;
    .reg .b64 %offset, %theirs, %mine;
    {before}
    mov.u32 %thread, %tid.x;
    setp.ge.u32 %skips, %thread, {ranks};
    @%skips bra done;
    mad.wide.u32 %offset, %thread, 8, $1;
    ld.global.u64 %theirs, [%offset];
    add.u64 %theirs, %theirs, $2;
    mad.wide.u32 %mine, %thread, 4, $3;
raise:
    atom.global.{release}.sys.cas.b32 %old, [%theirs], 0, 1;
    setp.ne.u32 %again, %old, 0;
    @%again bra raise;
lower:
    atom.global.{acquire}.sys.cas.b32 %old, [%mine], {expected}, 0;
    setp.ne.u32 %again, %old, {expected};
    @%again bra lower;
done:
    {after}
    mov.u32 $0, 0;
}}"""
FENCE = "@!%skips fence.acq_rel.sys;"


def barrier_ptx(release="release", acquire="acquire", expected=1, before="bar.sync 0;", after="bar.sync 0;"):
    return BARRIER.format(ranks=RANKS, release=release, acquire=acquire, expected=expected, before=before, after=after)


@triton.jit
def swap_when(flag_ptrs, OLD: tl.constexpr, ORDER: tl.constexpr):
    text: tl.constexpr = (
        f"{{ .reg .pred %p; again: atom.global.{ORDER}.sys.cas.b32 $0, [$1], {OLD}, {1 - OLD};"
        f"setp.ne.u32 %p, $0, {OLD}; @%p bra again; }}"
    )
    tl.inline_asm_elementwise(text, "=r,l", [flag_ptrs], tl.int32, is_pure=False, pack=1)


@triton.jit
def barrier(flag_table_ptr, rank, RANKS: tl.constexpr, STYLE: tl.constexpr):
    """`STYLE` is one of two names, or the whole barrier's PTX."""
    row = tl.program_id(0) * RANKS
    mine_ptr = tl.load(flag_table_ptr + rank).to(tl.pointer_type(tl.int32)) + row
    if STYLE == "tl.atomic_cas":
        tl.debug_barrier()
        for peer in tl.static_range(RANKS):
            theirs_ptr = tl.load(flag_table_ptr + peer).to(tl.pointer_type(tl.int32)) + row
            while tl.atomic_cas(theirs_ptr + rank, 0, 1, sem="release", scope="sys") != 0:
                pass
        for peer in tl.static_range(RANKS):
            while tl.atomic_cas(mine_ptr + peer, 1, 0, sem="acquire", scope="sys") != 1:
                pass
        tl.debug_barrier()
    elif STYLE == "if on the thread id":
        peers = tl.arange(0, 4)  # Thread t holds element t.
        theirs_ptrs = tl.load(flag_table_ptr + peers, mask=peers < RANKS).to(tl.pointer_type(tl.int32)) + row
        tl.debug_barrier()
        if tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, is_pure=True, pack=1) < RANKS:
            swap_when(theirs_ptrs + rank, 0, "release")
            swap_when(mine_ptr + peers, 1, "acquire")
        tl.debug_barrier()
    else:
        operands = [flag_table_ptr.to(tl.int64), 4 * (row + rank).to(tl.int64), mine_ptr.to(tl.int64)]
        tl.inline_asm_elementwise(STYLE, "=r,l,l,l", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def pull_kernel(x_ptr, data_table_ptr, flag_table_ptr, rank, RANKS: tl.constexpr, STYLE: tl.constexpr):
    offsets = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(tl.load(data_table_ptr + rank).to(x_ptr.dtype) + offsets, tl.load(x_ptr + offsets))
    barrier(flag_table_ptr, rank, RANKS, STYLE)
    total = tl.zeros((512,), tl.int32)
    for peer in tl.static_range(RANKS):
        total += tl.load(tl.load(data_table_ptr + peer).to(x_ptr.dtype) + offsets)
    tl.store(x_ptr + offsets, total)
    barrier(flag_table_ptr, rank, RANKS, STYLE)


def table_of(tensors):
    return torch.tensor([each.data_ptr() for each in tensors])


def all_reduce_twice(style, seed=0, declares=True, run=tr.emulate):
    x = torch.randint(100, (RANKS, PROGRAMS * BLOCK), dtype=torch.int32)
    data, flags = list(torch.zeros_like(x)), list(torch.zeros(RANKS, PROGRAMS * RANKS, dtype=torch.int32))

    def rank(comm):
        y = x[comm.rank].clone()
        for _ in range(2):
            tr.launch(pull_kernel, PROGRAMS, y, table_of(data), table_of(flags), comm.rank, RANKS, style)
        return y

    results = run(rank, RANKS, seed=seed, buffers=data + flags if declares else [])
    assert all(torch.equal(y, RANKS * x.sum(0)) for y in results)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("style", [barrier_ptx(), "if on the thread id"], ids=["branch in PTX", "branch in Triton"])
def test_divergent_threads_that_spin_on_atomics(style, seed):
    all_reduce_twice(style, seed)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("run", [tr.check, tr.emulate], ids=["check", "emulate"])
def test_a_barrier_written_in_triton(run, seed):
    all_reduce_twice("tl.atomic_cas", seed, run=run)


def test_the_checker_leaves_inline_ptx_to_the_emulator():
    with pytest.raises(tr.UnsupportedOpError, match=r"thinreduce\.emulate"):
        all_reduce_twice(barrier_ptx(), run=tr.check)


def test_fences_order_relaxed_atomics():
    all_reduce_twice(barrier_ptx("relaxed", "relaxed", before="bar.sync 0; membar.sys;", after=f"{FENCE} bar.sync 0;"))


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"release": "relaxed"}, "relaxed"),
        ({"acquire": "relaxed"}, "relaxed"),
        ({"expected": 2}, "deadlock"),
        ({"before": ""}, "barrier_before_release"),
        ({"after": ""}, "race"),  # The other threads read before the flags have even arrived.
        ({"acquire": "relaxed", "after": f"bar.sync 0; {FENCE}"}, "barrier_after_acquire"),
    ],
    ids=str,
)
def test_a_broken_barrier_is_reported(change, kind):
    with pytest.raises(tr.CheckError, match=r"buffers\[\d\], bytes") as caught:
        all_reduce_twice(barrier_ptx(**change))
    assert caught.value.kind == kind


def test_an_undeclared_buffer_is_out_of_bounds():
    with pytest.raises(tr.RaceError, match="out of bounds"):
        all_reduce_twice(barrier_ptx(), declares=False)


@triton.jit
def push_kernel(table_ptr, peer):
    tl.store(tl.load(table_ptr + peer).to(tl.pointer_type(tl.int32)) + tl.arange(0, 128), peer + 1)


@pytest.mark.parametrize("run", [tr.check, tr.emulate], ids=["check", "emulate"])
def test_declared_buffers_are_watched_like_arguments(run):
    buffers = [torch.zeros(length, dtype=torch.int32) for length in (128, 128, 127)]

    def push(peers, declared):
        run(lambda comm: tr.launch(push_kernel, 1, table_of(buffers), peers[comm.rank]), 2, buffers=declared)

    push([1, 0], buffers)
    assert (buffers[0] == 1).all() and (buffers[1] == 2).all()
    with pytest.raises(tr.RaceError, match=r"(?s)Unordered.*buffers\[1\], bytes 0 to 512"):
        push([1, 1], buffers)
    with pytest.raises(tr.RaceError, match=r"buffers\[0\] has 508 bytes"):
        push([2, 2], buffers[2:])
    with pytest.raises(tr.RaceError, match="out of bounds"):
        push([1, 0], [])
