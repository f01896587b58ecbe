import pytest

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.configs.results import ResultsFile, make_row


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
        ({"out": "figure.docx"}, "must end in"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        tr.plot(SIZES, **options)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["plot"]) == 1 and "thinreduce sweep" in capsys.readouterr().err
    with ResultsFile("results/a.csv") as file:
        for row in SIZES:
            file.write(row)
    assert main(["plot"]) == 0 and (tmp_path / "results/a.png").exists()
    for suffix, start in (("pdf", b"%PDF"), ("svg", b"<?xml")):
        assert (
            main(["plot", "results/a.csv", "--where", "size_bytes=1K,4K", "--y", "time_us", "-o", f"f.{suffix}"]) == 0
        )
        assert (tmp_path / f"f.{suffix}").read_bytes().startswith(start)
