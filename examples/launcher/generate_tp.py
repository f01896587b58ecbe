"""Generation under transformers' own tensor parallelism, from a batch of long prompts.

torchrun --nproc-per-node 2 -m thinreduce.run examples/launcher/generate_tp.py MODEL
"""

import sys

import torch
from transformers import AutoModelForCausalLM, DistributedConfig

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=DistributedConfig(tp_plan="auto"))
prompts = torch.arange(32, device=model.device).repeat(32, 1) + torch.arange(32, device=model.device)[:, None]
tokens = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=4, do_sample=False)
if torch.distributed.get_rank() == 0:
    print("tokens", tokens[:, 32:].tolist())
torch.distributed.destroy_process_group()
