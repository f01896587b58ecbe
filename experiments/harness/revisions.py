"""Times this checkout's all-reduce against that of another git revision, each in two processes of its own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import revision_worker
from .processes import Rank
from .timer import Timing, burst_length, shuffled_rounds
from .tolerance import WrongResultError

_CHECKOUT = Path(__file__).resolve().parents[2]


class Point(NamedTuple):
    size_bytes: int
    codec: str
    part: str = "whole"  # Or "python", or "python, new output".


def resolve_revision(revision: str) -> str:
    """Its commit."""
    if not (_CHECKOUT / ".git").exists():
        raise ValueError(f"comparing with a revision needs a git checkout, and {_CHECKOUT} is not one")
    found = _git("rev-parse", "--verify", "--short", "--end-of-options", f"{revision}^{{commit}}")
    if found.returncode:
        raise ValueError(f"git finds no revision {revision!r} in {_CHECKOUT}: {found.stderr.decode().strip()}")
    return found.stdout.decode().strip()


def time_against(commit: str, points: Sequence[Point], iterations: int) -> Iterator[tuple[Timing, Timing]]:
    """For each point, that revision's timing and ours."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        _export(commit, Path(folder, "thinreduce"))
        # Its kernels' cache keys hold this folder's name, so they would only litter the usual cache.
        theirs = {"PYTHONPATH": folder, "TRITON_CACHE_DIR": f"{folder}/cache"}
        sides = {
            name: cleanup.enter_context(_workers(f"{folder}/store{index}", variables))
            for index, (name, variables) in enumerate({f"revision {commit}": theirs, "this checkout": {}}.items())
        }
        for size, codec in dict.fromkeys(point[:2] for point in points):
            for name, ranks in sides.items():
                if not all(_ask(name, ranks, "check", size, codec)):
                    raise WrongResultError(f"in {name}, {size} bytes in {codec} differ from the reference")
        for point in points:
            samples: dict[str, list[Any]] = {name: [] for name in sides}
            for name in shuffled_rounds(list(sides), iterations):
                samples[name].append(_ask(name, sides[name], "sample", *point, burst_length(point.size_bytes, "cpu")))
            before, after = (Timing.of_ranks(np.array(taken).swapaxes(0, 1)) for taken in samples.values())
            yield before, after


def _git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", "-C", _CHECKOUT, *arguments], capture_output=True)


def _export(commit: str, folder: Path) -> None:
    folder.mkdir()
    if (archive := _git("archive", commit)).returncode:
        raise ValueError(f"git cannot export revision {commit}: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    if not (folder / "__init__.py").exists():  # Python would go on to import this checkout in its place.
        raise ValueError(f"revision {commit} does not hold the package")


@contextmanager
def _workers(store: str, variables: Mapping[str, str]) -> Iterator[list[Rank]]:
    threads = str(max(1, len(os.sched_getaffinity(0)) // 2))
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": threads, **os.environ, **variables}
    with ExitStack() as cleanup:
        ranks = []
        for rank in range(2):
            ours, theirs = Pipe()
            cleanup.callback(ours.close)
            with theirs:
                command = [sys.executable, "-P", revision_worker.__file__, str(theirs.fileno()), str(rank), store]
                process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True)
            ranks.append(Rank(rank, process, ours))
            cleanup.callback(ranks[-1].end)
        yield ranks


def _ask(name: str, ranks: Sequence[Rank], *request: object) -> list[Any]:
    """It takes the answers as they come, because the peer of a rank that has died may never give one."""
    waiting: dict[Any, Rank] = {rank.connection: rank for rank in ranks}
    answers = {}
    try:
        for connection in waiting:
            connection.send(request)
        while waiting:
            for rank in map(waiting.pop, wait(list(waiting))):
                answers[rank.number] = next(rank)
    except (RuntimeError, ConnectionError) as error:
        raise ChildProcessError(f"a process that times {name} has ended: {error}") from None
    return [answers[rank.number] for rank in ranks]
