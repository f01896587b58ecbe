"""Ranks as processes of a Gloo group."""

import functools
import gc
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import triton
from helpers import assert_same_bits, in_processes, outcome_of, random_inputs

import thinreduce as tr
from thinreduce.parallel.communicator import dispatcher_of
from thinreduce.parallel.transport import connect as setup
from thinreduce.toolchain import launcher

INT8 = tr.CommConfig(codec="int8")
TRANSPORTS = ["symmetric_memory", "process_group"]


def connect(group=None, **fields):
    return tr.Communicator(group, "cpu", tr.CommConfig(codec="int8", **fields))


def ones(length=1024):
    return torch.ones(length, dtype=torch.bfloat16)


def described(outcome):
    return type(outcome).__name__, str(outcome)


def test_bits_equal_the_reference_although_a_rank_is_late_in_set_up():
    inputs = random_inputs(3, 500_001)

    def rank(index):
        time.sleep(index == 1)
        with connect(num_sm=2, chunk_bytes=50_000) as comm:
            assert_same_bits(comm.all_reduce(inputs[index]), tr.reference_all_reduce(inputs, INT8))
            return comm.rank, comm.world_size

    assert in_processes(rank, 3) == [(0, 3), (1, 3), (2, 3)]


def test_subgroups_with_no_allocation_or_meeting_per_call():
    def rank(index):
        groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
        with pytest.raises(ValueError, match="not a member"):
            connect(groups[1 - index // 2])
        with connect(groups[index // 2]) as comm:
            dispatcher_of(comm).rendezvous.gather = setup.allocate = None
            return [comm.all_reduce(ones(length) * (index + 1)).unique().item() for length in (8, 4000)]

    assert in_processes(rank, 4) == [[3, 3], [3, 3], [7, 7], [7, 7]]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_killed_rank_is_named_and_later_calls_refuse(when, transport):
    shared_files = set(os.listdir("/dev/shm"))

    def rank(index):
        with connect(transport=transport) as comm:
            x, config = ones(2_000_000), tr.CommConfig(codec="int8", timeout_s=2)
            comm.all_reduce(x)
            if index == 2:
                threading.Timer(0.05 * (when == "during"), os.kill, (os.getpid(), signal.SIGKILL)).start()
                time.sleep(60 * (when == "before"))
            with pytest.raises(tr.CommTimeoutError) as caught:
                while True:
                    assert (comm.all_reduce(x, config=config) == 3).all()
            with pytest.raises(tr.CommTimeoutError):
                comm.all_reduce(x)
            return 2 in caught.value.ranks

    assert in_processes(rank, 3, killed=[2]) == [True, True, None]
    assert set(os.listdir("/dev/shm")) <= shared_files


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ctrl_c_reaches_a_spinning_rank_and_its_peer_is_told(transport):
    def rank(index):
        comm = connect(transport=transport)
        comm.all_reduce(ones())
        if index == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                comm.all_reduce(ones())
        dist.barrier()
        return described(outcome_of(lambda: comm.all_reduce(ones())))

    assert in_processes(rank, 2) == [
        ("CommAbortedError", "rank 0 aborted the communicator after KeyboardInterrupt"),
        ("CommAbortedError", "rank 0 aborted the communicator"),
    ]


@triton.jit
def never_loaded_before_kernel(comm):
    pass


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.integration
def test_compiling_does_not_count_but_dying_meanwhile_does(dies):
    def rank(index):
        def slow_compile(specialization, real=launcher.HostExecutable):
            time.sleep(3 * index)
            if dies and index:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(specialization)

        with connect() as comm:
            dispatcher_of(comm).timeout_s, launcher.HostExecutable = 1, slow_compile
            return described(outcome_of(lambda: comm.launch(never_loaded_before_kernel, 1)))[0]

    assert in_processes(rank, 2, killed=[1] * dies) == (["CommTimeoutError", None] if dies else ["NoneType"] * 2)


def test_a_rank_that_never_joins_is_named():
    def rank(index):
        outcome = outcome_of(lambda: connect(timeout_s=0.5)) if index != 1 else None
        dist.barrier()
        return getattr(outcome, "ranks", None)

    assert in_processes(rank, 3) == [(1,), None, (1,)]


@pytest.mark.parametrize("broken", ["posix_fallocate", "readlink"])
def test_after_a_set_up_failure_on_one_rank_all_raise_or_all_fall_back(broken):
    def rank(index):
        def refuse(first, *args, real=getattr(os, broken)):  # noqa: B008
            if "/ns/" in str(first):
                return real(first, *args)
            raise OSError("out of luck")

        if index == 1:
            setattr(os, broken, refuse)
        refused = described(outcome_of(lambda: connect(transport="symmetric_memory")))
        with pytest.warns(UserWarning, match="rank 1 could not"), connect() as comm:
            assert comm.explain(ones()).config.transport == "process_group" and (comm.all_reduce(ones()) == 3).all()
        return refused

    for kind, message in in_processes(rank, 3):
        assert kind == "CommSetupError" and message.startswith("rank 1 could not") and "out of luck" in message


def test_ranks_on_different_nodes_are_refused():
    def rank(index):
        setup.locate = lambda device, real=setup.locate: real(device)._replace(node=f"host {index}")
        return described(outcome_of(lambda: connect(transport="symmetric_memory")))

    assert all("different nodes" in message for _, message in in_processes(rank, 2))


def test_constructor_arguments_that_differ_or_are_bad_raise_on_all():
    def rank(index):
        sizes = [(1 + index) << 20, -1 if index else None, 10 if index else None]
        return [described(outcome_of(lambda n=n: tr.Communicator(device="cpu", workspace_bytes=n)))[0] for n in sizes]

    assert in_processes(rank, 2) == [["CallMismatchError"] * 3, ["CallMismatchError", "ValueError", "ValueError"]]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.integration
def test_30_communicators_leave_nothing_behind(transport):
    def usage():
        mapped = Path("/proc/self/maps").read_text().count("memfd:thinreduce")
        return len(os.listdir("/proc/self/fd")), mapped, threading.active_count()

    def rank(index):
        gc.disable()
        closed, readings = [], []
        for _ in range(30):
            with connect(transport=transport) as comm:
                assert (comm.all_reduce(ones(), async_op=True).wait() == 2).all()
            closed.append(comm)
            readings.append(usage())
        dist.barrier()  # A peer that left would take a socket of the test's own group with it.
        return set(readings)

    for readings in in_processes(rank, 2):
        assert len(readings) == 1 and readings.pop()[1] == 0


def test_without_a_process_group_the_error_says_what_to_do():
    with pytest.raises(RuntimeError, match="init_process_group"):
        tr.Communicator()


def test_nothing_arrives_in_the_output_after_a_call_over_gloo_has_failed():
    def rank(rank):
        comm = tr.Communicator(device="cpu", config=tr.CommConfig("none", transport="process_group", timeout_s=5))
        subgroup, out = dispatcher_of(comm).transport._world, torch.zeros(9 << 20)
        expect = subgroup.expect

        def dying_or_late(send, sent):
            if rank:  # Past the comparison of the calls.
                time.sleep(0.2 if rank == 1 else 0.6)
                if rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
            return send(sent)

        subgroup.expect = lambda *arguments: functools.partial(dying_or_late, expect(*arguments))
        error = outcome_of(lambda: comm.all_gather(torch.ones(3 << 20), out))
        time.sleep(1)
        return isinstance(error, tr.CommError), bool(out.isnan().all())

    assert in_processes(rank, 3, killed=[1]) == [(True, True), None, (True, True)]
