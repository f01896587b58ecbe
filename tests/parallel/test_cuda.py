"""What only GPUs can show. The rest of the suite also runs on one, through the `device` fixture."""

import gc
import threading
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, random_inputs, torchrun

import thinreduce as tr
from thinreduce.kernels.launch import channel_tables
from thinreduce.parallel.communicator import gather_values

INT8 = tr.CommConfig(codec="int8")


@pytest.mark.smoke
@pytest.mark.gpus(1)
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(("algorithm", "numel"), [("auto", 5001), ("two_shot_tagged", 30_001), ("two_shot", 300_001)])
def test_graph_replays_give_new_sums(async_op, algorithm, numel):
    rounds, one_capture_at_a_time = [random_inputs(4, numel, seed=seed) for seed in range(5)], threading.Lock()

    def rank(comm):
        inputs = [inputs[comm.rank].cuda() for inputs in rounds]
        x, out, results = torch.empty_like(inputs[0]), torch.empty_like(inputs[0]), [x.clone() for x in inputs]
        comm.prepare(x, out=out)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        gather_values(comm, None)
        with one_capture_at_a_time, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work = comm.all_reduce(x, out=out, async_op=async_op)
            if async_op:
                work.wait()
        gather_values(comm, None)
        for source, result in zip(inputs, results, strict=True):
            x.copy_(source)
            comm.barrier()
            graph.replay()
            result.copy_(out)
        return results

    for results in tr.run_ranks(rank, 4, "cuda", tr.CommConfig("int8", algorithm)):
        for inputs, result in zip(rounds, results, strict=True):
            assert_same_bits(result, tr.reference_all_reduce(inputs, INT8))


@pytest.mark.gpus(1)
@pytest.mark.parametrize("numel", [4096, 1 << 18])
def test_replays_feed_errors_back_and_keep_the_scales_that_their_caller_dropped(numel, monkeypatch):
    monkeypatch.setattr(channel_tables, "_MOST_RECENT_VALUES", 0)
    inputs, one_capture_at_a_time = torch.stack(random_inputs(2, numel)).view(2, -1, 64), threading.Lock()

    def scales():
        return (torch.arange(64) % 5.0).exp2()

    def rank(comm):
        x, graph = inputs[comm.rank].cuda(), torch.cuda.CUDAGraph()
        extras = {"feedback": (feedback := tr.ErrorFeedback()), "channel_scales": scales()}
        results = [comm.all_reduce(x, **extras)]
        comm.synchronize()
        gather_values(comm, None)
        with (
            one_capture_at_a_time,
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
        ):
            out = comm.all_reduce(x, **extras)
        del extras
        gather_values(comm, None)
        gc.collect()
        litter = [torch.full((8256,), torch.nan, dtype=x.dtype, device="cuda") for _ in range(64)]
        for _ in range(3):
            comm.barrier()
            graph.replay()
            results.append(out.clone())
        with pytest.raises(ValueError, match="graph has captured"):
            comm.all_reduce(x, config=tr.CommConfig("int8", "two_shot", chunk_bytes=2048), feedback=feedback)
        comm.synchronize()
        return torch.stack(results), litter

    residuals = {}
    expected = [tr.reference_all_reduce(inputs, INT8, channel_scales=scales(), residuals=residuals) for _ in range(4)]
    assert_same_bits(tr.run_ranks(rank, 2, "cuda", INT8)[0][0].cpu(), torch.stack(expected))


@pytest.mark.gpus(1)
def test_calls_from_two_streams_are_serialized():
    def rank(comm):
        x, streams = torch.ones(1 << 20, dtype=torch.bfloat16, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
        comm.all_reduce(x, out=x)
        for call in range(9):
            with torch.cuda.stream(streams[call % 2]):
                comm.all_reduce(x, out=x)
        comm.synchronize()
        return x.unique().tolist()

    assert tr.run_ranks(rank, 2, "cuda", INT8) == [[1024]] * 2


@pytest.mark.parametrize(
    "device_type",
    ["cpu", pytest.param("cuda", marks=[pytest.mark.gpus(2), pytest.mark.processes, pytest.mark.peer_access])],
)
@pytest.mark.integration
@pytest.mark.not_in_ci
def test_under_torchrun(device_type):
    ranks = torch.cuda.device_count() if device_type == "cuda" else 2
    done = torchrun(ranks, str(Path(__file__).with_name("under_torchrun.py")), device_type)
    assert done.stdout.count("passed") == ranks
