"""Error feedback inside the kernels: the bits of a series of calls are the reference's, whatever runs them."""

import functools
import runpy
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from helpers import assert_same_bits

import thinreduce as tr
from thinreduce.parallel.checking import run_emulated

CHANNELS, STEPS = 200, 3
slow = functools.partial(pytest.param, marks=pytest.mark.integration)


def series(ranks, rows=47, dtype=torch.bfloat16):
    """Inputs as [step, rank, ...], and other channel scales for each step."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(STEPS, ranks, rows, CHANNELS, generator=generator).to(dtype)
    return inputs, torch.randint(-3, 4, (STEPS, CHANNELS), generator=generator).float().exp2()


def calls(inputs, scales, configs, op="sum"):
    def rank(comm):
        feedback, steps = tr.ErrorFeedback(), zip(inputs[:, comm.rank].to(comm.device), scales, configs, strict=True)
        return torch.stack([comm.all_reduce(x, op, None, each, False, feedback, s) for x, s, each in steps]).cpu()

    return rank


def reference(inputs, scales, configs, op="sum"):
    residuals, steps = {}, zip(inputs, scales, configs, strict=True)
    return torch.stack([tr.reference_all_reduce(x, c, op, channel_scales=s, residuals=residuals) for x, s, c in steps])


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("config", "dtype", "op"),
    [
        (tr.CommConfig("int8_hadamard", "two_shot", chunk_bytes=8192, num_sm=2), torch.bfloat16, "sum"),
        slow(tr.CommConfig("fp8_e4m3", "two_shot_pcie"), torch.float16, "avg"),
        slow(tr.CommConfig("int5", "one_shot", gather_codec="int8"), torch.float32, "avg"),
        slow(tr.CommConfig("int8", "low_latency"), torch.bfloat16, "sum"),
        slow(tr.CommConfig("int8_hadamard", "two_shot_tagged", num_sm=8), torch.bfloat16, "avg"),
        slow(tr.CommConfig("int8", "two_shot", gather_codec="none"), torch.float16, "sum"),
        slow(tr.CommConfig("int4", ranks_per_numa=2, chunk_bytes=8192), torch.bfloat16, "avg"),
    ],
)
def test_a_series_with_changing_scales_equals_the_reference(device, config, dtype, op):
    arguments = *series(4, dtype=dtype), [config] * STEPS, op
    expected = reference(*arguments)
    for found in tr.run_ranks(calls(*arguments), 4, device):
        assert_same_bits(found, expected)
    assert not torch.equal(
        expected[1], tr.reference_all_reduce(arguments[0][1], config, op, channel_scales=arguments[1][1])
    )


@pytest.mark.integration
@pytest.mark.every_case
@pytest.mark.parametrize("settings", [{"algorithm": "two_shot"}, {"algorithm": "one_shot"}, {"ranks_per_numa": 2}])
def test_over_the_process_group(settings):
    config = tr.CommConfig("int8_hadamard", transport="process_group", chunk_bytes=16384, **settings)
    arguments = *series(4, rows=131), [config] * STEPS
    assert_same_bits(tr.run_ranks(calls(*arguments), 4, config=config)[3], reference(*arguments))


@pytest.mark.integration
def test_the_residuals_follow_the_sums_to_their_new_owners(device):
    inputs, scales = (torch.cat([each, each.flip(0)]) for each in series(3))
    shapes = [
        {},
        {"chunk_bytes": 3072},
        {"algorithm": "one_shot"},
        {"chunk_bytes": 3072},
        {"codec": "int4"},
        {"gather_codec": "none"},
    ]
    configs = [tr.CommConfig(**{"codec": "int8", "algorithm": "two_shot"} | each) for each in shapes]
    assert_same_bits(tr.run_ranks(calls(inputs, scales, configs), 3, device)[2], reference(inputs, scales, configs))


@pytest.mark.integration
@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.every_case
def test_no_error_is_lost_when_the_number_of_roundings_changes(op):
    """A last call with nearly no error of its own must make up for all the others."""
    inputs = series(4, dtype=torch.float32)[0].repeat(3, 1, 1, 1)[:7]
    inputs[-1] = 0
    islands, flat, once = ({"ranks_per_numa": 2}, {"algorithm": "two_shot"}, {"gather_codec": "none"})
    steps = [islands, flat, once, {"algorithm": "one_shot"}, once, islands]
    configs = [*(tr.CommConfig("int4", **each) for each in steps), tr.CommConfig("int8", **once)]
    found = tr.run_ranks(calls(inputs, [None] * 7, configs, op), 4)[0]
    errors = (found - (inputs.sum(1) if op == "sum" else inputs.mean(1))).cumsum(0).flatten(1).norm(dim=1)
    assert errors[-1] < 0.02 * errors[0]


@pytest.mark.integration
@pytest.mark.every_case
@pytest.mark.parametrize("transport", ["symmetric_memory", "process_group"])
def test_one_feedback_serves_the_fused_rmsnorm_and_plain_calls(transport):
    (inputs, scales), config = series(3, rows=400), tr.CommConfig("int8_hadamard", transport=transport)
    stream, weight = torch.zeros_like(inputs[0, 0]), torch.ones(CHANNELS)

    def rank(comm):
        x, common = inputs[:, comm.rank], {"feedback": tr.ErrorFeedback()}
        fused = [comm.all_reduce_rmsnorm(x[at], stream, weight, channel_scales=scales[at], **common) for at in (0, 1)]
        return torch.stack([fused[0][1], fused[1][1], comm.all_reduce(x[2], channel_scales=scales[2], **common)])

    assert torch.equal(tr.run_ranks(rank, 3, config=config)[1], reference(inputs, scales, [config] * STEPS))


@pytest.mark.integration
@pytest.mark.every_case
@pytest.mark.parametrize("algorithm", tr.ALGORITHMS)
def test_it_has_no_race(algorithm):
    config = tr.CommConfig("int8", algorithm, num_sm=2, ranks_per_numa=2 if algorithm == "hierarchical" else None)
    arguments = *series(4), [config] * STEPS
    assert_same_bits(tr.check(calls(*arguments), 4, seed=len(algorithm))[0], reference(*arguments))


@pytest.mark.integration
@pytest.mark.parametrize(
    "config",
    [
        tr.CommConfig("int8_hadamard", "two_shot", chunk_bytes=32768),
        tr.CommConfig("int6", "one_shot", gather_codec="none"),
        tr.CommConfig("int8_hadamard", "two_shot_tagged", num_sm=4),
        tr.CommConfig("fp8_e4m3", "low_latency", num_sm=9),
    ],
)
def test_the_gpu_code_is_one_launch_with_the_same_bits(config):
    arguments = *series(2, rows=83), [config] * STEPS
    results, launches = run_emulated(calls(*arguments), 2, None, 90, seed=0)
    assert_same_bits(results[0], reference(*arguments))
    assert [each.description.name for each in launches if each.rank == 0] == ["feedback_kernel"] * STEPS + [
        "leave_kernel"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "algorithm", "architecture"),
    [
        (codec, algorithm, (80, 90, 120, 89, 100)[(row + column) % 5])
        for row, codec in enumerate(["fp8_e4m3", "int8_hadamard", "int5"])
        for column, algorithm in enumerate(tr.ALGORITHMS)
    ],
)
def test_it_passes_the_audit(codec, algorithm, architecture):
    config, scales = tr.CommConfig(codec, algorithm), torch.ones(4096)
    assert (report := tr.audit(config, architectures=[architecture], channel_scales=scales, feedback=True)).ok, report


@pytest.mark.integration
def test_a_users_ring_owes_only_its_last_error_even_after_another_algorithm():
    ring = runpy.run_path(str(Path(tr.__file__).parent / "examples/ring.py"))["RING"]
    inputs = series(3, dtype=torch.float32)[0][:1].repeat(12, 1, 1, 1)
    configs = [tr.CommConfig("int4", "two_shot"), *[tr.CommConfig("int4", ring)] * 11]
    found = tr.check(calls(inputs, [None] * 12, configs), 3)[0]
    errors = (found - inputs.sum(1)).cumsum(0).flatten(1).norm(dim=1)
    assert errors[-1] < 1.2 * errors[1]
    with pytest.raises(ValueError, match="does not follow residuals"):
        tr.reference_all_reduce(inputs[0], configs[1], residuals={})


@triton.jit
def empty_kernel(comm, x_ptr, out_ptr, message, AVERAGE: tl.constexpr, WIRE: tl.constexpr):
    pass


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda comm, x: comm.all_reduce(x, feedback=tr.ErrorFeedback()), "never reaches load_tile"),
        (lambda comm, x: comm.reduce_scatter(x), "cannot run reduce_scatter"),
        (lambda comm, x: comm.all_gather(x), "cannot run all_gather"),
        (lambda comm, x: comm.all_to_all(x), "cannot run all_to_all"),
    ],
)
def test_no_built_in_kernel_runs_in_place_of_a_users(call, message):
    config = tr.CommConfig("int8", tr.Algorithm(name="empty", kernel=empty_kernel, slots=1))
    with pytest.raises(ValueError, match=message):
        tr.run_ranks(lambda comm: call(comm, torch.ones(64)), 2, config=config)


@pytest.mark.integration
def test_a_codec_with_a_context():
    module = runpy.run_path(str(Path(tr.__file__).parent / "examples/codecs/stochastic.py"))
    config = tr.CommConfig(next(each for each in module.values() if isinstance(each, tr.Codec)))
    (inputs, _), residuals = series(2), {}
    expected = [tr.reference_all_reduce(x, config, call=call, residuals=residuals) for call, x in enumerate(inputs)]
    assert_same_bits(tr.run_ranks(calls(inputs, [None] * STEPS, [config] * STEPS), 2)[0], torch.stack(expected))
