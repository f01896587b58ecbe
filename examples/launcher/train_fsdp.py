"""Plain FSDP2, with a distributed checkpoint after every run. A later run resumes from it.

torchrun --nproc-per-node 2 -m thinreduce.run examples/launcher/train_fsdp.py FOLDER [STEPS]
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard

folder, steps = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 20
if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group()

torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(4))).to(device)
for module in (*model, model):
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters())


def state(step: int) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


saved = state(0)
if (folder / "sharded").exists():
    dcp.load(saved, checkpoint_id=folder / "sharded")
set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

for step in range(saved["step"], saved["step"] + steps):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    x = torch.randn(64, 512, device=device)
    loss = nn.functional.mse_loss(model(x), x.tanh())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.6f}")

dcp.save(state(saved["step"] + steps), checkpoint_id=folder / "sharded")
whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
if dist.get_rank() == 0:
    torch.save(whole, folder / "model.pt")
dist.destroy_process_group()
