"""The compiled two-shot costs no more on an H100 than is recorded. After a gain, run this file to record that."""

import json
from pathlib import Path

import pytest
import torch
import triton

import thinreduce as tr
from thinreduce.kernels.specializations import gpu_specializations
from thinreduce.toolchain.audit.report import audit_specializations

RECORD = Path(__file__).with_name("audit_figures.json")


def figures_of(codec):
    specialization = dict(gpu_specializations(tr.CommConfig(codec), torch.bfloat16, 8))["two_shot sum"]
    (kernel,) = audit_specializations([(codec, specialization)], [90]).kernels
    figures = {name: getattr(kernel, name) for name in ("registers", "shared_bytes", "barriers", "layout_conversions")}
    for loop in kernel.hot_loops:
        figures[f"{loop.name}: instructions per element"] = round(loop.instructions_per_element, 1)
        figures[f"{loop.name}: barriers per tile"] = loop.barriers
    return figures


@pytest.mark.slow
@pytest.mark.parametrize("codec", tr.CODECS)
def test_no_figure_has_grown(codec):
    record = json.loads(RECORD.read_text())
    assert record["triton"] == triton.__version__, "the figures are those of the pinned Triton: record them again"
    found, recorded = figures_of(codec), record["codecs"][codec]
    assert found.keys() == recorded.keys()
    assert not {name: (recorded[name], value) for name, value in found.items() if value > recorded[name]}


if __name__ == "__main__":
    codecs = {codec: figures_of(codec) for codec in tr.CODECS}
    RECORD.write_text(json.dumps({"triton": triton.__version__, "codecs": codecs}, indent=1) + "\n")
