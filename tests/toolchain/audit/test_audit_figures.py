"""The compiled two-shot costs no more on an H100 than is recorded. After a gain, run this file to record that."""

import json
from pathlib import Path

import pytest
import torch
import triton

import thinreduce as tr
from thinreduce.kernels.launch.specializations import gpu_specializations
from thinreduce.parallel.checking import run_emulated
from thinreduce.toolchain.audit.report import audit_specializations

RECORD = Path(__file__).with_name("audit_figures.json")


def two_shot_on_hopper(codec, channels=0):
    specialization = dict(gpu_specializations(tr.CommConfig(codec), torch.bfloat16, 8, channels))["two_shot sum"]
    (kernel,) = audit_specializations([(codec, specialization)], [90]).kernels
    return kernel


def instructions_per_element(kernel):
    """In the scatter, the reduce, the broadcast and the gather. The loops after those handle failures and overflow."""
    return sum(loop.instructions_per_element for loop in kernel.hot_loops[:4])


def figures_of(codec):
    kernel = two_shot_on_hopper(codec)
    figures = {name: getattr(kernel, name) for name in ("registers", "shared_bytes", "barriers", "layout_conversions")}
    for loop in kernel.hot_loops:
        figures[f"{loop.name}: instructions per element"] = round(loop.instructions_per_element, 1)
        figures[f"{loop.name}: barriers per tile"] = loop.barriers
        figures[f"{loop.name}: bytes in flight"] = loop.bytes_in_flight
    return figures


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("codec", tr.CODECS)
def test_no_figure_is_worse(codec):
    record = json.loads(RECORD.read_text())
    assert record["triton"] == triton.__version__, "the figures are those of the pinned Triton: record them again"
    found, recorded = figures_of(codec), record["codecs"][codec]
    assert found.keys() == recorded.keys()
    worse = {
        name: value < recorded[name] if "in flight" in name else value > recorded[name] for name, value in found.items()
    }
    assert not {name: (recorded[name], found[name]) for name in found if worse[name]}


@pytest.mark.parametrize(
    ("codec", "decoding"), [("fp8_e4m3", "_load_plane"), ("int8", "_load_plane"), ("int8_hadamard", "load_runs")]
)
def test_the_record_meets_the_goals(codec, decoding):
    """Recording again must not lower these."""
    recorded = json.loads(RECORD.read_text())["codecs"][codec]
    scatter, reduce, gather = "_request > store_packet", "_load_plane", f"{decoding} > _write"
    assert all(recorded[f"{loop}: bytes in flight"] >= 32 << 10 for loop in (scatter, reduce, gather))
    assert recorded[f"{gather}: barriers per tile"] == 0 and recorded[f"{gather}: instructions per element"] <= 8


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["fp8_e4m3", "mxfp8", "int8_hadamard"])
def test_channel_scales_add_few_instructions(codec):
    plain, scaled = two_shot_on_hopper(codec), two_shot_on_hopper(codec, channels=4096)
    assert not scaled.violations and scaled.barriers == plain.barriers
    assert 1 < instructions_per_element(scaled) / instructions_per_element(plain) <= 1.15


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("algorithm", "trips", "fences"), [("two_shot", 10, 2), ("one_shot", 6, 1), ("low_latency", 4, 0)]
)
def test_what_a_small_call_waits_for(algorithm, trips, fences):
    x = torch.ones(8192, dtype=torch.bfloat16)
    _, launches = run_emulated(lambda comm: comm.all_reduce(x), 8, tr.CommConfig(algorithm=algorithm), 90, seed=0)
    counts = [program.counts for launch in launches for program in launch.finished]
    assert (max(each.trips for each in counts), max(each.system_fences for each in counts)) == (trips, fences)


if __name__ == "__main__":
    codecs = {codec: figures_of(codec) for codec in tr.CODECS}
    RECORD.write_text(json.dumps({"triton": triton.__version__, "codecs": codecs}, indent=1) + "\n")
