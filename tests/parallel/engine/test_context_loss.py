"""Under context parallelism, the mean of the ranks' losses is the whole model's, however labels are ignored."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import in_processes
from torch import nn

import thinreduce as tr

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def shifted_loss(logits, labels, criterion, **_):
    return criterion(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class ByPosition(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, ignore_index=0, **kwargs):
        return super().forward(input_ids, labels=labels, ignore_index=ignore_index, **kwargs)


class WithCriterion(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        result = super().forward(input_ids, **kwargs)
        if labels is not None:
            result["loss"] = shifted_loss(result.logits, labels, nn.CrossEntropyLoss(ignore_index=0))
        return result


def with_loss(make):
    def build(sizes):
        model = transformers.LlamaForCausalLM(sizes)
        model.loss_function = make(model.loss_function)
        return model

    return build


def by_keyword(model, tokens, labels):
    return model(tokens, labels=labels)


WEIGHTED = nn.CrossEntropyLoss(torch.linspace(1, 2, 64), ignore_index=0, label_smoothing=0.1)
WAYS = {
    "keyword": (transformers.LlamaForCausalLM, lambda model, x, labels: model(x, labels=labels, ignore_index=0)),
    "position": (ByPosition, lambda model, x, labels: model(x, labels, 0)),
    "default": (ByPosition, by_keyword),
    "criterion": (WithCriterion, by_keyword),
    "partial": (with_loss(lambda loss: functools.partial(loss, ignore_index=0)), by_keyword),
    "loss_function": (with_loss(lambda _: functools.partial(shifted_loss, criterion=WEIGHTED)), by_keyword),
}


@pytest.mark.integration
def test_the_loss_and_its_gradients_are_the_whole_sequences():
    def rank(rank):
        for name, (build, call) in WAYS.items():
            torch.manual_seed(0)
            whole, tokens = build(transformers.LlamaConfig(**SIZES)), torch.randint(1, 64, (2, 12))
            model = tr.parallelize(copy.deepcopy(whole), tr.ParallelEngineConfig(context_parallel_size=2), device="cpu")
            found, expected = (
                call(each, tokens, tokens.masked_fill(torch.arange(12) < 4, 0)) for each in (model, whole)
            )
            (found.loss + expected.loss).backward()
            dist.all_reduce(loss := found.loss.detach() / 2)
            torch.testing.assert_close(
                {name: [loss, found.logits, *(each.grad.full_tensor() for each in model.parameters())]},
                {name: [expected.loss, expected.logits.chunk(2, 1)[rank], *(each.grad for each in whole.parameters())]},
            )

    in_processes(rank, 2, timeout_s=120)
