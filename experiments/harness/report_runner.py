"""Runs commands under a deadline, and keeps a report and an archive of their output that survive any kill.

The commands are children of a supervisor process in a session of its own, which holds a pipe from the caller. However
the caller ends, the pipe closes, and the supervisor kills every descendant and finishes the report. Both files are
replaced atomically as output arrives, so they are also whole when the supervisor itself is killed.

It imports only the standard library, so the report starts at once, and even where PyTorch cannot be imported.
"""

import codecs
import contextlib
import ctypes
import io
import json
import os
import queue
import resource
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

REPORT, ARCHIVE = "report.md", "report.tar.gz"
FILES = "files"  # What the steps write to this folder of the scratch folder goes into the archive.
_TICK_S = 0.1
_RESERVE_S = 3.0  # Of the deadline, for killing the last step and writing the files.
_KILL_WITHIN_S = 10.0  # A process that is stuck in a driver may never exit.
_KEPT_CHARACTERS = 500_000  # Of the start of a step's output, and of its end.
_VERDICTS = {0: "passed", 5: "NO TEST RAN"}  # The second is pytest's exit status for that.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Step:
    name: str
    title: str
    command: list[str]
    # They run first, in parallel, only to fill Triton's cache. Their verdicts do not count.
    warmups: list[list[str]] = field(default_factory=list)
    required: bool = False  # If it fails, no later step runs.


@dataclass
class Run:
    title: str
    steps: list[Step]
    out: str
    scratch: str  # An existing folder, which is removed at the end.
    cwd: str
    environment: dict[str, str]
    deadline_s: float
    jobs: int
    started: float = field(default_factory=time.monotonic)


def run_supervised(run: Run) -> int:
    """Returns 0 if every step passed, 128 plus its number after a signal, and otherwise 1. Call it from a script."""
    inherited = _descendants()
    _adopt_orphans()
    received = _note_stop_signals()
    command = [sys.executable, "-P", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as supervisor:
        assert supervisor.stdin
        with contextlib.suppress(BrokenPipeError):
            supervisor.stdin.write(json.dumps(asdict(run)).encode() + b"\n")
            supervisor.stdin.flush()
        while supervisor.poll() is None and not received:
            time.sleep(_TICK_S)
    # These two matter only if the supervisor was killed.
    _kill_descendants(spare=inherited)
    shutil.rmtree(run.scratch, ignore_errors=True)
    return 128 + received[0] if received else int(supervisor.returncode != 0)


def step_limit(deadline_s: float, left_s: float, steps_left: int) -> float:
    """A third of the deadline, so that a hang leaves time for the other steps, or an equal share if that is more."""
    return min(left_s, max(deadline_s / 3, left_s / steps_left))


@dataclass
class _Result:
    step: Step
    verdict: str = "not run"
    seconds: float = 0.0
    output: str = ""


class _Report:
    """The two files, and the copy on standard output."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.results = [_Result(step) for step in run.steps]
        # A thread prints, so that a reader who has stopped cannot hold up the deadline.
        self._unprinted: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._printer = threading.Thread(target=self._print, daemon=True)
        self._printer.start()

    def add(self, result: _Result, text: str) -> None:
        result.output += text
        if len(result.output) > 2 * _KEPT_CHARACTERS:
            result.output = f"{result.output[:_KEPT_CHARACTERS]}\n[...]\n{result.output[-_KEPT_CHARACTERS:]}"
        self._save()  # First, so that whatever was printed is in the files.
        self._unprinted.put(text)

    def close(self) -> None:
        self._save()
        folder = Path(self._run.out)
        self._unprinted.put(f"\n{self._summary()}\nPlease read {folder / REPORT}, and send us {folder / ARCHIVE}.\n")
        self._unprinted.put("")
        self._printer.join(1)

    def _print(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._unprinted.get().encode():
                while data:
                    data = data[os.write(1, data) :]

    def _summary(self) -> str:
        rows = [f"| {each.step.name:<12} | {each.verdict:<12} | {each.seconds:7.0f} |\n" for each in self.results]
        return "| Step         | Verdict      | Seconds |\n|---|---|---|\n" + "".join(rows)

    def _save(self) -> None:
        text = f"# {self._run.title}\n\n{self._summary()}"
        for each in self.results:
            if each.output:
                text += f"\n## {each.step.title}: {each.verdict}\n\n````\n{each.output.strip()}\n````\n"
        for folder, short in ((self._run.cwd, "."), (os.path.expanduser("~"), "~")):
            text = text.replace(f"{folder}/", f"{short}/") if folder != "/" else text
        members = {REPORT: text.encode()}
        for path in sorted(Path(self._run.scratch, FILES).iterdir()):
            with contextlib.suppress(OSError):  # A step may be replacing it.
                members.setdefault(path.name, path.read_bytes())
        for name, data in ((ARCHIVE, _archive(members)), (REPORT, members[REPORT])):
            partial = Path(self._run.out, ".partial")
            partial.write_bytes(data)
            partial.replace(partial.with_name(name))


def _archive(members: dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(data), int(time.time())
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


class _Supervisor:
    def __init__(self, run: Run) -> None:
        self._run, self._report, self._received = run, _Report(run), _note_stop_signals()
        # All commands write to one pipe. Unlike a file, it slows down one that prints without end.
        self._reader, self._writer = os.pipe()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def run_steps(self) -> bool:
        run, results = self._run, self._report.results
        end = run.started + run.deadline_s - min(_RESERVE_S, run.deadline_s / 10)
        try:
            for index, result in enumerate(results):
                if self._is_interrupted() or (left_s := end - time.monotonic()) <= 0:
                    break
                self._run_step(result, step_limit(run.deadline_s, left_s, len(results) - index))
                if result.step.required and result.verdict == "FAILED":
                    break
        finally:
            _kill_descendants()
            self._report.close()
        return all(result.verdict == "passed" for result in results)

    def _run_step(self, result: _Result, limit_s: float) -> None:
        step, started = result.step, time.monotonic()
        result.verdict = "UNFINISHED"  # It stays in the report if this process is killed.
        self._report.add(result, f"\n== {step.name}, within {limit_s:.0f} s\n$ {shlex.join(step.command)}\n")
        if step.warmups:
            self._warm_up(result, started + limit_s / 2)
        process = self._start(step.command)
        while process.poll() is None and self._follow(result, started + limit_s):
            result.seconds = time.monotonic() - started
        if process.poll() is not None:
            verdict = _VERDICTS.get(process.returncode, "FAILED")
        elif self._is_interrupted():
            verdict = "INTERRUPTED"
        else:
            verdict = "TIMED OUT"
            process.send_signal(signal.SIGABRT)  # Python's fault handler prints where each thread is.
            time.sleep(2 * _TICK_S)
        process.kill()
        _kill_descendants()
        self._copy_output(result)
        result.verdict, result.seconds = verdict, time.monotonic() - started
        status = f" with exit status {process.returncode}" if verdict == "FAILED" else ""
        self._report.add(result, f"== {step.name}: {verdict}{status}, after {result.seconds:.0f} s\n")

    def _warm_up(self, result: _Result, end: float) -> None:
        waiting, started = list(result.step.warmups), time.monotonic()
        processes: list[subprocess.Popen[bytes]] = []
        while self._follow(result, end):
            running = sum(process.poll() is None for process in processes)
            if waiting and running < self._run.jobs:
                processes.append(self._start(waiting.pop(0), stdout=subprocess.DEVNULL))
            elif not running:
                break
        done = f"{sum(process.poll() == 0 for process in processes)} of {len(result.step.warmups)} warm-up runs"
        _kill_descendants()
        self._report.add(result, f"Compiled in parallel: {done} finished in {time.monotonic() - started:.0f} s.\n")

    def _start(self, command: Sequence[str], stdout: int | None = None) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            command,
            cwd=self._run.cwd,
            env={**self._run.environment, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.DEVNULL,
            stdout=stdout or self._writer,
            stderr=self._writer,
        )

    def _follow(self, result: _Result, end: float) -> bool:
        """Copies a moment's output, and says whether the step may go on."""
        time.sleep(_TICK_S)
        self._copy_output(result)
        return time.monotonic() < end and not self._is_interrupted()

    def _copy_output(self, result: _Result) -> None:
        if _is_readable(self._reader) and (text := self._decoder.decode(os.read(self._reader, 1 << 20))):
            self._report.add(result, text)

    def _is_interrupted(self) -> bool:
        # The caller sends nothing after the run, so its pipe is readable only when it is closed.
        return bool(self._received) or _is_readable(sys.stdin.fileno())


def _is_readable(descriptor: int) -> bool:
    return bool(select.select([descriptor], [], [], 0)[0])


def _note_stop_signals() -> list[int]:
    """Returns the list that they are added to. A hang-up stays ignored under nohup."""
    received: list[int] = []
    for number in _STOP_SIGNALS:
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):
            signal.signal(number, lambda number, _: received.append(number))
    return received


def _adopt_orphans() -> None:
    """Keeps every process that a step starts a descendant, even in another session and after its parent has died."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _descendants(spare: Collection[int] = ()) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError):
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(pid)
    family = [os.getpid()]
    for pid in family:
        family += [child for child in children.pop(pid, []) if child not in spare]
    return family[1:]


def _kill_descendants(spare: Collection[int] = ()) -> None:
    end = time.monotonic() + _KILL_WITHIN_S
    while (pids := _descendants(spare)) and time.monotonic() < end:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)


def _supervise(fields: dict[str, Any]) -> int:
    run = Run(steps=[Step(**step) for step in fields.pop("steps")], **fields)
    _adopt_orphans()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A step that is aborted must not write gigabytes.
    try:
        Path(run.scratch, FILES).mkdir(exist_ok=True)
        return 0 if _Supervisor(run).run_steps() else 1
    finally:
        shutil.rmtree(run.scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(_supervise(json.loads(sys.stdin.readline())))
