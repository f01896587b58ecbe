"""The other algorithms and collectives, on both transports, against their references."""

import dataclasses
import io

import pytest
import torch
import triton
import triton.language as tl
from helpers import all_reduce, assert_same_bits, assert_within_bound, outcome_of, random_inputs

import thinreduce as tr
from thinreduce.kernels.all_reduce.one_shot import one_shot_kernel
from thinreduce.kernels.workspace_layout import ARRIVALS
from thinreduce.parallel.communicator import dispatcher_of
from thinreduce.toolchain.intrinsics import clock_ns, load_acquire, thread_ids

INT8 = tr.CommConfig("int8")


@pytest.mark.parametrize(
    ("world_size", "island_size"), [(8, 4), (8, 2), pytest.param(4, 2, marks=pytest.mark.smoke), (6, 3)]
)
@pytest.mark.integration
@pytest.mark.every_case
def test_hierarchical(device, transport, world_size, island_size):
    for length, chunk_tiles, op in [(0, 1, "sum"), (7, 1, "sum"), (300_001, 1, "sum"), (100_000, 3, "avg")]:
        chunk_bytes, inputs = chunk_tiles * 4096 * world_size, random_inputs(world_size, length)
        config = tr.CommConfig("int8", "auto", transport, None, chunk_bytes, 2, ranks_per_numa=island_size)
        result = all_reduce(inputs, config, op, device)
        assert_within_bound(result, inputs, config, op)
    assert not torch.equal(result, tr.reference_all_reduce(inputs, INT8, op))


@pytest.mark.parametrize("codec", ["none", "int6"])
@pytest.mark.integration
def test_hierarchical_passes_on_packets_of_other_widths(device, transport, codec):
    all_reduce(random_inputs(4, 50_001), tr.CommConfig(codec, transport=transport, ranks_per_numa=2), device=device)


@pytest.mark.parametrize("island_size", [None, 1, 4])
def test_hierarchical_without_islands_is_flat(device, island_size):
    inputs = random_inputs(4, 5000)
    result = all_reduce(inputs, tr.CommConfig("int8", "hierarchical", ranks_per_numa=island_size), device=device)
    assert_same_bits(result, tr.reference_all_reduce(inputs, INT8))


def assert_collectives_equal_their_references(device, transport, world_size, rows, columns, chunk_bytes):
    inputs = random_inputs(world_size, (rows * world_size, columns))
    config = tr.CommConfig("int8", transport=transport, chunk_bytes=chunk_bytes, num_sm=2)

    def rank(comm):
        x, one_shot = inputs[comm.rank].to(device), tr.CommConfig("int8", "one_shot", chunk_bytes=chunk_bytes)
        return (
            comm.all_reduce(x),
            comm.all_reduce(x, config=one_shot),
            comm.reduce_scatter(x, "avg"),
            comm.all_gather(x),
        )

    total, gathered = tr.reference_all_reduce(inputs, config), tr.reference_all_gather(inputs, config)
    shards = tr.reference_reduce_scatter(inputs, config, "avg")
    for shard, results in zip(shards, tr.run_ranks(rank, world_size, device, config), strict=True):
        for result, expected in zip(results, (total, total, shard, gathered), strict=True):
            assert_same_bits(result, expected)


@pytest.mark.smoke
def test_one_hop_collectives_and_two_shot_agree_with_their_references(device, transport):
    assert_collectives_equal_their_references(device, transport, 3, rows=37, columns=1024, chunk_bytes=20480)


def test_random_one_hop_collectives_agree_with_their_references(device, transport):
    hypothesis, st = pytest.importorskip("hypothesis"), pytest.importorskip("hypothesis.strategies")

    @hypothesis.settings(max_examples=12)
    @hypothesis.given(
        world_size=st.integers(1, 5),
        rows=st.integers(0, 40),
        columns=st.sampled_from([1, 129, 1024]),
        chunk_bytes=st.sampled_from([None, 20480]),
    )
    def check(world_size, rows, columns, chunk_bytes):
        assert_collectives_equal_their_references(device, transport, world_size, rows, columns, chunk_bytes)

    check()


def test_unquantized_shards_are_exact_also_in_place(device, transport):
    def rank(comm):
        whole = torch.arange(6 * 1024.0, device=device).view(6, 1024)
        own = whole[2 * comm.rank : 2 * comm.rank + 2]
        comm.reduce_scatter(whole, out=own)
        return comm.all_gather(own, out=whole, async_op=True).wait()

    for result in tr.run_ranks(rank, 3, device, tr.CommConfig("none", transport=transport)):
        assert torch.equal(result.cpu().flatten(), 3 * torch.arange(6 * 1024.0))


@pytest.mark.parametrize(
    ("world_size", "fields"),
    [
        (1, {}),
        pytest.param(3, {}, marks=pytest.mark.smoke),
        (3, {"algorithm": "one_shot"}),
        (3, {"algorithm": "two_shot_tagged"}),
        (4, {"ranks_per_numa": 2}),
    ],
    ids=str,
)
@pytest.mark.integration
@pytest.mark.every_case
def test_all_reduce_rmsnorm(device, transport, world_size, fields):
    config = tr.CommConfig("int8", transport=transport, chunk_bytes=4096 * world_size, num_sm=3, **fields)
    for shape in [(0, 64), (5,), (2, 40, 1000), (9, 5120)]:
        *inputs, residual = random_inputs(world_size + 1, shape)
        weight = torch.randn(shape[-1]).bfloat16()
        tensors = [[tensor.to(device) for tensor in (x, residual, weight)] for x in inputs]
        results = tr.run_ranks(
            lambda comm, t=tensors: comm.all_reduce_rmsnorm(*t[comm.rank], 1e-5), world_size, device, config
        )
        expected, new_residual = tr.reference_all_reduce_rmsnorm(inputs, residual, weight, 1e-5, config)
        for y, found_residual in results:
            assert_same_bits(found_residual, new_residual)
            assert_same_bits(y, results[0][0])
            torch.testing.assert_close(y.cpu(), expected, rtol=torch.finfo(y.dtype).eps, atol=0)
    torch.testing.assert_close(
        expected, torch.nn.functional.rms_norm(new_residual.float(), shape[-1:], weight.float(), 1e-5).bfloat16()
    )


@pytest.mark.parametrize("op", ["sum", "avg"])
def test_two_ranks_keep_their_unquantized_tiles_out_of_the_ring(op):
    inputs, config = random_inputs(2, 40_960), tr.CommConfig("none", chunk_bytes=8192, num_sm=2)
    inputs[0][:4], inputs[1][:4] = torch.tensor([-0.0, -0.0, 0.0, torch.inf]), torch.tensor([-0.0, 0.0, -0.0, 1.0])

    def in_place(comm):
        x = inputs[comm.rank][:-3].clone()
        return comm.all_reduce(x, op, out=x)

    for result in tr.check(in_place, 2, config):
        assert_same_bits(result, tr.reference_all_reduce(inputs, config, op)[:-3])
    sent = tr.traffic(lambda comm: comm.all_reduce(inputs[comm.rank], op), 2, config)
    assert sent.tolist() == [[0, inputs[0].nbytes], [inputs[0].nbytes, 0]]


@pytest.mark.integration
@pytest.mark.every_case
@pytest.mark.parametrize("algorithm", ["two_shot", "two_shot_tagged"])
def test_a_failed_rmsnorm_leaves_only_nan(algorithm):
    """One program normalizes a row that others fill."""

    def rank(comm):
        x, config = (
            torch.ones(2, 8192 + 16 * comm.rank).bfloat16(),
            tr.CommConfig("int8", algorithm, chunk_bytes=8192, num_sm=4),
        )
        run, outputs, tensors = dispatcher_of(comm).rmsnorm(x, x, x[0], 1e-6, config, None, None)
        error = outcome_of(lambda: (run(*tensors), comm.synchronize()))
        return type(error), [bool(each.isnan().all()) for each in outputs]

    assert tr.check(rank, 2) == [(tr.CallMismatchError, [True, True])] * 2


@triton.jit
def one_program_at_a_time(comm, x_ptr, out_ptr, message, AVERAGE: tl.constexpr, WIRE: tl.constexpr):
    """Program 0 arrives at once, and the others long after it, as if they had waited for its SM."""
    waited = one_shot_kernel(comm, x_ptr, out_ptr, message, AVERAGE, WIRE)
    until = clock_ns() + tl.program_id(0) * 200_000_000
    while clock_ns() < until:
        load_acquire(comm.call.local_ptr + thread_ids(), thread_ids() == 0)
    return waited


@pytest.mark.integration
@pytest.mark.every_case
def test_the_rmsnorm_does_not_need_its_programs_to_be_resident_together():
    straggling = dataclasses.replace(tr.ALGORITHMS["one_shot"], name="straggling", kernel=one_program_at_a_time)
    *inputs, residual = random_inputs(3, (5, 4096))

    def rank(comm):
        configs = [tr.CommConfig("int8", each, chunk_bytes=8192, num_sm=3) for each in (straggling, "one_shot") * 2]
        results, gave_up = [], []
        for config in configs:
            results.append(comm.all_reduce_rmsnorm(inputs[comm.rank], residual, residual[0], config=config))
            gave_up.append(int(dispatcher_of(comm).transport.memory.workspaces[comm.rank][ARRIVALS.value]) % 1024 > 3)
        return results, gave_up

    for results, gave_up in tr.run_ranks(rank, 2):
        assert gave_up[0] and gave_up[2]
        for result in results:
            assert_same_bits(torch.stack(result), torch.stack(results[1]))


@pytest.mark.integration
def test_the_fused_rmsnorm_is_one_launch():
    def rank(comm):
        x = torch.ones(8, 1024).bfloat16()
        comm.all_reduce_rmsnorm(x, x, x[0])
        return int(dispatcher_of(comm).transport.memory.workspaces[comm.rank][0])

    assert tr.run_ranks(rank, 2, config=INT8) == [1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda comm, x: comm.reduce_scatter(x[:7]), "cannot be scattered along dim 0 over 4 ranks"),
        (lambda comm, x: comm.all_gather(x, out=x), r"out must be torch.bfloat16 \(32, 16\)"),
        (lambda comm, x: comm.all_reduce(x, config=tr.CommConfig(ranks_per_numa=3)), "does not divide the 4 ranks"),
        (lambda comm, x: comm.all_reduce(x, config=tr.CommConfig("mxfp8", group_size=64)), "takes group_size 32"),
        (lambda comm, x: comm.all_reduce(x, config=tr.CommConfig("int4", group_size=256)), "at most 128"),
        (lambda comm, x: comm.all_reduce(x, config=tr.CommConfig(transport="process_group")), "not the communicator's"),
        (lambda comm, x: comm.all_reduce_rmsnorm(x, x, x[0, :3]), "weight must be"),
        (lambda comm, x: comm.all_reduce_rmsnorm(x, x[:1], x[0]), "residual has shape"),
        (lambda comm, x: comm.all_reduce_rmsnorm(x, x, x[0], eps=-1), "eps"),
    ],
)
def test_impossible_combinations_are_refused_on_every_rank(call, message):
    def rank(comm):
        x = torch.ones(8, 16).bfloat16()
        with pytest.raises(ValueError, match=message):
            call(comm, x)
        return comm.all_reduce(x).unique().item()

    assert tr.run_ranks(rank, 4, config=INT8) == [4] * 4


@pytest.mark.parametrize("codec", ["int8", pytest.param("int4", marks=pytest.mark.integration)])
def test_with_error_feedback_small_values_next_to_large_ones_are_not_lost(device, codec):
    x = torch.full((1001,), 1e-4, device=device)
    x[::32] = 1
    steps = 1000 if codec == "int8" else 200

    def rank(comm):
        feedback = tr.ErrorFeedback()
        return comm.all_reduce(x), sum(comm.all_reduce(x, feedback=feedback).double() for _ in range(steps)) / steps

    config = tr.CommConfig(codec)
    plain, mean = tr.run_ranks(rank, 3, device, config)[0]
    # The errors cancel from step to step, so all that is missing is the last residuals.
    one_step = tr.error_bound([x] * 3, config)
    assert ((mean - 3 * x).abs() <= 2 * one_step / steps).all()
    assert ((plain - 3 * x).abs() > 2 * one_step / steps).any()


def test_error_feedback_resets_a_non_finite_group_and_resumes_from_its_state(device, transport):
    inputs = random_inputs(2, (4, 128), torch.float32)

    def rank(comm):
        x, feedback, resumed = inputs[comm.rank].to(device), tr.ErrorFeedback(), tr.ErrorFeedback()
        spoiled = x.clone()
        spoiled[2, 0] = torch.inf
        first = comm.all_reduce(spoiled, feedback=feedback)
        torch.save(feedback.state_dict(), saved := io.BytesIO())
        resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        with pytest.raises(ValueError, match="made for numel 512, not 128"):
            comm.all_reduce(x[0], feedback=resumed)
        return first, comm.all_reduce(x, feedback=feedback), comm.all_reduce(x, feedback=resumed)

    plain = tr.reference_all_reduce(inputs, INT8)
    for first, second, second_resumed in tr.run_ranks(rank, 2, device, tr.CommConfig("int8", transport=transport)):
        assert first[2].isnan().all() and not torch.equal(second[0].cpu(), plain[0])
        assert_same_bits(first[[0, 1, 3]], plain[[0, 1, 3]])
        assert_same_bits(second[2], plain[2])
        assert_same_bits(second_resumed, second)
