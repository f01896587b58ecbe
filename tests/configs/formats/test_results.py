import csv
import errno
import os

import pytest
from helpers import RELEASED_FILES

import thinreduce as tr
from thinreduce.configs.formats.results import COLUMNS, FORMAT_VERSION, ResultsFile, bandwidths, make_row
from thinreduce.configs.units import parse_bytes

FIXTURES = [RELEASED_FILES / f"results_v{version}.csv" for version in range(1, FORMAT_VERSION + 1)]
VERSION_1 = FIXTURES[0]
SHORT = "format_version,size_bytes,time_us,hardware,source\n2,1048576,1234.5,Zürich box,measured\n"


def row(**values):
    return make_row(**{"size_bytes": 1024, "hardware": "box", "source": "measured", **values})


def save(path, *rows, **options):
    with ResultsFile(path, **options) as file:
        for each in rows:
            file.write(each)


def test_bandwidths_follow_nccl_tests():
    assert bandwidths(64 << 20, 1000, 4) == pytest.approx((67.11, 100.66), abs=0.005)


def test_sizes():
    assert [parse_bytes(text) for text in ("4096", "16K", "1.5m", "2 GiB", 7)] == [4096, 16384, 1572864, 2 << 30, 7]
    for text in ("16Q", "-1", "1.5", ""):
        with pytest.raises(ValueError, match="whole number of bytes"):
            parse_bytes(text)


def test_a_version_1_file_keeps_its_meaning():
    rows = tr.read_results(VERSION_1)
    assert [(each["implementation"], each["codec"]) for each in rows[:4]] == [
        ("thinreduce", "fp8_e4m3"),
        ("thinreduce", "int8"),
        ("thinreduce", "none"),
        ("gloo", None),
    ]
    assert (rows[0]["size_bytes"], rows[0]["wire_bytes"], rows[0]["requested_num_sm"]) == (16384, 8448, None)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_a_file_of_every_version_opens_whole(path):
    header, *lines = csv.reader(path.read_text().splitlines())
    assert header == list(COLUMNS)[: len(header)]
    for each, line in zip(tr.read_results(path), lines, strict=True):
        assert ["" if each[name] is None else str(each[name]) for name in header] == line


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.stem)
def test_appending_to_any_version_loses_nothing(tmp_path, fixture):
    path, link, new = tmp_path / "r.csv", tmp_path / "link.csv", row(step=3, loss=0.25, sent_bytes=1 << 40)
    before = (fixture.read_text() + "# Zürich, second day\n\n" + fixture.read_text().rstrip()).encode()
    path.write_bytes(before)
    path.chmod(0o640)
    link.symlink_to(path)
    save(link, append=True)
    assert path.read_bytes() == before
    save(link, new, append=True)
    assert tr.read_results(path) == [*tr.read_results(fixture) * 2, new]
    assert "# Zürich, second day" in path.read_text()
    assert (link.is_symlink(), path.stat().st_mode & 0o777, len(os.listdir(tmp_path))) == (True, 0o640, 2)


def test_an_upgrade_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "r.csv"
    path.write_bytes(VERSION_1.read_bytes())
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(path, row(), append=True)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (VERSION_1.read_bytes(), ["r.csv"])


def test_rows_round_trip_and_labels_stay_text(tmp_path):
    rows = [row(time_us=0.1 + 0.2, note=note) for note in ("=1+1", "'quoted", "1-2", 'a, "b"\nc', "-x", None)]
    save(tmp_path / "r.csv", *rows)
    assert tr.read_results(tmp_path / "r.csv") == rows
    assert ",'=1+1," in (tmp_path / "r.csv").read_text()


FORMULAS = [space + "=1+1" for space in (" ", "  ", "\t", "\n", "\r\n", "\xa0", "\u3000", "\u200b", "\ufeff", "\x01")]


def test_no_cell_is_a_formula_and_all_text_reads_back(tmp_path):
    notes = [*FORMULAS, " @a", "\uff1d1", "a\r=1", "a;=1", "a\t=1", " a", "a ", "a\n", " ", "a\xa0b", " 'a", "'", '"']
    save(path := tmp_path / "r.csv", *(rows := [row(note=note, channel_scales=note) for note in notes]))
    assert tr.read_results(path) == rows
    with path.open(newline="") as file:
        cells = [each["note"] for each in csv.DictReader(file)]
    assert len(cells) == len(notes) and all(cell[0] in "'a\"" for cell in cells)
    assert ',"a;=1",' in path.read_text()


def test_results_are_never_overwritten_unasked(tmp_path):
    path = tmp_path / "new" / "r.csv"
    save(path, row(count=1))
    with pytest.raises(FileExistsError, match="append"):
        save(path, row(count=2), append=False)
    save(path, overwrite=True)
    path.write_text(path.read_text().rstrip())
    save(path, row(count=3), append=True)
    assert [each["count"] for each in tr.read_results(path)] == [1, 3]
    path.write_text("precious")
    with pytest.raises(ValueError, match="not a results file"):
        save(path, row(), append=True)
    assert path.read_text() == "precious"


@pytest.mark.parametrize(
    "data",
    [
        SHORT.encode("utf-8-sig"),
        SHORT.encode("utf-16"),
        SHORT.encode("cp1252"),
        SHORT.replace("\n", "\r\n").encode(),
        SHORT.replace(",", ";").replace(".", ",").encode(),
        SHORT.replace(",", ";").replace("1234.5", "1.234,5").replace("1048576", "1.048.576").encode(),
        SHORT.replace(",", "\t").replace("time_us", "Time us").encode(),
        (SHORT.replace("\n", "," * 16_379 + "\n") + ",,,,\n" * 500_000).encode(),
        ("My sweep,,\n,,\n" + SHORT.replace("\n", "\n,,,,\n\n")).encode(),
    ],
    ids=range(9),
)
def test_files_that_went_through_a_spreadsheet(tmp_path, data):
    (tmp_path / "r.csv").write_bytes(data)
    assert tr.read_results(tmp_path / "r.csv") == [
        row(format_version=2, size_bytes=1048576, time_us=1234.5, hardware="Zürich box")
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SHORT.replace("1234.5", '"1,234"'), "line 2: time_us '1,234' could have a decimal mark"),
        (SHORT.replace("1234.5", "fast"), "line 2: time_us 'fast' is not a number"),
        (SHORT.replace("1048576", "1.05E+06"), "written in full"),
        (SHORT.replace("\n2,", f"\n{FORMAT_VERSION + 1},"), "needs a newer thinreduce"),
        (SHORT.replace(",measured", ""), "cut short"),
        (SHORT.replace("measured", "meas"), "source must be one of"),
        (SHORT.replace("time_us", "status"), "status must be one of"),
        (SHORT.replace("1234.5", "1234,5"), "6 cells under 5 columns"),
        ("a,b\n1,2\n", "not a results file"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, text, message):
    (tmp_path / "r.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        tr.read_results(tmp_path / "r.csv")
