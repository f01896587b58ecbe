"""The shipped kernels are clean, and small kernels with a fault are reported."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from helpers import assert_same_bits, random_inputs

import thinreduce as tr
from thinreduce.experiments.harness.checked_calls import all_collectives, mixed_calls, overlapped_calls, uneven_calls
from thinreduce.kernels.launch.collectives import ALL_REDUCE
from thinreduce.parallel.communicator import dispatcher_of
from thinreduce.parallel.transport.process_group.subgroups import IslandSubgroup


@pytest.mark.parametrize(
    "world_size", [2, 3, *(pytest.param(size, marks=pytest.mark.integration) for size in range(4, 9))]
)
def test_the_shipped_kernels_are_clean(world_size):
    codec = ["fp8_e4m3", "int8", "int6"][world_size % 3]
    calls = tr.check(mixed_calls, world_size, tr.CommConfig(codec=codec), seed=world_size)
    assert len(calls) == world_size and calls[0] > 3


@pytest.mark.parametrize("algorithm", tr.ALGORITHMS)
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.integration
@pytest.mark.every_case
def test_every_algorithm_is_clean(algorithm, seed):
    config = tr.CommConfig("int8", algorithm, ranks_per_numa=2)
    assert tr.check(mixed_calls, 4, config, seed)[0] > 3


@pytest.mark.parametrize(
    ("world_size", "fields"),
    [(3, {"algorithm": "one_shot"}), (4, {"ranks_per_numa": 2}), (6, {"ranks_per_numa": 2})],
    ids=str,
)
@pytest.mark.integration
def test_the_other_algorithms_and_collectives_are_clean(world_size, fields):
    assert tr.check(all_collectives, world_size, tr.CommConfig("int8", **fields), seed=world_size % 4)[0] > 6


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.integration)])
def test_the_all_to_all_is_clean(seed):
    def rank(comm):
        calls = sum(uneven_calls(comm) for _ in range(3))  # The third reuses the first one's table of lengths.
        with pytest.raises(tr.CallMismatchError, match="rank 0 sends 1 row"):
            comm.all_to_all(torch.ones(3, 48, dtype=torch.bfloat16), [1, 1, 1] if comm.rank else [0, 1, 1])
        return calls

    assert tr.check(rank, 3, tr.CommConfig("int8", num_sm=2), seed) == [3] * 3


@pytest.mark.parametrize(("world_size", "codec"), [(2, "int8"), (3, "int4"), (4, "none")])
@pytest.mark.integration
def test_the_rings_hop_and_the_fused_gemms_are_clean(world_size, codec):
    for seed in (0, 1):
        assert tr.check(overlapped_calls, world_size, tr.CommConfig(codec), seed) == [4] * world_size


@pytest.mark.integration
def test_the_exchange_of_packets_is_clean():
    def rank(comm):
        dispatcher = dispatcher_of(comm)
        subgroup = IslandSubgroup(dispatcher.transport, dispatcher.resources, None, comm.device)
        wire = dispatcher.plan(ALL_REDUCE, 1, torch.float16, None).wire
        packets = torch.full((3, 200, wire.PACKET_BYTES), comm.rank, dtype=torch.uint8)
        received = torch.empty(2, *packets.shape, dtype=torch.uint8)
        for sent, rows in zip((packets, packets[:1]), received, strict=True):
            subgroup.expect(rows, wire, 20)(sent)()
        return received[:, :, -1, -1].tolist()

    assert tr.check(rank, 3, tr.CommConfig("int8")) == [[[0, 1, 2]] * 2] * 3


@pytest.mark.parametrize(("world_size", "island_size", "share"), [(8, 4, 1 / 4), (8, 2, 1 / 2), (6, 3, 1 / 3)])
@pytest.mark.integration
def test_the_bytes_that_cross_between_islands(world_size, island_size, share):
    x, island = torch.ones(world_size * 4096).bfloat16(), torch.arange(world_size) // island_size
    configs = [tr.CommConfig("int8", name, ranks_per_numa=island_size) for name in ("two_shot", "hierarchical")]
    flat, hierarchical = (tr.traffic(lambda comm: comm.all_reduce(x), world_size, config) for config in configs)
    crossing = island[:, None] != island
    assert hierarchical[crossing].sum() == share * flat[crossing].sum() > 0
    promised = tr.run_ranks(lambda comm: comm.explain(x).wire_bytes, world_size, config=configs[1])[0]
    assert flat.sum() - flat.trace() == hierarchical.sum() - hierarchical.trace() == world_size * promised


def test_the_stage_kernels_are_clean_and_results_come_back():
    inputs, config = random_inputs(2, 5000), tr.CommConfig(codec="int8")

    def rank(comm):
        staged = tr.dequantize(tr.reduce_packed([tr.quantize(x, config) for x in inputs]))
        return staged, comm.all_reduce(inputs[comm.rank], async_op=True).wait()

    for results in tr.check(rank, 2, config):
        for result in results:
            assert_same_bits(result, tr.reference_all_reduce(inputs, config))


def test_the_failure_path_is_clean():
    def rank(comm):
        with pytest.raises(tr.CallMismatchError):
            comm.all_reduce(torch.ones(50_000 + comm.rank).bfloat16())

    tr.check(rank, 3, tr.CommConfig(codec="int8", chunk_bytes=12288, num_sm=2))


@triton.jit
def ticket_kernel(lock_ptr, total_ptr, ORDER: tl.constexpr):
    while tl.atomic_cas(lock_ptr, 0, 1, sem=ORDER) != 0:
        pass
    tl.debug_barrier()
    total = tl.load(total_ptr)
    tl.debug_barrier()
    tl.store(total_ptr, total + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0, sem=ORDER)


def test_a_race_is_found_although_the_answer_is_right():
    def count(comm, order):
        total = torch.zeros(1, dtype=torch.int32)
        tr.launch(ticket_kernel, 5, torch.zeros(1, dtype=torch.int32), total, order)
        return total.item()

    assert (
        tr.run_ranks(lambda comm: count(comm, "relaxed"), 1) == tr.check(lambda comm: count(comm, "acq_rel"), 1) == [5]
    )
    with pytest.raises(tr.RaceError, match=r"(?s)Relaxed.*total_ptr, bytes 0 to 4"):
        tr.check(lambda comm: count(comm, "relaxed"), 1)


@triton.jit
def in_place_kernel(x_ptr, REVERSE: tl.constexpr):
    offsets = tl.arange(0, 512)
    tl.store(x_ptr + (511 - offsets if REVERSE else offsets), tl.load(x_ptr + offsets) + 1)


def test_an_update_in_place_is_clean_unless_elements_change_threads():
    tr.check(lambda comm: tr.launch(in_place_kernel, 1, torch.zeros(512), False), 1)
    with pytest.raises(tr.RaceError, match="Missing barrier inside a program"):
        tr.check(lambda comm: tr.launch(in_place_kernel, 1, torch.zeros(512), True), 1)


@triton.jit
def small_tile_kernel(x_ptr, out_ptr, CASE: tl.constexpr):
    offsets, threads = tl.arange(0, 64), tl.arange(0, 128)
    at = x_ptr + offsets
    if CASE == "tile":
        tl.store(at, tl.load(at) * 2)
    elif CASE == "masked, in a loop":
        for _ in range(2):
            tl.store(at, tl.sqrt(tl.load(at, offsets < 50)) + tl.load(out_ptr + offsets), offsets < 50)
    elif CASE == "scalar":
        tl.store(x_ptr, tl.load(x_ptr) + 1)
    elif CASE == "broadcast":
        first = tl.load(x_ptr)
        tl.store(x_ptr, first + 1)
        tl.store(out_ptr + threads, first)
    elif CASE == "broadcast by an earlier load":
        tl.store(out_ptr + threads, tl.load(x_ptr))
        tl.store(x_ptr, tl.load(x_ptr) + 1)
    elif CASE == "branch":
        first = tl.load(x_ptr)
        tl.store(x_ptr, first + 1)
        if first > 0:
            tl.store(out_ptr + threads, 1)
    elif CASE == "repeated addresses":
        tl.store(x_ptr + offsets % 16, tl.load(x_ptr + offsets % 16) + 1)
    elif CASE == "two updates that overlap":
        tl.store(at, tl.load(at) * 2)
        tl.store(at + 1, tl.load(at + 1) * 2)


def update_a_small_tile(case):
    x = torch.full((65,), 16.0)
    tr.check(lambda comm: tr.launch(small_tile_kernel, 1, x, torch.zeros(128), case), 1)
    return x[0].item()


def first_is_quick(first, *others):
    return [first, *(pytest.param(each, marks=pytest.mark.integration) for each in others)]


SMALL_UPDATES = {"tile": 32, "masked, in a loop": 2, "scalar": 17}
SMALL_RACES = ["broadcast by an earlier load", "broadcast", "branch", "repeated addresses", "two updates that overlap"]


@pytest.mark.parametrize("case", first_is_quick(*SMALL_UPDATES))
def test_a_tile_smaller_than_the_block_may_be_updated_in_place(case):
    assert update_a_small_tile(case) == SMALL_UPDATES[case]


@pytest.mark.parametrize("case", first_is_quick(*SMALL_RACES))
def test_a_small_tile_races_if_other_threads_use_it(case):
    with pytest.raises(tr.RaceError, match="Missing barrier inside a program"):
        update_a_small_tile(case)


def test_ranks_that_share_a_tensor_race():
    shared = torch.zeros(512)
    with pytest.raises(tr.RaceError, match=r"(?s)x_ptr, bytes 0 to 2048.*rank \d.*rank \d"):
        tr.check(lambda comm: tr.launch(in_place_kernel, 1, shared, False), 2)


def test_a_rank_that_waits_in_python_for_a_peers_kernel_does_not_hang():
    launched = threading.Event()

    def rank(comm):
        if comm.rank == 0:
            tr.launch(in_place_kernel, 1, torch.zeros(512), False)
            launched.set()
        assert launched.wait(60)
        comm.barrier()

    tr.check(rank, 2)


def test_a_users_exception_comes_through():
    def rank(comm):
        if comm.rank:
            raise KeyError("mine")
        comm.barrier()

    with pytest.raises(KeyError, match="mine"):
        tr.check(rank, 3)


@triton.jit
def careless_kernel(comm, x_ptr, FAULT: tl.constexpr):
    mine, offsets = tr.workspace(comm, comm.rank).to(x_ptr.dtype), tl.arange(0, 512)
    if FAULT == "plain_wait":
        while tl.load(mine) == 0:
            pass
    elif FAULT == "out_of_bounds":
        tl.store(mine + comm.workspace_bytes // 4, 1.0)
    elif FAULT == "unwritten":
        tl.store(x_ptr + offsets, tl.load(mine + offsets))
    else:
        x = tl.load(x_ptr + offsets)
        tl.store(x_ptr + offsets, 0.0, mask=x < 0)
        tl.store(mine + offsets, x)


@pytest.mark.parametrize("fault", ["plain_wait", "out_of_bounds", "unwritten"])
def test_faults_in_a_users_kernel_are_found_from_any_thread(fault):
    """The clean launches before it write both halves, which must not excuse a read of what they left."""

    def rank(comm):
        for each in ("none", "none", fault):
            with ThreadPoolExecutor(1) as other_thread:
                other_thread.submit(comm.launch, careless_kernel, 1, torch.randn(512), each).result()

    with pytest.raises(tr.RaceError) as caught:
        tr.check(rank, 2)
    assert caught.value.kind == fault


@triton.jit
def colliding_kernel(out_ptr, MODULUS: tl.constexpr):
    offsets = tl.arange(0, 1024)
    tl.store(out_ptr + offsets % 16, offsets % MODULUS)


def test_one_store_may_repeat_an_address_only_with_equal_values():
    out = torch.zeros(16, dtype=torch.int32)
    tr.check(lambda comm: tr.launch(colliding_kernel, 1, out, 16), 1)
    assert out.tolist() == list(range(16))
    with pytest.raises(tr.RaceError, match=r"(?s)out_ptr, bytes 0 to 4.*offsets % MODULUS") as caught:
        tr.check(lambda comm: tr.launch(colliding_kernel, 1, out, 32), 1)
    assert caught.value.kind == "collision"


@triton.jit
def counting_wait_kernel(flag_ptr, spins_ptr):
    if tl.program_id(0) == 0:
        spins, flag = 0, 0
        while flag == 0:
            flag = tl.atomic_add(flag_ptr, 0)
            spins += 1
            tl.store(spins_ptr, spins)
    else:
        tl.atomic_xchg(flag_ptr, 1)


def count_spins(run, programs, seed):
    flag, spins = torch.zeros(2, 1, dtype=torch.int32)
    run(lambda comm: tr.launch(counting_wait_kernel, programs, flag, spins), 1, seed=seed)
    return spins.item()


@pytest.mark.parametrize("run", [tr.check, tr.emulate], ids=["check", "emulate"])
def test_a_wait_that_also_stores_lets_the_signal_through(run):
    assert all(1 <= count_spins(run, 2, seed) < 1000 for seed in (0, 1))


@pytest.mark.integration
def test_a_loop_that_never_ends_is_a_deadlock():
    with pytest.raises(tr.DeadlockError, match=r"(?s)touched no new address.*program 0 .* loops at.*test_check.py"):
        count_spins(tr.check, 1, seed=0)
