"""One rank of `test_two_nodes_under_torchrun`."""

import pytest
import torch
import torch.distributed as dist

import thinreduce as tr
from thinreduce.parallel.communicator import dispatcher_of

dist.init_process_group("gloo")
inputs = torch.randn(4, 1_200_004, generator=torch.Generator().manual_seed(0)).bfloat16()
x, flat = inputs[dist.get_rank()], tr.CommConfig("int8", "two_shot")

with pytest.raises(tr.CommSetupError, match="different nodes"):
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
    assert dispatcher_of(comm).transport._parts[1].memory.workspaces[0][0] > 0, "the island's transport made no call"
    assert torch.equal(comm.all_reduce(x, config=flat), tr.reference_all_reduce(inputs, flat))
    assert torch.equal(comm.reduce_scatter(x), tr.reference_reduce_scatter(inputs, flat)[comm.rank])
    sizes = [[4, 0, 1_000_000, 200_000], [1_200_004, 0, 0, 0], [1, 2, 3, 1_199_998], [300_001] * 4]
    exchanged = comm.all_to_all(x, [row[comm.rank] for row in sizes], sizes[comm.rank])
    assert torch.equal(exchanged, tr.reference_all_to_all(inputs, flat, sizes)[comm.rank])

dist.destroy_process_group()
print("passed")
