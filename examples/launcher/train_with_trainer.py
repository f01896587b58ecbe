"""Hugging Face's Trainer teaches a model to count.

torchrun --nproc-per-node 2 -m thinreduce.run examples/launcher/train_with_trainer.py MODEL FOLDER
"""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

name, folder = sys.argv[1:]
texts = [torch.arange(start, start + 32) for start in range(64)]
arguments = TrainingArguments(
    folder,
    max_steps=8,
    learning_rate=1e-3,
    per_device_train_batch_size=4,
    logging_steps=1,
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
)
examples = [{"input_ids": tokens, "labels": tokens} for tokens in texts]
Trainer(AutoModelForCausalLM.from_pretrained(name), arguments, train_dataset=examples).train()
