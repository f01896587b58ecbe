"""The protocol under stalls, changing configs and counters near their limits."""

import dataclasses
import random
import threading
import time

import pytest
import torch
import triton
import triton.language as tl
from helpers import all_reduce, assert_same_bits, random_inputs

import thinreduce as tr
from thinreduce.kernels import workspace_layout as layout
from thinreduce.kernels.all_reduce import two_shot
from thinreduce.kernels.chunks import cut_message
from thinreduce.parallel.communicator import dispatcher_of
from thinreduce.toolchain.intrinsics import clock_ns

INT8 = tr.CommConfig(codec="int8")


@triton.jit
def dawdle(nanoseconds):
    start = clock_ns()
    while clock_ns() - start < nanoseconds:
        pass


@triton.jit
def slow_reader_kernel(comm, x_ptr, out_ptr, message, AVERAGE: tl.constexpr, WIRE: tl.constexpr):
    """Two-shot, in which rank 1 pauses between each wait and its reads."""
    cut = cut_message(message, comm.world_size, WIRE)
    ok = comm.ok
    for step in range(cut.chunks + 2):
        if ok & (step < cut.chunks):
            two_shot.scatter(comm, cut, step, x_ptr, WIRE)
        if ok & (step >= 1):
            ok = tr.wait(comm, step)
        if ok & (step <= cut.chunks):
            if step >= 1:
                two_shot.reduce(comm, cut, step - 1, AVERAGE, WIRE)
            tr.signal(comm, step + 1)
        if ok & (step >= 2):
            dawdle(tl.where(comm.rank == 1, 300_000, 0))
            two_shot.gather(comm, cut, step - 2, out_ptr, WIRE)


TWO_SHOT = tr.ALGORITHMS["two_shot"]
SLOW_READER = dataclasses.replace(TWO_SHOT, name="slow_reader", kernel=slow_reader_kernel, reference=TWO_SHOT.reference)


@pytest.mark.integration
def test_200_calls_that_keep_changing(device):
    choose, world_size, calls = random.Random(0), 3, []
    inputs = random_inputs(world_size, 120_000)
    for _ in range(200):
        paths = [("auto", "fp8_e4m3"), ("auto", "none"), ("auto", "int4"), ("one_shot", "int8"), (SLOW_READER, "int8")]
        algorithm, codec = choose.choice([*paths, ("low_latency", "int8"), ("two_shot_tagged", "int8")])
        chunk_bytes, num_sm = choose.choice([None, 12288, 24576, 100_000]), choose.choice([None, 1, 2, 5])
        start = 8 * choose.randrange(1000)
        part = slice(start, start + choose.choice([0, 5, 3000, choose.randrange(110_000)]))
        calls.append((part, tr.CommConfig(codec, algorithm, chunk_bytes=chunk_bytes, num_sm=num_sm)))

    def rank(comm):
        x, results = inputs[comm.rank].to(device), []
        for index, (part, config) in enumerate(calls):
            time.sleep(0.002 * (index % 7 == comm.rank))
            results.append(comm.all_reduce(x[part], config=config))
        return results

    for (part, config), *results in zip(calls, *tr.run_ranks(rank, world_size, device), strict=True):
        for result in results:
            assert_same_bits(result, tr.reference_all_reduce([x[part] for x in inputs], config))


def test_a_slow_reader_never_sees_the_next_call(device):
    """The launches also repeat with identical arguments and new input, as a graph's replays do."""

    def rank(comm):
        x = torch.empty(20_000, dtype=torch.bfloat16, device=device)
        out, seen = torch.empty_like(x), []
        for call in range(40):
            seen.append(comm.all_reduce(x.fill_(call), out=out).clone())
        return seen

    for seen in tr.run_ranks(rank, 2, device, tr.CommConfig("int8", SLOW_READER)):
        assert [result.unique().tolist() for result in seen] == [[2 * call] for call in range(40)]


@pytest.mark.parametrize("limit", [2**7, 2**8, 2**16, 2**31, 2**32, 2**39, 2**40])
def test_counters_cross_their_limits(device, limit):
    """At 2^7 and 2^8 calls a flag crosses 2^31 and 2^32, at 2^16 the tag wraps, and at 2^40 the flag does."""
    inputs = random_inputs(2, 60_000)

    def rank(comm):
        dispatcher_of(comm).transport.memory.workspaces[comm.rank][: layout.MAX_PROGRAMS.value] = limit - 3
        x, results = inputs[comm.rank].to(device), []
        for call in range(6):
            time.sleep(0.005 * (comm.rank == call % 2))
            results.append(comm.all_reduce(x * 2**call))
        return results

    config = tr.CommConfig(codec="int8", chunk_bytes=8192, num_sm=2)
    for results in tr.run_ranks(rank, 2, device, config):
        for call, result in enumerate(results):
            assert_same_bits(result, tr.reference_all_reduce(inputs, config) * 2**call)


def test_threads_on_one_communicator_are_serialized():
    def rank(comm):
        sums = []

        def worker():
            for _ in range(50):
                sums.append(comm.all_reduce(torch.ones(30_000, dtype=torch.bfloat16)).unique().tolist())

        workers = [threading.Thread(target=worker) for _ in range(3)]
        for thread in workers:
            thread.start()
        for thread in workers:
            thread.join()
        return sums

    assert tr.run_ranks(rank, 2, config=INT8) == [[[2]] * 150] * 2


def test_async_calls_keep_their_order(device):
    def rank(comm):
        x = torch.ones(50_000, dtype=torch.bfloat16, device=device)
        first, second = comm.all_reduce(x, out=x, async_op=True), comm.all_reduce(x, out=x, async_op=True)
        third = comm.all_reduce(x)
        assert first.wait() is x and second.wait() is x
        comm.synchronize()
        assert second.is_completed()
        return x.unique().tolist(), third.unique().tolist()

    assert tr.run_ranks(rank, 2, device, INT8) == [([4], [8])] * 2


def test_an_async_call_returns_before_its_peer_arrives():
    started = threading.Event()

    def rank(comm):
        x = torch.ones(8, dtype=torch.bfloat16)
        if comm.rank == 1:
            assert started.wait(20)
            return comm.all_reduce(x)
        work = comm.all_reduce(x, async_op=True)
        assert not work.is_completed()
        started.set()
        return work.wait()

    assert all((result == 2).all() for result in tr.run_ranks(rank, 2, config=INT8))


def test_too_many_programs_are_capped_and_reported(device):
    inputs, config = random_inputs(2, 3_000_000), tr.CommConfig(codec="int8", num_sm=4096, chunk_bytes=8192)
    plan, _ = tr.run_ranks(lambda comm: comm.explain(inputs[0].to(device)), 2, device, config)
    assert plan.config.num_sm <= 256 and f"capped at {plan.config.num_sm}" in str(plan)
    all_reduce(inputs, config, device=device)


def test_programs_spread_over_threads_when_cores_are_spare(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)))
    inputs = random_inputs(2, 1_000_000)
    assert tr.run_ranks(lambda comm: comm.explain(inputs[0]).config.num_sm, 2, config=INT8) == [4, 4]
    all_reduce(inputs, INT8)


@triton.jit
def pass_right_kernel(comm, x_ptr, out_ptr, BLOCK: tl.constexpr):
    right, left = (comm.rank + 1) % comm.world_size, (comm.rank + comm.world_size - 1) % comm.world_size
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if comm.ok:
        tl.store(tr.workspace(comm, right).to(x_ptr.dtype) + offsets, tl.load(x_ptr + offsets))
        tr.signal(comm, 1, channel=3, peers=1 << right)
        if tr.wait(comm, 1, channel=3, peers=1 << left):
            tl.store(out_ptr + offsets, tl.load(tr.workspace(comm, comm.rank).to(x_ptr.dtype) + offsets))


def test_a_users_kernel_between_all_reduces(device):
    def rank(comm):
        x = torch.full((256,), float(comm.rank), device=device)
        for _ in range(5):
            comm.launch(pass_right_kernel, 4, x.clone(), x, BLOCK=64)
            comm.all_reduce(x.bfloat16())
        return x.unique().tolist()

    assert tr.run_ranks(rank, 4, device, INT8) == [[3], [0], [1], [2]]
