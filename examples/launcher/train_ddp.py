"""Plain DDP on an MLP with 34 MB of fp32 gradients. Like its neighbours, it knows nothing of thinreduce.

torchrun --nproc-per-node 2 -m thinreduce.run examples/launcher/train_ddp.py [STEPS]
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(dist.get_rank())
layers = [nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(8)]
model = DistributedDataParallel(nn.Sequential(*layers).to(device), gradient_as_bucket_view=True)
optimizer = torch.optim.SGD(model.parameters(), lr=3.0)
x, y = torch.randn(2, 8, 1024, device=device).tanh()

losses, times = [], []
for _ in range(int(sys.argv[1]) if sys.argv[1:] else 20):
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
    losses.append(loss.item())
    times.append(time.perf_counter() - start)

if dist.get_rank() == 0:
    print(f"loss {losses[0]:.6f} to {losses[-1]:.6f}, median step {1e3 * statistics.median(times):.1f} ms")
dist.destroy_process_group()
