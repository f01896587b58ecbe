"""Tensor-parallel generation with a quantized all-reduce: torchrun --nproc-per-node 3 examples/generate.py"""

import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinreduce as tr

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
torch.distributed.init_process_group("nccl" if on_gpus else "gloo")

name = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Its 9 heads and 3 key heads divide among 3 ranks.
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
plan = tr.TPPlanConfig(["*.q_proj", "*.k_proj", "*.v_proj", "*.gate_proj", "*.up_proj"], ["*.o_proj", "*.down_proj"])
traffic = tr.CommPlanConfig(activations=tr.CommConfig("int8_hadamard"))
config = tr.ParallelEngineConfig(
    tensor_parallel_size=torch.distributed.get_world_size(), tp_plan=plan, comm_plan=traffic
)
tr.parallelize(model, config, device=device, verbose=True)

chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)
if torch.distributed.get_rank() == 0:
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
torch.distributed.destroy_process_group()
