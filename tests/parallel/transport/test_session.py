"""What earlier ranks left in a store is never taken for the present ones'."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from helpers import in_processes, outcome_of

import thinreduce as tr
from thinreduce.parallel.communicator import gather_values, leave
from thinreduce.parallel.transport.rendezvous import ProcessRendezvous

pytestmark = pytest.mark.timeout(120)


def attempt(store, label, victim=None, writes=0):
    """Each rank's two gathers, or None if the victim, a thread, has died at its limit of writes."""
    died, counted = threading.Event(), itertools.count()

    class MortalStore:
        def __init__(self, rank, prefix=""):
            self.rank, self.prefix = rank, prefix

        def __getattr__(self, method):
            def call(key, *value):
                if self.rank == victim and method in ("set", "delete_key") and next(counted) == writes:
                    died.set()
                if died.is_set():  # The launcher ends the other ranks too.
                    raise SystemExit
                keys = [self.prefix + each for each in key] if method == "check" else self.prefix + key
                return getattr(store, method)(keys, *value)

            return call

    def rank(index):
        rendezvous = ProcessRendezvous(dist.ProcessGroup(store, index, 3))
        rendezvous._store = MortalStore(index)
        with contextlib.suppress(SystemExit):
            return [rendezvous.gather(f"{label} {number}", 30) for number in range(2)]

    def prefixed(prefix, inner):
        return MortalStore(inner.rank, f"{prefix}/") if isinstance(inner, MortalStore) else None

    with patch.multiple(dist, PrefixStore=prefixed, is_initialized=lambda: True), ThreadPoolExecutor(3) as threads:
        results = list(threads.map(rank, range(3)))
    return None if died.is_set() else results


@pytest.mark.parametrize("victim", [0, 1])
def test_new_ranks_gather_their_own_values_wherever_the_old_ones_died(victim):
    store = dist.HashStore()
    for writes in itertools.count():
        has_survived = attempt(store, "old", victim, writes)
        assert attempt(store, writes) == [[[f"{writes} 0"] * 3, [f"{writes} 1"] * 3]] * 3
        if has_survived:
            break


@pytest.mark.integration
@pytest.mark.parametrize("transport", ["symmetric_memory", "process_group"])
def test_groups_are_destroyed_and_initialized_again_on_one_store(transport, tmp_path):
    def rank(index):
        from torch.testing._internal.distributed import fake_pg  # noqa: F401  Gloo would read its own stale addresses.

        store, sums = dist.FileStore(str(tmp_path / "lasting"), -1), []
        for life in range(3):
            dist.destroy_process_group()
            dist.init_process_group("fake", store=store, rank=index, world_size=2)
            config = tr.CommConfig("none", transport=transport, timeout_s=1000)
            for comm in [tr.Communicator(device="cpu", config=config) for _ in range(2)]:
                sums.append(comm.all_reduce(torch.full([64], float(life))).unique().item())
                leave(comm)
            if index == life:
                outcome_of(lambda: ProcessRendezvous(None).gather("from one rank only", 0.01))
        return sums

    assert in_processes(rank, 2, 60) == [[0, 0, 2, 2, 4, 4]] * 2


def test_a_rank_that_gave_up_is_not_paired_with_a_later_gather():
    def rank(index):
        if index == 1:
            assert isinstance(outcome_of(lambda: ProcessRendezvous(None).gather("first", 0.01)), tr.CommTimeoutError)
        dist.barrier()
        if index == 0:
            first = ProcessRendezvous(None)
            first._await = lambda keys, deadline, needs_all, real=first._await: needs_all and real(keys, deadline, True)
            assert first.gather("first", 60) == ["first"] * 2
        return ProcessRendezvous(None).gather("second", 60)

    assert in_processes(rank, 2, 60) == [["second"] * 2] * 2


def test_a_communicator_is_set_up_in_the_background_while_another_one_gathers():
    def rank(index):
        first = tr.Communicator(device="cpu")
        with ThreadPoolExecutor(1) as background:
            second = background.submit(tr.Communicator, device="cpu")
            values = [gather_values(first, number) for number in range(10)]
            dist.barrier()
        second.result()
        return values

    assert in_processes(rank, 2, 60) == [[[number] * 2 for number in range(10)]] * 2
