"""What the launcher, and the backend without options, quantize in a program that knows nothing of them.

Each program runs on a "thinreduce" group and on a plain Gloo group, which gives the right values.
"""

import copy
import os
import signal
import threading
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_bits, in_processes, random_inputs
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import thinreduce as tr
from thinreduce.configs.backend import Policy
from thinreduce.parallel.integrations.backend.quantizer import Quantizer
from thinreduce.parallel.integrations.backend.registration import apply_to_all_groups

WIDTH = 520  # A square weight is just over 1 MiB, and is no whole number of groups.


def on_ranks(check, ranks=2):
    """`check` gets our group, and the plain one."""
    in_processes(lambda rank: check(dist.group.WORLD, dist.new_group(backend="gloo")), ranks, backend="thinreduce")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def batch(rows=4, seed=None):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank() if seed is None else seed))


def gradients(model, x=None):
    model.zero_grad()
    model(batch() if x is None else x).square().sum().backward()
    return [each.grad.full_tensor() if isinstance(each.grad, DTensor) else each.grad for each in model.parameters()]


def kinds(found, expected):
    errors = [((ours - right).norm() / right.norm()).item() for ours, right in zip(found, expected, strict=True)]
    return ["exact" if each < 1e-5 else "close" if each < 0.06 else each for each in errors]


def reported():
    return {(row.meaning, row.collective, row.codec) for row in tr.backend_report().rows}


WEIGHTS_ONLY, ALL_EXACT = ["close", "exact"] * 2, ["exact"] * 4


@pytest.mark.integration
def test_only_ddps_gradients_are_quantized_and_the_group_is_pytorchs_own():
    def check(ours, plain):
        assert type(ours) is dist.ProcessGroup and dist.get_backend() == "thinreduce"
        dist.all_reduce(counts := torch.arange(2.0**20))
        assert torch.equal(counts, 2 * torch.arange(2.0**20))
        assert "nothing was quantized, because" in str(tr.backend_report())

        ddp, expected = DistributedDataParallel(mlp()), gradients(DistributedDataParallel(mlp(), process_group=plain))
        for model in (ddp, ddp, copy.deepcopy(ddp)):
            assert kinds(gradients(model), expected) == WEIGHTS_ONLY
        with tr.exact():
            assert kinds(gradients(ddp), expected) == ALL_EXACT
        assert reported() == {("gradients", "all_reduce", "fp8_e4m3")}
        dist.destroy_process_group()

    on_ranks(check)


class Embedded(nn.Module):
    """A loud table between quiet neighbours, none of which is a whole number of groups."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tiny, self.quiet = nn.Parameter(torch.ones(10)), nn.Parameter(torch.ones(9000))
        self.table = nn.Parameter(torch.randn(5002, 60))

    def forward(self, x):
        loud = self.table[1::2] * torch.randn(2501, 60, generator=torch.Generator().manual_seed(dist.get_rank()))
        return torch.cat([loud.flatten(), 1e-4 * self.tiny, 1e-4 * self.quiet * torch.linspace(1, 2, 9000)])


@pytest.mark.integration
@pytest.mark.parametrize("way", ["ddp", "fsdp", "ddp_hook", "quantize_fsdp", "engine replicas", "engine shards"])
def test_gradients_survive_adam(way):
    def check(ours, plain):
        expected, model = gradients(DistributedDataParallel(Embedded(), process_group=plain)), Embedded()
        group = ours if way in ("ddp", "fsdp") else plain
        if "engine" in way:
            shards = 2 if "shards" in way else 1
            config = tr.ParallelEngineConfig(fully_shard_parallel_size=shards, comm_plan={"gradients": "fp8_e4m3"})
            model = tr.parallelize(model, config)
        elif "ddp" in way:
            model = DistributedDataParallel(model, process_group=group)
        else:
            fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
        if way == "ddp_hook":
            model.register_comm_hook(tr.Communicator(plain), tr.ddp_hook)
        if way == "quantize_fsdp":
            tr.quantize_fsdp(model, tr.Communicator(plain), parameters=False)
        tiny, quiet, table = gradients(model)
        assert_same_bits(tiny, expected[0])
        torch.testing.assert_close(quiet, expected[1], rtol=0.13, atol=0)
        assert not table[::2].any() and kinds([table], expected[2:]) == ["close"]

    if "engine" in way:
        in_processes(lambda rank: check(None, dist.group.WORLD), 2)
    else:
        on_ranks(check)


@pytest.mark.integration
def test_the_programs_own_hook_wins_whenever_it_comes():
    def check(ours, plain):
        for steps_before in (0, 2):
            for register in (
                lambda ddp: ddp.register_comm_hook(ddp.process_group, default_hooks.fp16_compress_hook),
                lambda ddp: ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS),
            ):
                results = []
                for group in (ours, plain):
                    ddp = DistributedDataParallel(mlp(), process_group=group)
                    for _ in range(steps_before):
                        gradients(ddp)
                    register(ddp)
                    results.append(gradients(ddp))
                    with pytest.raises(RuntimeError, match="only be called once"):
                        register(ddp)
                torch.testing.assert_close(*results, rtol=0, atol=0)
        assert "its own communication hook" in str(tr.backend_report())

    on_ranks(check)


@pytest.mark.integration
@pytest.mark.parametrize("by_initial_size", [True, False])
def test_join_keeps_its_divisor(by_initial_size):
    def check(ours, plain):
        results = []
        for group in (ours, plain):
            ddp = DistributedDataParallel(mlp(), process_group=group)
            with ddp.join(divide_by_initial_world_size=by_initial_size):
                results.append([gradients(ddp) for _ in range(2 * dist.get_rank())])  # Rank 0 has no input at all.
        assert [kinds(*pair) for pair in zip(*results, strict=True)] == [WEIGHTS_ONLY] * 2 * dist.get_rank()

    on_ranks(check)


@pytest.mark.integration
@pytest.mark.parametrize("way", ["launcher", "ddp_hook"])
def test_a_sum_that_is_accumulated_without_no_sync_is_rounded_once(way):
    def check(ours, plain):
        for is_view, set_to_none in ((False, True), (False, False), (True, True), (True, False)):
            groups = ours if way == "launcher" else plain, plain
            models = [
                DistributedDataParallel(mlp(), process_group=each, gradient_as_bucket_view=is_view) for each in groups
            ]
            if way == "ddp_hook":
                models[0].register_comm_hook(tr.Communicator(plain), tr.ddp_hook)

            def errors(passes, models=models, set_to_none=set_to_none):
                for model in models:
                    with model.join():
                        for index in range(passes):
                            loss = model(batch()).square().sum()
                            if not index:  # Between the forward and the backward pass, as many programs do.
                                model.zero_grad(set_to_none)
                            loss.backward()
                found, expected = (model.module[0].weight.grad for model in models)
                return (found - expected).norm() / expected.norm()

            assert all(0.01 < errors(1) < 0.05 for _ in range(3))
            assert errors(32) < 0.05 / 32
            assert errors(2 + 3 * dist.get_rank()) < 0.05 / 2
            assert (errors(1) > 0.01) == (way == "launcher")
        assert ("accumulate under no_sync()" in str(tr.backend_report())) == (way == "launcher")

    on_ranks(check)


@pytest.mark.integration
def test_a_parameter_may_be_frozen_after_it_is_wrapped_and_thawed_later():
    def check(ours, plain):
        ddp = DistributedDataParallel(model := mlp(), find_unused_parameters=True)
        model[0].weight.requires_grad_(False)
        assert gradients(ddp)[0] is None and not model[0].weight.requires_grad
        model[0].weight.requires_grad_(True)
        expected = gradients(DistributedDataParallel(mlp(), process_group=plain))
        assert [kinds(gradients(ddp), expected) for _ in range(2)] == [WEIGHTS_ONLY] * 2

    on_ranks(check)


def sharded(mesh, factor=None, **keywords):
    model = mlp()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **keywords).set_gradient_divide_factor(factor)
    return model


@pytest.mark.integration
@pytest.mark.parametrize("shape", [(2,), (2, 1), (2, 2)], ids=str)
def test_fsdp_keeps_its_divide_factor_and_its_replicas(shape):
    def check(ours, plain):
        ranks, names = dist.get_world_size(), ("replicas", "shards")[-len(shape) :]
        mesh = DeviceMesh("cpu", torch.arange(ranks).view(shape), mesh_dim_names=names)
        expected = gradients(DistributedDataParallel(mlp(), process_group=plain))
        Quantizer.launcher_policy = Policy.of(min_bytes=1 << 18)  # The replicas exchange only shards.
        for factor in (None, 1.0, 5.0) if shape[-1] > 1 else (None, 1.0):
            scaled = [each * ranks / (factor or ranks) for each in expected]
            assert kinds(gradients(model := sharded(mesh, factor)), scaled) == WEIGHTS_ONLY
            with tr.exact():
                assert kinds(gradients(model), scaled) == ALL_EXACT
        collectives = {(2,): {"reduce_scatter"}, (2, 1): {"all_reduce"}, (2, 2): {"reduce_scatter", "all_reduce"}}
        assert reported() == {("gradients", each, "fp8_e4m3") for each in collectives[shape]}

    on_ranks(check, torch.Size(shape).numel())


@pytest.mark.integration
def test_parameters_are_quantized_on_request_and_only_for_a_pass():
    def check(ours, plain):
        Quantizer.launcher_policy = Policy.of(["parameters"])
        model, whole = sharded(DeviceMesh.from_group(ours, "cpu")), mlp()
        assert kinds([model(batch())], [whole(batch())]) == ["close"]
        assert reported() == {("parameters", "all_gather", "int8_hadamard")}
        for name, each in model.state_dict().items():
            assert_same_bits(each.full_tensor(), whole.get_parameter(name))
        model[0].unshard()
        assert_same_bits(model[0].weight, whole[0].weight)

        with torch.no_grad():  # A root keeps its parameters after a forward pass.
            (root := fully_shard(mlp(), mesh=DeviceMesh.from_group(ours, "cpu")))(batch())
        assert not torch.equal(root[0].weight, whole[0].weight)
        root.unshard()
        assert_same_bits(root[0].weight, whole[0].weight)

    on_ranks(check)


@pytest.mark.integration
def test_fake_tensors_are_left_to_pytorch():
    def check(ours, plain):
        mesh = DeviceMesh.from_group(ours, "cpu")
        with FakeTensorMode():
            sharded(mesh)(torch.ones(4, WIDTH)).sum().backward()
        assert "of the class FakeTensor" in str(tr.backend_report())

    on_ranks(check)


def split(group, layout):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel(output_layouts=layout)}
    return parallelize_module(mlp(), DeviceMesh.from_group(group, "cpu"), plan)


@pytest.mark.integration
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("layout", [Replicate(), Shard(0), Shard(-1)], ids=str)
def test_row_parallel_outputs_are_quantized_and_their_gradients_are_not(layout, backend):
    def check(ours, plain):
        model, whole = split(ours, layout), mlp()
        run = torch.compile(model, backend=backend, fullgraph=True) if backend else model

        def own(x):
            return x if layout == Replicate() else x.chunk(2, layout.dim)[dist.get_rank()]

        for rows, kind in ((512, "close"), (4, "exact"), (516, "close")):
            x, grad = batch(rows, seed=0), batch(rows, seed=1)
            model.zero_grad(), whole.zero_grad()
            (found := run(x)).backward(own(grad))
            (expected := whole(x)).backward(grad)
            assert kinds([found], [own(expected)]) == [kind]
            grads = [each.grad.full_tensor() for each in model.parameters()]
            assert kinds(grads, [each.grad for each in whole.parameters()]) == ALL_EXACT
        with tr.exact():
            assert kinds([run(x)], [own(expected)]) == ["exact"]
        call = (
            ("all_reduce", "int8_hadamard then none") if layout == Replicate() else ("reduce_scatter", "int8_hadamard")
        )
        assert reported() == {("activations", *call)}

    on_ranks(check)


@pytest.mark.integration
@pytest.mark.parametrize(("island", "expected"), [(2, (2, 2, 3)), (3, (4, 2, 3)), (1, (4, 2, 3))])
def test_each_group_gets_its_share_of_the_launchers_islands(island, expected):
    def rank(rank):
        config = tr.CommConfig("int8")
        apply_to_all_groups(replace(Policy.of(["all_reduce"], config, True, 0), ranks_per_numa=island))
        for ranks, size in zip(([0, 1, 2, 3], [1, 3], [0, 1, 2]), expected, strict=True):
            group, inputs = dist.new_group(ranks), random_inputs(len(ranks), 4096)
            if rank in ranks:
                dist.all_reduce(x := inputs[ranks.index(rank)].clone(), group=group)
                assert_same_bits(x, tr.reference_all_reduce(inputs, replace(config, ranks_per_numa=size)))

    in_processes(rank, 4)


@pytest.mark.integration
def test_an_embedding_and_an_uneven_split_stay_exact():
    def check(ours, plain):
        torch.manual_seed(0)
        weight, tokens = (table := nn.Embedding(64, WIDTH)).weight.detach().clone(), torch.randint(64, (1024,))
        parallelize_module(table, DeviceMesh.from_group(ours, "cpu"), RowwiseParallel(input_layouts=Replicate()))
        assert torch.equal(table(tokens), weight[tokens])
        x = batch(513, seed=0)
        assert kinds([split(ours, Shard(0))(x)], [mlp()(x).chunk(2)[dist.get_rank()]]) == ["exact"]
        assert "does not divide evenly" in str(tr.backend_report())

    on_ranks(check)


@pytest.mark.integration
def test_no_scale_spans_two_tokens_or_the_outputs_of_a_narrow_head():
    def check(ours, plain):
        x = batch(512, seed=0)
        x[1::2] = torch.nan
        for layout in (Replicate(), Shard(0), Shard(-1)):
            assert split(ours, layout)(x)[::2].isfinite().all()
        assert tr.backend_report().quantized_calls == 3

        torch.manual_seed(0)
        expected = (head := nn.Linear(8, 4))(x := torch.randn(1 << 16, 8))
        parallelize_module(head, DeviceMesh.from_group(ours, "cpu"), RowwiseParallel(input_layouts=Replicate()))
        assert kinds([head(x)], [expected]) == ["exact"]

    on_ranks(check)


@pytest.mark.integration
def test_ctrl_c_is_raised_once_a_row_parallel_sum_has_ended():
    def check(ours, plain):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        expected = (model := split(ours, Replicate()))(x := batch(512, seed=0))
        if dist.get_rank() == 0:
            model[2].register_forward_hook(interrupt_soon, prepend=True)
            with pytest.raises(KeyboardInterrupt):
                model(x)
                time.sleep(60)
            model[2]._forward_hooks.popitem(last=False)
        else:
            time.sleep(1.5)
            model(x)
        assert_same_bits(model(x), expected)

    def interrupt_soon(*_):
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()

    on_ranks(check)


@pytest.mark.integration
@pytest.mark.parametrize("mode", ["inference", "training", "compiled"])
def test_the_row_parallel_style_of_transformers(mode):
    def check(ours, plain):
        from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

        style, mesh, layer = ALL_PARALLEL_STYLES["rowwise_split_input"], DeviceMesh.from_group(ours, "cpu"), mlp()[0]
        expected = layer(x := batch(512, seed=0))
        for name in ("weight", "bias"):
            style.shard_param(layer, name, mesh)
        style.install_forward(layer, mesh)
        with torch.set_grad_enabled(mode == "training"):
            run = torch.compile(layer, backend="aot_eager") if mode == "compiled" else layer
            assert 0.001 < (run(x) - expected).norm() / expected.norm() < 0.02
        assert reported() == {("activations", "all_reduce", "int8_hadamard then none")}

    on_ranks(check)


@pytest.mark.integration
@pytest.mark.parametrize("slower", ["ours", "theirs"])
def test_between_nodes_the_faster_of_our_transport_and_the_programs_backend_runs(slower, monkeypatch, capfd):
    """The race runs on a clock that only the slower side's calls advance."""
    monkeypatch.setattr("thinreduce.parallel.transport.connect.obstacle_to_sharing", lambda _: "they are far apart")

    def check(ours, plain):
        from thinreduce.parallel.integrations.backend import race

        clock, (owner, name) = [0.0], (tr.Communicator, "all_reduce") if slower == "ours" else (type(ours), "allreduce")
        call = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: clock.append(1.0) or call(*args, **kwargs))
        race.time = type(time)("time")
        race.time.perf_counter = lambda: sum(clock)
        expected = gradients(DistributedDataParallel(mlp(), process_group=plain))
        for _ in range(2):
            assert kinds(gradients(DistributedDataParallel(mlp())), expected) == (
                ALL_EXACT if slower == "ours" else WEIGHTS_ONLY
            )
        assert ("was measured to be" in str(tr.backend_report())) == (slower == "ours")

    on_ranks(check)
    assert capfd.readouterr().err.count("gradients stay exact") == (slower == "ours")
