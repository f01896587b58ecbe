"""Over a process group, a call that differs on one rank is an error on all, and no packet of it is sent."""

import pytest
import torch
from helpers import outcome_of

import thinreduce as tr
from thinreduce.parallel.communicator import permute
from thinreduce.parallel.transport.process_group.comparison import comparison_rounds

pytestmark = pytest.mark.timeout(120)
AS_IS = tr.CommConfig("none")


def ones(length=6000):
    return torch.ones(length, dtype=torch.bfloat16)


def all_reduce(**settings):
    return lambda comm, out: comm.all_reduce(ones(), out=out, config=tr.CommConfig(**{"codec": "int8", **settings}))


def shift(distance):
    def call(comm, out):
        targets = tuple((rank + distance) % comm.world_size for rank in range(comm.world_size))
        permute(comm, ones(), out, targets, AS_IS).wait()

    return call


def all_to_all(sent, config=None):
    return lambda comm, out: comm.all_to_all(ones(), None, sent, out=out, config=config)


def all_gather(comm, out):
    comm.all_gather(ones(6000 // comm.world_size), out, AS_IS)


def instead(call):
    """For a call that has no use for `out`."""
    return lambda comm, out: (out.fill_(torch.nan), call(comm))


USUAL = all_reduce()
# The ranks, what all but the last call, what the last calls, and the error.
MISMATCHES = {
    "longer": (2, USUAL, instead(lambda comm: comm.all_reduce(ones(600_000))), "length: 6000 on rank 0, 600000 on"),
    "empty": (3, USUAL, instead(lambda comm: comm.all_reduce(ones(0))), "length: 6000 on rank 0, 0 on rank 2"),
    "dtype": (2, all_gather, instead(lambda comm: comm.all_gather(torch.ones(3000), config=AS_IS)), "dtype"),
    "op": (2, USUAL, lambda comm, out: comm.all_reduce(ones(), "avg", out), "op: sum on rank 0, avg on rank 1"),
    "codec": (2, USUAL, all_reduce(codec="none"), "codec"),
    "algorithm": (2, all_reduce(algorithm="two_shot"), all_reduce(algorithm="one_shot"), "algorithm"),
    "islands": (4, USUAL, all_reduce(algorithm="two_shot"), "islands"),
    "collective": (3, all_gather, USUAL, "the call: all_gather on rank 0, all_reduce on rank 2"),
    "barrier": (6, USUAL, instead(lambda comm: comm.barrier()), "the call: all_reduce on rank 0, barrier on rank 5"),
    "close": (3, USUAL, instead(lambda comm: comm.close()), "the call: all_reduce on rank 0, close on rank 2"),
    "permute": (3, shift(1), shift(2), "ranks 0 and 2 differ in kernel"),
    "splits": (3, all_to_all(None, AS_IS), all_to_all([2001, 1999, 2000], AS_IS), "rank 2 sends 2001 row(s) to rank 0"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_is_the_same_error_on_every_rank(name):
    ranks, usual, odd, message = MISMATCHES[name]

    def rank(comm):
        comm.barrier()  # The next call's signatures now find their receives posted.
        call, out = odd if comm.rank == ranks - 1 else usual, ones()
        error = outcome_of(lambda: call(comm, out))
        assert isinstance(error, tr.CallMismatchError) and out.isnan().all()
        assert isinstance(outcome_of(comm.barrier), tr.CallMismatchError if call is usual else tr.CommError)
        comm.close()  # A rank that leaves at once must not hide the cause from a slower one.
        return str(error)

    config = tr.CommConfig("int8", transport="process_group", ranks_per_numa=2 if name == "islands" else None)
    (error,) = set(tr.run_ranks(rank, ranks, config=config))
    assert message in error


def test_a_lone_rank_agrees_with_itself():
    assert tr.run_ranks(lambda comm: comm.barrier(), 1, config=tr.CommConfig(transport="process_group")) == [None]


def test_every_signature_arrives_once_in_few_rounds():
    for ranks in range(1, 300):
        known = 1
        for messages in (rounds := comparison_rounds(ranks)):
            at_start = known
            for distance, count in messages:
                assert distance == known and count <= at_start
                known += count
        assert known == ranks <= 4 ** len(rounds) < 4 * ranks
