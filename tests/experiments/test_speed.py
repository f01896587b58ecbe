"""The headline benchmark's peers. DeepSpeed itself takes minutes to compile, so only its absence is tested."""

import pytest

import thinreduce as tr
from thinreduce.experiments import speed
from thinreduce.experiments.sweeps.deepspeed_baseline import build_deepspeed


def test_a_deepspeed_that_does_not_build_gives_its_reason(tmp_path, monkeypatch):
    (tmp_path / "deepspeed.py").write_text("raise ImportError('no ninja')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX2")
    assert "AVX-512" in build_deepspeed()
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX512")
    assert build_deepspeed() == "its extension did not build: ImportError: no ninja"


@pytest.mark.integration
def test_the_other_peers_run_without_deepspeed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(speed, "_SIZES", [16 << 10])
    monkeypatch.setattr(speed, "_CODECS", ["none"])
    speed.against_peers(str(tmp_path / "speed.csv"), "it is not installed")
    assert "deepspeed is skipped, because it is not installed" in capsys.readouterr().out
    rows = {row["implementation"]: (row["status"], row["check"]) for row in tr.read_results(tmp_path / "speed.csv")}
    expected = {"thinreduce": ("ok", "exact"), "gloo": ("ok", "tolerance"), "copy": ("ok", None)}
    assert rows == expected | {"deepspeed": ("skipped", None)}
