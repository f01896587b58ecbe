"""The GPU report. Most tests give its runner small Python programs as steps."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import torch

import thinreduce as tr
from thinreduce.experiments import gpu_report
from thinreduce.experiments.harness import collectives, report_checks

ROOT = Path(__file__).parent.parent.parent
CALLER = """
import json, os, sys
from harness.report_runner import Run, Step, run_supervised
steps = [Step(**step) for step in json.loads(sys.argv[1])]
sys.exit(run_supervised(Run("Test", steps, "out", "scratch", os.getcwd(), dict(os.environ), float(sys.argv[2]), 2)))
"""
HANGS = "import time; print('so far', end=''); time.sleep(100)"
# Its grandchild has left the session and lost its parent, as a rank does when its launcher dies.
HANGS_WITH_AN_ORPHAN = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
open("scratch/files/rows.csv", "w").write("1,2")
step = os.getppid(), os.getpid()
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        print("pids", *step, os.getpid(), "so far")
        time.sleep(100)
    os._exit(0)
time.sleep(100)
"""


def python(source):
    return [sys.executable, "-S", "-c", source]


def step(name, source, **fields):
    return {"name": name, "title": name, "command": python(source), **fields}


@pytest.fixture
def start(tmp_path):
    callers = []

    def start(*steps, deadline_s=60):
        for name in ("out", "scratch"):
            (tmp_path / name).mkdir()
        command = [*python(CALLER), json.dumps(steps), str(deadline_s)]
        environment = {**os.environ, "PYTHONPATH": str(ROOT / "experiments")}
        options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        callers.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **options))
        return callers[-1]

    yield start
    for caller in callers:
        caller.kill()
        caller.communicate()


def read(out):
    """The verdicts, the report, and the archive's other files."""
    assert sorted(path.name for path in out.iterdir()) == ["report.md", "report.tar.gz"]
    with tarfile.open(out / "report.tar.gz") as archive:
        files = {each.name: archive.extractfile(each).read() for each in archive}
    report = (out / "report.md").read_text()
    assert files.pop("report.md").decode() == report
    return dict(re.findall(r"^\| (\w+) +\| (.+?) +\| +\d+ \|$", report, re.MULTILINE)), report, files


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_each_step_gets_its_verdict_and_only_a_required_failure_ends_the_run(start, tmp_path):
    caller = start(
        step("good", r"import os; os.write(1, b'bad byte \xff in ' + os.getcwdb() + b'/file')"),
        step("bad", "raise KeyError('the' + ' cause')"),
        step("empty", "raise SystemExit(5)"),
        step("needed", "raise SystemExit(1)", required=True),
        step("last", "pass"),
    )
    assert caller.wait(60) == 1
    verdicts, report, _ = read(tmp_path / "out")
    assert list(verdicts.values()) == ["passed", "FAILED", "NO TEST RAN", "FAILED", "not run"]
    assert "bad byte \ufffd in ./file" in report and "KeyError: 'the cause'" in report


def test_warmups_run_in_parallel_and_before_their_step(start, tmp_path):
    meet = "import os, time\nos.mkdir('{}')\nwhile not os.path.exists('{}'): time.sleep(0.01)"
    warmups = [python(meet.format("a", "b")), python(meet.format("b", "a")), python("raise SystemExit(1)")]
    assert start(step("timed", "import os; os.rmdir('a'); os.rmdir('b')", warmups=warmups)).wait(60) == 0
    assert "2 of 3 warm-up runs finished" in read(tmp_path / "out")[1]


@pytest.mark.integration
def test_hung_steps_leave_time_for_the_next_and_the_deadline_holds_with_no_reader(start, tmp_path):
    started = time.monotonic()
    floods = step("floods", "while True: print('x' * 1000)")
    caller = start(step("hangs", HANGS), step("quick", "pass"), floods, deadline_s=4)
    assert caller.wait(60) == 1 and time.monotonic() - started < 8
    verdicts, report, _ = read(tmp_path / "out")
    assert verdicts == {"hangs": "TIMED OUT", "quick": "passed", "floods": "TIMED OUT"}
    assert re.search(r'so farFatal Python error.*File "<string>", line 1', report, re.DOTALL)


@pytest.mark.parametrize(
    ("number", "target"),
    [
        (signal.SIGINT, "group"),
        (signal.SIGTERM, "caller"),
        (signal.SIGKILL, "caller"),
        (signal.SIGKILL, "group"),
        (signal.SIGKILL, "supervisor"),
    ],
)
@pytest.mark.integration
@pytest.mark.every_case
def test_a_kill_leaves_whole_files_and_no_process(start, tmp_path, number, target):
    caller = start(step("first", "pass"), step("killed", HANGS_WITH_AN_ORPHAN), step("last", "pass"))
    line = next(line for line in caller.stdout if line.startswith("pids"))  # It arrives while the step runs.
    pids = [int(word) for word in line.split()[1:4]]
    os.kill({"caller": caller.pid, "group": -caller.pid, "supervisor": pids[0]}[target], number)
    caller.communicate(timeout=30)
    assert caller.returncode != 0 and not any(map(is_alive, pids[1:]))
    verdicts, report, files = read(tmp_path / "out")
    assert list(verdicts.values()) == ["passed", "UNFINISHED" if target == "supervisor" else "INTERRUPTED", "not run"]
    assert line in report and files == {"rows.csv": b"1,2"} and not (tmp_path / "scratch").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps smoke,stage", "unknown step 'stage': the steps are environment, smoke"),
        ("--steps input", "needs --input"),
        ("--input absent.pt", "absent.pt is not a file"),
        ("--deadline nan", "positive number"),
        ("--out .", "report.md exists"),
    ],
)
def test_bad_flags_are_named_before_anything_is_written(tmp_path, flags, message):
    (tmp_path / "report.md").touch()
    command = [sys.executable, "-S", ROOT / "experiments" / "gpu_report.py", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode and message in done.stderr and len(list(tmp_path.iterdir())) == 1


def test_every_codec_is_warmed_up_and_every_step_is_documented():
    assert set(gpu_report._CODECS) == set(tr.CODECS)
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "gpu.md").read_text(), re.MULTILINE)
    assert documented == list(gpu_report.make_steps("cuda", Path(), [], 1, 1))


def test_the_input_check_sees_one_wrong_bit(tmp_path, monkeypatch, capsys):
    inputs = torch.randn(2, 3, 1024).bfloat16()
    inputs[:, 0], inputs[0, 1, 0] = 0, torch.nan
    torch.save(inputs, path := tmp_path / "sums.pt")
    assert report_checks.check_input([path], "cpu")

    def with_a_negative_zero(*arguments, **keywords):
        return tr.reference_all_reduce(*arguments, **keywords).index_fill(0, torch.tensor(7), -0.0)

    monkeypatch.setattr(collectives, "reference_all_reduce", with_a_negative_zero)
    assert not report_checks.check_input([path], "cpu")
    assert re.search("int8: WRONG.* rank 1 .* 1 elements differ; element 7 is 0.0, not -0.0", capsys.readouterr().out)


INNER_TESTS = """
import os, time, pytest, torch

def test_hides(): assert os.environ["CUDA_VISIBLE_DEVICES"] == ""

@pytest.mark.gpus(0)
def test_skips(): pytest.skip()

@pytest.mark.gpus(0)
def test_breaks_cuda():
    def synchronize(): raise RuntimeError
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
    raise KeyError("the" + " cause")

@pytest.mark.gpus(0)
@pytest.mark.timeout(0.5)
def test_hangs(): time.sleep(100)

@pytest.mark.gpus(0)
def test_sees(): assert os.environ["CUDA_VISIBLE_DEVICES"] == "3" and not torch.cuda.is_initialized()
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("flags", "status", "texts"),
    [
        ("-k hides", 0, ["1 passed"]),
        ("-m gpus -k skips", 5, ["1 skipped"]),
        ("-m gpus -p xdist.plugin -n 1 --dist=worksteal", 1, ["KeyError: 'the cause'", "in test_hangs", " 1 passed"]),
    ],
)
def test_the_test_steps_without_plugins(tmp_path, flags, status, texts):
    (tests := tmp_path / "tests").mkdir()
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copy(ROOT / "tests" / "conftest.py", tests)
    (tests / "test_inner.py").write_text(INNER_TESTS)
    if "gpus" in flags:
        (tests / "test_cpu_only.py").write_text("import a_package_that_is_missing")
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CUDA_VISIBLE_DEVICES": "3"}
    command = [sys.executable, "-m", "pytest", "--unattended", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=500)
    output = done.stdout + done.stderr
    assert done.returncode == status and all(text in output for text in texts), output


@pytest.mark.integration
def test_a_rehearsal_from_a_copy_that_is_not_installed(tmp_path):
    copy, out = tmp_path / "any name", tmp_path / "out"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "results", "*.egg-info", "__pycache__"))
    project = copy / "pyproject.toml"
    project.write_text(re.sub(r'(?m)^version = ".*"', 'version = "7.7"', project.read_text()))
    for path in (copy / "tests").rglob("test_*.py"):
        path.unlink()
    (copy / "tests" / "test_one.py").write_text(
        "import pytest\n@pytest.mark.smoke\ndef test_it(device): assert device == 'cpu'"
    )
    torch.save(torch.randn(2, 5000).bfloat16(), tmp_path / "sums.pt")
    flags = ["--device", "cpu", "--out", "out", "--steps", "smoke", "--input", "sums.pt", "--jobs", "1"]
    command = [sys.executable, copy / "experiments" / "gpu_report.py", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=500)
    verdicts, report, _ = read(out)
    assert done.returncode == 0 and verdicts == dict.fromkeys(["environment", "smoke", "input"], "passed"), report
    assert "thinreduce 7.7," in report and report.count("bit for bit") == 2
