import operator

import pytest
import torch
from helpers import FLOATS, assert_same_bits, outcome_of, random_inputs

import thinreduce as tr

INT8 = tr.CommConfig("int8")


def with_loud_channels(ranks, rows, channels, dtype=torch.bfloat16):
    loudness = torch.ones(channels)
    loudness[3::97] = 200
    return [(x * loudness).to(dtype) for x in random_inputs(ranks, (rows, channels), torch.float32)]


def scales_of(inputs):
    return tr.channel_scales(sum(x.float() for x in inputs))


def test_scales_are_powers_of_two_of_the_rms_of_normalized_tokens():
    samples = torch.ones(2, 5, 4) * torch.tensor([1, 1, 2.0**10, 0])
    samples[0, 3], samples[1, 3, 2] = 0, 2.0**30
    assert tr.channel_scales(samples).tolist() == [1, 1, 64, 1]
    assert tr.channel_scales(list(samples * 1e-3)).tolist() == [1, 1, 64, 1]
    samples[:, 0, 0] = 1e6
    assert tr.channel_scales(samples, skip_tokens=1).tolist() == [1, 1, 64, 1] and tr.channel_scales(samples)[1] < 1


@pytest.mark.parametrize(
    ("samples", "complaint"),
    [
        ([], "no tokens"),
        (torch.ones(0, 4), "no tokens"),
        (torch.ones(4), "tokens"),
        ([torch.ones(2, 4), torch.ones(2, 5)], "4 channels, and another 5"),
        (torch.tensor([[0, 0], [0, torch.inf]]), "channel 1 .* not finite"),
        (torch.tensor([[1, torch.nan]]), "channel 1 .* not finite"),
    ],
)
def test_bad_samples_are_named(samples, complaint):
    with pytest.raises(ValueError, match=complaint):
        tr.channel_scales(samples)


def test_a_call_is_that_of_the_scaled_values_and_more_accurate(device):
    inputs = with_loud_channels(3, 40, 768)
    scales, exact = scales_of(inputs), sum(x.double() for x in inputs)

    def rank(comm):
        x = inputs[comm.rank].to(device)
        return comm.all_reduce(x, channel_scales=scales).cpu(), comm.all_reduce(x[7:9], channel_scales=scales)

    result, two_rows = tr.run_ranks(rank, 3, device, INT8)[0]
    assert_same_bits(result, tr.reference_all_reduce([x / scales.bfloat16() for x in inputs], INT8) * scales.bfloat16())
    assert_same_bits(result, tr.reference_all_reduce(inputs, INT8, channel_scales=scales))
    assert_same_bits(two_rows, result[7:9])
    quiet, unscaled = scales == 1, tr.reference_all_reduce(inputs, INT8)
    assert (result - exact)[:, quiet].norm() < (unscaled - exact)[:, quiet].norm() / 10


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("magnitude", [2.0**-130, 2.0**-20, 1])
def test_the_error_bound_holds(dtype, magnitude):
    inputs = with_loud_channels(4, 20, 300, torch.float32)
    scales, inputs = scales_of(inputs), [(x * magnitude).to(dtype) for x in inputs]
    error = (tr.reference_all_reduce(inputs, INT8, channel_scales=scales) - sum(x.double() for x in inputs)).abs()
    used = (error / tr.error_bound(inputs, INT8, channel_scales=scales)).max()
    assert used <= 1 and (used > 0.2 or magnitude < 1)


def test_other_scales_on_one_rank_are_an_error_even_after_an_edit_in_place():
    inputs = with_loud_channels(2, 40, 768)

    def rank(comm, edit):
        scales = scales_of(inputs)
        comm.all_reduce(inputs[comm.rank], channel_scales=scales)
        scales = edit(scales) if comm.rank else scales
        return outcome_of(lambda: comm.all_reduce(inputs[comm.rank], channel_scales=scales))

    def behind_pytorchs_back(scales):
        scales.numpy()[-1] *= 2
        return scales

    for edit in (lambda scales: scales.mul_(2), behind_pytorchs_back, lambda scales: None):
        outcomes = tr.run_ranks(lambda comm, edit=edit: rank(comm, edit), 2, config=INT8)
        assert all(isinstance(each, tr.CallMismatchError) for each in outcomes)


@pytest.mark.parametrize(
    ("scales", "config", "complaint"),
    [
        (torch.ones(7), INT8, "has 7 values"),
        (torch.full((8,), 3.0), INT8, "powers of two"),
        (torch.zeros(8), INT8, "powers of two"),
        (-torch.ones(8), INT8, "powers of two"),
        (torch.ones(1, 8), INT8, "a vector"),
        ([1.0] * 8, INT8, "must be a tensor"),
        (torch.ones(8), tr.CommConfig("none", gather_codec="int8"), "a gather_codec that quantizes"),
    ],
)
@pytest.mark.parametrize("method", ["all_reduce", "explain"])
def test_bad_scales_are_named(scales, config, complaint, method):
    call = operator.methodcaller(method, torch.ones(2, 8), channel_scales=scales)
    with pytest.raises((ValueError, TypeError), match=complaint):
        tr.run_ranks(call, 2, config=config)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("config", "dtype", "channels"),
    [
        (tr.CommConfig("int8_hadamard", chunk_bytes=1, num_sm=2), torch.float16, 333),
        (tr.CommConfig("int8", "low_latency"), torch.bfloat16, 1),
        (tr.CommConfig("int8", "two_shot_tagged", gather_codec="none", num_sm=4), torch.float16, 333),
        (tr.CommConfig("int8", ranks_per_numa=2), torch.float32, 10_000),
        (tr.CommConfig("int8", transport="process_group", chunk_bytes=16384), torch.bfloat16, 333),
        (tr.CommConfig("none"), torch.bfloat16, 64),
    ],
)
def test_every_path_applies_them(config, dtype, channels):
    inputs, scales = with_loud_channels(4, 44, channels, dtype), torch.randint(-4, 6, (channels,)).exp2()

    def rank(comm):
        x = inputs[comm.rank]
        return comm.all_reduce(x, "avg", channel_scales=scales), comm.reduce_scatter(x, channel_scales=scales)

    for index, (mean, scattered) in enumerate(tr.run_ranks(rank, 4, config=config)):
        assert_same_bits(mean, tr.reference_all_reduce(inputs, config, "avg", channel_scales=scales))
        assert_same_bits(scattered, tr.reference_reduce_scatter(inputs, config, channel_scales=scales)[index])


@pytest.mark.integration
def test_the_fused_kernels_apply_them_and_pass_the_checker():
    a, b = torch.randint(-8, 9, (2, 70, 32)).bfloat16(), torch.randint(-8, 9, (2, 32, 384)).bfloat16()
    x, scales, weight = a @ b, torch.randint(-4, 6, (384,)).exp2(), torch.ones(384)

    def rank(comm):
        assert "epilogue" in str(comm.explain(x[0], collective="matmul_all_reduce"))
        product = comm.matmul_all_reduce(a[comm.rank], b[comm.rank], channel_scales=scales)
        return product, comm.all_reduce_rmsnorm(x[comm.rank], x[0], weight, channel_scales=scales)[1]

    product, residual = tr.check(rank, 2, INT8)[0]
    assert_same_bits(product, tr.reference_matmul_all_reduce(a, b, INT8, channel_scales=scales))
    assert_same_bits(residual, tr.reference_all_reduce_rmsnorm(x, x[0], weight, 1e-6, INT8, channel_scales=scales)[1])
    assert not torch.equal(product, tr.reference_matmul_all_reduce(a, b, INT8))
