"""Each way into a training program. A function makes a model on this rank's GPU, with traffic in `config`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import thinreduce as tr

WIDTH = 1024


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)).cuda()


def ddp_hook(config):
    model = DistributedDataParallel(mlp())
    model.register_comm_hook(tr.Communicator(config=config), tr.ddp_hook)
    return model


def backend(config):
    group = dist.new_group(backend="thinreduce", pg_options=tr.BackendOptions(config))
    return DistributedDataParallel(mlp(), process_group=group)


def fsdp(config):
    model = fully_shard(mlp())
    tr.quantize_fsdp(model, tr.Communicator(config=config))
    return model


def engine(config):
    return tr.parallelize(mlp(), tr.ParallelEngineConfig(comm_plan={"gradients": config}))


def rowwise_style(config):
    plan = {"0": ColwiseParallel(), "1": tr.QuantizedRowwiseParallel(tr.Communicator(config=config))}
    return parallelize_module(mlp(), init_device_mesh("cuda", (dist.get_world_size(),)), plan)


def layers(config):
    comm = tr.Communicator(config=config)
    return nn.Sequential(tr.ColumnParallelLinear(WIDTH, WIDTH, comm), tr.RowParallelLinear(WIDTH, WIDTH, comm))


def functional(config):
    model, comm = mlp(), tr.Communicator(config=config)
    model.register_forward_hook(lambda module, inputs, output: tr.all_reduce(output, comm))
    return model


def step(model, optimizer, rows=8):
    optimizer.zero_grad()
    model(torch.ones(rows, WIDTH, device="cuda")).square().mean().backward()
    optimizer.step()
