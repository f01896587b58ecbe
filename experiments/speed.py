"""The headline benchmark: speed against the baseline, scaling with length, and the first call's compile time.

python experiments/speed.py [--out FILE.csv]
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from unittest import mock

import torch

import thinreduce as tr
from thinreduce.configs.units import format_bytes
from thinreduce.experiments.processes import on_processes
from thinreduce.experiments.timer import Timed, time_in_turn

_INT8 = tr.CommConfig(codec="int8")


def against_baseline(out: str | None) -> None:
    rows = tr.sweep("size", device="cpu", ranks=2, iterations=60, out=out, progress=False)
    print(f"2 processes, bf16, measured on {rows[0]['hardware']}\n{rows[0]['versions']}\n")
    for baseline in (row for row in rows if row["implementation"] == "gloo"):
        ours = [row for row in rows if row["size_bytes"] == baseline["size_bytes"] and row["codec"]]
        ratios = [f"{row['codec']} {baseline['time_us'] / row['time_us']:5.2f}x" for row in ours]
        print(f"{format_bytes(baseline['size_bytes']):>8}: Gloo {baseline['time_us']:8.0f} us   " + "   ".join(ratios))


def scaling(comm: tr.Communicator) -> Iterator[str]:
    """Every length goes through one communicator, and so through one workspace."""
    x = torch.randn(1 << 19).bfloat16().repeat(640)
    out = torch.empty_like(x)
    sizes = [mebibytes << 20 for mebibytes in (1, 10, 40, 160, 640)]

    def reduce_prefix(size: int) -> Timed:
        return Timed(lambda: comm.all_reduce(x[: size // 2], out=out[: size // 2], config=_INT8))

    timings = time_in_turn(comm, [reduce_prefix(size) for size in sizes], sizes[-1], iterations=9, warmup=1)
    for size, timing in zip(sizes, timings, strict=True):
        used = comm.explain(x[: size // 2], _INT8).workspace_bytes
        yield (
            f"{format_bytes(size):>8}: int8 {timing.median_us / (size >> 20):5.0f} us per MiB, "
            f"using {format_bytes(used)} of a {format_bytes(comm.workspace_bytes)} workspace"
        )


def first_call(comm: tr.Communicator) -> Iterator[str]:
    comm._gather(None)
    started = time.perf_counter()
    comm.all_reduce(torch.randn(1 << 16).bfloat16())
    slowest = max(comm._gather(time.perf_counter() - started))
    yield f"first call with an empty cache, {comm.world_size} processes: {slowest:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", help="where to save the rows of the comparison")
    against_baseline(parser.parse_args().out)
    print("", *on_processes(scaling, 2, "cpu"), "", sep="\n")
    for ranks in (2, 8):
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
            print(*on_processes(first_call, ranks, "cpu"))


if __name__ == "__main__":
    # The ranks' processes look these functions up by module name, which must not be __main__.
    from thinreduce.experiments import speed

    speed.main()
