"""The process_group transport's NCCL code, with Gloo's collectives in place of NCCL's."""

import datetime
import itertools
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from helpers import all_to_all, assert_same_bits, outcome_of, random_inputs, uneven_inputs

import thinreduce as tr
from thinreduce.parallel.communicator import gather_values, permute
from thinreduce.parallel.transport import connect
from thinreduce.parallel.transport.process_group.gloo import GlooSubgroup, gloo_options
from thinreduce.parallel.transport.process_group.nccl import NcclSubgroup
from thinreduce.parallel.transport.process_group.transport import ProcessGroupTransport
from thinreduce.parallel.transport.watchdog import Watchdog

CONFIG = tr.CommConfig("int8", transport="process_group")
CPU = torch.device("cpu")


@pytest.fixture
def nccl(monkeypatch):
    """The class that stands in for ProcessGroupNCCL, and which CPU communicators now use."""

    class Nccl:
        Options, made, test_ended = SimpleNamespace, [], threading.Event()

        def __init__(self, store, rank, size, options):
            self.store, self.rank, self.size, self.gloo, self.aborted = store, rank, size, None, threading.Event()
            self.made.append(self)

        def eager_connect_single_device(self, device):
            options = gloo_options(loopback=True)
            options._timeout = datetime.timedelta(seconds=20)
            self.gloo = self.gloo or dist.ProcessGroupGloo(self.store, self.rank, self.size, options)

        def _allgather_base(self, out, x, options):
            self.eager_connect_single_device(x.device)
            return self.gloo.allgather([list(out.chunk(self.size))], [x])

        def alltoall_base(self, out, x, received, sent, options):
            self.eager_connect_single_device(x.device)
            return self.gloo.alltoall_base(out, x, received, sent, datetime.timedelta(seconds=20))

        def alltoall(self, outputs, inputs, options):
            assert all(x.is_contiguous() for x in (*outputs, *inputs))
            received, sent = ([x.numel() for x in side] for side in (outputs, inputs))
            flat = inputs[0].new_empty(sum(received))
            work = self.alltoall_base(flat, torch.cat([x.view(-1) for x in inputs]), received, sent, options)
            work.wait()
            for out, part in zip(outputs, flat.split(received), strict=True):
                out.view(-1).copy_(part)
            return work

        def abort(self):
            self.aborted.set()

        def shutdown(self):
            pass

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setattr(connect, "_NCCL_DEVICES", ("cpu",))
    yield Nccl
    Nccl.test_ended.set()


def test_collectives_equal_their_references(nccl):
    inputs = random_inputs(2, (2, 1500))

    def rank(comm):
        x, swapped = inputs[comm.rank], torch.empty_like(inputs[0])
        permute(comm, x, swapped, (1, 0), tr.CommConfig("none")).wait()
        return comm.all_reduce(x), comm.reduce_scatter(x), comm.all_gather(x), swapped

    for index, results in enumerate(tr.run_ranks(rank, 2, config=CONFIG)):
        assert_same_bits(results[0], tr.reference_all_reduce(inputs, CONFIG))
        assert_same_bits(results[1], tr.reference_reduce_scatter(inputs, CONFIG)[index])
        assert_same_bits(results[2], tr.reference_all_gather(inputs, CONFIG))
        assert_same_bits(results[3], inputs[1 - index])
    assert [backend.aborted.is_set() for backend in nccl.made] == [False, False]


@pytest.mark.parametrize("codec", ["int8", "none"])
def test_an_uneven_all_to_all_equals_its_reference(nccl, codec):
    sizes = [[0, 900, 3], [0, 0, 0], [41, 0, 1]]
    inputs, config = uneven_inputs(sizes, (10,)), tr.CommConfig(codec, chunk_bytes=8192)

    def rank(comm):
        result = all_to_all(comm, inputs, sizes, config=config)
        return result, outcome_of(lambda: comm.all_to_all(torch.ones(3 * comm.rank), config=config))

    expected = tr.reference_all_to_all(inputs, config, sizes)
    for (result, error), wanted in zip(tr.run_ranks(rank, 3, config=CONFIG), expected, strict=True):
        assert_same_bits(result, wanted)
        assert isinstance(error, tr.CallMismatchError) and "rank 0 sends 0 row(s) to rank 1" in str(error)


def alone(subgroup, *arguments):
    """What rank 0 of two raises when rank 1 never comes. A TCPStore serves one request at a time, as under torchrun."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    started = time.monotonic()
    error = outcome_of(
        lambda: subgroup(store, range(2), 0, Watchdog(SimpleNamespace(rank=0, size=2), store), 0.2, *arguments)
    )
    assert time.monotonic() - started < 10
    return type(error), error.ranks


@pytest.mark.timeout(60, method="thread")
def test_gloo_connects_under_the_deadline():
    assert alone(GlooSubgroup, True) == (tr.CommTimeoutError, (1,))


@pytest.mark.timeout(60)
@pytest.mark.parametrize("stuck_in", ["eager_connect_single_device", "_allgather_base", "alltoall_base"])
def test_nccl_connects_under_the_deadline(nccl, stuck_in):
    """The first use of each collective blocks the host too, until the peers have connected."""
    nccl.eager_connect_single_device = nccl._allgather_base = nccl.alltoall_base = lambda *_: Mock()
    setattr(nccl, stuck_in, lambda *_: Mock(is_over=nccl.test_ended.wait(30)))
    assert alone(NcclSubgroup, CPU) == (tr.CommTimeoutError, (1,))
    assert nccl.made[0].aborted.is_set()


def test_a_failed_call_ends_the_spinning_kernel_before_it_writes_nan(nccl):
    x, failed = torch.ones(1024, dtype=torch.bfloat16), threading.Event()
    spinning = SimpleNamespace(is_completed=lambda: False, wait=lambda: None)

    def rank(comm):
        backend, out = next(each for each in nccl.made if each.rank == comm.rank), torch.zeros_like(x)
        backend._allgather_base = backend.alltoall_base = lambda *_: spinning
        config = tr.CommConfig("int8", timeout_s=60 if comm.rank else 0.2)
        comm.prepare(x, out=out, config=config)
        gather_values(comm, None)
        comm.all_reduce(x, out=torch.empty_like(x), config=config)
        if comm.rank:
            assert failed.wait(60)
            return comm.abort()
        seen_by_abort = []
        backend.abort = lambda: seen_by_abort.append(bool(out.isnan().any()))
        error = outcome_of(lambda: comm.all_reduce(x, out=out, config=config))
        failed.set()
        return type(error), seen_by_abort.copy(), bool(out.isnan().all())

    assert tr.run_ranks(rank, 2, config=CONFIG)[0] == (tr.CommTimeoutError, [False], True)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("call", ["barrier", "a fourth exchange"])
def test_the_host_waits_for_the_device_only_in_a_barrier_or_behind_a_backlog(nccl, monkeypatch, call):
    x, waits = torch.ones(1024, dtype=torch.bfloat16), threading.local()
    spinning = SimpleNamespace(is_completed=lambda: False, wait=lambda: None)

    def count_wait(is_done, seconds):
        waits.count = getattr(waits, "count", 0) + 1
        return True

    def rank(comm):
        backend = next(each for each in nccl.made if each.rank == comm.rank)
        backend._allgather_base = backend.alltoall_base = backend.alltoall = lambda *_: spinning
        for collective in ("reduce_scatter", "all_to_all", "all_gather"):
            comm.prepare(x, collective=collective)
        waits.count = 0
        comm.reduce_scatter(x), comm.all_to_all(x), comm.all_gather(x)
        before = waits.count
        comm.barrier() if call == "barrier" else comm.all_gather(x)
        return before, waits.count

    monkeypatch.setattr("thinreduce.parallel.transport.process_group.nccl._MOST_QUEUED", 4 if call == "barrier" else 3)
    monkeypatch.setattr("thinreduce.parallel.transport.process_group.nccl.poll", count_wait)
    assert tr.run_ranks(rank, 2, config=CONFIG) == [(0, 1)] * 2


def test_a_mismatch_leaves_the_backend_to_earlier_calls_and_to_peers_that_still_read_it(nccl):
    def rank(comm):
        backend, x = next(each for each in nccl.made if each.rank == comm.rank), torch.ones(1024, dtype=torch.bfloat16)
        comm.prepare(x[comm.rank :])
        polls = itertools.count()
        backend.alltoall_base = lambda *_: SimpleNamespace(is_completed=lambda: next(polls) > 3, wait=lambda: None)
        comm.reduce_scatter(x)
        return type(outcome_of(lambda: comm.all_reduce(x[comm.rank :]))), backend.aborted.is_set()

    assert tr.run_ranks(rank, 2, config=CONFIG) == [(tr.CallMismatchError, False)] * 2


def test_subgroups_are_cancelled_concurrently():
    """On a GPU, aborting one communicator frees memory, which waits for the other's kernel."""
    both = threading.Barrier(2, timeout=5)
    world, island = (Mock(cancel=both.wait, rank=0, size=2) for _ in range(2))
    ProcessGroupTransport(None, CPU, None, world, world, [island], None, "").cancel()
    assert not both.broken


def test_unencoded_chunks_travel_from_and_to_strided_rows(nccl):
    inputs, config = random_inputs(2, (2, 9000)), tr.CommConfig("none", chunk_bytes=8192)

    def rank(comm):
        return comm.reduce_scatter(inputs[comm.rank], config=config), comm.all_gather(inputs[comm.rank], config=config)

    for index, (shard, gathered) in enumerate(tr.run_ranks(rank, 2, config=CONFIG)):
        assert_same_bits(shard, tr.reference_reduce_scatter(inputs, config)[index])
        assert_same_bits(gathered, torch.cat(inputs))


@pytest.mark.parametrize("waiter", ["synchronize", "close", "a cold call", "abort"])
@pytest.mark.integration
def test_a_transfer_that_outlives_its_call_is_cancelled(nccl, waiter):
    """On a GPU a call returns once its transfers are queued, and the peer may die after that."""
    x, ended = torch.ones(1024, dtype=torch.bfloat16), threading.Event()
    spinning = SimpleNamespace(is_completed=lambda: False, wait=lambda: None)

    def rank(comm):
        backend = next(each for each in nccl.made if each.rank == comm.rank)
        backend.alltoall_base = lambda *_: spinning
        comm.reduce_scatter(x, config=tr.CommConfig("int8", timeout_s=60 if comm.rank else 2))
        if comm.rank:
            assert ended.wait(60)
            return comm.abort()
        backend._allgather_base = None  # Nothing new may be queued behind the spinning kernel.
        error = outcome_of(getattr(comm, waiter, lambda: comm.all_gather(x)))
        is_cancelled = backend.aborted.wait(10)
        ended.set()
        return type(error), is_cancelled

    expected = type(None) if waiter == "abort" else tr.CommTimeoutError
    assert tr.run_ranks(rank, 2, config=CONFIG)[0] == (expected, True)


@pytest.mark.timeout(60, method="thread")
def test_a_failed_gloo_set_up_leaves_no_thread_to_crash_the_exit():
    before = set(threading.enumerate())
    alone(GlooSubgroup, True)
    left = [thread for thread in set(threading.enumerate()) - before if thread.daemon]
    for thread in left:
        thread.join(10)
    assert not any(thread.is_alive() for thread in left)
