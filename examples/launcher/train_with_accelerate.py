"""A training loop under Hugging Face's Accelerate.

torchrun --nproc-per-node 2 -m thinreduce.run examples/launcher/train_with_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(512, 1024), nn.Tanh(), nn.Linear(1024, 512))
batches = DataLoader(list(torch.randn(1024, 512)), batch_size=64)  # type: ignore[arg-type, var-annotated]
model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), batches)

for x in batches:
    loss = nn.functional.mse_loss(model(x), x)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"loss {accelerator.reduce(loss.detach(), 'mean').item():.6f}")
accelerator.end_training()
