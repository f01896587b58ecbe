import io
import itertools
import operator

import pytest
from helpers import RELEASED_FILES
from matplotlib.transforms import Bbox

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.configs.formats.results import ResultsFile, make_row


def point(codec, busbw, experiment="size", size_bytes=1024, chunk=None, sm=None, **values):
    common = {"ranks": 2, "dtype": "bfloat16", "hardware": "a $5 box", "source": "modelled", "status": "ok"}
    return make_row(
        **(common | values),
        experiment=experiment,
        implementation="thinreduce" if codec else "gloo",
        codec=codec,
        size_bytes=size_bytes,
        chunk_bytes=chunk,
        requested_chunk_bytes=chunk,
        num_sm=sm,
        requested_num_sm=sm,
        busbw_gbps=busbw,
        time_us=10,
        time_p10_us=5,
        time_p90_us=20,
        relative_error=0.01,
    )


SIZES = [point(codec, size / 1024, size_bytes=size) for codec in ("int8", None) for size in (4096, 1024)]


def curves(axes):
    return {line.get_label(): list(line.get_ydata()) for line in axes.lines}


def test_curves_have_their_spread_hardware_and_source():
    figure = tr.plot(SIZES)
    (axes,) = figure.axes
    assert curves(axes) == {"int8": [1, 4], "gloo": [1, 4]}
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {0.5, 2, 8}
    assert "Modelled for a $5 box" in figure.get_supxlabel()
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_baseline_is_a_level_across_a_chunk_sweep():
    rows = [point("int8", 1, "chunk", chunk=4096), point("int8", 2, "chunk", chunk=8192), point(None, 3, "chunk")]
    assert curves(tr.plot(rows).axes[0]) == {"int8": [1, 2], "gloo": [3, 3]}


def test_a_grid_of_chunks_and_sms_is_a_heat_map():
    rows = [point("int8", chunk * sm, "sm", chunk=chunk, sm=sm) for chunk in (1, 10) for sm in (1, 2, 4)]
    assert tr.plot(rows).axes[0].images[0].get_array().tolist() == [[1, 2, 4], [10, 20, 40]]
    assert list(curves(tr.plot(rows, x="num_sm").axes[0]).values()) == [[1, 2, 4], [10, 20, 40]]


def test_rows_that_differ_never_share_a_curve():
    rows = [*SIZES, point("int8", 9, ranks=4), point("int8", 7, status="skipped")]
    assert [curves(axes).get("int8") for axes in tr.plot(rows).axes] == [[1, 4], [9]]
    assert curves(tr.plot(rows, by="ranks", where={"codec": "int8"}).axes[0]) == {
        "int8, 2 ranks": [1, 4],
        "int8, 4 ranks": [9],
    }
    assert len(tr.plot(SIZES, facet="implementation").axes) == 2


def test_a_gather_codec_and_channel_scales_make_named_points_of_their_own():
    variants = [{}, {"channel_scales": "calibrated"}, {"gather_codec": "int8"}]
    rows = [point("int4", 1, "accuracy", bits_per_value=4, kl_divergence=n, **v) for n, v in enumerate(variants, 1)]
    (axes,) = tr.plot([*rows, rows[2] | {"codec": "int3"}]).axes
    assert curves(axes) == {"int4": [1, 2], "int4 then int8": [3], "int3 then int8": [3]}
    assert [name.get_text() for name in axes.texts] == list(curves(axes))


def accuracy_row(codec="int4", kl=1, **values):
    return point(codec, 1, "accuracy") | {"bits_per_value": 4, "kl_divergence": kl, "input": "a.txt"} | values


def test_names_hide_no_marker_and_no_other_name():
    rows = [
        accuracy_row(f"codec number {n}", (1 + n % 5) * gain, bits_per_value=4 + n // 3 * 0.4, **variant)
        for n in range(13)
        for gain, variant in ((1, {}), (0.6, {"carry": 1}), (0.1, {"carry": 1, "channel_scales": "calibrated"}))
    ]
    figure = tr.plot(rows)
    figure.set_dpi(200)
    figure.draw_without_rendering()
    (axes,), radius = figure.axes, 3 * 200 / 72
    centres = [axes.transData.transform(xy) for each in axes.collections for xy in each.get_offsets()]
    markers = [Bbox([centre - radius, centre + radius]) for centre in centres]
    names = [name.get_bbox_patch().get_window_extent() for name in axes.texts]
    covers = [*names, figure.legends[0].get_window_extent()]
    assert (len(markers), len(names)) == (39, 13) and not any(box.count_overlaps(markers) for box in covers)
    assert all(box.count_overlaps(names) == 1 and axes.bbox.count_contains(box.corners()) == 4 for box in names)
    assert len({line.get_color() for line in axes.lines}) == 13


SCALED = {"channel_scales": "calibrated"}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"algorithm": "two_shot"}, {"algorithm": "mine"}),
        ({"requested_chunk_bytes": 4096}, {"requested_chunk_bytes": 8192}),
        ({"carry": 0}, {"carry": 1}),
        ({"layer_configs": "int8 in 0; int4 in 1"}, {"layer_configs": "int4 in 0; int8 in 1"}),
        (SCALED | {"calibration": "b.txt #1"}, SCALED | {"calibration": "b.txt #2"}),
        ({"code_digest": "#1"}, {"code_digest": "#2", "input": "b.txt"}),
        ({"tokens": 64}, {"tokens": 128, "input": "b.txt"}),
        ({"count": 64}, {"count": 128}),
        ({"date": "1"}, {"date": "2"}),
    ],
    ids=lambda cells: next(iter(cells)),
)
def test_accuracy_rows_that_differ_are_never_averaged(first, second):
    figure = tr.plot([accuracy_row(kl=1, **first), accuracy_row(kl=4, **second)], y="kl_divergence")
    assert sorted(y for axes in figure.axes for ys in curves(axes).values() for y in ys) == [1, 4]


def test_means_over_other_texts_do_not_share_a_panel():
    rows = [accuracy_row(), accuracy_row(input="b.txt"), accuracy_row("int8")]
    assert [list(curves(axes)) for axes in tr.plot(rows, y="kl_divergence").axes] == [["int4"], ["int8"]]


def test_a_config_by_layer_is_one_series_and_its_sensitivity_is_drawn():
    name, figure = "int8 in 0; mine in 1", tr.plot(RELEASED_FILES / "results_v4.csv")
    assert list(map(curves, figure.axes)) == [{name: [0.003]}, {name: [0.01, 0.1]}, {name: [0.001, 0.002]}]
    (axes,) = tr.plot(RELEASED_FILES / "results_v4.csv", x="bits_per_value", y="relative_error").axes
    assert curves(axes) == {name: [0.055]}


@pytest.mark.parametrize("column", ["algorithm", "code_digest", "transport", "group_size", "fp8_buf", "model"])
def test_timed_rows_that_differ_in_what_ran_are_never_averaged(column):
    rows = [point("int8", speed) | {column: value} for speed, value in ((1, 0), (4, 1), (6, 1))]
    assert list(curves(tr.plot(rows).axes[0]).values()) == [[1], [5]]


def test_two_kernels_of_one_name_get_two_heat_maps():
    grid = itertools.product((1, 10), (1, 2), (1, 3))
    rows = [point("int8", n, "sm", chunk=chunk, sm=sm, code_digest=f"#{n}") for chunk, sm, n in grid]
    assert [axes.images[0].get_array().mean() for axes in tr.plot(rows).axes if axes.images] == [1, 3]


def test_curves_are_named_and_coloured_by_the_algorithm_that_ran():
    ran = {"hierarchical": "two_shot", "ring": "ring"}
    rows = [point(c, 1, requested_algorithm=a, algorithm=ran[a]) for c in ("int8", "none") for a in ran]
    (axes,) = tr.plot(rows).axes
    assert list(curves(axes)) == ["int8, two_shot", "int8, ring", "none, two_shot", "none, ring"]
    assert len({line.get_color() for line in axes.lines}) == 4
    assert "ring" not in tr.plot([rows[1] | {"collective": "reduce_scatter"}]).axes[0].get_title()


@pytest.mark.parametrize("options", [{}, {"y": "kl_divergence"}, {"x": "bits_per_value", "y": "kl_divergence"}])
def test_accuracy_is_the_mean_over_the_texts_of_each_model(options):
    rows = [
        point("int4", 1, "accuracy", bits_per_value=4, kl_divergence=n * scale, input=text, model=model)
        for model, scale in (("small", 1), ("large", 10))
        for text, n in (("a.txt", 1), ("b.txt", 3))
    ]
    assert [curves(axes) for axes in tr.plot(rows, **options).axes] == [{"int4": [2]}, {"int4": [20]}]


def test_a_users_input_gets_an_error_panel():
    labels = [axes.get_ylabel() for axes in tr.plot([point("int8", 1, input="mine.pt")]).axes]
    assert labels == ["Bus bandwidth (GB/s)", "Relative L2 error"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": "busbw"}, "Did you mean 'busbw_gbps'"),
        ({"x": "codec"}, "x must be one of"),
        ({"where": {"ranks": 8}}, "no row has ranks=8; there are 2"),
        ({"where": {"ranks": "many"}}, "holds numbers"),
        ({"baseline": "glo"}, "Did you mean 'gloo'"),
        ({"baseline": "gloo", "y": "time_us"}, "baseline goes with"),
        ({"baseline": "ranks=8"}, "no other row has exactly one"),
        ({"y": "speedup", "where": {"implementation": "gloo"}}, "no row has a baseline"),
        ({"out": "figure.docx"}, "must end in"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        tr.plot(SIZES, **options)


def timed(codec, time_us, **values):
    return point(codec, 1) | {"time_us": time_us, "time_p10_us": None, "time_p90_us": None} | values


def save(path, rows):
    with ResultsFile(path) as file:
        for row in rows:
            file.write(row)
    return path


def test_speedup_is_against_the_baseline_of_the_same_run():
    first = [timed("int8", 10, date="1"), timed("none", 20, date="1"), timed(None, 40, date="1")]
    second = [timed("int4", 10, date="3"), timed("none", 30, date="3"), timed(None, 90, date="3")]
    rows = [*first, timed("int6", 5, date="2"), *second]
    (axes,) = tr.plot(rows, y="speedup", where={"codec": ["int8", "int6", "int4"]}).axes
    assert curves(axes) == {"int8": [4], "int6": [8], "int4": [9]} and axes.get_ylabel() == "Speedup vs. gloo"
    assert curves(tr.plot(first[:2], y="speedup").axes[0]) == {"int8": [2]}
    faster = timed(None, 30, date="1", implementation="torch_two_shot")
    assert curves(tr.plot([*first, faster], y="speedup").axes[0]) == {"int8": [3], "none": [1.5], "gloo": [0.75]}


def test_a_named_baseline_is_matched_by_its_other_settings(tmp_path):
    times = {("int8", "ring"): 10, ("none", "ring"): 40, ("int8", "two_shot"): 5, ("none", "two_shot"): 8}
    rows = [timed(codec, us, algorithm=name, requested_algorithm=name) for (codec, name), us in times.items()]
    figure = tr.plot([*rows, timed(None, 80)], baseline="none")
    assert curves(figure.axes[0]) == {"int8, ring": [4], "int8, two_shot": [1.6]}
    assert "lack of a single baseline: 1 point(s) of gloo" in " ".join(figure.get_supxlabel().split())
    assert curves(tr.plot(rows, baseline="two_shot").axes[0]) == {"int8": [0.5], "none": [0.2]}
    assert sorted(curves(tr.plot(rows, baseline="none,algorithm=ring").axes[0]).values()) == [[4], [5], [8]]
    files = [save(tmp_path / f"{name}.csv", [timed("int8", us)]) for name, us in (("old", 30), ("new", 10))]
    assert curves(tr.plot(files, baseline="old").axes[0]) == {"int8": [3]}


def test_columns_that_a_user_added(tmp_path):
    path = tmp_path / "r.csv"
    lines = [f"3;1024;int8;10,5;box;measured;{cells}" for cells in ("1;1,234;a", "2;-2,5;a", "3;;a", "2;7;b")]
    path.write_text("\n".join(["format_version;size_bytes;codec;time_us;hardware;source;Hops;Power W;Build", *lines]))
    (axes,) = tr.plot(path, x="hops", y="Power W", by="build").axes
    assert curves(axes) == {"int8, build a": [1.234, -2.5], "int8, build b": [7]} and axes.get_ylim()[0] < -2.5
    assert all(tick.is_integer() for tick in axes.get_xticks())
    with pytest.raises(ValueError, match="line 2: build 'a' is not a number"):
        tr.plot(path, y="build")
    assert curves(tr.plot([SIZES[0] | {"cost": "1.234"}, SIZES[1]], y="cost").axes[0]) == {"int8": [1.234]}


def test_no_two_curves_look_alike():
    rows = [timed(f"codec {n}", 1, requested_group_size=size) for n in range(12) for size in (32, 64, 128)]
    rows += [timed(None, 1, implementation=f"library {n}") for n in range(5)]
    lines = tr.plot([*rows, timed("codec 0", 1, source="measured")], by="source").axes[0].lines
    looks = [(line.get_color(), line.get_marker(), line._unscaled_dash_pattern) for line in lines]
    assert len(looks) == 42 and all(sum(map(operator.ne, *pair)) >= 2 for pair in itertools.combinations(looks, 2))


def test_panels_of_one_quantity_share_their_axes():
    rows = [*SIZES, point("int8", 20, size_bytes=1 << 20, ranks=4)]
    first, second = tr.plot(rows).axes
    assert (first.get_xlim(), first.get_ylim()) == (second.get_xlim(), second.get_ylim())
    assert first.get_ylim()[1] >= 40 and first.get_xlim()[0] < 1024 < 1 << 20 < first.get_xlim()[1]


def test_gpu_counts_make_an_axis():
    (axes,) = tr.plot([point("int8", n, ranks=n, hardware=f"{n} x H100") for n in (2, 3, 8)], x="ranks").axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["2", "3", "8"]


def test_an_empty_cell_says_why():
    rows = [point("int8", 5, "sm", chunk=chunk, sm=sm) for chunk, sm in ((256, 1), (256, 2), (1024, 1))]
    rows.append(point("int8", 6, "sm", chunk=1024, sm=2) | {"num_sm": 1})
    rows.append(point("int8", None, "sm", chunk=256, sm=4, status="skipped", note="it needs more workspace"))
    figure = tr.plot(rows)
    cells = [" ".join(text.get_text().split()) for text in figure.axes[0].texts]
    assert cells == ["5", "5", "skipped (a)", "5", "only 1 chunk (6)", "not swept"]
    assert "(a) Skipped 1 point(s) of int8: it needs more workspace" in figure.get_supxlabel()


def test_a_timeline_of_another_length_than_its_label_says_so():
    rows = tr.read_results(RELEASED_FILES / "results_v2.csv")[:2]
    rows[1]["time_us"] = 700
    labels = [label.get_text() for label in tr.plot(rows).axes[0].get_yticklabels()]
    assert labels[:2] == ["GEMM alone: 0.6 ms\nreduce_scatter alone: 0.4 ms", "no overlap: 1 ms"]
    assert labels[2].startswith("pipeline of 2, 2 SM: 0.7 ms") and labels[2].endswith("another run, of 0.86 ms)")


def test_the_given_settings_have_a_timeline_even_if_others_are_faster():
    alone, row = tr.read_results(RELEASED_FILES / "results_v2.csv")[:2]
    slower = [row | {"time_us": 900, "num_splits": n, "note": note} for n, note in ((4, "as given"), (8, None))]
    labels = [label.get_text() for label in tr.plot([alone, row | {"note": None}, *slower]).axes[0].get_yticklabels()]
    assert [label.split(",")[0] for label in labels[2:]] == ["pipeline of 2", "pipeline of 4"]
    assert "as given" in labels[3]


def test_a_logarithmic_axis_has_plain_ticks():
    figure = tr.plot([point("int8", 1) | {"relative_error": error} for error in (1e-4, 1e-1)], x="relative_error")
    figure.savefig(io.BytesIO())
    assert "0.01" in [label.get_text() for label in figure.axes[0].get_xticklabels()]


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["plot"]) == 1 and "thinreduce sweep" in capsys.readouterr().err
    save("results/a.csv", SIZES)
    assert main(["plot"]) == 0 and (tmp_path / "results/a.png").exists()
    for suffix, start in (("pdf", b"%PDF"), ("svg", b"<?xml")):
        assert (
            main(["plot", "results/a.csv", "--where", "size_bytes=1K,4K", "--y", "speedup", "-o", f"f.{suffix}"]) == 0
        )
        assert (tmp_path / f"f.{suffix}").read_bytes().startswith(start)
