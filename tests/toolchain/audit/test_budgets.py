"""Each stage of the compiled two-shot stays within its budget on an H100, with the pinned Triton."""

import pytest
import torch

import thinreduce as tr
from thinreduce.kernels import stages
from thinreduce.kernels.launch.specializations import gpu_specializations
from thinreduce.parallel.checking import run_emulated
from thinreduce.toolchain.audit.report import audit_specializations

# For the scatter, the reduce and the gather: the most instructions per element, the fewest KiB in flight, and the most
# barriers per batch. The reduce includes the stores of its sums.
BUDGETS = {
    "fp8_e4m3": ((9.8, 32, 0), (5.29, 32, 0), (5.98, 32, 0)),
    "int8": ((11.11, 32, 0), (5.58, 32, 0), (6.44, 32, 0)),
    "none": ((3.84, 28, 0), (4.18, 32, 0), (2.06, 32, 0)),
    "fp8_e5m2": ((9.8, 32, 0), (6.6, 32, 0), (7.29, 32, 0)),
    "mxfp8": ((8.97, 32, 0), (5.52, 32, 0), (6.51, 32, 0)),
    "int8_hadamard": ((20.9, 32, 0), (6.96, 32, 0), (7.85, 32, 3)),
    "int6": ((28.93, 32, 4), (17.9, 16, 0), (21.78, 40, 0)),
    "int5": ((33.9, 32, 4), (17.9, 16, 0), (29.69, 32, 0)),
    "int4": ((21.68, 32, 0), (18.6, 16, 0), (21.13, 24, 0)),
    "int3": ((35.74, 32, 8), (19.76, 12, 0), (27.34, 24, 0)),
    "mxfp4": ((29.99, 32, 0), (26.73, 16, 0), (14.85, 24, 0)),
}


def two_shot_on_hopper(codec, channels=0):
    specialization = dict(gpu_specializations(tr.CommConfig(codec), torch.bfloat16, 8, channels))["two_shot sum"]
    (kernel,) = audit_specializations([(codec, specialization)], [90]).kernels
    return kernel


def costs_of(kernel):
    """As in `BUDGETS`. A loop is known by what it moves: `stages` accesses tensors, and any other module packets."""
    loops = {}
    for loop in kernel.hot_loops:  # Of two that move the same, the second is a rare fallback.
        functions = [each for each in loop.name.split(" > ") if each != "load_scales"]
        memories = ["tensor" if hasattr(stages, function) else "packets" for function in functions]
        loops.setdefault((*memories, loop.bytes_in_flight > 0), loop)
    scatter, gather = [loops["tensor", "packets", True]], [loops["packets", "tensor", True]]
    return [
        (
            sum(loop.instructions_per_element for loop in stage),
            max(loop.bytes_in_flight for loop in stage) / 1024,
            sum(loop.barriers for loop in stage),
        )
        for stage in (scatter, [loops["packets", True], loops["packets", False]], gather)
    ]


def instructions_per_element(kernel):
    return sum(instructions for instructions, _, _ in costs_of(kernel))


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("codec", tr.CODECS)
def test_each_stage_is_within_its_budget(codec):
    kernel = two_shot_on_hopper(codec)
    assert not kernel.violations
    for stage, cost, budget in zip(("scatter", "reduce", "gather"), costs_of(kernel), BUDGETS[codec], strict=True):
        assert cost[0] <= budget[0] and cost[1] >= budget[1] and cost[2] <= budget[2], f"{stage}: {cost}, not {budget}"


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["fp8_e4m3", "mxfp8", "int8_hadamard"])
def test_channel_scales_add_few_instructions(codec):
    plain, scaled = two_shot_on_hopper(codec), two_shot_on_hopper(codec, channels=4096)
    assert not scaled.violations and scaled.barriers == plain.barriers
    assert 1 < instructions_per_element(scaled) / instructions_per_element(plain) <= 1.15


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("algorithm", "trips", "fences"),
    [("two_shot", 9, 2), ("one_shot", 6, 1), ("low_latency", 3, 0), ("two_shot_tagged", 4, 0)],
)
def test_what_a_small_call_waits_for(algorithm, trips, fences):
    most_trips, most_fences = waits_of(lambda comm, x: comm.all_reduce(x), algorithm)
    assert 0 < most_trips <= trips and most_fences == fences


@pytest.mark.slow
def test_the_fused_rmsnorm_adds_no_fence():
    most_trips, most_fences = waits_of(lambda comm, x: comm.all_reduce_rmsnorm(x, x, x), "auto")
    assert 0 < most_trips <= 3 + 4 and most_fences == 0


def waits_of(call, algorithm):
    x = torch.ones(8192, dtype=torch.bfloat16)
    _, launches = run_emulated(lambda comm: call(comm, x), 8, tr.CommConfig(algorithm=algorithm), 90, seed=0)
    counts = [program.counts for launch in launches for program in launch.finished]
    return max(each.trips for each in counts), max(each.system_fences for each in counts)
