"""The headline benchmark's peers. DeepSpeed itself takes minutes to compile, so only its absence is tested."""

import subprocess
from pathlib import Path

import pytest

import thinreduce as tr
from thinreduce.experiments import speed
from thinreduce.experiments.harness import revisions
from thinreduce.experiments.harness.tolerance import WrongResultError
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


@pytest.fixture
def commit_files(tmp_path, monkeypatch):
    """Makes a repository with one commit the checkout that revisions come from."""

    def commit(files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "A revision"]):
            subprocess.run([*git, *command], check=True, capture_output=True)

    monkeypatch.setattr(revisions, "_CHECKOUT", tmp_path)
    monkeypatch.setattr(speed, "_SIZES", [16 << 10])
    monkeypatch.setattr(speed, "_CODECS", ["none"])
    return commit


def test_a_revision_that_cannot_be_timed_is_named(commit_files):
    with pytest.raises(ValueError, match="needs a git checkout"):
        list(speed.against_revision("HEAD"))
    commit_files({"README.md": ""})
    for revision in ("nonsense", "--all", ""):
        with pytest.raises(ValueError, match=f"no revision '{revision}'"):
            list(speed.against_revision(revision))
    with pytest.raises(ValueError, match="does not hold the package"):
        list(speed.against_revision("HEAD"))


@pytest.mark.integration
def test_a_rank_that_dies_ends_the_comparison_although_its_peer_waits(commit_files):
    commit_files({"__init__.py": "import os, sys\nif sys.argv[2] == '1':\n    os._exit(7)"})
    with pytest.raises(ChildProcessError, match=r"revision .* rank 1 died with exit status 7"):
        list(speed.against_revision("HEAD"))


@pytest.mark.integration
@pytest.mark.parametrize("is_right", [True, False])
def test_a_revision_is_checked_and_then_timed(commit_files, is_right):
    package = Path(tr.__file__).parent
    source = f"__path__ = [{str(package)!r}]\n{(package / '__init__.py').read_text()}"
    commit_files({"__init__.py": source if is_right else f"{source}\nreference_all_reduce = lambda xs, _: xs[0]"})
    if is_right:
        *_, whole, given, new, dropped = speed.against_revision("HEAD")
        assert "16 KiB: none" in whole and "with out=" in given and "new output" in new
        assert "of 360 samples were dropped" in dropped
    else:
        with pytest.raises(WrongResultError, match=r"in revision .* differ from the reference"):
            list(speed.against_revision("HEAD"))
