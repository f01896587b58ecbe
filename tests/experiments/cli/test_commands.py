import importlib
import platform
import signal
import tempfile

import pytest

from thinreduce.__main__ import main, run_command

USER_FILE = """
import dataclasses, torch, triton, triton.language as tl
import thinreduce as tr

@triton.jit
def narrow_kernel(x_ptr, n):
    offsets = tl.arange(0, 1024)
    tl.store(x_ptr + offsets, 1.0, mask=offsets < n)

def overrun(comm):
    tr.launch(narrow_kernel, 1, torch.zeros(10), 11)

def no_arguments():
    pass

def misspelt(comm):
    comm.allreduce()

@triton.jit
def ill_typed_kernel(x_ptr):
    tl.store(x_ptr + tl.arange(0, 3), 1)

PAIR = (1, 2)
TOO_FEW = (narrow_kernel,)
ILL_TYPED = (ill_typed_kernel, torch.zeros(3))
NARROW = (narrow_kernel, torch.zeros(10), 11)
MINE = dataclasses.replace(tr.CODECS["int8"], name="mine")
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(USER_FILE)
    return str(tmp_path / "mine.py")


@pytest.mark.integration
def test_check(mine, capsys):
    assert main(["check", f"{mine}:MINE", "--ranks", "2", "--seed", "5", "--algorithm", "one_shot"]) == 0
    assert capsys.readouterr().out == "mine one_shot, 2 ranks, seed 5: clean\n"
    assert main(["check", f"{mine}:overrun"]) == 1
    assert "x_ptr has 40 bytes, and this is bytes 0 to 44" in capsys.readouterr().out


@pytest.mark.integration
def test_audit(mine, capsys):
    assert main(["audit", f"{mine}:MINE", "--arch", "sm_90", "--algorithm", "two_shot"]) == 0
    assert "mine bfloat16 two_shot sum" in capsys.readouterr().out
    assert main(["audit", f"{mine}:NARROW", "--arch", "90"]) == 1
    assert "moves 4 byte(s) at a time" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "{}"], "FILE.py:NAME"),
        (["check", "{}:missing"], "defines no missing"),
        (["check", "{}:narrow_kernel"], "a function that launches kernels"),
        (["audit", "{}:overrun"], "a tuple"),
        (["check", "{}:no_arguments"], "takes 0 positional arguments"),
        (["check", "{}:misspelt"], "mine.py:17: AttributeError: 'Communicator' object has no attribute 'allreduce'"),
        (["audit", "{}:PAIR"], "a tuple (kernel, *arguments)"),
        (["audit", "{}:TOO_FEW"], "missing a required argument: 'x_ptr'"),
        (["audit", "{}:ILL_TYPED", "--arch", "90"], "power of 2"),
        (["check", "--ranks", str(10**12)], "at most 16"),
        (["check", "--num-sm", str(10**12)], "of memory"),
        (["audit", "--arch", "75"], "architectures must be"),
    ],
)
def test_bad_targets(mine, capsys, arguments, message):
    assert main([argument.format(mine) for argument in arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "message"),
    [("def f(:", "is not valid Python"), ("\nimport no_such_module", "broken.py:2: ModuleNotFoundError")],
)
def test_a_file_that_cannot_be_imported(tmp_path, capsys, source, message):
    (tmp_path / "broken.py").write_text(source)
    assert main(["check", f"{tmp_path}/broken.py:f"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", ["predict --ranks", "check --ranks", "check --seed", "emulate --arch", "sweep overlap --num-splits"]
)
def test_auto_is_not_a_number_where_the_library_cannot_choose(capsys, command):
    with pytest.raises(SystemExit):
        main([*command.split(), "auto"])
    assert "not a whole number: 'auto'" in capsys.readouterr().err


def test_our_own_bugs_keep_their_traceback():
    with pytest.raises(KeyError):
        run_command("test", lambda: {}["key"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_a_command_clean_up(tmp_path, number):
    def command():
        with tempfile.TemporaryDirectory(dir=tmp_path):
            signal.raise_signal(number)

    assert run_command("test", command) == 128 + number
    assert not list(tmp_path.iterdir()) and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.integration
def test_doctor(capsys):
    assert main(["doctor"]) == 0
    assert "transport symmetric_memory; fp8_e4m3 and int8 equal the reference" in capsys.readouterr().out


def test_doctor_without_a_compiler(capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["doctor"]) == 1
    assert "PROBLEM: No C compiler was found: install gcc" in capsys.readouterr().out


def test_an_unsupported_platform_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with pytest.raises(ImportError, match=r"needs Linux.*container"):
        importlib.reload(importlib.import_module("thinreduce._platform"))
