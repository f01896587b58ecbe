"""The DDP hook against plain DDP. Starting processes is slow, so many checks share them."""

import contextlib
import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from helpers import in_processes
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import thinreduce as tr

INT8 = tr.CommConfig("int8")
QUANTIZED = ("first.weight", "branch.weight")
STEPS = 3  # DDP rebuilds its buckets after the first.


class Model(nn.Module):
    def __init__(self, dtype=torch.float32, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.branch, self.last = (nn.Linear(70, 70, dtype=dtype) for _ in range(3))
        self.table = nn.Embedding(2, 1, sparse=True) if sparse else None

    def forward(self, x, takes_branch=True):
        x = self.first(x.to(self.first.weight.dtype))
        loss = self.last(self.branch(x) if takes_branch else x).abs().float().square().mean()
        return loss if self.table is None else loss + self.table(torch.tensor(0)).sum()


def wrapped(model, state=None, **keywords):
    ddp = DistributedDataParallel(model, **{"bucket_cap_mb": 0.015, **keywords})
    if state is not None:
        ddp.register_comm_hook(state, tr.ddp_hook)
    return ddp


def batch(seed=0):
    return torch.randn(8, 70, generator=torch.Generator().manual_seed(2 * seed + dist.get_rank()))


def gradients(model):
    return {name: each.grad.to_dense().clone() for name, each in model.named_parameters() if each.grad is not None}


def step(ddp, seed=0, takes_branch=True, scale=lambda loss: loss):
    ddp.zero_grad()
    scale(ddp(batch(seed), takes_branch)).backward()
    return gradients(ddp.module)


def kinds(found, expected):
    assert found.keys() == expected.keys()
    errors = {name: ((found[name] - each).abs().max() / each.abs().max()).item() for name, each in expected.items()}
    return {name: "exact" if each < 1e-6 else "int8" if each < 0.05 else each for name, each in errors.items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_like_plain(comm, train, dtype=torch.float32, **keywords):
    """`last` is exempt and the biases are small, so their gradients must be exact, and the others close."""
    expected = train(wrapped(Model(dtype), **keywords))
    for error_feedback in (False, True):
        model = Model(dtype)
        found = train(wrapped(model, tr.DDPState(comm, error_feedback, model.last), **keywords))
        is_quantized = dtype not in (torch.float64, torch.complex128)
        assert kinds(found, expected) == {
            name: "int8" if is_quantized and name in QUANTIZED else "exact" for name in expected
        }


def some_steps(ddp, takes_branch=True):
    return [step(ddp, seed, takes_branch) for seed in range(STEPS)][-1]


def every_dtype_is_averaged(comm):
    for dtype in (torch.complex64, torch.bfloat16):
        assert_like_plain(comm, some_steps, dtype, bucket_cap_mb=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.float64, torch.complex128):
            assert_like_plain(comm, some_steps, dtype)
    assert "unquantized, since they are torch.float64" in str(caught[-1].message)


def exempt_gradients_skip_the_gather_codec_too(comm):
    with tr.Communicator(device="cpu", config=tr.CommConfig("int8", gather_codec="int8_hadamard")) as own:
        assert_like_plain(own, some_steps)


def exempt_gradients_fit_a_workspace_that_was_sized_for_the_codec(comm):
    with tr.Communicator(device="cpu", config=tr.CommConfig("int4", chunk_bytes=1 << 22, num_sm=2)) as own:
        layer = nn.Linear(2000, 2000, bias=False)
        ddp = wrapped(layer, tr.DDPState(own, exempt=layer))
        ddp(torch.full((2000,), 0.1 + comm.rank)).sum().backward()
        assert_same(layer.weight.grad, torch.tensor([0.1, 1.1]).mean().expand(2000, 2000))


def the_options_of_ddp_work(comm):
    def accumulate(ddp):
        for seed in range(STEPS):
            with ddp.no_sync() if seed == 1 else contextlib.nullcontext():
                ddp(batch(seed)).backward()
        return gradients(ddp.module)

    def uneven(ddp):
        with ddp.join():
            for seed in range(1 + STEPS * comm.rank):
                step(ddp, seed)
        dist.broadcast_object_list(last := [gradients(ddp.module)], 1)
        return last[0]

    assert_like_plain(comm, accumulate)
    assert_like_plain(comm, accumulate, gradient_as_bucket_view=True)
    assert_like_plain(comm, uneven)
    assert_like_plain(comm, some_steps, static_graph=True)
    for takes_branch in (False, comm.rank == 0):
        assert_like_plain(comm, lambda ddp, takes=takes_branch: some_steps(ddp, takes), find_unused_parameters=True)
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        assert_like_plain(comm, some_steps)


def a_skipped_step_leaves_no_residual_in_any_bucket(comm):
    """The step after it must have the bits of one that starts from no residual."""
    for spoiled in ("first.bias", "last.weight", "table.weight"):
        model, fresh = Model(sparse=True), Model(sparse=True)
        ddp = wrapped(model, tr.DDPState(comm, error_feedback=True, exempt=model.first.bias))
        reference = wrapped(fresh, state := tr.DDPState(comm, exempt=fresh.first.bias))
        for each in (ddp, reference):
            some_steps(each)
        with model.get_parameter(spoiled).register_hook(lambda grad: grad * (torch.inf if comm.rank else 1)):
            step(ddp, scale=lambda loss: loss * 1e6)
        state.error_feedback = True
        for seed in range(2):
            assert_same(step(ddp, seed), step(reference, seed))


def residuals_follow_the_scaler(comm):
    """Scaling by a power of two is exact, so a run whose scale grows has the bits of one whose scale stays."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
    scaled, steady = (wrapped(Model(), tr.DDPState(comm, True, scaler=each)) for each in (scaler, None))
    for seed in range(STEPS + 1):
        found = step(scaled, seed, scale=scaler.scale)
        assert_same({name: each / scaler.get_scale() for name, each in found.items()}, step(steady, seed))
        scaler.update(scaler.get_scale() * 256)


def saved_and_loaded(model):
    """On every rank, rank 0's."""
    torch.save(model, file := io.BytesIO())
    dist.broadcast_object_list(saved := [file.getvalue()])
    return torch.load(io.BytesIO(saved[0]), weights_only=False)


def a_copy_shares_no_residual_and_keeps_its_exemptions(comm):
    def trained():
        model = Model()
        some_steps(ddp := wrapped(model, tr.DDPState(comm, True, model.last), find_unused_parameters=True))
        return ddp

    ddp, untouched, expected = trained(), trained(), step(wrapped(Model()))
    for make_copy in (copy.deepcopy, saved_and_loaded, lambda model: AveragedModel(model).module):
        other = make_copy(ddp)
        assert set(kinds(step(other), expected).values()) == {"exact"}  # DDP does not register a copy's hook.
        other.register_comm_hook(other._comm_hooks[0][1], tr.ddp_hook)
        found = kinds(step(other), expected)
        assert found == {name: "int8" if name in QUANTIZED else "exact" for name in expected}
        assert_same(step(ddp), step(untouched))


def a_model_is_saved_although_its_predicate_cannot_be(comm):
    ddp = wrapped(Model(), tr.DDPState(comm, exempt=lambda parameter: parameter.dim() == 1))
    (copied := copy.deepcopy(ddp)).register_comm_hook(copied._comm_hooks[0][1], tr.ddp_hook)
    assert_same(step(copied), step(ddp))
    loaded = saved_and_loaded(ddp)
    assert_same(loaded.state_dict(), ddp.state_dict())
    loaded.register_comm_hook(loaded._comm_hooks[0][1], tr.ddp_hook)
    with pytest.raises(ValueError, match="make a new DDPState"):
        step(loaded)


def on_two_ranks(*checks):
    def rank(rank):
        with tr.Communicator(device="cpu", config=INT8) as comm:
            for check in checks:
                check(comm)

    in_processes(rank, 2)


@pytest.mark.integration
def test_it_behaves_like_plain_ddp():
    on_two_ranks(
        every_dtype_is_averaged,
        exempt_gradients_skip_the_gather_codec_too,
        exempt_gradients_fit_a_workspace_that_was_sized_for_the_codec,
        the_options_of_ddp_work,
    )


@pytest.mark.integration
def test_residuals_under_a_loss_scaler_and_in_copies():
    on_two_ranks(
        a_skipped_step_leaves_no_residual_in_any_bucket,
        residuals_follow_the_scaler,
        a_copy_shares_no_residual_and_keeps_its_exemptions,
        a_model_is_saved_although_its_predicate_cannot_be,
    )


def test_settings_that_no_step_could_run_raise_at_once():
    def rank(comm):
        with pytest.raises(TypeError, match="scaler must be"):
            tr.DDPState(comm, scaler=1024.0)
        with pytest.raises(TypeError, match="exempt takes parameters"):
            tr.DDPState(comm, exempt=None)

    tr.run_ranks(rank, 1)
