"""Activations stay split only where the code between the layers allows it, and the results are right either way."""

import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import in_processes
from tiny_models import tiny_model
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import thinreduce as tr
from thinreduce.parallel.engine.parallelize import plan_model

PAIR = {"colwise_parallel": ["*up"], "rowwise_parallel": ["*down"]}


class Mlp(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(8, 16), nn.Linear(16, 8), between
        self.slope, self.per_head = nn.PReLU(), nn.LayerNorm(4)
        self.register_buffer("gate", torch.zeros(()))

    def forward(self, x):
        y = self.down(self.between(self, x, self.up(x)))
        y += 1
        return y


class UnitGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return F.normalize(grad, dim=-1)


def with_unit_gradient(mlp, x, h):
    h.register_hook(lambda grad: F.normalize(grad, dim=-1))
    return h


def keeping(penalty):
    """For a loss that is added after the call."""

    def between(mlp, x, h):
        mlp.penalty = penalty(h)
        return h

    return between


# The code between the layers, and whether it is right on a rank's part.
BETWEEN = {
    "in place": (lambda mlp, x, h: h.relu_(), True),
    "a learnt activation": (lambda mlp, x, h: mlp.slope(h), True),
    "a norm for each head": (lambda mlp, x, h: mlp.per_head(h.unflatten(-1, (-1, 4))).flatten(-2), True),
    "a fixed number of heads": (lambda mlp, x, h: h.unflatten(-1, (4, -1)).softmax(-1).flatten(-2), False),
    "a norm without weights": (lambda mlp, x, h: h * h.square().mean(-1, keepdim=True).rsqrt(), False),
    "features only in a matrix": (lambda mlp, x, h: h.softmax(1), False),
    "only in training": (lambda mlp, x, h: h.flip(-1) if mlp.training else h, False),
    "a whole gate": (lambda mlp, x, h: h * x.mean(-1, keepdim=True), False),
    "a parameter that is read directly": (lambda mlp, x, h: h * mlp.slope.weight, False),
    "a new scalar": (lambda mlp, x, h: h * h.new_full((), 2), True),
    # The layers' inputs and the results do not show these on noise.
    "a mean for a later loss": (keeping(lambda h: h.abs().mean()), False),
    "activations for a later loss": (keeping(torch.square), False),
    "a clip": (lambda mlp, x, h: h * (30 / h.norm(dim=-1, keepdim=True)).clamp(max=1), False),
    "a clip in Python": (lambda mlp, x, h: h / max(1, *(each / 8 for each in h.flatten().tolist())), False),
    "a cached scale": (lambda mlp, x, h: h * vars(mlp).setdefault("scale", h.shape[-1] ** -0.5), False),
    "a gate after mixing": (lambda mlp, x, h: h + mlp.gate * h.mean(-1, keepdim=True), False),
    "a gate before mixing": (lambda mlp, x, h: h + (mlp.gate * h).cumsum(-1), False),
    "a reentrant checkpoint": (lambda mlp, x, h: checkpoint(mlp.slope, h, use_reentrant=True), False),
    "a custom backward pass": (lambda mlp, x, h: UnitGradient.apply(h), False),
    "a hook on the gradient": (with_unit_gradient, False),
}


class Block(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.norm, self.mlp, self.mix = nn.LayerNorm(8), Mlp(lambda mlp, x, h: h.tanh()), mix

    def forward(self, x):
        return x + self.mlp(self.mix(self.norm(x)))


class Stack(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.blocks = nn.ModuleList([Block(mix), Block(mix)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class WithScale(Mlp):
    def forward(self, x, scale):
        return super().forward(x) * scale


def config_of(**plan):
    return tr.ParallelEngineConfig(tensor_parallel_size=2, tp_plan=PAIR | plan)


def planned(model, example_inputs=None, **plan):
    planning = plan_model(model, config_of(**plan), 2, "cpu", example_inputs)
    return {step.description for step in planning.steps if step.description}, " ".join(planning.warnings)


@pytest.mark.parametrize("name", BETWEEN)
def test_the_code_between_the_layers_decides(name):
    between, is_right = BETWEEN[name]
    done, said = planned(Mlp(between))
    assert ("column-wise over tp" in done, "gathers its activations" in said) == (is_right, not is_right)


def test_a_block_that_mixes_its_tokens_keeps_the_sequence_whole():
    assert "sequence-parallel over tp" in planned(Stack(torch.sin), sequence_parallel=["*.norm"])[0]
    done, said = planned(Stack(lambda x: x.cumsum(1)), sequence_parallel=["*.norm"])
    assert "sequence-parallel over tp" not in done and "sequence_parallel has no effect" in said


def test_a_model_with_unknown_inputs_gathers_until_it_is_given_an_example():
    model = WithScale(lambda mlp, x, h: h.relu())
    done, said = planned(model)
    assert "column-wise over tp" not in done and "example_inputs" in said
    for inputs in ((torch.ones(3, 8), 2), {"x": torch.ones(3, 8), "scale": 2}):
        assert planned(model, inputs) == ({"column-wise over tp", "row-wise over tp"}, "")
    with pytest.raises(ValueError, match=r"example_inputs: .*missing 1 required"):
        planned(model, torch.ones(3, 8))


@pytest.mark.parametrize(
    "between", [lambda mlp, x, h: F.linear(x, mlp.up.weight), lambda mlp, x, h: h * mlp.up.weight.detach().norm()]
)
def test_a_layer_whose_weight_is_read_directly_is_refused(between):
    model = Mlp(between)
    model.helpers = {"lock": threading.Lock(), "computed": model.up.bias * 2}  # Neither can be copied.
    with pytest.raises(ValueError, match="up has parameters that the model reads without calling it"):
        planned(model)


class Masked(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * torch.ones(self.weight.shape).tril(), self.bias)


@pytest.mark.parametrize("kind", [Mlp, WithScale])  # The latter cannot be tried as a whole.
def test_a_layer_is_refused_only_if_its_own_code_fails_on_dtensors(kind):
    model = kind(lambda mlp, x, h: h)
    model.down.register_forward_hook(lambda layer, args, y: y * torch.tensor(2) + y.sin())
    assert "row-wise over tp" in planned(model)[0]
    model.down.register_forward_hook(lambda layer, args, y: y + torch.arange(8))
    with pytest.raises(ValueError, match=r"down has .* would mix DTensors with plain tensors, in add"):
        planned(model)
    model.up = Masked(8, 16)
    with pytest.raises(ValueError, match=r"up has .* would mix DTensors with plain tensors, in mul"):
        planned(model, rowwise_parallel=[])


def test_a_norm_whose_code_fails_on_dtensors_keeps_the_sequence_whole():
    (model := Stack(torch.sin)).blocks[1].norm.register_forward_hook(lambda norm, args, y: y * torch.arange(8))
    done, said = planned(model, sequence_parallel=["*.norm"])
    assert "sequence-parallel over tp" not in done and "blocks.1.norm has a forward or a forward hook" in said


@pytest.mark.integration
def test_context_parallelism_tries_the_model_or_says_that_it_cannot():
    def warnings_for(inputs):
        return " ".join(plan_model(model, tr.ParallelEngineConfig(context_parallel_size=2), 2, "cpu", inputs).warnings)

    def require_positions(module, args, kwargs):
        kwargs["position_ids"].max()

    model, tokens = tiny_model("llama", num_hidden_layers=1), torch.arange(8).view(1, 8)
    model.lock, example = threading.Lock(), {"input_ids": tokens, "labels": tokens, "position_ids": tokens}
    assert not warnings_for(None)
    model.register_forward_pre_hook(require_positions, with_kwargs=True)
    assert "is not checked" in warnings_for(None) and not warnings_for(example)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: args[0].cumsum(1))
    with pytest.raises(ValueError, match="it mixes tokens"):
        warnings_for(example)


def test_the_trial_needs_no_weights_and_leaves_the_random_state_alone():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2048, 2048), nn.Dropout(), nn.Linear(2048, 2048))
        before = torch.get_rng_state()
        assert "column-wise over tp" in planned(model, colwise_parallel=["0"], rowwise_parallel=["2"])[0]
    assert torch.equal(torch.get_rng_state(), before)


def check(whole, shape, scale=1, **plan):
    model = tr.parallelize(copy.deepcopy(whole), config_of(**plan), device="cpu")
    x, results = (scale * torch.randn(shape)).requires_grad_(), []
    for each in (whole, model):
        x.grad = None
        for gate in each.buffers():
            gate.fill_(1)
        y = each(x) / scale
        (y.square().sum() + getattr(each, "penalty", y.new_zeros(())).mean()).backward()
        grads = [parameter.grad for parameter in each.parameters()]
        results.append([y, x.grad, *(grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.integration
def test_results_and_gradients_are_right_either_way():
    def rank(_):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        for name, (between, _) in BETWEEN.items():
            check(Mlp(between), (6, 8), scale=20 if "clip" in name else 1)
        for mix in (torch.relu_, lambda x: x.cumsum(1)):
            (stack := Stack(mix)).blocks[0].norm.requires_grad_(False)
            check(stack, (2, 4, 8), sequence_parallel=["*.norm"])

    in_processes(rank, 2)


@pytest.mark.integration
def test_summed_gradients_survive_a_pretrained_models_change_of_mode(tmp_path):
    """Its `train` and `eval` choose kernels anew, which resets the `forward` of its norms."""
    import transformers

    tiny_model("qwen3").save_pretrained(tmp_path)

    def rank_main(_):
        whole, model = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
        state = tr.parallel_state(
            tr.parallelize(model, tr.ParallelEngineConfig(tensor_parallel_size=2, tp_plan="auto"))
        )
        name, tokens = "model.layers.0.self_attn.q_norm", torch.arange(3, 19).view(2, 8)
        assert state.actions[name] == ["gradients summed over tp"]
        for each in (whole, model):
            each.train()(tokens, labels=tokens).loss.backward()
        torch.testing.assert_close(*(each.get_submodule(name).weight.grad for each in (model, whole)))

    in_processes(rank_main, 2)
