"""Fine-tunes a Hugging Face language model on Python's manual, under plain DDP and AdamW.

torchrun --nproc-per-node 2 -m thinreduce.run examples/launcher/fine_tune.py MODEL [STEPS] [SEED]

The seed chooses the batches and the dropout masks. Each line of the output is a step and its held-out loss, as JSON.
"""

import json
import os
import pydoc_data.topics
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT, BATCH, HELD_OUT, RATE = 64, 2, 32, 5e-5

name, steps, seed = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 100, int(sys.argv[3]) if sys.argv[3:] else 0
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
windows = tokens.unfold(0, CONTEXT, CONTEXT).to(device)
is_held_out = torch.arange(len(windows)) % (len(windows) // HELD_OUT) == 0
held_out, training = windows[is_held_out][:HELD_OUT].chunk(ranks)[rank], windows[~is_held_out]

model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
torch.manual_seed(seed * ranks + rank)

for step in range(steps + 1):
    if step:
        batch = training[torch.randint(len(training), (BATCH,))]
        ddp.train()(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if step % 10 == 0 or step == steps:
        with torch.no_grad():
            dist.all_reduce(loss := model.eval()(held_out, labels=held_out).loss)
        if rank == 0:
            print(json.dumps({"step": step, "loss": loss.item() / ranks}), flush=True)
dist.destroy_process_group()
