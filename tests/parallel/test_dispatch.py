"""What the cache of bound calls must tell apart, and how little a warm call does."""

import gc
import signal
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_bits, in_processes, random_inputs

import thinreduce as tr
from thinreduce.kernels.launch import channel_tables
from thinreduce.parallel.communicator import dispatcher_of

INT8 = tr.CommConfig("int8")


def test_a_warm_call_crosses_five_files():
    def rank(comm):
        x, files = torch.ones(1024).bfloat16(), set()
        comm.all_reduce(x, out=x)
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
        comm.all_reduce(x, out=x)
        sys.setprofile(None)
        return {file.stem for file in files - {Path(__file__)} if file.is_relative_to(Path(tr.__file__).parent)}

    assert tr.run_ranks(rank, 2, config=INT8)[0] == {
        "communicator",
        "dispatch",
        "cpu_queue",
        "symmetric_memory",
        "executable",
    }


def test_a_new_output_has_the_plain_strides():
    x = torch.ones(2, 512, 1, 1).bfloat16().to(memory_format=torch.channels_last)
    assert tr.run_ranks(lambda comm: comm.all_reduce(x).stride(), 2, config=INT8) == [(512, 1, 1, 1)] * 2


def test_one_warm_call_serves_outputs_that_overlap_the_input_and_those_that_do_not():
    inputs, config = random_inputs(2, 1 << 15), tr.CommConfig("int8", chunk_bytes=4096)

    def rank(comm):
        for shift in (1 << 15, 8192, 0, -8192, -(1 << 15)):
            memory = torch.zeros(3 << 15).bfloat16()
            x, out = (memory[(1 << 15) + each :][: 1 << 15] for each in (0, shift))
            comm.all_reduce(x.copy_(inputs[comm.rank]), out=out)
            assert_same_bits(out, tr.reference_all_reduce(inputs, config))
        return len(dispatcher_of(comm)._cache)

    assert tr.run_ranks(rank, 2, config=config) == [1, 1]


def test_a_call_from_a_signal_handler_aborts_the_one_that_it_interrupts():
    def rank(_):
        comm, x = tr.Communicator(config=INT8), torch.ones(1024).bfloat16()
        comm.all_reduce(x, out=x)
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: comm.all_reduce(x, out=x) if comm._lock._is_owned() else None)
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
            with pytest.raises(RuntimeError, match="inside another one"):
                comm.all_reduce(x, out=x)
            signal.setitimer(signal.ITIMER_REAL, 0)
        dist.barrier()
        if comm.rank == 1:
            with pytest.raises(tr.CommAbortedError):
                comm.all_reduce(x, out=x)
        return x.isnan().all().item()

    assert in_processes(rank, 2) == [True, True]


@pytest.mark.parametrize("transport", ["symmetric_memory", "process_group"])
def test_views_that_negate_lazily(transport):
    inputs = random_inputs(2, (2, 128))

    def negated(x):
        return torch._neg_view(-x)

    def rank(comm):
        x = inputs[comm.rank]
        calls = [comm.all_reduce, comm.reduce_scatter, comm.all_gather, lambda x: tr.dequantize(tr.quantize(x, INT8))]
        calls += [lambda x: comm.all_reduce_rmsnorm(x, x, x[0])[0]]
        for call in calls:
            assert_same_bits(call(x), call(negated(x)))
        assert torch.equal(comm.all_reduce(x, out=negated(x)), comm.all_reduce(x))

    tr.run_ranks(rank, 2, config=tr.CommConfig("int8", transport=transport))


@pytest.mark.parametrize("transport", ["symmetric_memory", "process_group"])
@pytest.mark.parametrize("async_op", [False, True])
def test_an_output_from_inference_mode_is_written_on_every_path(transport, async_op):
    inputs = random_inputs(2, (2, 128))

    def rank(comm):
        with torch.inference_mode():
            outs = torch.empty(4, 128).bfloat16(), torch.empty(128, 4).bfloat16().T
        for out in outs:
            comm.all_gather(inputs[comm.rank], out, async_op=async_op)
        comm.synchronize()
        return outs

    for out in tr.run_ranks(rank, 2, config=tr.CommConfig("none", transport=transport))[0]:
        assert_same_bits(out, torch.cat(inputs))


@pytest.mark.parametrize(
    ("strides", "overlaps"), [((1, 1), True), ((3, 1), True), ((0, 1), True), ((2, 3), True), ((5, 4), False)]
)
def test_an_output_that_overlaps_itself_raises_after_a_warm_call(strides, overlaps):
    x, out = torch.arange(16.0).view(4, 4), torch.zeros(40).as_strided((4, 4), strides)

    def rank(comm):
        comm.all_reduce(x, out=torch.empty(4, 4).T)
        return comm.all_reduce(x, out=out)

    if overlaps:
        with pytest.raises(ValueError, match="several elements at one address"):
            tr.run_ranks(rank, 1)
        assert not out.any()
    else:
        assert torch.equal(tr.run_ranks(rank, 1)[0], x)


def test_channel_scales_are_freed_with_the_callers_tensor(monkeypatch):
    monkeypatch.setattr(channel_tables, "_MOST_RECENT_VALUES", 0)

    def rank(comm):
        scales = torch.full((48,), 2.0 ** (comm.world_size + 9))
        comm.all_reduce(torch.ones(2, 48), channel_scales=scales)
        table = weakref.ref(channel_tables.tables_of(scales).context(comm.device, torch.float32).scales_ptr)
        comm.barrier()
        assert table() is not None
        comm.barrier()
        del scales
        comm.barrier()
        gc.collect()
        return table()

    assert tr.run_ranks(rank, 2, config=tr.CommConfig("int8")) == [None, None]
