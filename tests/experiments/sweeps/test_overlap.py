import pytest
import torch
import yaml

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.configs.formats.results import make_row, spans_from_text
from thinreduce.experiments.sweeps.overlap_measure import OverlapJob, make_trials, measure_overlap
from thinreduce.experiments.sweeps.overlap_shapes import LayerShape, fit_shape, shape_of
from thinreduce.parallel.layers.overlap import OverlappedGemm

SMALL = ["--tokens", "64", "--hidden", "128", "-n", "2", "-w", "0", "--device", "cpu", "--codec", "int8"]


@pytest.mark.integration
def test_the_command_saves_rows_a_figure_and_the_best_config(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("fc2_fprop: {method: pipeline, num_splits: 3, fp8_buf: 1, use_ce: 0}\n")
    flags = ["--overlap", str(tmp_path / "mine.yaml"), "--gemm", "fc2_fprop,fc1_dgrad,fc1_wgrad", "--num-splits", "2"]
    with pytest.warns(UserWarning, match="use_ce"):
        assert main(["sweep", "overlap", *flags, *SMALL, "--num-sm", "2", "--out", str(tmp_path / "o.csv")]) == 0
    rows = tr.read_results(tmp_path / "o.csv")
    own = [row for row in rows if row["gemm"] == "fc2_fprop"]
    assert [(row["method"], row["num_splits"], row["codec"], row["note"]) for row in own] == [
        ("none", None, "int8", None),
        ("pipeline", 3, "int8", "as given"),
        ("pipeline", 2, "int8", None),
        ("ring_exchange", None, "int8", None),
    ]
    for row in own:
        gain = (own[0]["time_us"] - row["time_us"]) / row["collective_us"]
        assert row["hidden_share"] == pytest.approx(gain, abs=1e-3) and row["gemm_slowdown"] > 0
        assert row["shape"] == "64x256x128" and 1e-3 < row["relative_error"] < 2e-2
    assert [span.name for span in spans_from_text(own[1]["timeline"])].count("reduce_scatter") == 3
    best = yaml.safe_load((tmp_path / "o.best.yaml").read_text())["fc2_fprop"]
    fastest = min(own[1:], key=lambda row: row["time_us"])
    assert (best["method"], best["num_sm"], best["fp8_buf"]) == (fastest["method"], fastest["num_sm"], True)
    assert (tmp_path / "o.png").stat().st_size and "hidden" in capsys.readouterr().out
    assert [axes.get_title().split(",")[0] for axes in tr.plot(rows).axes] == ["fc2_fprop", "fc1_dgrad", "fc1_wgrad"]


LLAMA = "userbuffers_fp8_h100_h8192_tp4_mbs1_seqlen8192"


@pytest.mark.integration
def test_a_preset_is_measured_with_its_ranks_and_its_whole_layer(sweeps_on_threads):
    options = {"gemm": ["qkv_fprop", "layer"], "num_sm": 1, "tokens": 32, "hidden": 128, "iterations": 2, "warmup": 0}
    with pytest.warns(UserWarning, match="quantizes nothing.*fp8_buf") as caught:
        rows = tr.sweep_overlap(LLAMA, **options, device="cpu", progress=False)
    assert len(caught) == 1 and {row["ranks"] for row in rows} == {4} and rows[0]["shape"] == "32x128x40"
    assert [row["method"] for row in rows if row["gemm"] == "layer"] == ["none", "given", "best"]
    for row in rows:
        spans = spans_from_text(row["timeline"])
        assert row["timeline_us"] == row["time_us"] and row["relative_error"] < 1e-5
        busy_us = sum(span.end_us - span.start_us for span in spans if span.name == "gemm")
        assert row["gemm_slowdown"] * row["gemm_us"] == pytest.approx(busy_us, abs=0.1 * len(spans), rel=1e-4)


@pytest.mark.parametrize(
    ("preset", "options", "expected"),
    [
        (LLAMA, {"ranks": 2}, ["tensor-parallel size of 4, and this sweep has 2 ranks", "quantizes nothing"]),
        ("fp8_h100_h6144_tp2_mbs2_seqlen2048", {}, []),
        ("fp8_h100_h6144_tp2_mbs2_seqlen2048", {"gemm": "fc1_fprop"}, ["quantizes nothing"]),
        ("fp8_h100_h6144_tp2_mbs2_seqlen2048", {"config": tr.CommConfig("none")}, ["the codec is none"]),
        ("fp8_h100_h6144_tp2_mbs2_seqlen2048", {"config": tr.CommConfig("none", gather_codec="int8")}, ["is none"]),
    ],
)
def test_a_sweep_warns_of_what_it_does_not_measure(monkeypatch, recwarn, preset, options, expected):
    monkeypatch.setattr("thinreduce.experiments.sweeps.overlap.run_on_ranks", lambda *arguments: None)
    tr.sweep_overlap(preset, device="cpu", progress=False, **options)
    assert all(text in str(warning.message) for text, warning in zip(expected, recwarn, strict=True))


def test_a_layer_has_its_models_proportions():
    llama = fit_shape(shape_of(tr.OVERLAP_PRESETS[LLAMA]), 4, "cuda")
    widths = {gemm: llama.of(f"{gemm}_fprop", 4)[1:] for gemm in ("qkv", "proj", "fc1", "fc2")}
    assert widths == {"qkv": (8192, 2560), "proj": (2048, 8192), "fc1": (8192, 14336), "fc2": (7168, 8192)}
    for preset in tr.OVERLAP_PRESETS.values():
        model = shape_of(preset)
        assert fit_shape(model, preset.tp, "cuda") == model
        for ranks in (preset.tp, 3):
            small = fit_shape(model, ranks, "cpu")
            assert small.num_kv_heads % ranks == small.tokens % (ranks * model.batch) == 0
            for linear in ("qkv", "fc1"):
                assert small.width(linear) / small.hidden == pytest.approx(model.width(linear) / model.hidden, rel=0.01)


def timed(gemm, method, time_us, **cells):
    settings = {"num_sm": 2, "cga_size": 1, "set_sm_margin": 0, "num_splits": 4, "aggregate": 0, "fp8_buf": 0}
    cells = settings | {"atomic_gemm": 0, "gemm_us": 100, "collective_us": 100} | cells
    return make_row(experiment="overlap", gemm=gemm, method=method, time_us=time_us, **cells)


@pytest.mark.parametrize(("bulk_us", "method"), [(150, "bulk"), (170, "pipeline")])
def test_a_dgrad_takes_the_reduce_scatter_only_if_that_pays_for_both_gemms(bulk_us, method):
    rows = [timed("qkv_dgrad", "pipeline", 120), *(timed(gemm, "bulk", bulk_us) for gemm in ("qkv_dgrad", "qkv_wgrad"))]
    best = tr.best_overlap(rows)
    assert best.qkv_dgrad.method == method and (best.qkv_wgrad is None) == (method == "pipeline")


def test_the_best_is_never_atomic_and_other_gemms_keep_their_settings():
    base = tr.overlap_preset("bf16_h100_h8192_tp4_mbs1_seqlen8192")
    rows = [timed("fc2_fprop", "ring_exchange", 9, atomic_gemm=1), timed("fc2_fprop", "ring_exchange", 20, num_sm=7)]
    best = tr.best_overlap([*rows, timed("fc2_fprop", "none", 1)], base)
    assert best.fc2_fprop == tr.RingExchangeOverlapCfg(num_sm=7) and best.proj_fprop == base.proj_fprop
    with pytest.raises(ValueError, match="several"):
        tr.best_overlap([*rows, timed("fc2_fprop", "none", 1, ranks=8)])


@pytest.mark.parametrize("gemm", ["proj_fprop", "layer"])
@pytest.mark.integration
@pytest.mark.every_case
def test_a_wrong_result_stops_the_sweep(monkeypatch, gemm):
    right = OverlappedGemm.matmul_scatter
    monkeypatch.setattr(OverlappedGemm, "matmul_scatter", lambda self, a, b: right(self, a, b) * (1 + bool(self._cfg)))
    overlap, config = tr.TransformerLayerTPOverlapCfg(), tr.CommConfig("int8", timeout_s=60)
    trials = make_trials(overlap, [gemm], [], [], []) if gemm != "layer" else ()
    job = OverlapJob("", LayerShape(8, 128, 128, 2, 2), torch.float32, config, trials, 1, 0, overlap)
    with pytest.raises(tr.WrongResultError, match=gemm):
        tr.run_ranks(lambda comm: list(measure_overlap(comm, job)), 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("overlap --overlap bf16_h100_h8192_tp9", "The nearest are"),
        ("overlap --overlap missing.yaml", "missing.yaml"),
        ("overlap --gemm proj_frop", "proj_fprop"),
        ("overlap --tokens 63 --ranks 2", "tokens=63 does not divide"),
        ("overlap --num-splits 0", "num_splits"),
        ("overlap --codec int8,int4", "one value of --codec"),
        ("overlap --ranks 2,4", "one value of --ranks"),
        ("overlap --hidden 128 --num-heads 6", "num_heads=6 must divide hidden=128"),
        ("overlap -e 1M", "--max-bytes does not apply"),
        ("size --hidden 64", "--hidden does not apply"),
    ],
)
def test_bad_flags_are_refused_by_name(arguments, message, tmp_path, capsys):
    assert main(["sweep", *arguments.split(), "--out", str(tmp_path / "o.csv")]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
