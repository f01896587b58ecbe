"""The parallel linear layers match an unsharded one by every method, and run what their config says."""

from dataclasses import replace

import pytest
import torch
from helpers import outcome_of
from torch import nn

import thinreduce as tr
from thinreduce.parallel.tracing import timeline

HIDDEN, WIDE, INT8 = 128, 384, tr.CommConfig("int8")
BULK, PIPELINE, RING = tr.BulkOverlapCfg(2, 2, True), tr.PipelineOverlapCfg(2, 2, 3, True), tr.RingExchangeOverlapCfg()
ATOMIC = replace(RING, atomic_gemm=True)
COLUMN, ROW = tr.ColumnParallelLinear, tr.RowParallelLinear
SETTINGS = {
    "column sequential": (COLUMN, {}),
    "column bulk": (COLUMN, {"fprop": RING, "dgrad": BULK, "wgrad": BULK}),
    "column pipeline": (COLUMN, {"fprop": replace(RING, aggregate=True), "dgrad": PIPELINE}),
    "column ring": (COLUMN, {"fprop": RING, "dgrad": RING}),
    "column atomic": (COLUMN, {"fprop": ATOMIC, "dgrad": ATOMIC}),
    "row sequential": (ROW, {}),
    "row pipeline": (ROW, {"fprop": PIPELINE, "dgrad": RING}),
    "row ring": (ROW, {"fprop": RING, "dgrad": replace(RING, aggregate=True)}),
    "row atomic": (ROW, {"fprop": replace(PIPELINE, atomic_gemm=True), "dgrad": ATOMIC}),
}


def whole_layer(kind, dtype=torch.float32):
    return nn.Linear(*((HIDDEN, WIDE) if kind is COLUMN else (WIDE, HIDDEN)), dtype=dtype)


def sharded_dims(kind):
    """Of the output, and of the gradients of the input, the weight and the bias."""
    return (1, 0, 0, 0) if kind is COLUMN else (0, 1, 1, None)


def shard(x, dim, comm):
    return x if dim is None else x.chunk(comm.world_size, dim)[comm.rank]


def forward_and_backward(layer, x, grad):
    x = x.detach().to(layer.weight).requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight, layer.bias), grad.to(y))


def bounds(kind, weight, x, grad, ranks, quantized):
    """Per element: fp32's rounding of a sum of n terms, and half an INT8 step for each value that travels."""

    def step(*tensors):
        return sum(each.abs().max() for each in tensors) / 254 * quantized

    weight = weight.detach().double()
    sizes = [x.abs() @ weight.abs().T + 1, grad.abs() @ weight.abs(), grad.abs().T @ x.abs(), grad.abs().sum(0)]
    if kind is COLUMN:
        partials = map(torch.mm, grad.chunk(ranks, 1), weight.chunk(ranks))
        dropped = [step(x) * weight.abs().sum(1), step(*partials), 0, 0]
    else:
        partials = map(torch.mm, x.chunk(ranks, 1), weight.T.chunk(ranks))
        dropped = [step(*partials), step(grad) * weight.abs().sum(0), step(grad) * x.abs().sum(0), 0]
    return [size * WIDE * 2**-24 + more for size, more in zip(sizes, dropped, strict=True)]


def assert_matches_unsharded(name, ranks, quantized, device="cpu", config=INT8):
    kind, cfgs = SETTINGS[name]
    cfgs = {step: cfg if cfg is BULK else replace(cfg, fp8_buf=quantized) for step, cfg in cfgs.items()}
    whole, exact, cases = whole_layer(kind), whole_layer(kind, torch.float64), []
    exact.load_state_dict(whole.state_dict())
    for tokens in (32, 5, 19, 1):
        x, grad = (torch.randn(tokens * ranks, size).double() for size in (whole.in_features, whole.out_features))
        limits = bounds(kind, whole.weight, x, grad, ranks, quantized)
        cases.append((x, grad, forward_and_backward(exact, x, grad), limits))

    def rank(comm):
        layer, dims, worst = kind.from_linear(whole, comm, **cfgs), sharded_dims(kind), 0
        for x, grad, expected, limits in cases:
            found = forward_and_backward(layer, shard(x, dims[1], comm), shard(grad, dims[0], comm))
            for ours, theirs, limit, dim in zip(found, expected, limits, dims, strict=True):
                error = (ours.cpu() - shard(theirs, dim, comm)).abs()
                assert (error <= shard(limit, dim, comm)).all()
                worst = max(worst, error.max().item())
        return worst

    assert (max(tr.run_ranks(rank, ranks, device, config)) > 1e-3) == (quantized and bool(cfgs))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.integration if "atomic" in name else ()) for name in SETTINGS]
)
def test_every_method_matches_an_unsharded_layer_as_the_tokens_change(name, quantized, device):
    for ranks in (2, 3, 4):
        assert_matches_unsharded(name, ranks, quantized, device)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.integration
@pytest.mark.every_case
def test_every_method_works_on_one_rank_and_over_a_process_group(name):
    assert_matches_unsharded(name, 1, False)
    assert_matches_unsharded(name, 4, True, config=replace(INT8, transport="process_group"))


@pytest.mark.parametrize(
    ("name", "ran"),
    [
        ("column sequential", {"all_gather": 2, "reduce_scatter": 1, "gemm": 3}),
        ("column pipeline", {"permute": 2, "all_gather": 1, "reduce_scatter": 3, "gemm": 2 + 3}),
        ("column atomic", {"all_gather_matmul": 1, "matmul_reduce_scatter": 1, "all_gather": 1}),
        ("row pipeline", {"reduce_scatter": 3, "permute": 3, "gemm": 3 + 4, "all_reduce": 1}),
        ("row ring", {"permute": 3 + 2, "gemm": 4 + 2, "all_reduce": 1}),
    ],
)
@pytest.mark.integration
@pytest.mark.every_case
def test_the_config_decides_what_runs(name, ran):
    kind, cfgs = SETTINGS[name]
    whole = whole_layer(kind)

    def rank(comm):
        layer = kind.from_linear(whole, comm, **cfgs)
        with timeline(comm) as spans:
            layer(torch.ones(8, layer.weight.shape[1], requires_grad=True)).sum().backward()
        names = [span.name for span in spans]
        return {each: names.count(each) for each in names}

    assert tr.run_ranks(rank, 4, config=INT8) == [ran] * 4


@pytest.mark.parametrize("kind", [COLUMN, ROW])
@pytest.mark.parametrize("frozen", ["x", "weight"])
def test_a_frozen_tensor_gets_no_gradient_and_the_other_is_right(kind, frozen):
    whole, dims = whole_layer(kind), sharded_dims(kind)
    x = torch.randn(6, 2, whole.in_features, requires_grad=frozen != "x")
    whole.weight.requires_grad_(frozen != "weight")
    whole(x).relu_().sum().backward()

    def rank(comm):
        layer, x_dim = kind.from_linear(whole, comm, fprop=RING, dgrad=RING), -dims[1]
        own = shard(x.detach(), x_dim, comm).requires_grad_(x.requires_grad)
        layer(own).relu_().sum().backward()
        for found, expected, dim in ((own.grad, x.grad, x_dim), (layer.weight.grad, whole.weight.grad, dims[2])):
            torch.testing.assert_close(found, expected if expected is None else shard(expected, dim, comm))

    tr.run_ranks(rank, 2, config=INT8)


def test_autocast_sets_the_dtype_of_the_gemm_and_its_traffic():
    whole, x = whole_layer(COLUMN), torch.randn(8, HIDDEN)

    def rank(comm):
        layer = COLUMN.from_linear(whole, comm, fprop=RING)
        with torch.autocast("cpu", torch.bfloat16):
            y, expected = layer(shard(x, 0, comm)), whole(x)
        torch.testing.assert_close(y, shard(expected, 1, comm), atol=2**-6, rtol=0)

    tr.run_ranks(rank, 2, config=INT8)


def test_explain_names_each_field_that_is_not_honoured():
    def rank(comm):
        row = ROW(WIDE, HIDDEN, comm, fprop=replace(PIPELINE, num_sm=4096), dgrad=replace(RING, aggregate=True))
        narrow = ROW(WIDE, 100, comm, fprop=replace(ATOMIC, fp8_buf=True), dgrad=RING, no_overlap="dgrad")
        return row.explain(3 << 16), narrow.explain(6)

    row, narrow = tr.run_ranks(rank, 3, config=INT8, workspace_bytes=64 << 20)[0]
    assert row.startswith("fprop: pipeline: 3 GEMM(s) of 43 features")
    assert all(f"- {field}: " in row for field in ("num_sm", "cga_size", "set_sm_margin", "aggregate"))
    assert "atomic_gemm: not fused with the GEMM, because group_size 128" in narrow and "dgrad: no overlap" in narrow


def test_explain_names_the_codec_of_each_phase():
    def rank(comm):
        return ROW(WIDE, HIDDEN, comm, fprop=replace(RING, fp8_buf=True), dgrad=replace(RING, fp8_buf=True)).explain(8)

    scatter, _, gather = tr.run_ranks(rank, 2, config=tr.CommConfig("none", gather_codec="int4"))[0].partition("dgrad")
    assert "unquantized" in scatter and "fp8_buf: not used" in scatter
    assert ", int4" in gather and "fp8_buf" not in gather


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda comm: COLUMN(8, 9, comm), "out_features=9 does not divide among 2 ranks"),
        (lambda comm: ROW(0, 8, comm), "in_features"),
        (lambda comm: COLUMN(8, 8, comm, fprop=PIPELINE), "fprop's method"),
        (lambda comm: ROW(8, 8, comm, fprop=BULK), "fprop's method"),
        (lambda comm: ROW(8, 8, comm, fprop="pipeline"), "fprop must be an overlap config"),
        (lambda comm: COLUMN(8, 8, comm, dgrad=RING, wgrad=BULK), "wgrad must be None"),
        (lambda comm: ROW(8, 8, comm, no_overlap=["wgrad"]), "no_overlap"),
        (lambda comm: ROW(8, 8, None), "comm must be a Communicator"),
        (lambda comm: COLUMN(8, 8, comm)(torch.ones(2, 7)), "x must be [tokens, ..., 8]"),
        (lambda comm: COLUMN(8, 8, comm)(torch.ones(2, 8).half()), "x is torch.float16"),
        (lambda comm: ROW(8, 8, comm)(torch.ones(3, 4)), "cannot be scattered along dim 0 over 2 ranks"),
    ],
)
def test_bad_input_is_refused_by_name(action, message):
    for error in tr.run_ranks(lambda comm: outcome_of(lambda: action(comm)), 2):
        assert isinstance(error, ValueError | TypeError) and message in str(error)


@pytest.mark.parametrize("name", ["column sequential", "column ring", "column atomic", "row pipeline", "row ring"])
def test_ranks_that_disagree_on_the_tokens_get_an_error(name):
    kind, cfgs = SETTINGS[name]

    def rank(comm):
        layer = kind(HIDDEN, HIDDEN, comm, **cfgs)
        return outcome_of(lambda: layer(torch.ones(4 + 4 * comm.rank, layer.weight.shape[1])))

    assert all(isinstance(error, tr.CallMismatchError) for error in tr.run_ranks(rank, 2, config=INT8))
