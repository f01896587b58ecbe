"""One rank of `test_under_torchrun`: one process per GPU, or per CPU rank."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import thinreduce as tr

device = sys.argv[1]
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
torch.manual_seed(0)
inputs = torch.randn(dist.get_world_size(), 1_000_001).bfloat16()
x = inputs[dist.get_rank()].to(device)

with tr.Communicator(device=device) as comm:
    for codec in tr.CODECS if device == "cuda" else ["int8"]:
        config = tr.CommConfig(codec=codec)
        assert torch.equal(comm.all_reduce(x, config=config).cpu(), tr.reference_all_reduce(inputs, config))
    if device == "cuda":
        graph, out = torch.cuda.CUDAGraph(), torch.empty_like(x)
        comm.prepare(x, out=out)
        with torch.cuda.graph(graph):
            comm.all_reduce(x, out=out)
        for _ in range(3):
            x *= 2
            inputs *= 2
            graph.replay()
            assert torch.equal(out.cpu(), tr.reference_all_reduce(inputs))

for fields in [{}, *[{"ranks_per_numa": 2}] * (len(inputs) % 2 == 0)]:
    for transport in ("symmetric_memory", "process_group"):
        config = tr.CommConfig("int8", transport=transport, **fields)
        with tr.Communicator(device=device, config=config) as comm:
            assert torch.equal(comm.all_reduce(x).cpu(), tr.reference_all_reduce(inputs, config))

with tr.Communicator(device=device) as comm, pytest.raises(tr.CallMismatchError, match="length"):
    comm.all_reduce(x[: 1024 - comm.rank])
    comm.synchronize()

with tr.Communicator(device=device) as comm:
    if comm.rank == 0:
        with pytest.raises(tr.CommTimeoutError, match=r"waiting for ranks? 1"):
            comm.all_reduce(x, config=tr.CommConfig(timeout_s=0.5))
            comm.synchronize()
    dist.barrier()
    comm.abort()

dist.destroy_process_group()
print("passed")
