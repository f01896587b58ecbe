import pytest
import torch

import thinreduce as tr
from thinreduce.kernels.plan import Resources, plan_call, workspace_for
from thinreduce.parallel.topology import Place, equal_runs, obstacle_to_sharing, ranks_on_one_gpu, resources_of


def gpu(process, uuid, reachable="abcd"):
    return Place("host", process, "cuda", 132, uuid, list(reachable))


def test_gpus_that_cannot_share_memory_are_found_before_the_rendezvous():
    assert obstacle_to_sharing([gpu(1, "a"), gpu(2, "b")]) is None
    assert "no peer access" in obstacle_to_sharing([gpu(1, "a"), gpu(2, "b", reachable="b")])
    assert "same GPU" in ranks_on_one_gpu([gpu(1, "a"), gpu(2, "a")])
    assert "at most 16" in obstacle_to_sharing([gpu(1, "a")] * 17)


def test_ranks_that_share_a_gpu_share_its_sms():
    assert resources_of([gpu(1, "a"), gpu(2, "b")]).max_sm == 132
    assert resources_of([gpu(1, "a")] * 4).max_sm == 33


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
@pytest.mark.parametrize("world_size", [2, 3, 16])
@pytest.mark.parametrize(
    "fields", [{}, {"chunk_bytes": 100_000}, {"num_sm": 100}, {"chunk_bytes": 1 << 22, "num_sm": 9}]
)
def test_plans_fit_the_workspace_and_resolve_to_themselves(device_type, world_size, fields):
    for codec in tr.CODECS:
        config = tr.CommConfig(codec=codec, **fields)
        size = workspace_for(config, Resources(device_type, world_size, 8, 132))
        resources = Resources(device_type, world_size, 8, 132, size)
        for numel in (0, 1, 100_000, 2**33):
            plan = plan_call(config, numel, torch.bfloat16, resources)
            assert plan.workspace_bytes <= size
            assert plan_call(config, numel, torch.bfloat16, resources, "all_gather").workspace_bytes <= size
            assert plan_call(plan.config, numel, torch.bfloat16, resources).config == plan.config


def test_the_workspace_does_not_grow_with_the_message():
    resources = Resources("cpu", 2, 1, 256)
    small, large = (plan_call(tr.CommConfig(), size << 19, torch.bfloat16, resources) for size in (1, 640))
    assert small.workspace_bytes == large.workspace_bytes
    assert large.wire_bytes == 640 * small.wire_bytes == 640 * (1 << 19) * 132 // 128


def test_islands_are_equal_runs_of_ranks():
    assert [equal_runs(labels) for labels in ("aabb", "aaabbb", "aaab", "abab", "aaaa")] == [2, 3, None, None, None]


def test_hierarchical_takes_the_numa_nodes_and_auto_does_not():
    resources = Resources("cuda", 8, 64, 132, numa_size=4)
    chosen = [
        plan_call(tr.CommConfig(algorithm=name), 1 << 24, torch.half, resources).config
        for name in ("hierarchical", "auto")
    ]
    assert [(config.algorithm, config.ranks_per_numa) for config in chosen] == [("hierarchical", 4), ("two_shot", None)]


def test_size_switches_between_algorithms_with_the_same_bits_only():
    def chosen(numel, **fields):
        return plan_call(tr.CommConfig(**fields), numel, torch.half, Resources("cuda", 8, 64, 132)).config.algorithm

    assert [chosen(numel) for numel in (0, 74_999, 75_000, 1 << 24)] == ["one_shot"] * 2 + ["two_shot"] * 2
    assert {chosen(numel, ranks_per_numa=4) for numel in (0, 74_999, 1 << 24)} == {"hierarchical"}
