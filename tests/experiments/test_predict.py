"""The cost model, and the reader of nccl-tests logs. The logs here are made up, in the layouts that the tool prints."""

from pathlib import Path

import numpy as np
import pytest

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.experiments.model.fit import against_flashinfer

SIZES = [0, *(1 << power for power in range(10, 31, 2))]


def time_of(size, ranks, gbps):
    return 20 + 2 * (ranks - 1) / ranks * size / gbps / 1e3


def make_log(ranks=4, machines=1, gbps=100, root=True, header=True, tag="", extra=""):
    lines = [f"# nThread 1 nGpus 1 minBytes 0 maxBytes {SIZES[-1]}", "# Using devices"]
    lines += [
        f"#  Rank {r} Group 0 Pid 7 on node{r * machines // ranks} device {r} [0x10] NVIDIA H200" for r in range(ranks)
    ]
    lines += ["#  size count type redop " + "root " * root + "time algbw busbw #wrong time algbw busbw #wrong"]
    lines *= header
    for size in SIZES:
        algbw = size / (time := time_of(size, ranks, gbps)) / 1e3
        figures = f"{time:9.2f} {algbw:7.2f} {algbw * 2 * (ranks - 1) / ranks:7.2f}  N/A "
        lines.append(f"{size:12} {size // 4:12}  float  sum " + "-1 " * root + extra * (size == 1024) + figures * 2)
    return "".join(f"{tag}{line}\n" for line in lines)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"root": False},
        {"header": False},
        {"tag": "[1,0]<stdout>:"},
        {"tag": " 0: "},
        {"extra": "node0:7:7 [0] NCCL INFO Launch mode\n"},
    ],
    ids=str,
)
def test_each_layout_of_a_log_gives_the_same_rows(layout, tmp_path):
    (tmp_path / "a.log").write_text(make_log(**layout) + "   2147483648  536870912  float  sum  -1  3")
    rows = tr.read_nccl_log(tmp_path / "a.log")
    assert [row["size_bytes"] for row in rows] == SIZES[1:]
    assert {(row["ranks"], row["collective"], row["source"], row["dtype"]) for row in rows} == {
        (4, "all_reduce", "imported", "float32")
    }
    assert [row["time_us"] for row in rows] == pytest.approx([time_of(size, 4, 100) for size in SIZES[1:]], abs=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nThread 1\nnode0:7:7 [0] NCCL INFO no network\n", "no timed rows"),
        ("# Collective test starting: alltoall_perf\n" + make_log(), "this is no all_reduce"),
        (make_log(ranks=512, header=False), "does not list its devices"),
        (make_log().replace("root ", ""), "does not give the algbw|no timed rows"),
    ],
    ids=range(4),
)
def test_a_log_that_cannot_be_read_says_why(text, message, tmp_path):
    (tmp_path / "a.log").write_text(text)
    with pytest.raises(ValueError, match=rf"a\.log.*({message})"):
        tr.read_nccl_log(tmp_path / "a.log")


def test_files_and_logs_share_a_panel_and_each_is_credited(tmp_path):
    (tmp_path / "theirs.log").write_text(make_log())
    sweep = Path(__file__).with_name("results_v1.csv").read_text()
    files = [tmp_path / name for name in ("theirs.log", "before.csv", "after.csv")]
    for file in files[1:]:
        file.write_text(sweep)
    figure = tr.plot(files, where={"collective": "all_reduce", "experiment": "size"})
    (axes,) = figure.axes
    labels = [line.get_label() for line in axes.lines]
    assert "nccl, theirs (imported)" in labels and {"int8, before", "int8, after"} <= set(labels)
    assert "imported from 4 x NVIDIA H200" in figure.get_supxlabel().replace("\n", " ")
    assert len(tr.plot(files, where={"experiment": "size"}, facet="file").axes) == 3


@pytest.mark.parametrize(("ranks", "machines", "gbps"), [(4, 1, 100), (16, 2, 10)])
def test_a_profile_fitted_to_a_log_gives_that_log_back(ranks, machines, gbps, tmp_path):
    (tmp_path / "a.log").write_text(make_log(ranks, machines, gbps))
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


def test_the_model_is_near_flashinfers_published_times():
    for pairs in against_flashinfer():
        assert np.median([abs(modelled / measured - 1) for modelled, measured in pairs]) < 0.2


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


def test_the_command_marks_everything_as_modelled(tmp_path, capsys):
    assert main(["predict", "a100_sxm", "--ranks", "8,1024", "--out", str(tmp_path / "p.csv")]) == 0
    assert capsys.readouterr().out.count("Modelled") == 3
    assert {row["source"] for row in tr.read_results(tmp_path / "p.csv")} == {"modelled"}
    assert tr.plot(tmp_path / "p.csv").get_supxlabel().startswith("Modelled for 8 x A100")
    for flags, message in [("h100", "h100_sxm"), ("--ranks 12", "ranks=12"), ("--network-gbps 0", "network_gbps")]:
        assert main(["predict", *flags.split()]) == 1 and message in capsys.readouterr().err
