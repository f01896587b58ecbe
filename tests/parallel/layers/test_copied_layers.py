"""The parallel layers, and the DTensor style, can be copied and pickled, and their results changed in place."""

import copy
import pickle

import pytest
import torch
from helpers import assert_same_bits, in_processes
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.optim.swa_utils import AveragedModel

import thinreduce as tr


def results_of(layer, x):
    y = layer(x := x.clone().requires_grad_())
    y.relu_().sum().backward()
    return y.detach(), x.grad


def check_copies(layer, x):
    expected = results_of(layer, x)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), AveragedModel(layer)]
    copies[-1].update_parameters(layer)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(2)
    for each in copies:
        for found, wanted in zip(results_of(each, x), expected, strict=True):
            assert_same_bits(found, wanted)


@pytest.mark.integration
def test_a_copy_gives_what_its_original_gave_before_that_changed():
    def rank(_):
        mesh = init_device_mesh("cpu", (2,))
        with tr.Communicator(device="cpu", config=tr.CommConfig("int8")) as comm:
            ring = tr.RingExchangeOverlapCfg()
            check_copies(tr.ColumnParallelLinear(64, 64, comm, False, fprop=ring), torch.randn(4, 64))
            check_copies(tr.RowParallelLinear(128, 64, comm, False, fprop=ring), torch.randn(4, 64))
            check_copies(tr.ParallelTransformerLayer(64, 4, comm), torch.randn(4, 2, 64))
            for layout in (Replicate(), Shard(0)):
                style = tr.QuantizedRowwiseParallel(comm, output_layouts=layout)
                check_copies(parallelize_module(nn.Linear(128, 64), mesh, style), torch.randn(4, 64))

    in_processes(rank, 2)
