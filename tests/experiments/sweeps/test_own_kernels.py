"""Sweeps of algorithms and codecs that a user wrote."""

import dataclasses
import linecache
import threading
from pathlib import Path

import pytest
import torch

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.experiments.cli.flags import algorithm_flag
from thinreduce.experiments.harness.cells import requested_cells
from thinreduce.experiments.harness.tolerance import describe_excess

QUICK = {"iterations": 1, "warmup": 0, "device": "cpu", "progress": False}
RING_FLAG = f"{Path(tr.__file__).parent}/examples/ring.py:RING"
RING = algorithm_flag(RING_FLAG)
UNCHECKED = dataclasses.replace(RING, name="unchecked", reference=None)
CELL = """
import dataclasses, typing, triton, triton.language as tl, thinreduce as tr
from triton.language import constexpr

class Pair(typing.NamedTuple):
    codes: tl.tensor
    scales: tl.tensor

INT8, ONE = tr.CODECS["int8"], tl.constexpr(1.0)
inner = INT8.decode

@triton.jit
def scaled(pair, FACTOR: constexpr = ONE):
    return inner(pair.codes, pair.scales) * FACTOR

@triton.jit
def decode(codes, scales):
    return scaled(Pair(codes, scales))

mine = dataclasses.replace(INT8, name="=mine", decode=decode, reference_decode=lambda *x: INT8.reference_decode(*x))
"""


def summary(rows):
    return [(row["ranks"], row["codec"] or row["implementation"], row["algorithm"], row["check"]) for row in rows]


@pytest.mark.integration
def test_a_ring_from_a_file_runs_next_to_gloo_on_each_number_of_ranks(tmp_path, capsys):
    flags = f"-b 1M -e 1M -n 1 -w 0 --device cpu --codec int8 --ranks 2,3 --out {tmp_path}/r.csv".split()
    assert main(["sweep", "--algorithm", RING_FLAG, *flags]) == 0
    points = [("int8", "ring", "exact"), ("none", "ring", "exact"), ("gloo", None, "tolerance")]
    assert summary(tr.read_results(tmp_path / "r.csv")) == [(ranks, *point) for ranks in (2, 3) for point in points]
    assert "# 3 ranks" in capsys.readouterr().out


@pytest.mark.integration
def test_a_codec_from_a_cell_runs_next_to_gloo(tmp_path, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, CELL.splitlines(keepends=True), "<cell 1>"))
    exec(compile(CELL, "<cell 1>", "exec"), names := {"__name__": "__main__"})
    tr.sweep(codec=names["mine"], max_bytes="16K", out=tmp_path / "r.csv", baselines=True, **QUICK)
    assert [each[1] for each in summary(tr.read_results(tmp_path / "r.csv"))] == ["=mine", "none", "gloo"]
    assert ",'=mine," in (tmp_path / "r.csv").read_text()


@pytest.mark.integration
@pytest.mark.parametrize("options", [{"algorithm": RING}, {"baselines": False}], ids=["own", "declined"])
def test_every_row_has_a_codec_without_library_baselines(options):
    assert [row["codec"] for row in tr.sweep(codec="int8", max_bytes="16K", **options, **QUICK)] == ["int8", "none"]


def test_what_cannot_be_sent_runs_on_threads_with_a_warning():
    lock, int8 = threading.Lock(), tr.CODECS["int8"]
    locked = dataclasses.replace(int8, name="locked", error=lambda magnitudes: lock)
    with pytest.warns(UserWarning, match="cannot be sent to another process .*lock"):
        assert [row["codec"] for row in tr.sweep(codec=locked, max_bytes="16K", **QUICK)] == ["locked", "none"]


@pytest.mark.integration
def test_without_a_reference_the_rows_name_the_tolerance(sweeps_on_threads, capsys):
    options = QUICK | {"max_bytes": "16K", "progress": True}
    rows = tr.sweep(codec="none", algorithm=UNCHECKED, collective=["all_reduce", "all_reduce_rmsnorm"], **options)
    assert [(row["status"], row["check"]) for row in rows] == [("ok", "tolerance")] * 2
    assert "unchecked, checked against a tolerance" in capsys.readouterr().out


def test_one_name_means_one_codec_or_algorithm():
    int8, two_shot = tr.CODECS["int8"], tr.ALGORITHMS["two_shot"]
    twins = [dataclasses.replace(int8, name="mine", group_size=size) for size in (32, 64)]
    with pytest.raises(ValueError, match="two Codec objects are named 'mine'"):
        tr.sweep(codec=twins[0], gather_codec=twins[1], **QUICK)
    with pytest.raises(ValueError, match="your Algorithm has the built-in name 'two_shot'"):
        tr.sweep(algorithm=dataclasses.replace(two_shot, kernel=RING.kernel), **QUICK)
    edits = [*({"codec": each} for each in twins), {"algorithm": RING}]
    edits.append({"algorithm": dataclasses.replace(RING, kernel=two_shot.kernel)})
    assert len({requested_cells(tr.CommConfig(**each))["code_digest"] for each in edits}) == 4
    assert requested_cells(tr.CommConfig(int8, two_shot))["code_digest"] is None


@pytest.mark.integration
def test_no_row_is_named_after_a_kernel_that_did_not_run(sweeps_on_threads):
    options = QUICK | {"codec": "none", "max_bytes": "16K", "collective": ["all_reduce", "reduce_scatter"]}
    rows = tr.sweep(algorithm=["hierarchical", "two_shot", RING], **options)
    assert [(row["requested_algorithm"], row["algorithm"], row["status"]) for row in rows] == [
        ("hierarchical", None, "skipped"),
        ("two_shot", "two_shot", "ok"),
        ("ring", "ring", "ok"),
        ("auto", None, "ok"),
        ("ring", None, "skipped"),
    ]
    assert "two_shot would run in its place" in rows[0]["note"]


def test_a_wrong_algorithm_without_a_reference_is_never_timed(sweeps_on_threads, monkeypatch):
    right = tr.Communicator.all_reduce

    def loses_a_value(comm, *arguments, **keywords):
        out = right(comm, *arguments, **keywords)
        out[-1] *= comm.rank != 1
        return out

    monkeypatch.setattr(tr.Communicator, "all_reduce", loses_a_value)
    unchecked = dataclasses.replace(tr.ALGORITHMS["two_shot"], name="mine", reference=None)
    with pytest.raises(tr.WrongResultError, match=r"none over mine is wrong at 16384 bytes on rank 1: .* a window"):
        tr.sweep(codec="none", algorithm=unchecked, input=torch.ones(2, 8192).bfloat16(), **QUICK)


@pytest.mark.parametrize("codec", ["none", "int8", "fp8_e5m2", "int4"])
@pytest.mark.parametrize(("ranks", "length", "op"), [(2, 5, "sum"), (3, 5000, "avg"), (16, 40_001, "sum")])
def test_the_tolerance_admits_a_ring_on_heavy_tails(codec, ranks, length, op):
    generator, config = torch.Generator().manual_seed(0), tr.CommConfig(codec, RING)
    inputs = list(torch.randn(ranks, length, generator=generator).pow(5).bfloat16())
    inputs[0][length // 2] = torch.inf
    assert describe_excess(tr.reference_all_reduce(inputs, config, op), inputs, op, config) is None


@pytest.mark.parametrize("fault", ["a rank missing", "shifted", "not averaged", "a NaN", "a stale tail"])
def test_the_tolerance_rejects(fault):
    inputs, config = list(torch.randn(4, 5000, generator=torch.Generator().manual_seed(0))), tr.CommConfig("int8")
    right = tr.reference_all_reduce(inputs, config, "avg")
    found = {
        "a rank missing": right - inputs[3] / 4,
        "shifted": right.roll(1),
        "not averaged": right * 4,
        "a NaN": right.index_fill(0, torch.tensor(77), torch.nan),
        "a stale tail": torch.cat([right[:-8], inputs[0][-8:]]),
    }[fault]
    assert describe_excess(right, inputs, "avg", config) is None
    assert "away from the exact result" in describe_excess(found, inputs, "avg", config)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        (f"--codec={RING_FLAG}", "must be of type Codec, not Algorithm"),
        (f"--algorithm={RING_FLAG[:-1]}", "Did you mean RING"),
        ("--algorithm=missing.py:RING", "missing.py"),
    ],
)
def test_a_flag_that_names_no_such_object_says_so(flag, message, capsys):
    with pytest.raises(SystemExit):
        main(["sweep", flag])
    assert message in capsys.readouterr().err
