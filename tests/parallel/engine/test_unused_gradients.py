"""Whichever parameters each rank uses in each microbatch, the gradients are those of one process."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import in_processes
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import thinreduce as tr
from thinreduce.parallel.engine.parallelize import plan_model

# For each step, the head that each rank uses in each microbatch. No rank ever uses "spare".
STEPS = [["aa"], ["ab"], ["bb"], ["aa", "bb"], ["ba", "aa", "cc"]]


class Heads(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.trunk, self.a, self.b, self.c, self.spare = (nn.Linear(width, width) for _ in range(5))

    def forward(self, x, head):
        return getattr(self, head)(self.trunk(x)).float().square().mean()


class Chain(Heads):
    """Calls the layers in `path`, each under as many reentrant checkpoints as it has stars."""

    def forward(self, x, path):
        x = self.trunk(x)
        for name in path.split():
            layer = getattr(self, name.rstrip("*"))
            for _ in range(name.count("*")):
                layer = functools.partial(checkpoint, layer, use_reentrant=True)
            x = layer(x)
        return x.tanh()


def chain_and_reference(**settings):
    torch.manual_seed(0)
    reference, inputs = Chain(), torch.randn(2, 4, 16)
    model = tr.parallelize(copy.deepcopy(reference), tr.ParallelEngineConfig(**settings), device="cpu")
    return model, reference, inputs


def whole(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def check(settings, defers, tolerance):
    torch.manual_seed(0)
    reference, inputs = Heads(), torch.randn(2, 4, 16)
    model = tr.parallelize(copy.deepcopy(reference), tr.ParallelEngineConfig(**settings), device="cpu")
    rank = tr.parallel_state(model).data_rank
    for microbatches in STEPS:
        for position, heads in enumerate(microbatches, start=1):
            model.set_requires_gradient_sync(not defers or position == len(microbatches))
            model(inputs[rank], heads[rank]).backward()
            (sum(map(reference, inputs, heads)) / 2).backward()
        for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None), (name, settings, defers, microbatches)
            if theirs.grad is not None:
                grad = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
                assert (grad - theirs.grad).norm() < tolerance * theirs.grad.norm(), (name, settings, microbatches)
            ours.grad = theirs.grad = None


@pytest.mark.integration
def test_unused_parameters_with_accumulation_and_mixed_precision():
    precisions = [({}, 1e-6), ({"param_dtype": "bf16", "reduce_dtype": "fp32"}, 2**-5)]

    def rank(_):
        for shards, defers, ignored, (dtypes, tolerance) in itertools.product(
            (1, 2), (False, True), ([], ["a", "b", "spare"]), precisions
        ):
            plan = {"apply_modules": ["trunk"], "ignored_modules": ignored, **dtypes}
            check({"fully_shard_parallel_size": shards, "fsdp_plan": plan}, defers, tolerance)

    in_processes(rank, 2)


@pytest.mark.integration
def test_exempt_parameters_travel_exactly_and_the_others_quantized():
    def errors_of(shards):
        torch.manual_seed(0)
        reference, inputs = Heads(128), torch.randn(2, 4, 128)  # The biases are small, and so exact in any case.
        traffic = {"gradients": "int8", "exempt": ["b", "trunk.weight"]}
        config = tr.ParallelEngineConfig(fully_shard_parallel_size=shards, comm_plan=traffic)
        model = tr.parallelize(copy.deepcopy(reference), config, device="cpu")
        rank = tr.parallel_state(model).data_rank
        model(inputs[rank], "ab"[rank]).backward()
        (sum(map(reference, inputs, "ab")) / 2).backward()
        pairs = zip(model.named_parameters(), reference.parameters(), strict=True)
        return {
            name: ((ours.grad.full_tensor() - theirs.grad).norm() / theirs.grad.norm()).item()
            for (name, ours), theirs in pairs
            if ours.grad is not None
        }

    for errors in in_processes(lambda _: [errors_of(shards) for shards in (1, 2)], 2)[0]:
        assert {name for name, error in errors.items() if error >= 1e-6} == {"a.weight"}
        assert len(errors) == 6 and max(errors.values()) < 0.05


@pytest.mark.integration
def test_ranks_may_differ_in_their_nested_backward_passes():
    paths = [("a* c", "c"), ("c a**", "c b*"), ("a* c* a*", "c* a"), ("c* spare*", "c*"), ("c", "c")]

    def loss_of(model, x, rank, path):
        y = model(x[rank], path[rank])
        return (model.b(y) if rank == 0 and path == ("c", "c") else y).sum()  # Before FSDP sees the backward pass.

    def rank(rank):
        for shards in (1, 2):
            plan = {"apply_modules": ["c"], "ignored_modules": ["a", "b"]}
            model, reference, x = chain_and_reference(fully_shard_parallel_size=shards, fsdp_plan=plan)
            for path in paths:
                for _ in range(2):  # The second pass accumulates.
                    loss_of(model, x, rank, path).backward()
                    (sum(loss_of(reference, x, each, path) for each in range(2)) / 2).backward()
                found, expected = (whole(p.grad for p in each.parameters()) for each in (model, reference))
                torch.testing.assert_close(found, expected)
                model.zero_grad()
                reference.zero_grad()

    in_processes(rank, 2, timeout_s=60)


@pytest.mark.integration
def test_every_rank_scales_clips_and_skips_as_one_process_does():
    tp = {"tensor_parallel_size": 2, "tp_plan": tr.TPPlanConfig(["a"], ["b"])}
    ignored = {"fsdp_plan": {"ignored_modules": ["c"]}}

    def train(model, x, optimizer, scaler, clip, overflows):
        history = []
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(model(x, "a b c").mean()).backward()
            if step == 1 and overflows:
                grad = model.b.weight.grad
                (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 0] = torch.inf
            if step >= 2:
                with torch.no_grad():
                    model(x, "")  # It leaves FSDP's root gathered.
                scaler.unscale_(optimizer)
                history.append(clip(0.01))
            scaler.step(optimizer)
            scaler.update()
            history += [scaler.get_scale(), [each.detach().clone() for each in whole(model.parameters())]]
        return history

    def rank(rank):
        layouts = [tp, ignored, ignored | tp, ignored | {"fully_shard_parallel_size": 2}]
        for settings, fused in itertools.product(layouts, (False, True)):
            model, reference, x = chain_and_reference(**settings)
            state, scaling = tr.parallel_state(model), {"init_scale": 64.0, "growth_interval": 2}
            own = x.chunk(state.data_size)[state.data_rank]
            with torch.no_grad():
                model(own, "")  # The optimizer must get the shards all the same.
            adam = functools.partial(torch.optim.Adam, lr=0.1, eps=0.01, fused=fused)
            scaler = state.grad_scaler(**scaling)
            found = train(model, own, adam(state.parameter_groups()), scaler, state.clip_grad_norm_, rank == 1)
            clip = functools.partial(nn.utils.clip_grad_norm_, weights := list(reference.parameters()))
            expected = train(reference, x, adam(weights), torch.amp.GradScaler("cpu", **scaling), clip, True)
            torch.testing.assert_close(found, expected)

    in_processes(rank, 2, timeout_s=60)


@pytest.mark.integration
def test_a_run_resumes_with_the_same_bits_when_a_parameter_gets_its_first_gradient_later(tmp_path):
    def start():
        model, _, x = chain_and_reference(fully_shard_parallel_size=2, fsdp_plan={"ignored_modules": ["c"]})
        return model, torch.optim.AdamW(tr.parallel_state(model).parameter_groups()), x

    def train(model, optimizer, x, path):
        for _ in range(2):
            model(x[tr.parallel_state(model).data_rank], path).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return whole(model.parameters())

    def rank(_):
        model, optimizer, x = start()
        train(model, optimizer, x, "a")
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=tmp_path)
        uninterrupted = train(model, optimizer, x, "a b c")

        model, optimizer, x = start()
        weights, moments = get_state_dict(model, optimizer)
        keys = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
        stored = {key.rpartition(".")[0] for key in keys}
        moments["state"] = {name: x for name, x in moments["state"].items() if f"optimizer.state.{name}" in stored}
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=tmp_path)
        options = StateDictOptions(strict=False)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options)
        torch.testing.assert_close(train(model, optimizer, x, "a b c"), uninterrupted, rtol=0, atol=0)

    in_processes(rank, 2, timeout_s=60)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda model: model.register_parameter("gain", nn.Parameter(torch.ones(()))), {}, "cannot shard gain"),
        (lambda model: model.a.half(), {}, "torch.float16 and torch.float32 together"),
        (nn.Module.double, {"comm_plan": {"gradients": "int8"}}, "comm_plan.gradients cannot quantize"),
    ],
)
def test_what_would_fail_in_the_step_is_refused_at_set_up(change, settings, message):
    change(model := Heads())
    with pytest.raises(ValueError, match=message):
        plan_model(model, tr.ParallelEngineConfig(**settings), 2, "cpu")
