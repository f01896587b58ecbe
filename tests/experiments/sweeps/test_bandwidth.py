import dataclasses
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import torchrun

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.configs.formats.saved_tensors import load_inputs
from thinreduce.experiments.harness import arguments, ranks
from thinreduce.experiments.sweeps.batches import COLLECTIVES

QUICK = {"iterations": 2, "warmup": 0, "device": "cpu", "progress": False}
QUICK_FLAGS = ["-n", "2", "-w", "0", "--device", "cpu", "--codec", "int8"]
SCRIPTS = Path(tr.__file__).parent / "experiments"
OWN_INT8 = dataclasses.replace(tr.CODECS["int8"], name="mine")


@pytest.mark.integration
def test_a_size_sweep_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["sweep", "size", "-b", "16K", "-e", "64K", "--ranks", "3", *QUICK_FLAGS]) == 0
    (path,) = Path("results").glob("*.csv")
    rows = tr.read_results(path)
    assert [(row["size_bytes"], row["codec"] or row["implementation"]) for row in rows] == [
        (size, name) for size in (16384, 65536) for name in ("int8", "none", "gloo")
    ]
    for row in rows:
        assert row["time_p10_us"] <= row["time_us"] <= row["time_p90_us"] and row["source"] == "measured"
        assert row["busbw_gbps"] == pytest.approx(row["size_bytes"] / row["time_us"] / 1e3 * 4 / 3, rel=1e-4)
    assert 0.008 < rows[0]["relative_error"] < 0.011 and rows[0]["wire_bytes"] == 8192 * 132 // 128 * 4 // 3
    assert (rows[0]["requested_algorithm"], rows[0]["algorithm"]) == ("auto", "two_shot")
    assert "busbw" in capsys.readouterr().out and path.with_suffix(".png").exists()
    assert main(["sweep", "--out", str(path), *QUICK_FLAGS]) == 1 and "exists" in capsys.readouterr().err


def test_lists_multiply_and_impossible_points_are_skipped(sweeps_on_threads):
    rows = tr.sweep(
        "sm", max_bytes="64K", codec=OWN_INT8, num_sm=[1, 2], chunk_bytes="8K", ranks_per_numa=[2, 3], **QUICK
    )
    found = [(row["codec"], row["requested_num_sm"], row["status"]) for row in rows]
    assert found == [(c, sm, status) for c in ("mine", "none") for sm in (1, 2) for status in ("ok", "skipped")]
    assert "does not divide" in rows[1]["note"] and rows[1]["time_us"] is None


@pytest.mark.integration
def test_every_collective_algorithm_and_transport_is_swept_with_its_baseline():
    options = {"min_bytes": "64K", "max_bytes": "64K", "codec": "int8", **QUICK}
    rows = tr.sweep(collective=COLLECTIVES, transport="process_group", **options)
    timed = [(row["collective"], row["codec"] or row["implementation"]) for row in rows if row["status"] == "ok"]
    assert {*timed} >= {(collective, name) for collective in COLLECTIVES for name in ("int8", "gloo")}
    for collective in ("reduce_scatter", "all_to_all"):
        row = next(row for row in rows if row["collective"] == collective)
        assert row["busbw_gbps"] == pytest.approx(row["algbw_gbps"] / 2, rel=1e-4)
        assert row["wire_bytes"] == 16384 * 132 // 128
    options |= {"codec": OWN_INT8, "baselines": True}
    rows = tr.sweep(algorithm=["one_shot", "hierarchical"], ranks_per_numa=2, ranks=4, **options)
    assert [row["algorithm"] for row in rows] == ["one_shot"] * 2 + [None] + ["hierarchical"] * 2


def test_a_wrong_result_is_never_timed(sweeps_on_threads):
    wrong = dataclasses.replace(OWN_INT8, reference_decode=lambda codes, scales: codes.float())
    with pytest.raises(tr.WrongResultError, match="mine is wrong at 16384 bytes on rank 0: it differs from its ref"):
        tr.sweep("size", max_bytes="16K", codec=wrong, **QUICK)


def test_a_users_tensors(tmp_path, sweeps_on_threads):
    stacked = torch.randn(3, 5, 2000).bfloat16()
    torch.save(stacked, tmp_path / "x.pt")
    rows = [row for row in tr.sweep(input=tmp_path / "x.pt", codec=OWN_INT8, **QUICK) if row["codec"] == "mine"]
    assert [(row["size_bytes"], row["ranks"], row["input"]) for row in rows] == [(16384, 3, "x.pt"), (20000, 3, "x.pt")]
    exact = stacked.double().sum(0)
    error = (tr.reference_all_reduce(stacked, tr.CommConfig(codec="int8")) - exact).norm() / exact.norm()
    assert rows[1]["relative_error"] == pytest.approx(error.item(), rel=1e-5)


def test_forms_of_saved_tensors(tmp_path):
    stacked = torch.randn(2, 3, 4)
    torch.save(list(stacked), tmp_path / "list.pt")
    torch.save(torch.nn.Parameter(stacked), tmp_path / "parameter.pt")
    np.save(tmp_path / "odd.npy", np.asfortranarray(stacked.numpy().astype(">f8")))
    np.save(tmp_path / "0.npy", stacked[0].numpy())
    torch.save(stacked[1], tmp_path / "1.pt")
    for names in (["list.pt"], ["parameter.pt"], ["odd.npy"], ["0.npy", "1.pt"]):
        tensors, _ = load_inputs([tmp_path / name for name in names])
        assert torch.equal(torch.stack(tensors), stacked.flatten(1))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_saved_tensors_never_run_code(tmp_path):
    payload = MakesAFolder(str(tmp_path / "ran"))
    torch.save(payload, tmp_path / "x.pt")
    np.save(tmp_path / "x.npy", np.array([payload], dtype=object))
    for name in ("x.pt", "x.npy"):
        with pytest.raises(ValueError, match=f"cannot read .*{name}"):
            load_inputs(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "sizes"}, "Did you mean 'size'"),
        ({"min_bytes": "1M", "max_bytes": "1K"}, "must rise"),
        ({"factor": 1}, "must rise"),
        ({"dtype": "int8"}, "dtype"),
        ({"codec": []}, "empty"),
        ({"ranks": 1}, "2 to 16"),
        ({"ranks": [2, 17]}, "2 to 16 ranks, not 17"),
        ({"graph": True}, "cuda"),
        ({"input": torch.zeros(100)}, "stacked along dim 0"),
        ({"input": torch.zeros(2, 8).long()}, "torch.int64"),
        ({"input": [torch.zeros(8), torch.zeros(9)]}, "rank 1 is"),
        ({"input": torch.zeros(3, 8), "ranks": 2}, "2 from ranks, 3 from the input"),
    ],
)
def test_bad_sweeps_are_refused_before_any_rank_starts(options, message):
    with pytest.raises(ValueError, match=message):
        tr.sweep(**QUICK, **options)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("victim", ["interrupted", "terminated", "killed", "a rank killed"])
@pytest.mark.integration
def test_a_stopped_sweep_keeps_its_rows_and_leaves_nothing_behind(tmp_path, victim):
    out = tmp_path / "r.csv"
    command = [sys.executable, SCRIPTS / "sweep_size.py", *QUICK_FLAGS, "-e", "256M", "-n", "50", "--out", out]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as sweep:
        try:
            next(line for line in sweep.stdout if "gloo" in line)
            pids = [int(pid) for pid in Path(f"/proc/{sweep.pid}/task/{sweep.pid}/children").read_text().split()]
            target = pids[1] if victim == "a rank killed" else sweep.pid
            os.kill(target, {"interrupted": signal.SIGINT, "terminated": signal.SIGTERM}.get(victim, signal.SIGKILL))
            _, errors = sweep.communicate(timeout=60)
        finally:
            sweep.kill()
    assert sweep.returncode == {"interrupted": 130, "terminated": 143, "killed": -9, "a rank killed": 1}[victim]
    assert "Traceback" not in errors and len(tr.read_results(out)) >= 3 and len(pids) == 2
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list(tmp_path.glob("thinreduce*")) and not list(tmp_path.glob("tmp*"))


@pytest.mark.integration
def test_a_sweep_joins_the_ranks_of_torchrun(tmp_path):
    flags = [*QUICK_FLAGS, "-e", "64K", "--chunk-bytes", "8K,auto", "--out", "r.csv"]
    done = torchrun(2, str(SCRIPTS / "sweep_chunk.py"), *flags, cwd=tmp_path)
    assert [row["chunk_bytes"] for row in tr.read_results(tmp_path / "r.csv")] == [8192, 262144, None, 8192, 262144]
    assert done.stdout.count("busbw") == 1


@pytest.mark.gpus(1)
@pytest.mark.parametrize("graph", [False, True])
def test_a_sweep_on_gpus(graph):
    rows = tr.sweep(max_bytes="1M", device="cuda", graph=graph, iterations=3, progress=False)
    timed = {row["codec"] or row["implementation"] for row in rows if row["status"] == "ok"}
    assert timed >= {"fp8_e4m3", "int8", "none", *["nccl", "torch_two_shot"] * (torch.cuda.device_count() > 1)}


@pytest.mark.parametrize(
    ("sweep", "options", "message"),
    [
        (tr.sweep, {"min_bytes": "1000G"}, "of memory.*message size"),
        (tr.sweep, {"max_bytes": 10**400}, "63 bits"),
        (tr.sweep, {"chunk_bytes": "4G", "num_sm": 128}, "of memory.*chunk size"),
        (tr.sweep, {"iterations": 10**9}, "at most 1,000,000"),
        (tr.sweep, {"warmup": 10**9}, "at most 1,000,000"),
        (tr.sweep, {"num_sm": itertools.count(1)}, "num_sm lists more than 100,000"),
        (tr.sweep, {"num_sm": range(1, 999), "chunk_bytes": range(1, 999)}, "multiply into 17,928,072 points"),
        (tr.tune, {"min_bytes": "1000G"}, "of memory"),
        (tr.tune, {"num_sm": range(1, 999), "chunk_bytes": range(1, 999)}, "multiply into"),
        (tr.sweep_overlap, {"tokens": 10**12}, "of memory.*tokens"),
        (tr.sweep_overlap, {"hidden": 10**7}, "of memory"),
        (tr.sweep_overlap, {"ffn_hidden": 10**400}, "over 8 TiB"),
        (tr.sweep_overlap, {"num_splits": range(1, 999), "num_sm": range(1, 999)}, "multiply into"),
    ],
)
def test_too_much_is_rejected_before_any_rank_starts(monkeypatch, sweep, options, message):
    monkeypatch.delattr(ranks, "on_processes")
    with pytest.raises(ValueError, match=message):
        sweep(**QUICK | options)


def test_memory_is_counted_over_the_ranks_that_share_it(tmp_path, monkeypatch):
    (tmp_path / "limit").write_text(str(1 << 20))
    monkeypatch.setattr(arguments, "_CGROUP_LIMITS", [f"{tmp_path}/{{}}/limit"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=1 << 18))
    for device, message in (("cpu", "this node offers 1 MiB"), ("cuda", "a GPU offers 256 KiB")):
        arguments.require_memory(1 << 18, 4, torch.device(device), "it")
        with pytest.raises(ValueError, match=f"about 1.25 MiB of memory, and {message}"):
            arguments.require_memory(1 << 18, 5, torch.device(device), "it")
