import pytest
import torch
import yaml

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.configs.results import make_row
from thinreduce.experiments import overlap_measure
from thinreduce.experiments.overlap_job import LayerShape, OverlapJob, make_trials
from thinreduce.parallel.overlap import OverlappedGemm
from thinreduce.parallel.timeline import spans_from_text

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


def test_a_wrong_result_stops_the_sweep(monkeypatch):
    right = OverlappedGemm.matmul_scatter
    monkeypatch.setattr(OverlappedGemm, "matmul_scatter", lambda self, a, b: right(self, a, b) * (1 + bool(self._cfg)))
    trials = make_trials(tr.TransformerLayerTPOverlapCfg(), ["proj_fprop"], [], [], [])
    job = OverlapJob("", LayerShape(8, 128, 128), torch.float32, tr.CommConfig("int8"), trials, 1, 0)
    with pytest.raises(tr.WrongResultError, match="proj_fprop"):
        tr.run_ranks(lambda comm: list(overlap_measure.measure_overlap(comm, job)), 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("overlap --overlap bf16_h100_h8192_tp9", "The nearest are"),
        ("overlap --overlap missing.yaml", "missing.yaml"),
        ("overlap --gemm proj_frop", "proj_fprop"),
        ("overlap --tokens 63 --ranks 2", "tokens=63 does not divide"),
        ("overlap --num-splits 0", "num_splits"),
        ("overlap --codec int8,int4", "one value of --codec"),
        ("overlap -e 1M", "--max-bytes does not apply"),
        ("size --hidden 64", "--hidden does not apply"),
    ],
)
def test_bad_flags_are_refused_by_name(arguments, message, tmp_path, capsys):
    assert main(["sweep", *arguments.split(), "--out", str(tmp_path / "o.csv")]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
