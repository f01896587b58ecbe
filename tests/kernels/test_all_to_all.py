"""The all-to-all on both transports: its bits, its split sizes, and what new sizes cost."""

import random
from dataclasses import replace

import pytest
import torch
from helpers import all_to_all, assert_same_bits, outcome_of, random_inputs, uneven_inputs
from research_codecs import DITHERED

import thinreduce as tr
from thinreduce.parallel.communicator import dispatcher_of, gather_values
from thinreduce.parallel.tracing import timeline
from thinreduce.toolchain import launcher

INT8 = tr.CommConfig("int8")
# Rank 1 sends nothing and rank 2 receives nothing. The longest part is one that rank 2 knows nothing of.
SIZES = [[3, 700, 0, 1], [0, 0, 0, 0], [50, 0, 0, 129], [1, 20, 0, 64]]


def assert_equals_reference(inputs, sizes, config, device):
    results = tr.run_ranks(lambda comm: all_to_all(comm, inputs, sizes), len(sizes), device, config)
    for result, expected in zip(results, tr.reference_all_to_all(inputs, config, sizes), strict=True):
        assert_same_bits(result, expected)


def test_the_reference_moves_rows_as_pytorch_does_and_quantizes_each_part_alone():
    inputs, sizes = uneven_inputs(SIZES, (5, 7), torch.float32), SIZES
    exact, rounded = (tr.reference_all_to_all(inputs, config, sizes) for config in (tr.CommConfig("none"), INT8))
    for rank in range(4):
        parts = [x.split(row)[rank] for x, row in zip(inputs, sizes, strict=True)]
        assert_same_bits(exact[rank], torch.cat(parts))
        assert_same_bits(rounded[rank], torch.cat([tr.dequantize(tr.quantize(part, INT8)) for part in parts]))


@pytest.mark.smoke
@pytest.mark.parametrize(("chunk_bytes", "num_sm"), [(None, None), (16384, 1), (49152, 3)])
def test_uneven_and_empty_parts(device, transport, chunk_bytes, num_sm):
    config = tr.CommConfig("int8", transport=transport, chunk_bytes=chunk_bytes, num_sm=num_sm)
    assert_equals_reference(uneven_inputs(SIZES, (3, 37)), SIZES, config, device)


@pytest.mark.integration
@pytest.mark.parametrize(("codec", "dtype"), [("none", torch.float16), ("int8_hadamard", torch.float32)], ids=str)
def test_other_codecs(device, transport, codec, dtype):
    config = tr.CommConfig(codec, transport=transport, chunk_bytes=32768, num_sm=2, gather_codec="int4")
    assert_equals_reference(uneven_inputs(SIZES, (100,), dtype), SIZES, config, device)


@pytest.mark.integration
def test_a_context_differs_by_call_and_by_pair(device, transport):
    config = tr.CommConfig(DITHERED, transport=transport, chunk_bytes=16384, num_sm=2)
    inputs = [random_inputs(1, 5000)[0].repeat(2)] * 2

    def rank(comm):
        return [comm.all_to_all(inputs[0].to(device)) for _ in range(2)]

    results = tr.run_ranks(rank, 2, device, config)
    for call in range(2):
        for own, expected in zip(results, tr.reference_all_to_all(inputs, config, call=call), strict=True):
            assert_same_bits(own[call], expected)
    parts = [part for own in results for result in own for part in result.chunk(2)]
    assert len(torch.stack(parts).float().unique(dim=0)) == 8


@pytest.mark.integration
def test_sixteen_ranks_and_a_message_longer_than_the_workspace():
    sizes = [[(sender * receiver) % 5 for receiver in range(16)] for sender in range(16)]
    sizes[15][14] = 3000
    inputs, config = uneven_inputs(sizes, (1000,)), tr.CommConfig("int8", num_sm=1)
    results = tr.run_ranks(lambda comm: all_to_all(comm, inputs, sizes), 16, config=config, workspace_bytes=1 << 20)
    for result, expected in zip(results, tr.reference_all_to_all(inputs, config, sizes), strict=True):
        assert_same_bits(result, expected)


def test_even_splits_outputs_and_views(device, transport):
    config = tr.CommConfig("int8", transport=transport, chunk_bytes=8192, num_sm=2)
    inputs, skewed = random_inputs(2, (200, 64)), [[10, 190], [190, 10]]

    def rank(comm):
        x = inputs[comm.rank].to(device)
        strided, in_place = torch.empty_like(x.T.contiguous()).T, x.clone()
        return (
            comm.all_to_all(x, *([[100, 100]] * 2 if comm.rank else [[], None])),
            comm.all_to_all(x.T.contiguous().T.requires_grad_(), out=strided, async_op=True).wait(),
            comm.all_to_all(x[:0]),
            comm.all_to_all(in_place, skewed[comm.rank], skewed[comm.rank], out=in_place),
            comm.all_to_all(x[:4], None, [1, 3], out=x.new_empty(6 if comm.rank else 2, 64)),
        )

    even, moved = (tr.reference_all_to_all(inputs, config, sizes) for sizes in (None, skewed))
    by_out = tr.reference_all_to_all([x[:4] for x in inputs], config, [[1, 3]] * 2)
    for index, results in enumerate(tr.run_ranks(rank, 2, device, config)):
        expected = even[index], even[index], inputs[0][:0], moved[index], by_out[index]
        for result, wanted in zip(results, expected, strict=True):
            assert_same_bits(result, wanted)


def test_a_single_rank_gets_a_copy():
    (x,) = random_inputs(1, (5, 3))
    result, error = tr.run_ranks(lambda comm: (comm.all_to_all(x), outcome_of(lambda: comm.all_to_all(x, [4]))), 1)[0]
    assert_same_bits(result, x)
    assert_same_bits(tr.reference_all_to_all([x])[0], x)
    assert result.data_ptr() != x.data_ptr() and isinstance(error, ValueError)


@pytest.mark.parametrize(
    ("rows", "width", "received", "sent", "message"),
    [
        (6, 8, [2, 3, 2], [2, 2, 2], "rank 1 sends 2 row(s) to rank 2, which expects 3"),
        (6, 8, [2, 2, 2], [2, 0, 4], "rank 2 sends 0 row(s) to rank 1, which expects 2"),
        (6, 8, [1, 3, 2], None, "rank 0 sends 2 row(s) to rank 2, which expects 1"),
        (7, 8, [2, 2, 2], [2, 2, 3], "rank 2 sends 3 row(s) to rank 2, which expects 2"),
        (0, 8, None, None, "rank 0 sends 2 row(s) to rank 2, which expects 0"),
        (12, 4, None, None, "differ in the length of a row"),
    ],
)
def test_sizes_that_do_not_fit_fail_on_every_rank(device, transport, rows, width, received, sent, message):
    """Only rank 2 is at fault, and the first call makes this an odd one."""

    def rank(comm):
        comm.barrier()
        shape, sizes = ((rows, width), (received, sent)) if comm.rank == 2 else ((6, 8), ())
        x = torch.ones(shape, dtype=torch.bfloat16, device=device)
        out = x.new_zeros(sum(received) if sizes and received else len(x), shape[1])
        return outcome_of(lambda: (comm.all_to_all(x, *sizes, out=out), comm.synchronize())), out

    for error, out in tr.run_ranks(rank, 3, device, tr.CommConfig("int8", transport=transport, num_sm=2)):
        assert isinstance(error, tr.CallMismatchError) and message in str(error)
        assert out.isnan().all()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda comm, x: comm.all_to_all(x[:5]), ValueError, "5 rows cannot be split evenly over 2 ranks"),
        (lambda comm, x: comm.all_to_all(x, None, [1, 2]), ValueError, "adds up to 3 rows, but the input has 6"),
        (lambda comm, x: comm.all_to_all(x, [7, -1]), ValueError, "output_split_sizes must have a size of zero or"),
        (lambda comm, x: comm.all_to_all(x, None, [2, 2, 2]), ValueError, "for each of 2 ranks"),
        (lambda comm, x: comm.all_to_all(x, [3.0, 3.0]), TypeError, "must be a list of integers"),
        (lambda comm, x: comm.all_to_all(x, torch.tensor([3, 3])), TypeError, "must be a list of integers"),
        (lambda comm, x: comm.all_to_all(x, [2**60, 0]), ValueError, "that the kernels can index"),
        (lambda comm, x: comm.all_to_all(x[0, 0]), ValueError, "cannot be a scalar"),
        (lambda comm, x: comm.all_to_all(x, out=x[0, 0]), ValueError, "splits out along dim 0"),
        (lambda comm, x: comm.all_to_all(x.long()), TypeError, "only float32"),
        (lambda comm, x: comm.all_to_all(x, [1, 1], out=x), ValueError, "out must be torch.bfloat16 (2, 8)"),
        (lambda comm, x: comm.explain(x, input_split_sizes=[3, 3]), ValueError, "all_reduce takes no input_split"),
        (lambda comm, x: comm.explain(x, None, "all_to_all", torch.ones(8)), ValueError, "takes no channel_scales"),
    ],
)
def test_bad_arguments_leave_the_communicator_usable(call, kind, message):
    x = torch.ones(6, 8, dtype=torch.bfloat16)
    for error, result in tr.run_ranks(
        lambda comm: (outcome_of(lambda: call(comm, x)), comm.all_to_all(x)), 2, config=INT8
    ):
        assert type(error) is kind and message in str(error)
        assert_same_bits(result, x)


def test_new_sizes_compile_and_cache_nothing(device, transport):
    config, draw = tr.CommConfig("int8", transport=transport, chunk_bytes=8192, num_sm=2), random.Random(0)
    steps = [[[draw.choice([0, 1, 16, 48, draw.randrange(2000)]) for _ in "ab"] for _ in "ab"] for _ in range(30)]
    inputs = [uneven_inputs(sizes, (7,)) for sizes in steps]

    def rank(comm):
        comm.prepare(torch.empty(1, 7, dtype=torch.bfloat16, device=device), collective="all_to_all")
        comm.barrier()
        before = len(launcher._loaded), len(dispatcher_of(comm)._cache)
        results = [all_to_all(comm, *step) for step in zip(inputs, steps, strict=True)]
        assert (len(launcher._loaded), len(dispatcher_of(comm)._cache)) == before
        comm.barrier()  # Closing loads a kernel.
        return results

    for x, sizes, *results in zip(inputs, steps, *tr.run_ranks(rank, 2, device, config), strict=True):
        for result, expected in zip(results, tr.reference_all_to_all(x, config, sizes), strict=True):
            assert_same_bits(result, expected)


@pytest.mark.parametrize("ending", ["timeout", "abort"])
def test_a_missing_rank_fails_the_others_and_their_whole_output_is_nan(device, transport, ending):
    inputs = uneven_inputs(SIZES, (100,))

    def rank(comm):
        out = torch.zeros(sum(row[comm.rank] for row in SIZES), 100, dtype=torch.bfloat16, device=device)
        all_to_all(comm, inputs, SIZES)
        comm.synchronize()
        gather_values(comm, None)
        if comm.rank == 2:
            error = comm.abort() if ending == "abort" else None
        else:
            brief = replace(comm.config, timeout_s=0.2 if ending == "timeout" else None)
            error = outcome_of(lambda: (all_to_all(comm, inputs, SIZES, out=out, config=brief), comm.synchronize()))
        gather_values(comm, None)
        comm.abort()
        return error, out

    results = tr.run_ranks(rank, 4, device, tr.CommConfig("int8", transport=transport, chunk_bytes=16384, num_sm=3))
    for error, out in results[:2] + results[3:]:
        assert isinstance(error, tr.CommTimeoutError if ending == "timeout" else tr.CommAbortedError)
        assert "2" in str(error) and out.isnan().all()


@pytest.mark.integration
def test_it_is_counted_and_traced():
    def rank(comm):
        with tr.count_collectives() as counted, timeline(comm) as spans:
            all_to_all(comm, uneven_inputs(SIZES, (8,)), SIZES)
        return counted.calls, [span.name for span in spans]

    assert tr.run_ranks(rank, 4, config=INT8)[1] == ([("all-to-all", 720 * 8 * 2)], ["all_to_all"])


@pytest.mark.integration
def test_explain_gives_the_bytes_that_are_sent_and_one_plan_for_all_ranks():
    inputs, plans = uneven_inputs(SIZES, (100,)), {}

    def rank(comm):
        sizes = SIZES[comm.rank]
        plans[comm.rank] = comm.explain(inputs[comm.rank], collective="all_to_all", input_split_sizes=sizes)
        all_to_all(comm, inputs, SIZES)

    sent = tr.traffic(rank, 4, tr.CommConfig("int8", num_sm=2)).fill_diagonal_(0).sum(1)
    lengths = 3 * 8 * 8  # To each of 3 peers, what the rank sends to and expects from 4 ranks.
    assert sent.tolist() == [plans[rank].wire_bytes + lengths for rank in range(4)]
    assert len({plan.config for plan in plans.values()}) == 1 and "all_to_all" in str(plans[0])
