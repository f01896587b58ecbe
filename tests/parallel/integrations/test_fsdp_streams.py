"""Memory that one stream allocates and another uses."""

import torch
from helpers import in_processes
from torch import nn
from torch.distributed.fsdp import FSDPModule

import thinreduce as tr


def test_the_averaging_hook_keeps_its_buffer_from_being_reused():
    """FSDP frees the buffer as soon as it has cast it, while a GPU would still be reducing it on the hook's stream."""

    def rank(rank):
        recorded, set_hook = [], FSDPModule.set_all_reduce_hook

        class OnGpu(torch.Tensor):
            is_cuda = True

            def record_stream(self, stream):
                recorded.append(stream)

        torch.cuda.current_stream = lambda device=None: "the hook's stream"
        FSDPModule.set_all_reduce_hook = lambda self, hook: set_hook(self, lambda grad: hook(grad.as_subclass(OnGpu)))
        config = tr.ParallelEngineConfig(fsdp_plan={"apply_modules": ["0", "1"], "param_dtype": "bf16"})
        model = tr.parallelize(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), config, device="cpu")
        model(torch.ones(2, 8)).sum().backward()
        return recorded

    assert in_processes(rank, 2, 60) == [["the hook's stream"] * 2] * 2
