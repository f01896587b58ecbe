"""`thinreduce emulate`."""

import re

import pytest
import torch

from thinreduce.__main__ import main
from thinreduce.experiments.harness import collectives

USER_FILE = """
import torch, triton, triton.language as tl
import thinreduce as tr

BUFFERS = [torch.zeros(128), torch.zeros(128)]
TABLE = torch.tensor([each.data_ptr() for each in BUFFERS])

@triton.jit
def push_kernel(table_ptr, x_ptr, flag_ptr, peer):
    offsets = tl.arange(0, 128)
    target_ptr = tl.load(table_ptr + peer).to(x_ptr.dtype)
    x = tl.load(x_ptr + tl.load(x_ptr + offsets).to(tl.int32))
    tl.store(target_ptr + offsets, x)
    tl.debug_barrier()
    tl.atomic_xchg(flag_ptr + offsets, 1, offsets == 0, sem="release", scope="sys")

def push(comm):
    tr.launch(push_kernel, 1, TABLE, torch.zeros(128), torch.zeros(1, dtype=torch.int32), 1 - comm.rank)
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(USER_FILE)
    torch.save(torch.randn(2, 8192).bfloat16(), "two.pt")
    torch.save(torch.randn(1, 8192), "one.pt")


def row_of(kernel, output):
    return re.split(r"\s{2,}", next(line for line in output.splitlines() if line.startswith(kernel)))[1:]


def test_the_counts_of_a_users_kernel(files, capsys):
    assert main(["emulate", "mine.py:push", "--ranks", "2", "--buffers", "BUFFERS"]) == 0
    # The table and the indices are loaded together, and the values after the indices: two trips.
    assert row_of("push_kernel", capsys.readouterr().out) == ["512", "1", "1", "1", "2", "buffers[1]: 512"]


def test_a_fault_is_printed_and_fails_the_command(files, capsys):
    assert main(["emulate", "mine.py:push", "--ranks", "2"]) == 1
    assert re.search(r"(?s)out_of_bounds\n.*mine.py:\d+.*tl.store\(target_ptr", capsys.readouterr().out)


@pytest.mark.integration
def test_saved_tensors_are_compared_with_the_reference(files, capsys, monkeypatch):
    assert main(["emulate", "--input", "two.pt"]) == 0
    output = capsys.readouterr().out
    assert "2 ranks, sm_90, seed 0: clean, and equal to the references" in output and "not measured" in output
    assert (
        row_of("low_latency_kernel", output)[-1] == f"rank 1: {2 * (8192 + 4 * 8192 // 128)}"
    )  # Codes, scales and their tags.

    monkeypatch.setattr(collectives, "reference_all_reduce", lambda inputs, *rest, **keywords: inputs[0])
    assert main(["emulate", "--input", "two.pt"]) == 1
    assert "differs from its reference" in capsys.readouterr().err


@pytest.mark.integration
def test_every_built_in_call_of_one_config(capsys):
    assert main(["emulate", "--codec", "fp8_e4m3", "--ranks", "2", "--arch", "100"]) == 0
    output = capsys.readouterr().out
    assert "equal to the references" in output and "at most 32 rows" in output
    for kernel in ("two_shot", "reduce_scatter", "all_gather", "all_to_all", "permute", "gemm_reduce", "gather_gemm"):
        assert row_of(f"{kernel}_kernel", output)[-1].startswith("rank 1: ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--arch 75", "architectures must be"),
        ("--input one.pt", "a single rank launches no kernel"),
        ("--input two.pt --ranks 4", "leave out --ranks"),
        ("--input mine.py", "cannot read mine.py"),
        ("mine.py:push --input two.pt", "makes its own tensors"),
        ("--buffers BUFFERS", "needs a target"),
        ("mine.py:push --buffers TABLE", "must be a list of tensors"),
    ],
)
def test_bad_arguments(files, capsys, arguments, message):
    assert main(["emulate", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
