import pytest
import torch

import thinreduce as tr
from thinreduce.kernels.plan import Resources, plan_all_reduce, workspace_for
from thinreduce.parallel.topology import Place, obstacle_to_sharing, resources_of


def gpu(process, uuid, reachable="abcd"):
    return Place("host", process, "cuda", 132, uuid, list(reachable))


def test_gpus_that_cannot_share_memory_are_found_before_the_rendezvous():
    assert obstacle_to_sharing([gpu(1, "a"), gpu(2, "b")]) is None
    assert "no peer access" in obstacle_to_sharing([gpu(1, "a"), gpu(2, "b", reachable="b")])
    assert "same GPU" in obstacle_to_sharing([gpu(1, "a"), gpu(2, "a")])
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
            plan = plan_all_reduce(config, numel, torch.bfloat16, resources)
            assert plan.workspace_bytes <= size
            assert plan_all_reduce(plan.config, numel, torch.bfloat16, resources).config == plan.config


def test_the_workspace_does_not_grow_with_the_message():
    resources = Resources("cpu", 2, 1, 256)
    small, large = (plan_all_reduce(tr.CommConfig(), size << 19, torch.bfloat16, resources) for size in (1, 640))
    assert small.workspace_bytes == large.workspace_bytes
    assert large.wire_bytes == 640 * small.wire_bytes == 640 * (1 << 19) * 132 // 128
