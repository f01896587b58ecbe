"""One rank of `test_two_machines_under_torchrun`."""

import pytest
import torch
import torch.distributed as dist

import thinreduce as tr

dist.init_process_group("gloo")
inputs = torch.randn(4, 1_200_004, generator=torch.Generator().manual_seed(0)).bfloat16()
x, flat = inputs[dist.get_rank()], tr.CommConfig("int8", "two_shot")

with pytest.raises(tr.CommSetupError, match="different machines"):
    tr.Communicator(device="cpu", config=tr.CommConfig(transport="symmetric_memory"))

with tr.Communicator(device="cpu", config=tr.CommConfig("int8")) as comm:
    plan = comm.explain(x)
    assert (plan.config.algorithm, plan.config.transport, plan.config.ranks_per_numa) == (
        "hierarchical",
        "process_group",
        2,
    )
    assert "inside each island, packets go through symmetric memory" in str(plan)
    assert torch.equal(comm.all_reduce(x), tr.reference_all_reduce(inputs, plan.config))
    assert comm._transport._links[0].memory.workspaces[0][0] > 0, "the island's link made no call"
    assert torch.equal(comm.all_reduce(x, config=flat), tr.reference_all_reduce(inputs, flat))
    assert torch.equal(comm.reduce_scatter(x), tr.reference_reduce_scatter(inputs, flat)[comm.rank])

dist.destroy_process_group()
print("passed")
