"""A write that fails loses nothing that was saved before."""

import contextlib

import pytest
from helpers import RELEASED_FILES, files_limited_to

import thinreduce as tr
from thinreduce.configs.formats.results import ResultsFile, make_row
from thinreduce.configs.formats.tuning_table import merge_into_table, read_table

ROWS = [make_row(size_bytes=size, hardware="box", source="measured", busbw_gbps=1.0) for size in range(1, 99)]


@contextlib.contextmanager
def full_at(size, path):
    with pytest.raises(OSError, match=f"File too large.*{path.name}"), files_limited_to(size):
        yield


def save(path, rows=ROWS, **mode):
    with ResultsFile(path, **mode) as file:
        for row in rows:
            file.write(row)


def add_to_table(path):
    machine, settings = next(iter(read_table(path).items()))
    merge_into_table(path, machine._replace(ranks=7), settings)


@pytest.mark.parametrize("mode", [{}, {"append": True}, {"overwrite": True}])
def test_the_rows_that_fitted_stay_readable(tmp_path, mode):
    path = tmp_path / "a.csv"
    if mode:
        path.touch()
    with full_at(2000, path):
        save(path, **mode)
    saved = tr.read_results(path)
    assert len(saved) > 5 and saved == ROWS[: len(saved)]
    save(path, ROWS[len(saved) :], append=True)
    assert tr.read_results(path) == ROWS


def test_a_new_file_that_gets_no_row_is_removed(tmp_path):
    with full_at(100, tmp_path / "a.csv"):
        save(tmp_path / "a.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "name", "write"),
    [
        ("results_v1.csv", "a.csv", lambda path: save(path, append=True)),
        ("results_v2.csv", "a.csv", lambda path: save(path, append=True)),
        ("results_v2.csv", "a.csv", lambda path: save(path, overwrite=True)),
        ("tuning_v1.json", "a.json", add_to_table),
        ("engine_v1.yaml", "a.yaml", lambda path: tr.TransformerLayerTPOverlapCfg().to_file(path, "a comment")),
        ("engine_v1.yaml", "a.svg", lambda path: tr.plot(ROWS[:2], out=path)),
    ],
)
def test_the_old_file_survives(tmp_path, old, name, write):
    path, content = tmp_path / name, (RELEASED_FILES / old).read_bytes()
    path.write_bytes(content)
    with full_at(5, path):
        write(path)
    assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]


def test_an_existing_file_is_refused_with_advice_that_the_caller_can_follow(tmp_path):
    save(tmp_path / "a.csv")
    with pytest.raises(FileExistsError, match=r"choose another name, or remove it$"):
        ResultsFile(tmp_path / "a.csv")
    with pytest.raises(FileExistsError, match="--append or --overwrite"):
        ResultsFile(tmp_path / "a.csv", append=False, overwrite=False)
