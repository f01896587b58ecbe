"""Bad arguments, mismatched calls, late ranks and interrupts, with ranks as threads."""

import _thread
import contextlib
import threading
import time

import pytest
import torch
import triton
import triton.language as tl
from helpers import outcome_of

import thinreduce as tr
from thinreduce.kernels import workspace_layout as layout
from thinreduce.parallel.communicator import dispatcher_of, gather_values
from thinreduce.parallel.tracing import observing
from thinreduce.parallel.transport.threads import poll

INT8 = tr.CommConfig(codec="int8")


def ones(length=1024, dtype=torch.bfloat16, device="cpu"):
    return torch.ones(length, dtype=dtype, device=device)


def finished(comm, *args, **kwargs):
    result = comm.all_reduce(*args, **kwargs)
    comm.synchronize()
    return result


def rank_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(("rank-", "thinreduce"))]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"codec": "fp8"}, ValueError, "codec must be one of"),
        ({"codec": "INT8"}, ValueError, "Did you mean 'int8'"),
        ({"codec": 8}, TypeError, "codec"),
        ({"algorithm": "ring"}, ValueError, "algorithm"),
        ({"transport": "mpi"}, ValueError, "transport"),
        ({"group_size": 100}, ValueError, "group_size must be a power of two"),
        ({"chunk_bytes": 0}, ValueError, "chunk_bytes"),
        ({"num_sm": True}, TypeError, "num_sm"),
        ({"timeout_s": float("nan")}, ValueError, "timeout_s"),
        ({"timeout_s": "5"}, TypeError, "timeout_s"),
    ],
)
def test_a_bad_config_names_its_field(fields, error, message):
    with pytest.raises(error, match=message):
        tr.CommConfig(**fields)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": ones(dtype=torch.int64)}, TypeError, "torch.int64"),
        ({"x": ones(dtype=torch.float64)}, TypeError, "torch.float64"),
        ({"x": [1.0]}, TypeError, "list"),
        ({"x": ones().to_sparse()}, TypeError, "dense"),
        ({"x": ones(device="meta")}, TypeError, "dense"),
        ({"op": "max"}, ValueError, "op must be one of sum, avg"),
        ({"op": ["sum"]}, TypeError, "op must be one of sum, avg"),
        ({"out": ones(5)}, ValueError, r"out must be torch.bfloat16 \(1024,\)"),
        ({"out": ones(dtype=torch.float32)}, ValueError, "out must be"),
        ({"out": ones(1).expand(1024)}, ValueError, "one address"),
        ({"config": {"codec": "int8"}}, TypeError, "CommConfig"),
        ({"config": tr.CommConfig(chunk_bytes=1 << 30)}, ValueError, r"needs workspace_bytes=\d+"),
        ({"config": tr.CommConfig(ranks_per_numa=3)}, ValueError, "does not divide"),
    ],
)
def test_a_call_that_all_ranks_refuse_leaves_the_communicator_usable(arguments, error, message):
    def rank(comm):
        with pytest.raises(error, match=message):
            comm.all_reduce(**{"x": ones(), **arguments})
        return comm.all_reduce(ones())

    assert all((result == 2).all() for result in tr.run_ranks(rank, 2, config=INT8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"world_size": 0}, "world_size"),
        ({"world_size": 17}, "at most 16"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "GPU"),
        ({"workspace_bytes": 1000}, "needs workspace_bytes"),
    ],
)
def test_bad_arguments_to_run_ranks(arguments, message):
    with pytest.raises(ValueError, match=message):
        tr.run_ranks(lambda comm: None, **arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": 1022}, r"length: 102[24] on rank \d, 102[24]"),
        ({"length": 0}, "length"),
        ({"length": 900_000}, "length"),
        ({"dtype": torch.float16}, "dtype"),
        ({"op": "avg"}, "op"),
        ({"codec": "fp8_e4m3"}, "codec or group_size"),
        ({"chunk_bytes": 12288}, "chunk_bytes or num_sm"),
    ],
    ids=str,
)
def test_a_mismatch_is_an_error_on_every_rank(device, change, message):
    def rank(comm):
        call = {"length": 1024, "dtype": torch.bfloat16, "op": "sum", "codec": "int8", "chunk_bytes": None}
        call |= change if comm.rank == 1 else {}
        x = ones(call["length"], call["dtype"], device)
        config, out = tr.CommConfig(call["codec"], chunk_bytes=call["chunk_bytes"], num_sm=3), torch.zeros_like(x)
        comm.prepare(x, call["op"], out, config)
        gather_values(comm, None)
        with pytest.raises(tr.CallMismatchError, match=message):
            finished(comm, x, call["op"], out, config)
        with pytest.raises(tr.CallMismatchError):
            comm.all_reduce(x)
        return out.isnan().all() and (x == 1).all()

    assert all(tr.run_ranks(rank, 3, device))


def test_a_refusal_on_one_rank_cannot_pair_two_different_calls(device):
    def rank(comm):
        if comm.rank == 1:
            with contextlib.suppress(TypeError):
                comm.all_reduce(ones(dtype=torch.int64, device=device))
        with pytest.raises(tr.CallMismatchError, match="refused"):
            finished(comm, ones(device=device))

    tr.run_ranks(rank, 2, device, INT8)


def test_a_call_that_a_finished_peer_never_makes(device):
    with pytest.raises(tr.CallMismatchError, match=r"close|finished"):
        tr.run_ranks(lambda comm: comm.rank and finished(comm, ones(device=device)), 2, device, INT8)


def test_a_late_peer_is_waited_for(device):
    def rank(comm):
        time.sleep(comm.rank)
        return comm.all_reduce(ones(device=device))

    assert all((result == 2).all() for result in tr.run_ranks(rank, 2, device, INT8))


@triton.jit
def silent_rank_kernel(comm, out_ptr):
    if comm.ok & (comm.rank != 2):
        tr.signal(comm, 1)
    tl.store(out_ptr + tl.program_id(0), tr.wait(comm, 1).to(tl.int32))


def test_a_kernels_wait_expires_and_names_the_silent_rank(device):
    def rank(comm):
        arrived = torch.ones(2, dtype=torch.int32, device=device)
        with pytest.raises(tr.CommTimeoutError, match="waiting for rank 2") as caught:
            comm.launch(silent_rank_kernel, 2, arrived)
            comm.synchronize()
        return caught.value.ranks, arrived.tolist()

    assert tr.run_ranks(rank, 3, device, tr.CommConfig(timeout_s=10 if device == "cuda" else 1)) == [((2,), [0, 0])] * 3


def test_a_peer_that_arrives_after_the_timeout_gets_the_error_too():
    expired = threading.Event()

    def rank(comm):
        assert comm.rank == 0 or expired.wait(20)
        error = outcome_of(lambda: comm.all_reduce(ones(), config=tr.CommConfig(codec="int8", timeout_s=0.1)))
        expired.set()
        return type(error), str(error)

    assert tr.run_ranks(rank, 2) == [(tr.CommTimeoutError, "rank 0 timed out waiting for rank 1")] * 2


def test_close_raises_a_failure_that_nobody_has_seen():
    with pytest.raises(tr.CallMismatchError):
        tr.run_ranks(lambda comm: comm.all_reduce(ones(8 + comm.rank), async_op=True), 2, config=INT8)


@pytest.mark.parametrize("transport", ["symmetric_memory", "process_group"])
def test_synchronize_reports_an_async_call_that_raised(transport):
    def out_of_memory(call, action):
        def run():
            raise MemoryError("no room for the copy")

        return run if call.comm.rank else action

    def rank(comm):
        outs = ones(), ones(), ones()
        comm.all_reduce(ones(), out=outs[0], async_op=True)
        outcome_of(lambda: comm.all_reduce(ones(), out=outs[1], async_op=True))
        error = outcome_of(comm.synchronize)
        outcome_of(lambda: comm.all_reduce(ones(), out=outs[2]))
        assert isinstance(error, tr.CommAbortedError) and all(out.isnan().all() for out in outs)
        return str(error)

    with observing(out_of_memory):
        message = tr.run_ranks(rank, 2, config=tr.CommConfig("int8", transport=transport))[1]
    assert message == "rank 1 aborted the communicator after MemoryError: no room for the copy"


def test_abort_from_another_thread():
    told = threading.Event()

    def rank(comm):
        if comm.rank == 1:
            assert told.wait(20)
        else:
            threading.Timer(0.1, comm.abort).start()
        error = outcome_of(lambda: comm.all_reduce(ones()))
        told.set()
        return type(error), str(error)

    assert tr.run_ranks(rank, 2, config=INT8) == [(tr.CommAbortedError, "rank 0 aborted the communicator")] * 2


def test_a_closed_communicator_refuses_calls():
    (comm,) = tr.run_ranks(lambda comm: comm, 1)
    comm.close()
    with pytest.raises(tr.CommError, match="closed"):
        comm.all_reduce(ones())


def test_one_ranks_exception_stops_the_others(device):
    def rank(comm):
        finished(comm, ones(device=device))
        if comm.rank == 2:
            raise KeyError("the cause")
        finished(comm, ones(device=device))

    with pytest.raises(KeyError, match="the cause") as caught:
        tr.run_ranks(rank, 4, device, tr.CommConfig(codec="int8", timeout_s=1000))
    assert caught.value.__notes__ == ["raised on rank 2 of 4"] and not rank_threads()


@triton.jit
def polite_stuck_kernel(comm, word_ptr):
    tr.wait(comm, 1)


@triton.jit
def rude_stuck_kernel(comm, word_ptr):
    while tl.load(word_ptr, volatile=True) == 0:
        pass


@pytest.mark.parametrize("kernel", [polite_stuck_kernel, rude_stuck_kernel], ids=lambda kernel: kernel.__name__)
def test_ctrl_c_stops_every_kernel_and_the_next_cell_works(kernel):
    def rank(comm):
        if comm.rank == 0:
            threading.Thread(target=interrupt_once_spinning, args=(comm,)).start()
        comm.launch(kernel, 2, torch.zeros(1))

    def interrupt_once_spinning(comm):
        while not all(workspace[0] for workspace in dispatcher_of(comm).transport.memory.workspaces):
            time.sleep(0.01)
        _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        tr.run_ranks(rank, 3, config=tr.CommConfig(timeout_s=1000))
    assert not rank_threads()
    assert (tr.run_ranks(lambda comm: comm.all_reduce(ones()), 3, config=INT8)[0] == 3).all()


def notice(cause, *missing):
    """What rank 0's kernel reports of its first call."""
    return cause.value << layout.CAUSE_SHIFT.value | sum(1 << each for each in missing)


def test_a_timeout_spares_a_rank_that_is_itself_waiting_for_an_absent_one():
    may_begin = threading.Event()

    def rank(comm):
        def blames_only_rank_2():
            """A program that waits for the sums misses both of their owners."""
            return dispatcher_of(comm).transport._explain(notice(layout.TIMED_OUT, 1, 2)).ranks == (2,)

        assert comm.rank != 2 or may_begin.wait(100)
        work = comm.all_reduce(ones(1 << 14), async_op=True)
        if comm.rank == 0:
            assert poll(blames_only_rank_2, 30)
            may_begin.set()
        assert torch.equal(work.wait(), 3 * ones(1 << 14))

    tr.run_ranks(rank, 3, config=tr.CommConfig("none", "two_shot_tagged"))


def test_a_failure_that_is_first_read_after_the_close_keeps_its_kind():
    (transport, _) = tr.run_ranks(lambda comm: dispatcher_of(comm).transport, 2, config=INT8)
    kinds = {
        layout.TIMED_OUT: tr.CommTimeoutError,
        layout.ABORTED: tr.CommAbortedError,
        layout.LENGTHS_DIFFER: tr.CallMismatchError,
    }
    assert {cause: type(transport._explain(notice(cause, 1))) for cause in kinds} == kinds
