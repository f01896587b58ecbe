"""A user's own flag-in-data kernel passes the checker, the emulator and the audit, and a broken one does not."""

import traceback

import pytest
import torch
import triton
import triton.language as tl
from helpers import skip_to_call

import thinreduce as tr
from thinreduce.kernels import workspace_layout as layout
from thinreduce.toolchain.emulate.memory import GlobalSpace

STEPS = 4


@triton.jit
def swap_kernel(comm, x_ptr, steps, FAULT: tl.constexpr):
    """Two ranks swap their tensors, a block at a time."""
    peer, lane, ok = 1 - comm.rank, tl.arange(0, 512), comm.ok
    for step in range(steps):
        if ok:
            offsets = lane + (0 if FAULT == "one slot" else step % 2 * 512)
            offsets += comm.tagged_words if FAULT == "past the inbox" else 0
            offsets //= 2 if FAULT == "two values for one word" else 1
            count = 0 if FAULT == "one count" else step
            values = tl.load(x_ptr + step * 512 + lane)
            if FAULT == "as a signal":
                tl.store(tr.workspace(comm, peer).to(x_ptr.dtype) + step * 512 + lane, values)
                tl.debug_barrier()
            tr.send_tagged(comm, peer, offsets, values, count)
            ok, words = tr.receive_tagged(comm, peer, offsets, count + (FAULT == "another count"))
            theirs = words.to(tl.float32, bitcast=True)
            if FAULT == "as a signal":
                theirs = tl.load(tr.workspace(comm, comm.rank).to(x_ptr.dtype) + step * 512 + lane)
            tl.store(x_ptr + step * 512 + lane, theirs)


def swap(fault):
    def rank(comm):
        x = torch.arange(STEPS * 512.0) + 1000 * comm.rank
        comm.launch(swap_kernel, 1, x, STEPS, fault)
        return (x - torch.arange(STEPS * 512.0)).unique().tolist()

    return rank


TOOLS = [tr.check, pytest.param(tr.emulate, marks=pytest.mark.integration)]


@pytest.mark.parametrize("tool", TOOLS)
def test_a_correct_kernel_passes(tool):
    assert all(tool(swap(None), 2, seed=seed) == [[1000], [0]] for seed in (0, 1))


@pytest.mark.integration
def test_it_passes_the_audit():
    assert tr.audit_kernel(swap_kernel, torch.zeros(4), STEPS, None, architectures=[90]).ok


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("one slot", "tagged_word", "may not have been received yet"),
        ("one count", "tagged_word", "twice with one count"),
        ("as a signal", "relaxed", "orders nothing"),
        pytest.param("two values for one word", "tagged_word|collision", "", marks=pytest.mark.integration),
        pytest.param("past the inbox", "out_of_bounds", "inbox", marks=pytest.mark.integration),
        pytest.param("another count", "deadlock", "tagged word 0 at count 0", marks=pytest.mark.integration),
    ],
)
def test_a_broken_kernel_is_reported_under_any_schedule(tool, fault, kind, message):
    for seed in (0, 1):
        with pytest.raises(tr.CheckError, match=message or "word|address") as caught:
            tool(swap(fault), 2, seed=seed)
        assert caught.value.kind in kind.split("|")


@pytest.mark.integration
def test_a_value_that_is_not_32_bits_wide_does_not_compile():
    with pytest.raises(triton.CompilationError) as caught:
        tr.run_ranks(lambda comm: comm.launch(swap_kernel, 1, torch.ones(512).half(), 1, None), 2)
    assert "holds a 32-bit value" in "".join(traceback.format_exception(caught.value))


@pytest.mark.integration
@pytest.mark.parametrize("tool", [tr.check, tr.emulate])
def test_the_calls_that_clear_the_words_are_clean(tool):
    def rank(comm):
        skip_to_call(comm, layout.CLEARING_PERIOD.value - 1)
        comm.barrier()
        return swap(None)(comm)

    assert tool(rank, 2) == [[1000], [0]]


@triton.jit
def two_readers_kernel(comm, out_ptr, BOTH_ANSWER: tl.constexpr):
    """Rank 0 sends one word twice. Two programs of rank 1 receive it."""
    program = tl.program_id(0)
    if comm.rank == 1:
        _, word = tr.receive_tagged(comm, 0, 0 * program, 0)
        tl.store(out_ptr + program, word)
        if BOTH_ANSWER | (program == 0):
            tr.send_tagged(comm, 0, program, word, 0)
    elif program == 0:
        tr.send_tagged(comm, 1, program, program + 7, 0)
        for reader in range(1 + BOTH_ANSWER):
            tr.receive_tagged(comm, 1, reader, 0)
        tr.send_tagged(comm, 1, program, program + 8, 1)


@pytest.mark.integration
def test_every_reader_must_have_received_a_word():
    def run(both_answer, seed):
        out = torch.zeros(2, 2, dtype=torch.int32)
        tr.check(lambda comm: comm.launch(two_readers_kernel, 2, out[comm.rank], both_answer), 2, seed=seed)
        return out[1].tolist()

    for seed in range(6):
        assert run(True, seed) == [7, 7]
        with pytest.raises(tr.CheckError):
            run(False, seed)


@triton.jit
def overrun_kernel(comm):
    if comm.rank == 0:
        tr.send_tagged(comm, 0, comm.tagged_words, comm.rank, 0)


@pytest.mark.integration
def test_a_rank_cannot_overrun_the_inbox_that_it_has_for_itself():
    with pytest.raises(tr.RaceError, match="past the end of its own inbox"):
        tr.check(lambda comm: comm.launch(overrun_kernel, 1), 2)


@triton.jit
def few_words_kernel(comm, x_ptr):
    """Each of the 64 words has a copy in two warps."""
    words = tl.arange(0, 64)
    tr.send_tagged(comm, 1 - comm.rank, words, words + 1, 0)
    _, values = tr.receive_tagged(comm, 1 - comm.rank, words, 0)
    tr.send_tagged(comm, comm.rank, words, values, 0)  # Every copy is stored.
    tl.store(x_ptr + words, values)


@pytest.mark.integration
def test_a_copy_that_was_loaded_too_early_is_loaded_again(monkeypatch):
    """The emulator loads all copies at once, so here the polls of the last two warps come back empty."""
    load = GlobalSpace.load

    def early(self, instruction, threads, addresses, size, atomic=False):
        data = load(self, instruction, threads, addresses, size, atomic)
        if instruction.opcode.startswith("ld.relaxed") and not instruction.guard:
            data[threads >= 64] = 0
        return data

    monkeypatch.setattr(GlobalSpace, "load", early)
    x = torch.zeros(2, 64, dtype=torch.int32)
    tr.emulate(lambda comm: comm.launch(few_words_kernel, 1, x[comm.rank]), 2)
    assert (x == torch.arange(64) + 1).all()
