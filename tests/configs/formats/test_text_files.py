import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import thinreduce as tr
from thinreduce.configs.formats.saved_tensors import load_inputs
from thinreduce.configs.formats.text_files import read_text
from thinreduce.configs.formats.tuning_table import read_table

TEXT = "name: run\r\n" * 30_000 + "note: Zürich, 5 µs, 3 €\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le", "cp1252"])
def test_one_late_accent_is_decoded(tmp_path, encoding):
    (tmp_path / "a").write_bytes(TEXT.encode(encoding))
    assert read_text(tmp_path / "a", 2 << 20) == TEXT


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", ""),
        (b"a: 1 # \x81\n", "a: 1 # \ufffd\n"),
        ("size: 12".encode("utf-16")[:-1], "size: 1\ufffd"),
        ("\x1b[1mµs\x1b[0m\n".encode(), "\x1b[1mµs\x1b[0m\n"),
    ],
)
def test_damaged_and_coloured_text_opens(tmp_path, data, text):
    (tmp_path / "a").write_bytes(data)
    assert read_text(tmp_path / "a", 100) == text


@pytest.mark.parametrize(
    ("reader", "limit"),
    [
        (tr.TransformerLayerTPOverlapCfg.from_file, "16 MiB"),
        (tr.ParallelEngineConfig.from_file, "16 MiB"),
        (tr.Mapping.from_file, "16 MiB"),
        (read_table, "16 MiB"),
        (tr.read_results, "64 MiB"),
        (lambda path: tr.accuracy(text=path), "256 MiB"),
        (tr.read_nccl_log, "1 GiB"),
        (tr.plot, "1 GiB"),
        (load_inputs, "64 GiB"),
    ],
)
def test_each_reader_states_its_limit_without_reading(tmp_path, reader, limit):
    (path := tmp_path / "huge").touch()
    os.truncate(path, 65 << 30)  # Sparse.
    with pytest.raises(ValueError, match=f"huge: .*limit of {limit}"):
        reader(path)


def test_an_endless_file_meets_the_limit():
    with pytest.raises(ValueError, match="limit of 1 KiB"):
        read_text("/dev/zero", 1024)


def test_a_wrong_input_file_is_told_what_it_is(tmp_path):
    (tmp_path / "a.txt").write_text("1.0 2.0\n3.0 4.0\n")
    np.savez(tmp_path / "a.npz", np.ones((2, 4)))
    torch.save(torch.ones(1, 1).expand(2, 1 << 40), tmp_path / "view.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "view.pt").read_bytes()[:200])
    (tmp_path / "empty.pt").touch()
    causes = {"a.txt": "is text", "a.npz": "npz archive", "view.pt": "limit of", "cut.pt": "cut", "empty.pt": "empty"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            load_inputs(tmp_path / name)
    with pytest.raises(ValueError, match=r"view\.pt is not a text file"):
        tr.accuracy(text=tmp_path / "view.pt")


def test_a_missing_decoder_is_an_os_error(monkeypatch):
    """A communicator then ignores its tuning table, with a warning."""
    monkeypatch.setitem(sys.modules, "chardet", None)
    with pytest.raises(OSError, match="pip install chardet"):
        read_table(__file__)


@pytest.mark.integration
def test_a_sweep_needs_neither_chardet_nor_omegaconf(tmp_path):
    """The GPU report runs sweeps on machines that have neither."""
    program = (
        "import sys; sys.modules.update(chardet=None, omegaconf=None); from thinreduce.__main__ import main;"
        "raise SystemExit(main('sweep size -e 16K -n 1 -w 0 --codec none --device cpu --out r.csv'.split()))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=500)
    assert (tmp_path / "r.png").exists()
