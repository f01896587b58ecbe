"""The stand-in keeps the rules of CUDA that the host code could break. These hold on a GPU too, except the last."""

import pytest
import torch
from rank_processes import on_gpus

import thinreduce as tr


def wait_for_outside_work(earlier):
    torch.cuda.current_stream().wait_event(earlier)


def leave_a_branch_unjoined(_):
    (branch := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(branch):
        torch.ones(1, device="cuda")


def read_a_value(_):
    torch.ones(1, device="cuda").item()


def ask_a_captured_event(_):
    torch.cuda.current_stream().record_event().query()


def synchronize(_):
    torch.cuda.synchronize()


@on_gpus(1, makes_group=False)  # A capture that fails leaves PyTorch unfit for other tests.
@pytest.mark.parametrize(
    "misdeed",
    ["wait_for_outside_work", "leave_a_branch_unjoined", "read_a_value", "ask_a_captured_event", "synchronize"],
)
def test_a_capture_refuses(misdeed):
    earlier = torch.cuda.current_stream().record_event()
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        globals()[misdeed](earlier)


@on_gpus(1, makes_group=False)
def test_streams_run_apart_from_each_other_and_from_the_host():
    x, side = torch.zeros(1, device="cuda").fill_(1), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(4 * 10**9)
        x.fill_(2)
    assert x.item() == 1
    side.synchronize()
    assert x.item() == 2


@pytest.mark.gpus(2)
@pytest.mark.processes
@pytest.mark.stand_in
def test_its_times_are_never_saved_or_plotted_as_a_gpus(tmp_path, capfd):
    point = {"codec": "int8", "min_bytes": "1M", "max_bytes": "1M", "iterations": 1}
    tr.sweep(**point, ranks=2, warmup=0, graph=True, out=tmp_path / "size.csv")
    printed = capfd.readouterr()
    rows = tr.read_results(tmp_path / "size.csv")
    assert {row["hardware"] for row in rows} == {"2 x CPU stand-in (not a GPU)"} and "(not a GPU)" in printed.out
    assert any("(not a GPU)" in text.get_text() for text in tr.plot(rows).texts)
    assert "deadlock" not in printed.err  # PyTorch warns of one if its baselines run on several streams.
