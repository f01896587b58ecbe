"""Sweeps and checks of gather codecs, codecs with a context, and codecs without a reference."""

import dataclasses

import pytest
import torch
from research_codecs import STOCHASTIC

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.examples.codecs import stochastic
from thinreduce.experiments.harness.checked_calls import all_collectives
from thinreduce.experiments.harness.tolerance import describe_excess
from thinreduce.experiments.model import counts
from thinreduce.experiments.sweeps import modelled
from thinreduce.experiments.sweeps.batches import make_batches

QUICK = {"iterations": 1, "warmup": 0, "device": "cpu", "progress": False}
BARE = dataclasses.replace(tr.CODECS["int8"], name="bare", reference_encode=None, reference_decode=None)


def ours(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows if row["codec"]]


@pytest.mark.integration
def test_a_gather_codec_from_a_file_has_its_own_rows_bytes_and_curve(sweeps_on_threads, tmp_path, capsys):
    # That size spans several of the blocks in which results are checked, and the noise depends on the position.
    flags = f"-b 1M -e 1M -n 1 -w 0 --device cpu --codec int8 --out {tmp_path}/r.csv".split()
    assert main(["sweep", *flags, "--gather-codec", f"int8,{stochastic.__file__}:STOCHASTIC"]) == 0
    rows, values = tr.read_results(tmp_path / "r.csv"), 1 << 19
    int8, int4 = values * (1 + 4 / 128) / 2, values * (0.5 + 4 / 64) / 2
    assert ours(rows, "codec", "gather_codec", "check", "wire_bytes") == [
        ("int8", None, "exact", 2 * int8),
        ("int8", "stochastic_int4", "exact", int8 + int4),
        ("none", None, "exact", 2 * values),
    ]
    labels = [line.get_label() for line in tr.plot(rows).axes[0].lines]
    assert labels == ["int8", "int8 then stochastic_int4", "none"] and labels[1] in capsys.readouterr().out


@pytest.mark.integration
def test_only_the_phases_that_a_collective_has_decide_its_check(sweeps_on_threads):
    collectives = ["reduce_scatter", "all_gather", "all_reduce_feedback", "all_to_all"]
    rows = tr.sweep(codec="int8", gather_codec=BARE, collective=collectives, max_bytes="16K", **QUICK)
    rows = [row for row in rows if row["codec"] in ("int8", "bare")]
    expected = [("int8", None, "exact"), ("bare", None, "tolerance"), ("int8", "bare", "tolerance")]
    assert ours(rows, "codec", "gather_codec", "check") == [*expected, expected[0]]
    assert rows[2]["wire_bytes"] == rows[0]["wire_bytes"] + rows[1]["wire_bytes"]


def test_a_wrong_sum_with_a_codec_that_has_no_reference_is_never_timed(sweeps_on_threads, monkeypatch):
    monkeypatch.setattr(tr.Communicator, "all_reduce", lambda comm, x, op, out, *_, **__: out.fill_(1))
    with pytest.raises(tr.WrongResultError, match=r"bare is wrong at 16384 bytes on rank 0: .* a window"):
        tr.sweep(codec=BARE, max_bytes="16K", **QUICK)


@pytest.mark.parametrize(("codec", "gather_codec"), [("int4", "int8"), ("none", "int4")])
def test_the_tolerance_is_that_of_the_coarser_phase(codec, gather_codec):
    inputs = list(torch.randn(2, 5000, generator=torch.Generator().manual_seed(0)))
    result = tr.reference_all_reduce(inputs, config := tr.CommConfig(codec, gather_codec=gather_codec))
    assert describe_excess(result, inputs, "sum", config) is None
    assert "away from the exact result" in describe_excess(result, inputs, "sum", tr.CommConfig("int8"))


@pytest.mark.integration
def test_the_checked_calls_follow_the_seeds_and_do_without_a_reference():
    # Its reduce-scatters have no context and are not counted, and only its all-gathers have a reference.
    assert tr.check(all_collectives, 2, tr.CommConfig(BARE, gather_codec=STOCHASTIC, timeout_s=120)) == [12, 12]


def test_the_model_puts_two_codecs_between_each_alone(monkeypatch):
    plain = counts.recorded_counts(dict(counts.built_in_plans())["int8 two_shot"][1])
    monkeypatch.setattr(modelled, "count_kernel", lambda *_: plain)
    options = {"codec": ["int4", "int8"], "gather_codec": ["int4", "int8"], "num_sm": 128, "min_bytes": "256M"}
    int4, up, down, int8, _, _ = tr.sweep(system="h100_sxm", progress=False, **options)
    assert ours([int4, up], "codec", "gather_codec", "check") == [("int4", None, None), ("int4", "int8", None)]
    assert up["wire_bytes"] == down["wire_bytes"] == (int4["wire_bytes"] + int8["wire_bytes"]) / 2
    assert int4["time_us"] < up["time_us"] < int8["time_us"]


@pytest.mark.integration
def test_the_model_counts_the_gather_codecs_kernel():
    copy = dataclasses.replace(tr.ALGORITHMS["two_shot"], name="copy")
    options = {"codec": "none", "gather_codec": [None, STOCHASTIC], "algorithm": copy, "ranks": 2, "num_sm": 1}
    plain, _nccl, noisy = tr.sweep("sm", system="h100_sxm", progress=False, **options)
    assert noisy["gather_codec"] == "stochastic_int4" and noisy["time_us"] > plain["time_us"]  # One SM is the limit.


@pytest.mark.parametrize(
    ("collective", "codecs"), [("reduce_scatter", ["int4", "none"]), ("all_gather", ["int8", "none"])]
)
def test_a_collective_of_one_phase_runs_each_of_its_codecs_once(collective, codecs):
    fields = {"codec": "int4", "gather_codec": ["int8", "none"]}
    (batch,) = make_batches("size", "cpu", {torch.float32: [1024]}, fields, [collective])
    assert list(batch.configs) == [tr.CommConfig(codec) for codec in codecs]


def test_a_tuning_table_has_no_place_for_a_gather_codec(tmp_path):
    with pytest.raises(ValueError, match="gather_codec"):
        tr.tune(config=tr.CommConfig(gather_codec="int8"), table=tmp_path / "t.json")
