"""The parallel transformer layer, under every preset, matches an unsharded one that is written out here."""

import pytest
import torch
import torch.nn.functional as F
from helpers import outcome_of

import thinreduce as tr

HIDDEN, HEADS, BATCH, INT8 = 128, 8, 2, tr.CommConfig("int8")
SHARDED_DIM = {f"{name}.{part}": 0 for name in ("qkv", "fc1") for part in ("weight", "bias")}
SHARDED_DIM |= {"proj.weight": 1, "fc2.weight": 1, "x": 0, "y": 0}


def shaken(x, forward=False, backward=False):
    """Moves every value, or its gradient, by the most that INT8 can: half a step, with a random sign."""

    def noise(values):
        return values.detach().abs().max() / 254 * torch.randn_like(values).sign()

    x = x + noise(x) if forward else x.view_as(x)
    if backward:
        x.register_hook(lambda grad: grad + noise(grad))
    return x


def unsharded(weights, x, grad, kv_heads=HEADS, gated=False, ranks=1, lossy=()):
    """The output and all gradients in fp64. The traffic of the `lossy` GEMMs is shaken."""
    leaves = {name: value.detach().double().requires_grad_() for name, value in (weights | {"x": x}).items()}

    def norm(name, x):
        return F.layer_norm(x, (HIDDEN,), leaves[f"{name}.weight"], leaves[f"{name}.bias"])

    def column(name, x):
        x, weights = shaken(x, f"{name}_fprop" in lossy), leaves[f"{name}.weight"].chunk(ranks)
        parts = [F.linear(shaken(x, backward=f"{name}_dgrad" in lossy), weight) for weight in weights]
        return torch.cat(parts, -1) + leaves[f"{name}.bias"]

    def row(name, x):
        partials = map(F.linear, x.chunk(ranks, -1), leaves[f"{name}.weight"].chunk(ranks, 1))
        total = sum(shaken(partial, f"{name}_fprop" in lossy) for partial in partials)
        return shaken(total, backward=f"{name}_dgrad" in lossy) + leaves[f"{name}.bias"]

    x, size = leaves["x"], HIDDEN // HEADS
    heads = column("qkv", norm("attention_norm", x)).unflatten(-1, (kv_heads, -1, size))
    scores = torch.einsum("sbkqd,tbkd->bkqst", heads[..., :-2, :], heads[..., -2, :]) / size**0.5
    scores = scores.masked_fill(torch.ones(len(x), len(x)).triu(1).bool(), -torch.inf)
    x = x + row("proj", torch.einsum("bkqst,tbkd->sbkqd", scores.softmax(-1), heads[..., -1, :]).flatten(2))
    wide = column("fc1", norm("mlp_norm", x))
    y = x + row("fc2", F.silu(wide[..., 0::2]) * wide[..., 1::2] if gated else F.gelu(wide))
    y.backward(grad.double())
    return {"y": y.detach()} | {name: leaf.grad for name, leaf in leaves.items()}


def assert_matches_unsharded(overlap, ranks, device, kv_heads=HEADS, gated=False):
    def build(comm):
        return tr.ParallelTransformerLayer(HIDDEN, HEADS, comm, overlap, num_kv_heads=kv_heads, gated=gated)

    def shard(name, whole, comm):
        return (whole.chunk(ranks, SHARDED_DIM[name])[comm.rank] if name in SHARDED_DIM else whole).to(comm.device)

    shapes = tr.run_ranks(lambda comm: build(comm).state_dict(), 1)[0]
    weights = {
        name: torch.randn_like(value) * (value.shape[-1] ** -0.5 if value.dim() == 2 else 1)
        for name, value in shapes.items()
    }
    batches = [torch.randn(2, positions * ranks, BATCH, HIDDEN) for positions in (4, 1, 3)]

    def rank(comm):
        layer, results = build(comm), []
        layer.load_state_dict({name: shard(name, whole, comm) for name, whole in weights.items()})
        for x, grad in batches:
            layer.zero_grad()
            y = layer(x := shard("x", x, comm).requires_grad_())
            y.backward(shard("y", grad, comm))
            results.append({"y": y.detach(), "x": x.grad} | {name: p.grad for name, p in layer.named_parameters()})
        return results

    lossy = [gemm for gemm, cfg in (overlap.resolved() if overlap else {}).items() if getattr(cfg, "fp8_buf", False)]
    for (x, grad), *found in zip(batches, *tr.run_ranks(rank, ranks, device, INT8), strict=True):
        exact = unsharded(weights, x, grad, kv_heads, gated)
        # Rounding errors are independent and no larger than the shaking, so to first order their effect is smaller.
        worst = unsharded(weights, x, grad, kv_heads, gated, ranks, lossy)
        assert found[0].keys() == exact.keys()
        for name, expected in exact.items():
            parts = [each[name].cpu() for each in found]
            bound = (worst[name] - expected).norm() + 2e-6 * expected.norm()
            assert bound < 0.05 * expected.norm()
            for whole in [torch.cat(parts, SHARDED_DIM[name])] if name in SHARDED_DIM else parts:
                assert (whole - expected).norm() <= bound, name


@pytest.mark.parametrize("name", tr.OVERLAP_PRESETS)
@pytest.mark.integration
@pytest.mark.every_case
def test_every_preset_matches_on_its_own_ranks(name, device):
    assert_matches_unsharded(tr.overlap_preset(name), tr.OVERLAP_PRESETS[name].tp, device)


def test_no_overlap_grouped_queries_and_a_gate_match(device):
    assert_matches_unsharded(None, 2, device, kv_heads=4, gated=True)


def test_explain_has_a_line_for_each_gemm():
    def rank(comm):
        overlap = tr.TransformerLayerTPOverlapCfg(fc2_fprop=tr.RingExchangeOverlapCfg())
        return tr.ParallelTransformerLayer(HIDDEN, HEADS, comm, overlap, no_overlap=["qkv_fprop"]).explain(64)

    methods = dict(line.split(": ")[:2] for line in tr.run_ranks(rank, 2)[0].splitlines() if line[0] != " ")
    assert len(methods) == 10
    assert [methods[gemm] for gemm in ("qkv_fprop", "qkv_wgrad", "proj_fprop", "fc2_fprop")] == [
        *("no overlap", "bulk", "pipeline", "ring_exchange")
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_heads": 3}, "num_heads=3 does not divide among 2 ranks"),
        ({"num_heads": 6}, "num_heads=6 must divide hidden_size=128"),
        ({"num_kv_heads": 1}, "num_kv_heads=1"),
        ({"overlap": {}}, "overlap must be"),
        ({"no_overlap": ["qkv_frop"]}, "qkv_fprop"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    def rank(comm):
        return outcome_of(lambda: tr.ParallelTransformerLayer(HIDDEN, **{"num_heads": HEADS, "comm": comm} | settings))

    assert message in str(tr.run_ranks(rank, 2)[0])
