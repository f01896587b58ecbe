"""The cost model, and `predict`."""

import numpy as np
import pytest
import torch
from helpers import RELEASED_FILES
from nccl_logs import make_log, table, time_of

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.experiments.model.cost import estimate
from thinreduce.experiments.model.fit import against_flashinfer
from thinreduce.experiments.model.host_costs import HostCosts
from thinreduce.experiments.model.measure_host import measure
from thinreduce.experiments.model.rows import KNOWN_ERROR
from thinreduce.experiments.model.systems import SYSTEMS


def test_files_and_logs_share_a_panel_and_each_is_credited(tmp_path):
    (tmp_path / "theirs.log").write_text(make_log())
    sweep = (RELEASED_FILES / "results_v1.csv").read_text()
    files = [tmp_path / name for name in ("theirs.log", "before.csv", "after.csv")]
    for file in files[1:]:
        file.write_text(sweep)
    figure = tr.plot(files, where={"collective": "all_reduce", "experiment": "size"})
    (axes,) = figure.axes
    labels = [line.get_label() for line in axes.lines]
    assert "nccl, theirs (imported)" in labels and {"int8, before", "int8, after"} <= set(labels)
    assert "imported from 4 x NVIDIA H200" in figure.get_supxlabel().replace("\n", " ")
    assert len(tr.plot(files, where={"experiment": "size"}, facet="file").axes) == 3


@pytest.mark.parametrize(("ranks", "nodes", "gbps"), [(4, 1, 100), (16, 2, 10)])
def test_a_profile_fitted_to_a_log_gives_that_log_back(ranks, nodes, gbps, tmp_path):
    (tmp_path / "a.log").write_text(make_log(ranks, nodes, gbps))
    rows = [row for row in tr.predict(log=tmp_path / "a.log") if not row["codec"]]
    assert [row["time_us"] for row in rows] == pytest.approx(
        [time_of(row["size_bytes"], ranks, gbps) for row in rows], rel=0.15
    )


def test_a_log_that_adds_in_the_switch_does_not_make_our_links_faster(tmp_path):
    (tmp_path / "a.log").write_text(make_log(8, gbps=480))
    ours = [
        tr.predict(**system, codec="int8")[-1]["time_us"]
        for system in ({"log": tmp_path / "a.log"}, {"system": "h200_sxm"})
    ]
    assert ours[0] == ours[1]
    (tmp_path / "a.log").write_text(make_log(8, gbps=20).replace("H200", "H200 NVL"))
    with pytest.warns(UserWarning, match="H200 NVL has no profile"):
        assert tr.predict(log=tmp_path / "a.log", codec="int8")[-1]["time_us"] > 10 * ours[0]


def test_a_size_far_outside_the_log_is_left_out(tmp_path):
    (log := tmp_path / "a.log").write_text(make_log(sizes=[size << 20 for size in (4, 8, 16, 32, 64, 128)]))
    with pytest.warns(UserWarning, match="left out"):
        sizes = {row["size_bytes"] for row in tr.predict(log=log, max_bytes="16G")}
    assert 1 << 20 <= min(sizes) <= 4 << 20 and 64 << 20 <= max(sizes) <= 512 << 20
    with pytest.raises(ValueError, match="speaks only for"):
        tr.predict(log=log, max_bytes="16K")


def test_a_prediction_is_for_the_default_plan_even_where_another_is_faster():
    ours = [row for row in tr.predict("rtx_pro_6000_server", codec="int8") if row["codec"]]
    assert {(row["algorithm"], row["ranks_per_numa"]) for row in ours} == {("hierarchical", 4)}


def test_runs_are_chosen_and_never_pooled(tmp_path, capsys):
    (both := tmp_path / "both.log").write_text(make_log(gbps=100) + make_log(gbps=20))
    (second := tmp_path / "second.log").write_text(make_log(gbps=20))
    assert tr.predict(log=both, log_run=2) == tr.predict(log=second)
    for flags in ([], ["--log-run", "3"]):
        assert main(["predict", "--log", str(both), *flags]) == 1
        assert "choose with --log-run" in (message := capsys.readouterr().err) and "2: from line 27" in message


@pytest.mark.parametrize(("ranks", "nodes"), [(8, 1), (8, 2), (32, 4)])
def test_a_log_without_devices_needs_the_node_size(ranks, nodes, tmp_path):
    (bare := tmp_path / "bare.log").write_text(table(ranks))
    (whole := tmp_path / "whole.log").write_text(make_log(ranks, nodes, gpu="unnamed GPU"))
    with pytest.raises(ValueError, match=r"does not say how many nodes.*--ranks-per-machine"):
        tr.predict("h200_sxm", log=bare)
    assert tr.predict("h200_sxm", log=bare, ranks_per_machine=ranks // nodes) == tr.predict("h200_sxm", log=whole)


@pytest.mark.parametrize(("ranks", "message"), [(1, "one GPU"), (32, "nodes of at most 16")])
def test_a_node_that_the_model_cannot_describe(ranks, message, tmp_path):
    (tmp_path / "a.log").write_text(make_log(ranks))
    with pytest.raises(ValueError, match=message):
        tr.predict(log=tmp_path / "a.log")


def test_the_model_is_near_flashinfers_published_times():
    """These are the errors that the manual and every modelled figure state."""
    nccl, ours = ([abs(modelled / measured - 1) for modelled, measured in pairs] for pairs in against_flashinfer())
    assert [(round(100 * np.median(each)), round(100 * max(each))) for each in (nccl, ours)] == [(10, 17), (5, 23)]
    assert "up to 23%" in KNOWN_ERROR


@pytest.mark.parametrize("codec", ["fp8_e4m3", "int8_hadamard"])
def test_the_default_plans_keep_their_modelled_lead_where_serving_decodes(codec):
    def times(system, ranks, size):
        return [row["time_us"] for row in tr.predict(system, ranks=ranks, codec=codec, min_bytes=size, max_bytes=size)]

    for size, most_us in {"8K": 5.4, "256K": 9.5, "512K": 11, "1M": 16.5}.items():
        assert times("h200_sxm", 8, size)[1] <= most_us, size
    for size in (int(4096 * 2 ** (step / 3)) * 2 for step in range(43)):
        nccl, ours = times("rtx_pro_6000_server", 4, size)
        assert nccl >= 1.1 * ours, size


@pytest.mark.parametrize("num_sm", [2, 4, 8])
def test_with_few_sms_on_8_ranks_auto_leaves_128_to_512_kib_to_a_two_shot(num_sm):
    def time_us(size, algorithm):
        config = tr.CommConfig("fp8_e4m3", algorithm, num_sm=num_sm)
        return estimate(SYSTEMS["h200_sxm"], 8, size, torch.bfloat16, config).time_us

    for size in (128 << 10, 256 << 10, 512 << 10):
        assert time_us(size, "auto") <= time_us(size, "two_shot"), size


def test_small_chunks_are_not_free():
    assert gain("h100_sxm", config=tr.CommConfig(chunk_bytes=8192))[0] < gain("h100_sxm")[0] / 2


def gain(system, size="1G", **options):
    baseline, ours = tr.predict(system, codec="int8", min_bytes=size, max_bytes=size, **options)
    return baseline["time_us"] / ours["time_us"], ours["note"].removeprefix("bound by ")


def test_each_resource_can_be_the_limit():
    assert gain("h100_sxm", ranks=2) == (pytest.approx(16 / 8.25, rel=0.05), "links")
    assert gain("h100_sxm", ranks=4096, network_gbps=0.1) == (pytest.approx(16 / 8.25, rel=0.05), "network")
    assert gain("h100_sxm", config=tr.CommConfig(num_sm=1))[1] == "SMs" and gain("h100_sxm", "1K")[1] == "latency"
    assert gain("h100_sxm", ranks=16)[1] == "host"
    flat = gain("rtx_pro_6000_server", config=tr.CommConfig(algorithm="two_shot"))
    assert flat[1] == "the link between islands" and gain("rtx_pro_6000_server")[0] > 2 * flat[0]
    assert gain("h100_sxm", "64M", config=tr.CommConfig(chunk_bytes=1 << 20))[0] < gain("h100_sxm", "64M")[0]


def test_the_recorded_host_costs_set_the_time_between_nodes(monkeypatch):
    def time_us(call_us, python_us):
        costs = HostCosts(call_us, 1e6, python_us, "cpu", "measured", "", "")
        monkeypatch.setattr("thinreduce.experiments.model.cost.recorded_host_costs", lambda: costs)
        return tr.predict("h100_sxm", ranks=16, codec="int8", min_bytes="1M", max_bytes="1M")[1]["time_us"]

    # 16 ranks compare their calls in two rounds, and a chunk makes two exchanges between the nodes.
    assert time_us(100, 0) - time_us(0, 0) == pytest.approx(200, abs=1)
    assert time_us(0, 100) - time_us(0, 0) == pytest.approx(200, abs=1)


def test_the_host_costs_are_measured_with_their_hardware():
    costs, _ = tr.run_ranks(lambda comm: next(measure(comm, iterations=1)), 2, "cpu")
    assert (costs.source, costs.device_type) == ("measured", "cpu") and costs.hardware.startswith("CPU: ")


def test_the_command_marks_everything_as_modelled(tmp_path, capsys):
    assert main(["predict", "a100_sxm", "--ranks", "8,1024", "--out", str(tmp_path / "p.csv")]) == 0
    assert (printed := capsys.readouterr().out).count("Modelled") == 3 and "Host costs, measured on " in printed
    assert {row["source"] for row in tr.read_results(tmp_path / "p.csv")} == {"modelled"}
    assert tr.plot(tmp_path / "p.csv").get_supxlabel().startswith("Modelled for 8 x A100")
    assert main(["predict", "--out", str(tmp_path / "p.csv")]) == 1
    assert capsys.readouterr().err.endswith("p.csv exists: choose another name, or remove it\n")
    for flags, message in [("h100", "h100_sxm"), ("--ranks 12", "ranks=12"), ("--network-gbps 0", "network_gbps")]:
        assert main(["predict", *flags.split()]) == 1 and message in capsys.readouterr().err
