"""Under context parallelism, correct models run, and code that mixes tokens raises, up to the end of the call."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from helpers import in_processes
from tiny_models import tiny_model
from torch import nn

import thinreduce as tr

pytestmark = pytest.mark.integration
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
RECOMPUTE = {"recompute": True, "recompute_plan": ["model.layers.{*}"]}
TOKENS = torch.arange(3, 35).view(2, 16)


class WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, backward):
        ctx.save_for_backward(x, weight)
        ctx.rule = backward
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return *ctx.rule(grad, *ctx.saved_tensors), None


class Norm(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.linspace(1, 2, 32)), scale

    def forward(self, x):
        return self.scale(F.rms_norm(x, (32,)), self.weight)


def with_backward(rule):
    return lambda x, weight: WithBackward.apply(x, weight, rule)


def gelu(x, weight):
    return weight * x * 0.5 * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))


def centered(x, weight):
    return weight * (x - x.mean(1, keepdim=True))


def asserted(x, weight):
    assert not torch.isnan(x).any() and x.isfinite().all()
    return x * weight


RIGHT = {
    "a sum": with_backward(lambda grad, x, w: (grad * w, (grad * x).flatten(0, 1).sum(0).to(w.dtype))),
    "two sums": with_backward(lambda grad, x, w: (grad * w, (grad * x).sum(1).sum(0))),
    "a matmul": with_backward(lambda grad, x, w: (grad * w, torch.einsum("btd,btd->d", grad, x))),
    "autograd's sum": with_backward(lambda grad, x, w: (grad * w, grad * x)),
    "TorchScript": lambda x, weight: torch.jit.script(gelu)(x, weight),
    "an assertion": asserted,
    "in place through a view": lambda x, weight: ((y := x * weight).view(-1, 32).mul_(2), y * x)[1],
}
WRONG = {
    "a centered gradient": with_backward(lambda grad, x, w: (grad - grad.sum(1, keepdim=True), grad * x)),
    "a clipped sum": with_backward(lambda grad, x, w: (grad * w, (grad * x).sum((0, 1)).clamp(-0.01, 0.01))),
    "TorchScript": lambda x, weight: torch.jit.script(centered)(x, weight),
    "a mean of all": lambda x, weight: x * weight - x.mean(),
    "positions that look constant": lambda x, weight: x * weight * (torch.arange(x.shape[1]) < 8)[:, None],
}


class WithLateCode(transformers.LlamaForCausalLM):
    late = None

    def forward(self, input_ids, **kwargs):
        hidden = self.model(input_ids).last_hidden_state
        logits = self.lm_head(hidden)
        return self.late(hidden, logits) if self.late else logits


def split(whole, **settings):
    config = tr.ParallelEngineConfig(context_parallel_size=2, **settings)
    return tr.parallelize(copy.deepcopy(whole), config, device="cpu")


def causal_loss(model, **kwargs):
    return model(TOKENS, labels=TOKENS, **kwargs).loss


def assert_trains_alike(name, model, whole, loss_of=causal_loss):
    model.zero_grad(), whole.zero_grad()
    found, expected = loss_of(model), loss_of(whole)
    (found + expected).backward()
    dist.all_reduce(loss := found.detach() / 2)
    torch.testing.assert_close(
        {name: [loss, *(each.grad.full_tensor() for each in model.parameters() if each.grad is not None)]},
        {name: [expected, *(each.grad for each in whole.parameters() if each.grad is not None)]},
    )


@pytest.mark.parametrize("settings", [{}, RECOMPUTE], ids=["kept", "recomputed"])
def test_custom_functions_scripts_and_assertions_are_right_or_raise(settings):
    def rank(_):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        whole = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
        whole.model.layers[0].input_layernorm = Norm(torch.mul)
        model = split(whole, **settings)
        norms = [each.model.layers[0].input_layernorm for each in (model, whole)]
        for name, scale in RIGHT.items():
            norms[0].scale = norms[1].scale = scale
            for _ in range(2):  # TorchScript optimizes a function in its first calls, which a checkpoint cannot repeat.
                causal_loss(whole).backward()
            assert_trains_alike(name, model, whole)
        for scale in WRONG.values():
            (model := split(whole, **settings)).model.layers[0].input_layernorm.scale = scale
            with pytest.raises(RuntimeError, match="context parallelism has split"):
                causal_loss(model).backward()

    in_processes(rank, 2, timeout_s=120)


def test_code_after_the_head_is_guarded():
    def z_loss(hidden, logits):
        return 0.1 * logits.logsumexp(-1).square().mean() + hidden.square().mean()

    def rank(rank):
        torch.manual_seed(0)
        model = split(whole := WithLateCode(transformers.LlamaConfig(**SIZES)))
        logits = model(TOKENS)
        assert type(logits) is torch.Tensor
        torch.testing.assert_close(logits, whole(TOKENS).chunk(2, 1)[rank])
        model.late = whole.late = z_loss
        assert_trains_alike("z-loss", model, whole, lambda each: each(TOKENS))

        model.late = lambda hidden, logits: F.dropout(hidden, 0.5)
        dist.all_gather(masks := list(torch.empty(2, 2, 8, 32)), (model(TOKENS) != 0).float())
        assert 0.4 < (masks[0] == masks[1]).float().mean() < 0.6
        for late in (
            lambda hidden, logits: hidden - hidden.roll(1, 1),
            lambda hidden, logits: logits - logits.mean(1, keepdim=True),
            lambda hidden, logits: hidden.mean().square(),
        ):
            (model := split(whole)).late = late
            with pytest.raises(RuntimeError, match="context parallelism has split"):
                model(TOKENS)

    in_processes(rank, 2, timeout_s=120)


def test_a_model_with_a_text_config_runs():
    def rank(_):
        whole = tiny_model("gemma3")
        assert whole.config.text_config.use_cache
        assert_trains_alike("gemma3", split(whole), whole)

    in_processes(rank, 2, timeout_s=120)
