"""The ways into DDP, FSDP, `parallelize_module` and `torch.compile`."""

import copy

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_bits, in_processes, outcome_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import thinreduce as tr

INT8, EXACT = tr.CommConfig("int8"), tr.CommConfig("none")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 32)), torch.randn(2, 6, 4, 32)


def gradients(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    return [getattr(each.grad, "full_tensor", each.grad.clone)() for each in model.parameters()]


def errors(found, expected):
    return [((x - y).norm() / y.norm()).item() for x, y in zip(found, expected, strict=True)]


def kinds(values):
    return ["exact" if each < 1e-6 else "int8" if 1e-4 < each < 0.03 else each for each in values]


def test_the_ddp_hook_averages_exempts_and_feeds_back():
    def rank(rank):
        model, x = mlp()
        expected, results = gradients(model, x), []
        with tr.Communicator(device="cpu", config=INT8) as comm:
            for make_state in (
                lambda own: comm,
                lambda own: tr.DDPState(comm, exempt=[own[2], own[0].bias]),
                lambda own: tr.DDPState(comm, exempt=lambda parameter: len(parameter) == 128),
                lambda own: tr.DDPState(comm, error_feedback=True),
            ):
                ddp = DistributedDataParallel(own := copy.deepcopy(model), bucket_cap_mb=0.01)
                ddp.register_comm_hook(make_state(own), tr.ddp_hook)
                steps = [gradients(ddp, x[rank]) for _ in range(40)]
                results.append(errors([torch.stack(each).mean(0) for each in zip(*steps, strict=True)], expected))
        return results

    first, (plain, listed, chosen, fed_back) = in_processes(rank, 2)
    assert first == [plain, listed, chosen, fed_back] and kinds(plain) == ["int8", "exact"] * 2
    assert kinds(listed) == ["int8", "exact", "exact", "exact"] and kinds(chosen) == ["exact", "exact", "int8", "exact"]
    assert all(with_feedback < without / 10 for with_feedback, without in zip(fed_back[::2], plain[::2], strict=True))


def test_the_ddp_hook_leaves_sparse_gradients_exact():
    def rank(rank):
        ddp = DistributedDataParallel(model := nn.Embedding(3, 1, sparse=True))
        ddp.register_comm_hook(tr.Communicator(device="cpu"), tr.ddp_hook)
        ddp(torch.tensor([rank])).sum().backward()
        return model.weight.grad.to_dense().flatten().tolist()

    assert in_processes(rank, 2) == [[0.5, 0.5, 0]] * 2


def test_a_failure_in_the_hook_reaches_backward_with_its_cause():
    def rank(rank):
        model, x = mlp()
        ddp = DistributedDataParallel(model)
        ddp.register_comm_hook(tr.Communicator(device="cpu", config=tr.CommConfig("int8", timeout_s=1)), tr.ddp_hook)
        error = str(outcome_of(lambda: gradients(ddp, x[0]))) if rank == 0 else None
        dist.barrier()
        return error

    assert "timed out waiting for rank 1" in in_processes(rank, 2)[0]


def test_fsdp_sends_what_is_asked_through_the_communicator():
    def rank(rank):
        model, x = mlp()
        expected, mesh, results = gradients(model, x), init_device_mesh("cpu", (2,)), []
        with tr.Communicator(device="cpu", config=INT8) as comm:
            assert "call fully_shard first" in str(outcome_of(lambda: tr.quantize_fsdp(model, comm)))
            for choices in ({"gradients": EXACT, "parameters": EXACT}, {"parameters": False}, {"gradients": False}):
                own = copy.deepcopy(model)
                for module in (own[0], own):
                    fully_shard(module, mesh=mesh)
                tr.quantize_fsdp(own, comm, **choices)
                results.append(kinds(errors(gradients(own, x[rank]), expected)))
                assert all(map(torch.equal, (each.full_tensor() for each in own.parameters()), model.parameters()))
        alone = tr.Communicator(dist.new_subgroups(1)[0], "cpu")
        fully_shard(model, mesh=mesh)
        assert "FSDP shards over the ranks [0, 1]" in str(outcome_of(lambda: tr.quantize_fsdp(model, alone)))
        return results

    assert in_processes(rank, 2)[0] == [["exact"] * 4, ["int8", "exact"] * 2, ["int8"] * 4]


@pytest.mark.integration
def test_the_row_style_matches_an_unsharded_model_and_compiles_whole():
    def rank(rank):
        model, x = mlp()
        expected, mesh, results = [model(x), *gradients(model, x)], init_device_mesh("cpu", (2,)), []
        for config in (EXACT, INT8):
            with tr.Communicator(device="cpu", config=config) as comm:
                for layout in (Replicate(), Shard(2)):
                    row = tr.QuantizedRowwiseParallel(comm, output_layouts=layout, use_local_output=False)
                    own = parallelize_module(copy.deepcopy(model), mesh, {"0": ColwiseParallel(), "2": row})
                    own.register_forward_hook(lambda _, args, y: y.full_tensor())
                    results.append(kinds([max(errors([own(x), *gradients(own, x)], expected))])[0])
        with tr.Communicator(device="cpu", config=INT8) as comm:
            parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": tr.QuantizedRowwiseParallel(comm)})
            compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
            assert max(errors(gradients(compiled, x), gradients(model, x))) < 1e-6
        return results

    assert in_processes(rank, 2)[0] == ["exact", "exact", "int8", "int8"]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.integration
def test_the_ops_compile_without_a_break_and_keep_their_bits(backend):
    def rank(rank):
        with tr.Communicator(device="cpu", config=INT8) as comm:

            def chain(x):
                return tr.all_reduce(tr.all_gather(tr.reduce_scatter(x * 2, comm, "avg").T, comm), comm)

            compiled = torch.compile(chain, fullgraph=True, backend=backend)
            for rows in (4, 10, 6):
                x = torch.randn(rows, 130, generator=torch.Generator().manual_seed(rank), requires_grad=True)
                results = [(y := each(x), *torch.autograd.grad(y, x, y.detach())) for each in (chain, compiled)]
                for eager, fused in zip(*results, strict=True):
                    assert_same_bits(fused, eager)

    in_processes(rank, 2, timeout_s=220)


@pytest.mark.parametrize(
    ("op", "whole"),
    [
        (lambda x, comm: tr.all_reduce(x, comm, "avg"), lambda x: x.mean(0).expand_as(x)),
        (lambda x, comm: tr.reduce_scatter(x, comm, "avg"), lambda x: x.mean(0).unflatten(0, (3, -1))),
        (tr.all_gather, lambda x: x.flatten(0, 1).expand(3, -1, -1)),
    ],
)
def test_the_ops_have_the_gradients_of_the_sum_of_the_ranks_losses(op, whole, device):
    x = torch.randn(3, 6, 5, device=device, requires_grad=True)
    weights = torch.randn_like(y := whole(x))
    (expected,) = torch.autograd.grad(y, x, weights)

    def rank(comm):
        own = x.detach()[comm.rank].requires_grad_()
        return torch.autograd.grad(op(own, comm), own, weights[comm.rank])[0]

    torch.testing.assert_close(torch.stack(tr.run_ranks(rank, 3, device, EXACT)), expected)


def test_the_counter_sees_pytorchs_calls_and_ours_once_each():
    def rank(rank):
        x = torch.ones(8, requires_grad=True)
        with tr.Communicator(device="cpu", config=INT8) as comm, tr.count_collectives() as counter:
            dist.all_reduce(x.detach())
            dist.all_gather([torch.empty(8), torch.empty(8)], x.detach())
            comm.all_reduce(x.half(), async_op=True).wait()
            tr.reduce_scatter(x, comm).sum().backward()
        dist.all_reduce(x.detach())
        return list(map(tuple, counter.calls)), counter.counts, counter.bytes

    calls, counts, nbytes = in_processes(rank, 2)[0]
    assert calls == [
        ("all-reduce", 32),
        ("all-gather", 64),
        ("all-reduce", 16),
        ("reduce-scatter", 32),
        ("all-gather", 32),
    ]
    assert (counts, nbytes) == ({"all-reduce": 2, "other": 3}, {"all-reduce": 48, "other": 128})


def test_ranks_that_are_threads_count_only_their_own_calls():
    def rank(comm):
        with tr.count_collectives() as counter:
            for _ in range(3):
                comm.all_reduce(torch.ones(4))
        return counter.counts["all-reduce"]

    assert tr.run_ranks(rank, 2, config=INT8) == [3, 3]
