"""A large file of the wrong kind is refused after little of it is read, and what is within the limits still opens."""

import contextlib
import json
import os
import pickle
import re
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import RELEASED_FILES

import thinreduce as tr
from thinreduce.configs.formats import config_files, csv_tables, nccl_log
from thinreduce.configs.formats.results import ResultsFile
from thinreduce.configs.formats.saved_tensors import load_inputs
from thinreduce.configs.formats.tuning_table import merge_into_table, read_table
from thinreduce.experiments.cli.flags import load_objects
from thinreduce.experiments.sweeps.accuracy_texts import read_texts

MIB = 1 << 20
HEADER, ROW = "format_version,size_bytes,hardware,source", "1,1024,cpu,measured\n"
LINES = {
    "zeros": b"\0",
    "one line": b"1",
    "short lines": b"a\n",
    "another table": b"1234,0.5,0.25,cat\n",
    "a log of ranks": b"Rank 0 Pid 123 started with nThread 4\n",
    "a training log": b"node0:7:7 [0] NCCL INFO Channel 00/02 : 0 1 2 3\nstep 1 2 loss avg 1.5 2.5 3.5\n",
}


@contextlib.contextmanager
def reading_at_most(limit):
    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/thread-self/io").read_text())[1])

    before = bytes_read()
    yield
    assert bytes_read() - before <= limit


@pytest.fixture(scope="module", autouse=True)
def imported():
    """The first read imports chardet, and the first plot its modules, whose files would count as read."""
    read_table(RELEASED_FILES / "tuning_v1.json")
    with pytest.raises(ValueError):
        tr.plot(RELEASED_FILES / "tuning_v1.json")


def large(path, line, size=15 * MIB):
    """Only the start is on the disk."""
    path.write_bytes(line * (3 * MIB // len(line)))
    os.truncate(path, size)
    return path


@pytest.mark.parametrize("kind", LINES)
def test_results_and_logs_are_told_by_their_start(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(nccl_log, "MAX_PREAMBLE_BYTES", 2 * MIB)
    path = large(tmp_path / "a", LINES[kind])
    for reader in (tr.read_results, tr.plot, lambda path: ResultsFile(path, append=True)):
        with reading_at_most(10 * MIB), pytest.raises(ValueError, match="not a results file"):
            reader(path)
    with reading_at_most(10 * MIB), pytest.raises(ValueError, match="not an nccl-tests log"):
        tr.read_nccl_log(path)


@pytest.mark.parametrize(
    ("reader", "cause"),
    [
        (tr.read_results, "no line in its first 256 KiB"),
        (tr.read_nccl_log, "no header of one in its first 32 MiB"),
        (tr.Mapping.from_file, "no key in its first 200,000 characters"),
        (lambda path: tr.accuracy(text=path), "not a text file"),
        (load_inputs, "some other format"),
        (lambda path: load_objects(f"{path}:CODEC"), "limit of 256 KiB"),
    ],
)
def test_endless_input(tmp_path, reader, cause):
    (path := tmp_path / "a.py").symlink_to("/dev/zero")
    with reading_at_most((36 if reader is tr.read_nccl_log else 4) * MIB), pytest.raises(ValueError, match=cause):
        reader(path)


def test_accuracy_reads_only_the_text_that_it_needs(tmp_path):
    with reading_at_most(2 * MIB):
        assert read_texts("text", large(tmp_path / "a", b"word "), 256)["a"].startswith("word word")
    with pytest.raises(ValueError, match="is a file: give a model's folder"):
        tr.accuracy(tmp_path / "a", configs=[tr.CommConfig("int8")])


@pytest.mark.parametrize("separator", ",;\t")
def test_100_000_columns(tmp_path, separator):
    text = HEADER + "".join(f",c{number}" for number in range(100_000)) + "\n" + ROW
    (path := tmp_path / "a.csv").write_text(text.replace(",", separator))
    with pytest.raises(ValueError, match="line 1: over the limit of 16,384 columns"):
        tr.read_results(path)


def test_100_000_columns_with_long_names(tmp_path):
    line = HEADER + "".join(f",column_number_{number:09}" for number in range(100_000)) + "\n"
    with reading_at_most(2 * MIB), pytest.raises(ValueError, match="names do not end in its first 256 KiB"):
        tr.read_results(large(tmp_path / "a.csv", line.encode()))


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("\n" + "1,2,3,4\n" * 300_000, "line 2: source must be"),
        ("\n" + "1\n" * csv_tables.MAX_LINES, "limit of 400,000 lines"),
        ("".join(f",c{number}" for number in range(1000)) + "\n" + ROW * 30_000, "limit of 30,000,000 cells"),
        ("\n" + "1," * 100_000, "line 2: over the limit of 16,384 columns"),
        ("\n" + "1," * MIB, "line 2: longer than the limit of 1,048,576 characters"),
    ],
    ids=range(5),
)
def test_what_follows_a_good_header_is_bounded_too(tmp_path, rest, cause):
    (path := tmp_path / "a.csv").write_text(HEADER + rest)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            tr.read_results(path)
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_100_000_keys(tmp_path, name):
    keys = dict.fromkeys(map("k{}".format, range(100_000)), 1)
    (path := tmp_path / name).write_text(json.dumps(keys) if name == "a.json" else ": 1\n".join(keys))
    with pytest.raises(ValueError, match="limit of 50,000 keys and values"):
        config_files.read_document(path)


@pytest.mark.parametrize("reader", [tr.Mapping.from_file, tr.TransformerLayerTPOverlapCfg.from_file])
def test_a_block_of_unknown_keys(tmp_path, reader):
    (path := tmp_path / "a.json").write_text(json.dumps(dict.fromkeys(["tp_size", "qkv_fprop", *range(1000)])))
    with pytest.raises(ValueError, match=r"a\.json: the top level is over the limit of 1,000 keys"):
        reader(path)


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_a_table_that_we_wrote_may_be_longer(tmp_path, monkeypatch, name):
    monkeypatch.setattr(config_files, "_MAX_WRITTEN", 10)
    machine, settings = next(iter(read_table(RELEASED_FILES / "tuning_v1.json").items()))
    merge_into_table(tmp_path / name, machine, settings)
    assert read_table(tmp_path / name) == {machine: settings}


def test_the_values_of_a_wrong_tensor_file_are_never_read(tmp_path):
    values, words = torch.ones(MIB), [f"word {number}" for number in range(20_000)]
    for suffix, is_zip in ((".pt", True), (".old", False)):
        for name, value in {"dict": {"weight": values}, "flat": values, "words": words}.items():
            torch.save(value, tmp_path / (name + suffix), _use_new_zipfile_serialization=is_zip)
    np.save(tmp_path / "ids.npy", np.ones((2, MIB), np.int16))
    (tmp_path / "pickle").write_bytes(pickle.dumps(words, 2))
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        archive.writestr("a.png", "")
    causes = {"dict": "is a dict", "flat": "stacked along dim 0", "words": "limit of 256 KiB", "ids": "dtype int16"}
    causes |= {"pickle": "other format", "images": "another zip file"}
    load_inputs(values.view(2, -1))
    for path in tmp_path.iterdir():
        with reading_at_most(2 * MIB), pytest.raises(ValueError, match=causes[path.stem]):
            load_inputs(path)


def test_the_older_torch_format_still_opens(tmp_path):
    torch.save(values := torch.randn(2, 100_000), tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    assert torch.equal(torch.stack(load_inputs(tmp_path / "a.pt")[0]), values)
