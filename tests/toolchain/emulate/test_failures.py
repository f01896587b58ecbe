"""Timeouts, mismatches and aborts take the same paths through the PTX as through the CPU backend."""

import threading

import pytest
import torch
import triton
import triton.language as tl
from helpers import outcome_of

import thinreduce as tr


def ones(length=1024):
    return torch.ones(length, dtype=torch.bfloat16)


def test_a_mismatch_is_an_error_on_every_rank_and_leaves_nan():
    def rank(comm):
        out = torch.zeros(1024 + 16 * (comm.rank == 1), dtype=torch.bfloat16)
        with pytest.raises(tr.CallMismatchError, match="length"):
            comm.all_reduce(ones(len(out)), out=out)
        return bool(out.isnan().all())

    assert tr.emulate(rank, 3) == [True] * 3


@triton.jit
def silent_rank_kernel(comm, out_ptr):
    if comm.ok & (comm.rank != 2):
        tr.signal(comm, 1)
    tl.store(out_ptr + tl.program_id(0), tr.wait(comm, 1).to(tl.int32))


@pytest.mark.integration
def test_a_wait_that_no_rank_can_end_is_a_deadlock_and_names_the_silent_rank():
    with pytest.raises(tr.DeadlockError, match="the flag from rank 2 on channel 0 never set"):
        tr.emulate(lambda comm: comm.launch(silent_rank_kernel, 2, torch.ones(2, dtype=torch.int32)), 3)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("config", "aborts", "error"),
    [
        (tr.CommConfig(timeout_s=0.5), False, (tr.CommTimeoutError, "rank 0 timed out waiting for rank 1")),
        (tr.CommConfig(), True, (tr.CommAbortedError, "rank 0 aborted the communicator")),
    ],
    ids=["timeout", "abort"],
)
def test_a_rank_that_is_late_gets_the_error_too(config, aborts, error):
    failed = threading.Event()

    def rank(comm):
        comm.prepare(ones(), config=config)
        if comm.rank == 1:
            assert failed.wait(100)
        elif aborts:
            threading.Timer(0.5, comm.abort).start()
        outcome = outcome_of(lambda: comm.all_reduce(ones(), config=config))
        failed.set()
        return type(outcome), str(outcome)

    assert tr.emulate(rank, 2) == [error] * 2
