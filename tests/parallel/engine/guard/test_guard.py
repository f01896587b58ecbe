"""Code that no trial run reached gives the whole model's results and gradients, or raises."""

import copy
import functools
import math
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import in_processes, outcome_of
from tiny_models import tiny_model
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import thinreduce as tr

PAIR = {"colwise_parallel": ["*up"], "rowwise_parallel": ["*down"]}


class Block(nn.Module):
    """It has no late code until a test gives it some, after the trial."""

    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.late = nn.LayerNorm(8), Mlp(), None

    def forward(self, x):
        y = self.mlp(self.norm(x))
        return x + (self.late(self, x, y) if self.late else y)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.late = nn.Linear(8, 16), nn.Linear(16, 8), None
        self.gain, self.per_head = nn.Parameter(torch.tensor(1.5)), nn.LayerNorm(4)

    def forward(self, x):
        h = self.up(x).tanh() * 2
        return self.down(self.late(self, x, h) if self.late else h)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


class WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad), None


class Scaled(torch.autograd.Function):
    """It leaves the sum of the gain's gradient to autograd."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, grad * x


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def peak(h):
    return h.detach().abs().max()


def offloaded(function, h):
    with torch.autograd.graph.save_on_cpu():
        return checkpoint(function, h, use_reentrant=True)


def hooked(h, hook):
    if h.requires_grad:
        h.register_hook(hook)
    return h


def written(h, index, value):
    h[index] = value
    return h


def filled(h):
    buffer = torch.empty(h.shape)
    for at in range(h.shape[1]):
        buffer[:, at] = h[:, at]
    return buffer


def kept(mlp, x, h):
    mlp.kept = h.square()
    return h


def heads(h):
    return h.view(*h.shape[:2], -1, 4).transpose(1, 2)


def attended(attend, h):
    return attend(*[heads(h)] * 3).transpose(1, 2).flatten(2)


RIGHT = {
    "pointwise": lambda mlp, x, h: torch.where(h > 0, F.silu(h), h.clamp(min=-0.5) ** 2).double().float(),
    "in place": lambda mlp, x, h: written(h.mul_(3), h > 1, 0),
    "along the tokens": lambda mlp, x, h: h.cumsum(1).flip(0) - h.mean(1, keepdim=True) + h[:, [0]],
    "a whole gate": lambda mlp, x, h: h * x.mean(-1, keepdim=True),
    "an unused parameter": lambda mlp, x, h: h * mlp.gain.exp(),
    "a parameter that also meets whole tensors": lambda mlp, x, h: h * mlp.gain + (x * mlp.gain)[..., :1],
    "a norm for each head": lambda mlp, x, h: mlp.per_head(h.unflatten(-1, (-1, 4))).flatten(-2),
    "attention": lambda mlp, x, h: attended(F.scaled_dot_product_attention, h),
    "plain attention": lambda mlp, x, h: attended(lambda q, k, v: (q @ k.mT).tril().softmax(-1) @ v, h),
    "einsum": lambda mlp, x, h: attended(functools.partial(torch.einsum, "bhqd,bhkd,bhke->bhqe"), h),
    "interleaved": lambda mlp, x, h: torch.stack([h[..., 1::2], h[..., ::2]], -1).flatten(-2),
    "constants": lambda mlp, x, h: h + torch.ones(h.shape) + h.new_zeros(h.shape),
    "a buffer": lambda mlp, x, h: filled(h),
    "straight through": lambda mlp, x, h: WithGradient.apply(h, torch.tanh),
    "a clamped gradient": lambda mlp, x, h: hooked(h, lambda grad: grad.clamp(-0.1, 0.1)),
    "a checkpoint": lambda mlp, x, h: checkpoint(lambda h: h.sin() * mlp.gain, h, use_reentrant=False),
    "a reentrant checkpoint": lambda mlp, x, h: checkpoint(lambda h: h.sin() * mlp.gain, h, use_reentrant=True),
}
WRONG = {
    "a maximum": lambda mlp, x, h: h * (h > 0.8 * h.amax(-1, keepdim=True)),
    "a mean of all": lambda mlp, x, h: h - h.mean(),
    "softmax": lambda mlp, x, h: h.softmax(-1),
    "a norm": lambda mlp, x, h: F.layer_norm(h, h.shape[-1:]),
    "top k": lambda mlp, x, h: h * (h >= h.topk(2).values[..., -1:]),
    "a roll": lambda mlp, x, h: h.roll(1, -1),
    "after a transpose": lambda mlp, x, h: h.mT.cumsum(1).mT,
    "after a reshape": lambda mlp, x, h: h.view(-1, h.shape[-1]).softmax(1).view_as(h),
    "a Gram matrix": lambda mlp, x, h: h @ h.mT @ h,
    "across heads": lambda mlp, x, h: attended(lambda q, k, v: q.softmax(1), h),
    "fixed groups": lambda mlp, x, h: h.unflatten(-1, (2, -1)).softmax(-1).flatten(-2),
    "computed groups": lambda mlp, x, h: h.view(*h.shape[:2], 2, h.shape[2] // 2).softmax(-1).flatten(-2),
    "halves": lambda mlp, x, h: torch.cat(h.chunk(2, -1)[::-1], -1),
    "the first features": lambda mlp, x, h: written(h, (..., slice(8)), 0),
    "one feature": lambda mlp, x, h: written(h, (..., 0), 0),
    "chosen features": lambda mlp, x, h: written(h, (..., [0, 2]), 0),
    "the width": lambda mlp, x, h: h / h.shape[-1],
    "the width's root": lambda mlp, x, h: h / math.sqrt(h.size(-1)),
    "the count": lambda mlp, x, h: h * (1 / (h.numel() - 1)),
    "positions": lambda mlp, x, h: h * torch.arange(h.shape[-1]),
    "a mask of its own": lambda mlp, x, h: h * (torch.rand(h.shape) < 0.5),
    "a Python branch": lambda mlp, x, h: h if h.abs().max() > 1 else -h,
    "Python values": lambda mlp, x, h: h / max(h.flatten().tolist()),
    "NumPy": lambda mlp, x, h: h / h.detach().numpy().max(),
    "through data": lambda mlp, x, h: h / h.data.norm(),
    "a mixed buffer": lambda mlp, x, h: h * filled(h).softmax(-1),
    "a later loss": kept,
    "a custom backward pass": lambda mlp, x, h: WithGradient.apply(h, lambda grad: F.normalize(grad, dim=-1)),
    "a normalized gradient": lambda mlp, x, h: hooked(h, lambda grad: grad / grad.norm()),
}
RIGHT_UNSEEN = {
    "an offloaded checkpoint": lambda mlp, x, h: offloaded(lambda h: h.sin() * mlp.gain, h),
    "a saved result": lambda mlp, x, h: Exp.apply(h),
    "a check that passes": lambda mlp, x, h: h if h.isfinite().all() and not h.isnan().any() else -h,
    "a size from NumPy": lambda mlp, x, h: h.view(-1, np.int64(1) * h.shape[-1]).view_as(h),
}
WRONG_UNSEEN = {
    "a check that fails": lambda mlp, x, h: -h if (h > 0).any() else h,
    "a fraction of the width": lambda mlp, x, h: h * (h.shape[-1] / 64),
    "a whole tensor over the width": lambda mlp, x, h: h * (x[..., :1] / h.shape[-1]),
    "the width in NumPy": lambda mlp, x, h: h / np.sqrt(h.shape[-1]),
    "the width as a tensor": lambda mlp, x, h: h / torch.tensor(h.shape[-1]).sqrt(),
    "the width as a value": lambda mlp, x, h: h / torch.full_like(h, h.shape[-1]),
    "len": lambda mlp, x, h: h / len(h[0, 0]),
    "positions that look constant": lambda mlp, x, h: h.masked_fill(torch.arange(h.size(-1)) >= 8, 0),
    "a mask that looks constant": lambda mlp, x, h: h * (torch.arange(16) < 12)[: h.shape[-1]].float(),
    "narrow": lambda mlp, x, h: (h.narrow(-1, 0, 8).zero_(), h)[1],
    "vmap": lambda mlp, x, h: h * torch.func.vmap(torch.mean)(h.flatten(0, 1)).view(*h.shape[:2], 1),
    "TorchScript": lambda mlp, x, h: h / torch.jit.script(peak)(h),
    "torch.tensor": lambda mlp, x, h: h / peak(torch.tensor(h)),
    "Variable": lambda mlp, x, h: h / peak(torch.autograd.Variable(h)),
    "a broadcast gradient": lambda mlp, x, h: Scaled.apply(h, mlp.gain),
}
ONLY_IN_TRAINING = ("a later loss", "a custom backward pass", "a normalized gradient", "a broadcast gradient")
RIGHT_ON_TOKENS = {
    "along the features": lambda block, x, y: y.softmax(-1) * x.flatten(0, 1).mean(-1).view(len(x), -1, 1),
    "a parameter": lambda block, x, y: y * block.mlp.gain,
}
WRONG_ON_TOKENS = {
    "a mean": lambda block, x, y: y - y.mean(1, keepdim=True),
    "a shift": lambda block, x, y: F.pad(y, (0, 0, 1, -1)),
    "the first token": lambda block, x, y: y + x[:, :1],
    "positions": lambda block, x, y: y + torch.arange(y.shape[1])[:, None],
}


def split(model, guard=True, **plan):
    config = tr.ParallelEngineConfig(tensor_parallel_size=2, tp_plan=PAIR | plan)
    with warnings.catch_warnings(action="error", category=UserWarning):  # Nothing may gather.
        return tr.parallelize(copy.deepcopy(model), config, device="cpu", guard=guard)


def results(model, x):
    model.zero_grad()
    y = model(x := x.clone().requires_grad_(torch.is_grad_enabled()))
    if not y.requires_grad:
        return [y]
    (y.square().sum() + vars(model).pop("kept", y).mean()).backward()
    grads = [each.grad for each in model.parameters() if each.grad is not None]
    return [y, x.grad, *(each.full_tensor() if isinstance(each, DTensor) else each for each in grads)]


def verdict(whole, model, x):
    try:
        found = results(model, x)
    except RuntimeError as error:
        return "raises" if "parallelism has split" in str(error) else repr(error)
    error = outcome_of(lambda: torch.testing.assert_close(found, results(whole, x), rtol=1e-4, atol=1e-4))
    return repr(error) if error else "right"


def misjudged(whole, model, where, right, wrong, shape):
    faults = {}
    for name, late in (right | wrong).items():
        whole.get_submodule(where).late = model.get_submodule(where).late = late
        for mode in (torch.enable_grad, torch.inference_mode)[: 1 if name in ONLY_IN_TRAINING else 2]:
            with mode():
                if (found := verdict(whole, model, torch.randn(shape))) != ("right" if name in right else "raises"):
                    faults[name, mode.__name__] = found[:200]
    return faults


@pytest.mark.parametrize("shape", [(2, 6, 8), pytest.param((1, 1, 8), marks=pytest.mark.integration)])
def test_late_code_between_two_layers_is_right_or_raises(shape):
    def rank(_):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        assert not (faults := misjudged(whole := Mlp(), split(whole), "", RIGHT, WRONG, shape)), str(faults)

    in_processes(rank, 2, timeout_s=60)


@pytest.mark.integration
def test_late_code_that_a_tensor_subclass_does_not_see_is_right_or_raises():
    def rank(_):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        return misjudged(whole := Mlp(), split(whole), "", RIGHT_UNSEEN, WRONG_UNSEEN, (2, 6, 8))

    assert in_processes(rank, 2, timeout_s=60) == [{}, {}]


@pytest.mark.integration
def test_late_code_on_a_part_of_the_sequence_is_right_or_raises():
    def rank(_):
        torch.manual_seed(0)
        model = split(whole := Stack(), sequence_parallel=["*.norm"])
        return misjudged(whole, model, "blocks.1", RIGHT_ON_TOKENS, WRONG_ON_TOKENS, (2, 6, 8))

    assert in_processes(rank, 2, timeout_s=60) == [{}, {}]


@pytest.mark.integration
def test_later_hooks_other_methods_and_copies_are_guarded_and_observers_keep_plain_values():
    def rank(_):
        torch.manual_seed(0)
        model, x, seen = split(whole := Mlp()), torch.randn(2, 6, 8), []
        model.up.register_forward_hook(lambda layer, args, h: seen.append(h.detach()))
        model(x)
        assert type(seen[0].mean()) is type(copy.deepcopy(seen[0])) is torch.Tensor and seen[0].tolist()
        model(-x)
        torch.testing.assert_close(copy.deepcopy(seen), pickle.loads(pickle.dumps(seen)))
        model.up.register_forward_hook(lambda layer, args, h: seen.append(h))
        assert torch.autograd.grad(model(x).sum(), seen[-1])[0].shape == (2, 6, 8) and "tensor(" in repr(seen.pop())
        torch.testing.assert_close(model.down(model.up(x).relu()), whole.down(whole.up(x).relu()))
        with pytest.raises(RuntimeError, match="softmax works along the split dimension"):
            model.down(model.up(x).softmax(-1))
        model.up.register_forward_hook(lambda layer, args, h: h.flip(-1))
        with pytest.raises(RuntimeError, match=r"flip works along the split dimension.*example_inputs"):
            copy.deepcopy(model)(x)
        (model := split(whole)).register_forward_hook(lambda mlp, args, y: mlp.up(*args), prepend=True)
        with pytest.raises(RuntimeError, match="the result of the model must be whole"):
            model(x)

    in_processes(rank, 2, timeout_s=60)


@pytest.mark.integration
def test_a_compiled_model_is_guarded_and_one_without_a_guard_compiles_whole():
    def rank(_):
        torch.manual_seed(0)
        whole, x = Stack(), torch.randn(2, 6, 8)
        for guard, plan in ((False, {}), (True, {"sequence_parallel": ["*.norm"]}), (True, {})):
            torch.compiler.reset()
            compiled = torch.compile(model := split(whole, guard, **plan), fullgraph=not guard, backend="aot_eager")
            assert verdict(whole, compiled, x) == "right"
        model.blocks[1].mlp.late = WRONG["softmax"]
        assert verdict(whole, compiled, x) == "raises"
        whole, tokens = tiny_model("llama", num_hidden_layers=1), torch.arange(3, 19).view(2, 8)
        model = tr.parallelize(copy.deepcopy(whole), tr.ParallelEngineConfig(tensor_parallel_size=2, tp_plan="auto"))
        torch.testing.assert_close(torch.compile(model, backend="aot_eager")(tokens).logits, whole(tokens).logits)

    in_processes(rank, 2, timeout_s=200)


@pytest.mark.integration
def test_context_parallelism_raises_if_tokens_are_mixed_only_in_training():
    def centered(mlp, args, y):
        return y - y.mean(1, keepdim=True) if mlp.training else y

    def rank(_):
        (model := tiny_model("llama", num_hidden_layers=2)).model.layers[1].mlp.register_forward_hook(centered)
        tr.parallelize(model, tr.ParallelEngineConfig(context_parallel_size=2), device="cpu")
        model.eval()(tokens := torch.arange(8).view(1, 8))
        with pytest.raises(RuntimeError, match=r"context parallelism has split.*mean works along"):
            model.train()(tokens)

    in_processes(rank, 2, timeout_s=60)


@pytest.mark.integration
def test_caches_and_attention_kernels_that_the_trial_did_not_run_keep_working():
    from transformers import AttentionInterface, AttentionMaskInterface

    def kernel(module, q, k, v, *args, **kwargs):
        assert q.data_ptr()
        return AttentionInterface()["sdpa"](module, q, k, v, *args, **kwargs)

    kernel.__module__ = "transformers.integrations"

    def rank(_):
        AttentionInterface.register("kernel", kernel)
        AttentionMaskInterface.register("kernel", AttentionMaskInterface()["sdpa"])
        whole, tokens = tiny_model("qwen3"), torch.arange(3, 8).view(1, 5)
        config = tr.ParallelEngineConfig(tensor_parallel_size=2, tp_plan="auto")
        model = tr.parallelize(copy.deepcopy(whole), config, device="cpu")
        for attention in ("sdpa", "kernel", "eager"):
            model.set_attn_implementation(attention)
            for settings in ({}, {"num_beams": 2}, {"cache_implementation": "static"}):
                assert torch.equal(*(each.generate(tokens, max_new_tokens=3, **settings) for each in (model, whole)))
        assert model(tokens, output_attentions=True).attentions[0].mean(1).shape == (1, 5, 5)

    in_processes(rank, 2, timeout_s=120)
