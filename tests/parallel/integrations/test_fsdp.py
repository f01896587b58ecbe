"""`quantize_fsdp` against plain `fully_shard`. Starting processes is slow, so many checks share them."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_bits, in_processes, outcome_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import thinreduce as tr

INT8, EXACT = tr.CommConfig("int8"), tr.CommConfig("none")


class Block(nn.Module):
    """No shard is a whole number of groups, and some ranks' shards are padded."""

    def __init__(self):
        super().__init__()
        self.large, self.small = nn.Parameter(torch.randn(4225) + 2), nn.Parameter(torch.randn(4225) * 1e-5)
        self.sometimes, self.never = nn.Linear(65, 65), nn.Linear(65, 3)
        self.frozen = nn.Parameter(torch.randn(65), requires_grad=False)
        self.up, self.down = nn.Linear(65, 68), nn.Linear(68, 65)

    def forward(self, x, takes_branch):
        x = x + self.sometimes(x) if takes_branch else x
        large, small = (each.view(65, 65).mean(0) for each in (self.large, self.small))
        return x * large + self.frozen + small * 1e5 * self.down(self.up(x).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, takes_branch=True):
        for block in self.blocks:
            x = block(x, takes_branch)
        return x.float().square().mean() / 100


def sharded(mesh, dtype=torch.float32, **keywords):
    torch.manual_seed(0)
    model = Model().to(dtype)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **keywords)
    return model


def gathered(block):
    block.unshard()
    whole = {name: each.detach().clone() for name, each in block.named_parameters()}
    block.reshard()
    return whole


def gradients(model, branches=(True,), before_pass=lambda model, is_last: None):
    """Accumulated over one pass for each of `branches`."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    for number, takes_branch in enumerate(branches, start=1):
        before_pass(model, number == len(branches))
        model(torch.randn(4, 65, generator=generator).to(model.blocks[0].large.dtype), takes_branch).backward()
    return {name: each.grad.full_tensor() for name, each in model.named_parameters() if each.grad is not None}


def error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def is_vector(parameter):
    return parameter.dim() == 1


def small_parameters_survive(mesh, comm):
    expected = gathered(sharded(mesh).blocks[0])
    configs = INT8, tr.CommConfig("int8_hadamard"), tr.CommConfig("int8", group_size=32, gather_codec="fp8_e4m3")
    for config in configs:
        tr.quantize_fsdp(model := sharded(mesh), comm, parameters=config)
        for name, found in gathered(model.blocks[0]).items():
            assert error(found, expected[name]) < 0.05, (config, name)
            assert torch.equal(found, expected[name]) == (found.numel() < 4096)


def whole_groups_keep_the_bits_of_one_plain_gather(mesh, comm):
    torch.manual_seed(0)
    whole = nn.Linear(32, 256, bias=False)
    tr.quantize_fsdp(layer := fully_shard(copy.deepcopy(whole), mesh=mesh), comm)
    for name, found in gathered(layer).items():
        assert_same_bits(found, tr.reference_all_gather(getattr(whole, name).detach().chunk(2), INT8))


def exempt_parameters_and_their_gradients_are_exact(mesh, comm):
    config = tr.CommConfig("int8", gather_codec="int6")
    whole, expected = gathered(sharded(mesh).blocks[0]), gradients(sharded(mesh), [False])
    for pick, names in (
        (lambda block: [block.small, block.down], {"small", "down.weight", "down.bias"}),
        (lambda block: is_vector, {name for name, each in whole.items() if each.dim() == 1}),
        (lambda block: block, set(whole)),
    ):
        names |= {name for name, each in whole.items() if each.numel() < 4096}
        block = (model := sharded(mesh)).blocks[0]
        tr.quantize_fsdp(model, comm, gradients=config, parameters=config, exempt=pick(block))
        assert {name for name, found in gathered(block).items() if torch.equal(found, whole[name])} == names
        tr.quantize_fsdp(model := sharded(mesh), comm, parameters=False, exempt=pick(model.blocks[0]))
        found = gradients(model, [False])
        used = {name for name in whole if f"blocks.0.{name}" in expected}
        exact = {name for name in used if error(found[f"blocks.0.{name}"], expected[f"blocks.0.{name}"]) < 1e-6}
        assert exact == names & used


def assert_like_plain(mesh, comm, branches=(True,), before_pass=lambda model, is_last: None, limit=1e-6, **keywords):
    """With an exact codec, any difference is a fault of the integration."""
    expected = gradients(sharded(mesh, **keywords), branches, before_pass)
    for exempt in ((), is_vector):
        tr.quantize_fsdp(model := sharded(mesh, **keywords), comm, gradients=EXACT, parameters=EXACT, exempt=exempt)
        found = gradients(model, branches, before_pass)
        assert found.keys() == expected.keys()
        for name, grad in found.items():
            assert grad.dtype == expected[name].dtype
            assert torch.equal(grad, expected[name]) or error(grad, expected[name]) < limit, name


def syncs_only_the_last(model, is_last):
    model.set_requires_gradient_sync(is_last)


def unused_parameters_and_accumulation(mesh, comm):
    assert_like_plain(mesh, comm, [False, True, False])
    assert_like_plain(mesh, comm, [True, False], syncs_only_the_last)
    assert_like_plain(mesh, comm, reshard_after_forward=False)
    assert_like_plain(mesh, comm, shard_placement_fn=lambda each: Shard(1) if each.shape == (65, 68) else None)
    if hasattr(sharded(mesh), "set_reduce_scatter_unused_params"):
        assert_like_plain(mesh, comm, [comm.rank == 0], lambda model, _: model.set_reduce_scatter_unused_params(True))


def mixed_precision(mesh, comm):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    assert_like_plain(mesh, comm, [True, False], syncs_only_the_last, mp_policy=policy)
    assert_like_plain(mesh, comm, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert_like_plain(mesh, comm, mp_policy=MixedPrecisionPolicy(torch.float32, torch.float16))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_like_plain(mesh, comm, dtype=torch.float64)
    assert {"gradients", "parameters"} <= {str(each.message).split(":")[0] for each in caught}


def divide_factors(mesh, comm):
    """Gloo cannot run plain FSDP with most factors."""
    expected = gradients(sharded(mesh))
    for factor in (None, 2.0, 5.0):
        for forces_sum in (True, False):
            tr.quantize_fsdp(model := sharded(mesh), comm, gradients=EXACT, parameters=False)
            for block in model.blocks:
                block.set_gradient_divide_factor(factor)
                block.set_force_sum_reduction_for_comms(forces_sum)
            for name, grad in gradients(model).items():
                assert error(grad * (factor or 2) / 2, expected[name]) < 1e-6


def saving_is_exact(mesh, comm):
    tr.quantize_fsdp(model := sharded(mesh, reshard_after_forward=False), comm)
    model(torch.ones(1, 65))  # It leaves the decoded parameters in the modules.
    torch.save({name: each.full_tensor() for name, each in model.state_dict().items()}, file := io.BytesIO())
    torch.manual_seed(0)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), dict(Model().state_dict()), rtol=0, atol=0)
    assert repr(outcome_of(lambda: copy.deepcopy(model))) == repr(outcome_of(lambda: copy.deepcopy(sharded(mesh))))


def bad_settings_raise_at_once_and_change_nothing(mesh, comm):
    model, expected = sharded(mesh), gradients(sharded(mesh))
    with pytest.raises(ValueError, match="not in the model"):
        tr.quantize_fsdp(model, comm, exempt=Block().small)
    with pytest.raises(TypeError, match="exempt takes parameters"):
        tr.quantize_fsdp(model, comm, exempt=["blocks.0.small"])
    with pytest.raises(ValueError, match="group_size"):
        tr.quantize_fsdp(model, comm, parameters=tr.CommConfig("int4", group_size=256))
    (closed := tr.Communicator(device="cpu")).close()
    with pytest.raises(tr.CommError, match="closed"):
        tr.quantize_fsdp(model, closed)
    torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)


def on_two_ranks(*checks):
    def rank(rank):
        mesh = init_device_mesh("cpu", (2,))
        with tr.Communicator(device="cpu", config=INT8) as comm:
            for check in checks:
                check(mesh, comm)

    in_processes(rank, 2)


@pytest.mark.integration
def test_what_is_quantized():
    on_two_ranks(
        small_parameters_survive,
        whole_groups_keep_the_bits_of_one_plain_gather,
        exempt_parameters_and_their_gradients_are_exact,
        bad_settings_raise_at_once_and_change_nothing,
    )


@pytest.mark.integration
def test_it_behaves_like_plain_fully_shard():
    on_two_ranks(unused_parameters_and_accumulation, mixed_precision, divide_factors, saving_is_exact)


@pytest.mark.integration
def test_hybrid_sharding_and_resharding_to_a_subgroup():
    def rank(rank):
        flat, hybrid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "fsdp"))
        with tr.Communicator(device="cpu", config=INT8) as comm:
            results = []
            for reshard in (2, True):
                tr.quantize_fsdp(model := sharded(flat, reshard_after_forward=reshard), comm)
                results.append(gradients(model))
            torch.testing.assert_close(*results, rtol=0, atol=0)
            with pytest.raises(ValueError, match="FSDP shards over the ranks"):
                tr.quantize_fsdp(sharded(hybrid), comm)
        with tr.Communicator(hybrid.get_group("fsdp"), "cpu") as comm:
            assert_like_plain(hybrid, comm, [True, True], lambda model, is_last: model.set_requires_all_reduce(is_last))

    in_processes(rank, 4)
