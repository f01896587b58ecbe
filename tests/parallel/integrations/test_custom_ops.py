"""What a compiler may do to the differentiable collectives, and the all-to-all's gradient."""

import pickle

import pytest
import torch
from helpers import assert_same_bits, in_processes, outcome_of
from torch.utils.checkpoint import checkpoint

import thinreduce as tr
from thinreduce.parallel.communicator import registered_name
from thinreduce.parallel.tracing import observing

INT8, EXACT = tr.CommConfig("int8", timeout_s=200), tr.CommConfig("none")


def run(function, x):
    """The calls of the forward pass, those of the backward pass, the result and the gradient."""
    calls, x = [], x.clone().requires_grad_()

    def note(call, action):
        calls.append((call.name, call.tensors[0].numel()))
        return action

    with observing(note):
        y = function(x)
        count = len(calls)
        y.backward(torch.ones_like(y))
    return calls[:count], calls[count:], y.detach(), x.grad


def assert_runs_as_eager(function, backend="aot_eager", eager=None, **options):
    torch.compiler.reset()
    x = torch.arange(8.0) + torch.distributed.get_rank()
    found = run(torch.compile(function, backend=backend, fullgraph=True, **options), x)
    expected = run(eager or function, x)
    assert found[:2] == expected[:2] and found[0]
    for mine, theirs in zip(found[2:], expected[2:], strict=True):
        assert_same_bits(mine, theirs)


def tempting_program(comm, around=lambda function, x: function(x)):
    """The ranks make the same calls, and need different results, in a different order."""
    is_first, sizes = comm.rank == 0, [[1, 0], [0, 1]][comm.rank]

    class ReportsGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            total = tr.all_reduce(grad[:3], comm)
            return grad * total[0] if is_first else grad

    def block(x):
        return tr.all_reduce(x * x, comm) * tr.all_gather(x[:4].detach(), comm)

    def program(x):
        unused = [tr.all_gather(x[:1].detach(), comm), tr.reduce_scatter(x[:2].detach(), comm)]
        unused += [tr.all_to_all(x[:1].detach(), comm, sizes, sizes), tr.all_reduce(torch.tensor(1.0), comm)]
        same = [tr.all_reduce(x, comm), tr.all_reduce(x if is_first else x * 2, comm)]
        early, late = tr.all_to_all(x[:6].detach(), comm), tr.all_gather(x[:7].detach(), comm)
        y = ReportsGradient.apply(around(block, same[0] + same[1]))
        return y * late[0] + early[0] + unused[3] if is_first else y * early[0] + late[0]

    return program


def checkpointed(function, x):
    return checkpoint(function, x, use_reentrant=False)


def no_collective_is_dropped_merged_or_moved(comm):
    plain = tempting_program(comm)
    assert_runs_as_eager(plain, "eager")
    assert_runs_as_eager(plain, dynamic=True)
    # Compiled checkpointing saves the results, so it makes the calls of a program without checkpoints.
    assert_runs_as_eager(tempting_program(comm, checkpointed), "inductor", plain, mode="reduce-overhead")


def a_memory_budget_repeats_no_collective(comm):
    def layers(x):
        y = x.repeat(8, 1)
        for _ in range(3):
            y = tr.all_reduce((y @ y.T).sin() @ y, comm).tanh()
        return y

    with torch._functorch.config.patch(activation_memory_budget=0.05):
        assert_runs_as_eager(layers)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        x = torch.arange(8.0)
        assert_same_bits(run(torch.compile(layers, backend="aot_eager"), x)[3], run(layers, x)[3])


def subgraphs_keep_their_collectives_and_gradients(comm):
    def body(x):
        tr.all_gather(x.detach(), comm)
        return tr.all_reduce(x, comm) * 2

    region = torch.compiler.nested_compile_region(body)
    assert_runs_as_eager(lambda x: region(region(x)))
    x = torch.arange(8.0)
    branching = torch.compile(lambda x: torch.cond(x[1] > 0, body, torch.sin, (x,)), backend="aot_eager")
    found, expected = run(branching, x), run(body, x)
    assert found[0] == expected[0]
    assert_same_bits(found[3], expected[3])


def new_split_sizes_do_not_compile_again(comm):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, *sizes: tr.all_to_all(x, comm, *sizes), backend="aot_eager", dynamic=True)
    for rows in (2, 5, 9):
        sent, received = ([rows, rows + 20], [rows + 30, rows + 40]), ([rows, rows + 30], [rows + 20, rows + 40])
        x, sizes = torch.randn(sum(sent[comm.rank]), 3), (received[comm.rank], sent[comm.rank])
        with torch.compiler.set_stance("default" if rows == 2 else "fail_on_recompile"):
            assert_same_bits(compiled(x, *sizes), comm.all_to_all(x, *sizes))


def a_loaded_communicator_compiles_before_it_has_connected(comm):
    loaded = pickle.loads(pickle.dumps(comm))
    assert_runs_as_eager(lambda x: tr.all_gather(x, loaded))


def the_ops_pass_opcheck(comm):
    x, ops = torch.ones(4, requires_grad=True), torch.ops.thinreduce
    for op, arguments in ((ops.all_reduce, ("avg", False, None)), (ops.all_to_all, ([2, 2], None))):
        outcomes = torch.library.opcheck(op, (x, registered_name(comm), 2, *arguments))
        assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.integration
def test_compiled_programs_make_the_calls_of_eager_ones():
    def rank(rank):
        with tr.Communicator(device="cpu", config=INT8) as comm:
            no_collective_is_dropped_merged_or_moved(comm)
            a_memory_budget_repeats_no_collective(comm)
            subgraphs_keep_their_collectives_and_gradients(comm)
            new_split_sizes_do_not_compile_again(comm)
            a_loaded_communicator_compiles_before_it_has_connected(comm)
            the_ops_pass_opcheck(comm)

    in_processes(rank, 2, timeout_s=220)


@pytest.mark.parametrize(
    ("rows", "names_output", "names_input"),
    [
        ([[2, 2, 2]] * 3, False, False),
        ([[0, 5, 1], [0, 0, 0], [0, 2, 7]], True, True),
        ([[1, 1, 1], [0, 0, 0], [4, 4, 4]], True, False),
        ([[1, 2, 3]] * 3, True, True),
    ],
)
def test_an_all_to_all_returns_each_rows_gradient_to_its_sender(rows, names_output, names_input, device):
    """Rank r sends `rows[r][s]` rows to rank s."""
    inputs = [torch.randn(sum(sent), 5, device=device, requires_grad=True) for sent in rows]
    parts = [x.split(sent) for x, sent in zip(inputs, rows, strict=True)]
    outputs = [torch.cat(received) for received in zip(*parts, strict=True)]
    weights = [torch.randn_like(y) for y in outputs]
    expected = torch.autograd.grad(outputs, inputs, weights)

    def rank(comm):
        x, received = inputs[comm.rank].detach().requires_grad_(), [sent[comm.rank] for sent in rows]
        y = tr.all_to_all(x, comm, received if names_output else None, rows[comm.rank] if names_input else None)
        assert_same_bits(y, outputs[comm.rank])
        assert_same_bits(torch.autograd.grad(y, x, weights[comm.rank])[0], expected[comm.rank])

    tr.run_ranks(rank, 3, device, EXACT)


@pytest.mark.parametrize("sizes", [[1.0, 1.0], torch.tensor([1, 1]), [2]])
@pytest.mark.integration
@pytest.mark.every_case
def test_bad_split_sizes_on_one_rank_cannot_pair_its_next_call_with_its_peers(sizes):
    def rank(comm):
        x = torch.ones(2)
        if comm.rank == 0:
            with pytest.raises((TypeError, ValueError), match="input_split_sizes"):
                tr.all_to_all(x, comm, None, sizes)
        return type(outcome_of(lambda: tr.all_to_all(x, comm)))

    assert tr.run_ranks(rank, 2, config=EXACT) == [tr.CallMismatchError] * 2
