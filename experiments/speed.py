"""The headline benchmark: speed vs. other libraries, Python's share of a call, scaling, and the first call.

    python experiments/speed.py [--out FILE.csv]
    python experiments/speed.py --against REVISION

Gloo and a plain copy always run. So do DeepSpeed and MPICH if they are installed: pip install ".[deepspeed,mpi]"
DeepSpeed needs AVX-512. --against needs only a git checkout: it compares this tree with another revision instead.
"""

import argparse
import functools
import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import thinreduce as tr
from thinreduce.configs.formats.results import ResultsFile, Row
from thinreduce.configs.units import format_bytes
from thinreduce.experiments.harness.processes import on_processes
from thinreduce.experiments.harness.provenance import describe_versions
from thinreduce.experiments.harness.ranks import is_first_rank, run_on_ranks
from thinreduce.experiments.harness.recorder import Recorder
from thinreduce.experiments.harness.revision_worker import without_kernels
from thinreduce.experiments.harness.revisions import Point, resolve_revision, time_against
from thinreduce.experiments.harness.script import Script
from thinreduce.experiments.harness.timer import Timed, time_round_robin
from thinreduce.experiments.sweeps.baselines import Baseline, library_baselines
from thinreduce.experiments.sweeps.batches import Job, make_batches
from thinreduce.experiments.sweeps.deepspeed_baseline import build_deepspeed, deepspeed_baseline
from thinreduce.experiments.sweeps.measured import measure
from thinreduce.parallel.communicator import gather_values
from thinreduce.toolchain.host.build import cpu_info

_INT8 = tr.CommConfig(codec="int8")
_CODECS = ("int8", "fp8_e4m3", "int8_hadamard", "none")
_SIZES = (16 << 10, 1 << 20, 16 << 20)
_ITERATIONS = 60


def peers_of(comm: tr.Communicator, x: torch.Tensor, *call: str, deepspeed: Path | str) -> dict[str, Baseline | str]:
    """A copy is the limit for a separate output, since each rank must at least read its input and write that."""
    out = torch.empty_like(x)
    others = {"deepspeed": deepspeed_baseline(comm, x, deepspeed), "copy": Baseline(Timed(lambda: out.copy_(x)), None)}
    return library_baselines(comm, x, *call) | others


def against_peers(out: str | None, deepspeed: Path | str) -> None:
    """Joins the ranks that there are, or else starts two."""
    batches = make_batches("size", "cpu", {torch.bfloat16: list(_SIZES)}, {"codec": _CODECS}, ["all_reduce"])
    job, peers = Job("size", batches, iterations=_ITERATIONS), functools.partial(peers_of, deepspeed=deepspeed)
    with Recorder(out) as recorder:
        run_on_ranks(functools.partial(measure, job=job, baselines=peers), 2, torch.device("cpu"), recorder.add)
    if is_first_rank():
        print(*describe(recorder.rows), sep="\n")


def describe(rows: list[Row]) -> Iterator[str]:
    yield f"2 processes, bf16, measured on {rows[0]['hardware']}\n{rows[0]['versions']}"
    yield "Each peer's time, and our speed over the peer's:"
    skipped = {row["implementation"]: row["note"] for row in rows if row["status"] != "ok"}
    peers = [row for row in rows if not row["codec"] and row["status"] == "ok"]
    for peer in sorted(peers, key=lambda row: row["implementation"]):
        ours = [row for row in rows if row["size_bytes"] == peer["size_bytes"] and row["codec"]]
        ratios = "   ".join(f"{row['codec']} {peer['time_us'] / row['time_us']:5.2f}x" for row in ours)
        yield f"{format_bytes(peer['size_bytes']):>8}: {peer['implementation']:<10}{peer['time_us']:8.1f} us   {ratios}"
    yield from (f"{name} is skipped, because {reason}" for name, reason in skipped.items())
    yield describe_dropped([row["iterations"] for row in rows if row["status"] == "ok"])


def describe_dropped(kept: list[int]) -> str:
    taken = _ITERATIONS * len(kept)
    return f"{taken - sum(kept)} of {taken} samples were dropped, because a rank was preempted"


def against_revision(revision: str) -> Iterator[str]:
    commit, kept = resolve_revision(revision), []
    points = {f"{format_bytes(size):>8}: {codec}": Point(size, codec) for size in _SIZES for codec in _CODECS}
    points["  Python: with out="] = Point(_SIZES[0], _CODECS[0], "python")
    points["  Python: new output"] = Point(_SIZES[0], _CODECS[0], "python, new output")
    yield f"2 processes, bf16, measured on {cpu_info('model name')}\n{describe_versions(torch.device('cpu'))}"
    yield f"The time of revision {commit}, ours, and our speed over that revision's:"
    for label, (theirs, ours) in zip(points, time_against(commit, list(points.values()), _ITERATIONS), strict=True):
        yield f"{label:<24}{theirs.median_us:8.1f} us{ours.median_us:9.1f} us{theirs.median_us / ours.median_us:7.2f}x"
        kept += [int(each.kept.sum()) for each in (theirs, ours)]
    yield describe_dropped(kept)


def as_mpi_rank(folder: Path, out: str | None) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    dist.init_process_group("gloo", f"file://{folder}/store", rank=world.rank, world_size=world.size)
    against_peers(out, pickle.loads((folder / "deepspeed").read_bytes()))
    dist.destroy_process_group()


def python_time(comm: tr.Communicator) -> Iterator[str]:
    """A whole call, except that the C function which runs the kernel returns at once."""
    x = torch.randn(8192).bfloat16()
    out = torch.empty_like(x)
    with without_kernels():
        calls = [
            Timed(lambda: comm.all_reduce(x, out=out, config=_INT8)),
            Timed(lambda: comm.all_reduce(x, config=_INT8)),
        ]
        given, new = time_round_robin(comm, calls, x.nbytes, iterations=500, warmup=50)
    yield f"Python in a warm call: {given.median_us:.1f} us with out=, and {new.median_us:.1f} us with a new output"


def scaling(comm: tr.Communicator) -> Iterator[str]:
    """Every length goes through one communicator, and so through one workspace."""
    x = torch.randn(1 << 19).bfloat16().repeat(640)
    out = torch.empty_like(x)
    sizes = [mebibytes << 20 for mebibytes in (1, 10, 40, 160, 640)]

    def reduce_prefix(size: int) -> Timed:
        return Timed(lambda: comm.all_reduce(x[: size // 2], out=out[: size // 2], config=_INT8))

    timings = time_round_robin(comm, [reduce_prefix(size) for size in sizes], sizes[-1], iterations=9, warmup=1)
    for size, timing in zip(sizes, timings, strict=True):
        used = comm.explain(x[: size // 2], _INT8).workspace_bytes
        yield (
            f"{format_bytes(size):>8}: int8 {timing.median_us / (size >> 20):5.0f} us per MiB, "
            f"using {format_bytes(used)} of a {format_bytes(comm.workspace_bytes)} workspace"
        )


def first_call(comm: tr.Communicator) -> Iterator[str]:
    gather_values(comm, None)
    started = time.perf_counter()
    comm.all_reduce(torch.randn(1 << 16).bfloat16())
    slowest = max(gather_values(comm, time.perf_counter() - started))
    yield f"first call with an empty cache, {comm.world_size} processes: {slowest:.1f} s"


def run(out: str | None, against: str | None, mpi_store: str | None) -> None:
    if against is not None:
        for line in against_revision(against):
            print(line, flush=True)
        return
    if mpi_store:
        as_mpi_rank(Path(mpi_store), out)
        return
    if out:
        ResultsFile(out)  # It raises if the file exists or cannot be written.
    deepspeed = build_deepspeed()
    mpiexec = shutil.which("mpiexec.gforker", path=f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}")
    if mpiexec and importlib.util.find_spec("mpi4py"):
        threads = str(max(1, len(os.sched_getaffinity(0)) // 2))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "deepspeed").write_bytes(pickle.dumps(deepspeed))
            command = [sys.executable, __file__, "--mpi-store", folder, *(["--out", out] if out else [])]
            environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": threads, **os.environ}
            if subprocess.run([mpiexec, "-n", "2", *command], env=environment).returncode:
                raise RuntimeError("the comparison failed under MPICH")
    else:
        against_peers(out, deepspeed)
    print("", *on_processes(python_time, 2, "cpu"), "", *on_processes(scaling, 2, "cpu"), "", sep="\n")
    for ranks in (2, 8):
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
            print(*on_processes(first_call, ranks, "cpu"))


if __name__ == "__main__":
    script = Script(__doc__)
    either = script.add_mutually_exclusive_group()
    either.add_argument("--out", help="where to save the rows of the comparison")
    either.add_argument("--against", metavar="REVISION", help="only compare with this git revision of thinreduce")
    script.add_argument("--mpi-store", help=argparse.SUPPRESS)
    script.run(run)
