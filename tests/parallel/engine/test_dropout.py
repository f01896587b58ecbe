"""Dropout draws independent masks on a rank's part, equal ones on copies, and the same ones when it is recomputed."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import in_processes
from rank_processes import on_gpus
from tiny_models import tiny_model
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import thinreduce as tr

PAIR = {"colwise_parallel": ["*up"], "rowwise_parallel": ["*down"]}
WIDTH = 32


def in_attention(h):
    """With uniform weights and one-hot values, the result is the mask."""
    zeros = h.unflatten(-1, (-1, WIDTH)).transpose(1, 2) * 0
    mask = F.scaled_dot_product_attention(zeros, zeros, zeros + torch.eye(h.shape[1], WIDTH).to(h), dropout_p=0.5)
    return h * mask.transpose(1, 2).flatten(2) * WIDTH


DROPS = {
    "module": nn.Dropout(0.5),
    "function": lambda h: F.dropout(h, 0.5),
    "in place": lambda h: F.dropout(h * 1, 0.5, inplace=True),
    "attention": in_attention,
    "ATen": lambda h: torch.dropout(h, 0.5, True),
    "by hand": lambda h: h * (torch.rand_like(h) < 0.5),
    "channels": lambda h: F.dropout1d(h.mT, 0.5).mT,
    "checkpointed": lambda h: checkpoint(F.dropout, h, 0.5, use_reentrant=False),
}


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.up, self.inner = nn.Dropout(0.5), nn.Linear(WIDTH, 8 * WIDTH), nn.Dropout(0.5)
        self.down, self.after = nn.Linear(8 * WIDTH, WIDTH), nn.Dropout(0.5)

    def forward(self, x):
        return self.after(self.down(self.inner(self.up(self.before(x)))))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.residual = nn.LayerNorm(WIDTH), Mlp(), nn.Dropout(0.5)

    def forward(self, x):
        return x + self.residual(self.mlp(self.norm(x)))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        return functools.reduce(lambda y, block: block(y), self.blocks, x)


def split(model, device="cpu", recomputed=(), **plan):
    settings = {"tp_plan": PAIR | plan, "recompute": bool(recomputed), "recompute_plan": list(recomputed)}
    return tr.parallelize(model, tr.ParallelEngineConfig(tensor_parallel_size=2, **settings), device=device)


def recorded(model, *names):
    masks = {name: [] for name in names}
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda _, args, y, name=name: masks[name].append(y != 0))
    return masks


def agreement(mask):
    dist.all_gather(both := [torch.empty(mask.shape, device=mask.device) for _ in range(2)], mask.float().contiguous())
    return (both[0] == both[1]).float().mean().item()


def is_independent(share):
    return 0.4 < share < 0.6


def data(device="cpu"):
    return torch.randn(4, WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)


def check_masks(device, names):
    model = split(Mlp(), device)
    masks = recorded(model, "before", "inner", "after")
    for name in names:
        vars(model.inner)["forward"] = DROPS[name]
        torch.manual_seed(dist.get_rank())
        model(data(device)), model(data(device))
        assert is_independent(agreement(masks["inner"][-1])), name
        assert is_independent((masks["inner"][-1] == masks["inner"][-2]).float().mean()), name
        assert agreement(masks["before"][-1]) == agreement(masks["after"][-1]) == 1, name


def gradients(model, *args, **kwargs):
    torch.manual_seed(1)
    y = model(*args, **kwargs)
    getattr(y, "loss", y).square().mean().backward()
    return [each.grad.to_local() if isinstance(each.grad, DTensor) else each.grad for each in model.parameters()]


def check_recomputation(device, plans):
    whole = Stack()
    for plan in plans:
        expected = gradients(split(copy.deepcopy(whole), device, **plan), data(device))
        for recomputed in (["blocks.{*}"], ["*.mlp"], ["*.inner", "*.residual"]):
            found = gradients(split(copy.deepcopy(whole), device, recomputed, **plan), data(device))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
        for is_reentrant in (False, True):
            for block in (model := split(copy.deepcopy(whole), device, **plan)).blocks:
                block.mlp.inner.forward = lambda h, it=is_reentrant: checkpoint(F.dropout, h, 0.5, use_reentrant=it)
            torch.testing.assert_close(gradients(model, data(device)), expected, rtol=0, atol=0)


def test_parts_get_independent_masks_and_copies_equal_ones_whatever_the_seeds():
    in_processes(lambda _: check_masks("cpu", DROPS), 2, timeout_s=60)


@pytest.mark.integration
def test_parts_of_the_sequence_get_independent_masks():
    def rank(_):
        for norms in (["*.norm"], ["*.norm", "*.residual"]):
            model = split(Stack(), sequence_parallel=norms)
            model.blocks[1].mlp.after.p = 0.0
            masks = recorded(model, "blocks.0.mlp.after", "blocks.1.mlp.inner", "blocks.1.residual")
            model(data())
            assert masks["blocks.1.residual"][0].shape[1] == WIDTH // 2
            assert all(is_independent(agreement(mask)) for (mask,) in masks.values())

    in_processes(rank, 2, timeout_s=60)


@pytest.mark.integration
def test_recomputation_draws_the_same_masks():
    in_processes(lambda _: check_recomputation("cpu", [{}, {"sequence_parallel": ["*.norm"]}]), 2, timeout_s=120)


@pytest.mark.integration
def test_an_offloaded_reentrant_checkpoint_draws_the_same_masks():
    def rank(_):
        whole, tokens = tiny_model("llama", num_hidden_layers=1).train(), torch.arange(32).view(2, 16)
        for settings in ({"context_parallel_size": 2}, {"tensor_parallel_size": 2, "tp_plan": "auto"}):
            found = []
            for drop in (F.dropout, functools.partial(checkpoint, F.dropout, use_reentrant=True)):
                model = tr.parallelize(copy.deepcopy(whole), tr.ParallelEngineConfig(**settings), device="cpu")
                model.model.layers[0].mlp.act_fn.forward = drop
                with torch.autograd.graph.save_on_cpu():
                    found.append(gradients(model, tokens, labels=tokens))
            torch.testing.assert_close(*found, rtol=0, atol=0)

    in_processes(rank, 2, timeout_s=60)


@pytest.mark.integration
def test_a_checkpoint_that_could_not_draw_the_same_masks_raises():
    def offloaded(h):
        with torch.autograd.graph.save_on_cpu():
            return DROPS["checkpointed"](h)

    def rank(_):
        model = split(Stack(), recomputed=["blocks.{*}"])
        model.blocks[0].mlp.inner.forward = DROPS["checkpointed"]
        with pytest.raises(RuntimeError, match="inside another checkpoint"):
            model(data())
        (model := split(Mlp())).inner.forward = offloaded
        with pytest.raises(RuntimeError, match="inside saved_tensors_hooks"):
            model(data())

    in_processes(rank, 2, timeout_s=60)


@pytest.mark.integration
def test_a_decoder_has_independent_masks_in_attention_and_on_its_part_of_the_context():
    from transformers.models.llama import modeling_llama

    def rank(_):
        attend, weights = modeling_llama.eager_attention_forward, []

        def watched(*args, **kwargs):
            weights.append((result := attend(*args, **kwargs))[1][..., -8:, :8] != 0)
            return result

        (whole := tiny_model("llama", num_hidden_layers=2, attention_dropout=0.5)).set_attn_implementation("eager")
        whole.model.layers[1].mlp.act_fn = nn.Dropout(0.5)
        tokens = torch.arange(128).view(8, 16)
        for settings in ({"context_parallel_size": 2}, {"tensor_parallel_size": 2, "tp_plan": "auto"}):
            found = []
            for way in ("kept", "recomputed", "checkpointed", "reentrant"):
                plan = {"recompute": True, "recompute_plan": ["model.layers.{*}"]} if way == "recomputed" else {}
                model = tr.parallelize(copy.deepcopy(whole).train(), tr.ParallelEngineConfig(**settings, **plan))
                if way in ("checkpointed", "reentrant"):
                    model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
                masks = recorded(model, name := "model.layers.1.mlp.act_fn")
                with (
                    torch.autograd.graph.save_on_cpu(),
                    mock.patch.object(modeling_llama, "eager_attention_forward", watched),
                ):
                    found.append(gradients(model, tokens, labels=tokens))
                shares = agreement(masks[name][0]), agreement(weights[-1])
                assert all(map(is_independent, shares)), (settings, way, shares)
            for first, second in itertools.pairwise(found):
                torch.testing.assert_close(first, second)

    in_processes(rank, 2, timeout_s=120)


@on_gpus()
@pytest.mark.not_in_ci
def test_masks_on_gpus():
    # On a stand-in, the fused dropout does not draw from the GPU's generator. The in-place one does.
    with mock.patch.object(torch._VF, "dropout", lambda x, p, train: torch.dropout_(x.clone(), p, train), create=True):
        check_masks("cuda", [name for name in DROPS if name not in ("ATen", "attention")])
        check_recomputation("cuda", [{}])
