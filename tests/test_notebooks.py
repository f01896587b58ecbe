"""Each notebook runs from top to bottom in a real Jupyter kernel."""

import inspect
import os
import re
import sys
from pathlib import Path

import pytest

from thinreduce.kernels.all_reduce import two_shot

nbclient, nbformat, jupyter_client = map(pytest.importorskip, ("nbclient", "nbformat", "jupyter_client"))

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
pytestmark = pytest.mark.integration


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns what a notebook's cells print, and the number of figures that they show."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

    def execute(notebook):
        manager = jupyter_client.KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
        try:
            nbclient.NotebookClient(notebook, manager, timeout=500).execute()
        finally:
            manager.shutdown_kernel(now=True)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        texts = [each.get("text") or each.get("data", {}).get("text/plain", "") for each in outputs]
        return "\n".join(texts), sum("image/png" in each.get("data", {}) for each in outputs)

    return execute


def read(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)


def test_sweep_and_plot(run):
    printed, figures = run(read("1_sweep_and_plot"))
    assert figures == 3 and "busbw" in printed and "'chunk_bytes'" in printed


def test_write_a_codec(run):
    printed, figures = run(read("2_write_a_codec"))
    errors = {line.split()[0]: float(line.split()[2][:-1]) for line in printed.splitlines() if " error " in line}
    assert figures == 1 and errors["none"] < errors["root8"] < min(errors["int8"], errors["fp8_e4m3"])


def test_find_a_race(run):
    printed, _ = run(read("3_find_a_race"))
    race, _, rest = printed.partition("clean, and equal")
    assert "gather(comm, cut, step - 2" in race and "reduce(comm, cut, step - 1" in race
    assert "sm_90" in rest and "0 violation(s)" in rest


def test_the_notebook_teaches_the_shipped_kernel():
    cells = "\n".join(cell.source for cell in read("3_find_a_race").cells)
    for function in (two_shot.scatter, two_shot.reduce, two_shot.gather, two_shot.two_shot_kernel):
        assert inspect.getsource(function.fn).strip() in cells


@pytest.mark.timeout(900)
def test_reproduce_a_paper(run):
    pytest.importorskip("transformers")
    printed, figures = run(read("4_reproduce_a_paper"))
    errors = [float(each) for each in re.findall(r"mean squared error (\S+)", printed)]
    assert errors == pytest.approx([0.03454, 0.009497, 0.002499], rel=0.1)  # Max, 1960.
    assert figures == 2 and printed.count("clean, and equal") == 2
    divergence = {name: float(value) for name, value in re.findall(r"(\w+) +\S+ bits, KL (\S+)", printed)}
    assert divergence["lloyd_max5"] < divergence["lloyd_max4"] < divergence["lloyd_max3"]


def test_read_a_timeline(run):
    printed, figures = run(read("5_read_a_timeline"))
    before, after = map(float, re.findall(r"program\(s\): (\S+) us", printed))
    curve = dict(re.findall(r"(\w+) +chunks of +65536: (\S+) us", printed))
    assert figures == 4 and after < 0.85 * before and float(curve["pipelined"]) < 0.85 * float(curve["in_order"])


def test_redefining_a_function_that_a_kernel_calls_takes_effect(run):
    helper = "@triton.jit\ndef value():\n    return {}"
    kernel = (
        "@triton.jit\ndef middle():\n    return value()\n@triton.jit\ndef fill(x_ptr):\n    tl.store(x_ptr, middle())"
    )
    launch = "tr.launch(fill, 1, x := torch.zeros(1)); print(x.item())"
    cells = ["import torch, triton, triton.language as tl, thinreduce as tr", helper.format(1.0), kernel, launch]
    cells += [helper.format(2.0), launch, helper.format(1.0), launch]
    printed, _ = run(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))))
    assert printed.split() == ["1.0", "2.0", "1.0"]
