"""One of the two ranks that time a revision, for `revisions.py`.

It runs as a script against any revision of the package, so it uses only the public API and imports no sibling.
"""

import ctypes
import functools
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.connection import Connection
from unittest import mock

import torch
import torch.distributed as dist

import thinreduce as tr


def without_kernels() -> AbstractContextManager[object]:
    """The C function that runs a kernel returns at once, in calls whose communicator first makes them in here."""
    from thinreduce.toolchain.host.executable import load_runtime

    # The first argument points at a null handle, so strlen returns 0, which means that the launch is done.
    return mock.patch.object(load_runtime(), "tr_start", ctypes.CDLL(None).strlen)


class _Worker:
    def __init__(self) -> None:
        self._comm, self._python_only = tr.Communicator(device="cpu"), tr.Communicator(device="cpu")
        self._calls: dict[tuple[int, str, str], Callable[[], object]] = {}

    def check(self, size: int, codec: str) -> bool:
        """Whether the call gives the bits of this revision's reference."""
        inputs, out = _tensors(size)
        x, config = inputs[self._comm.rank], tr.CommConfig(codec=codec)
        comm, python_only = self._comm, self._python_only
        self._calls[size, codec, "whole"] = call = lambda: comm.all_reduce(x, out=out, config=config)
        self._calls[size, codec, "python"] = lambda: python_only.all_reduce(x, out=out, config=config)
        self._calls[size, codec, "python, new output"] = lambda: python_only.all_reduce(x, config=config)
        out.fill_(torch.nan)
        call()
        return torch.equal(out, tr.reference_all_reduce(inputs, config))

    def sample(self, size: int, codec: str, part: str, burst: int) -> tuple[float, bool]:
        """Microseconds per call, and whether this thread was preempted."""
        call = self._calls[size, codec, part]
        context = nullcontext if part == "whole" else without_kernels
        with context():
            for _ in range(max(2, burst)):  # The other revision has had the caches, and calls alternate between halves.
                call()
        self._comm.barrier()
        with context():
            switches, started = resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw, time.perf_counter()
            for _ in range(burst):
                call()
            elapsed = time.perf_counter() - started
            is_preempted = resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw > switches
        self._comm.barrier()  # An earlier answer would wake the parent while the peer is still being timed.
        return elapsed * 1e6 / burst, is_preempted


@functools.cache
def _tensors(size: int) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Both ranks' inputs, and an output."""
    inputs = [torch.randn(size // 2, generator=torch.Generator().manual_seed(rank)).bfloat16() for rank in range(2)]
    return inputs, torch.empty_like(inputs[0])


def _serve(parent: Connection, rank: int, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    worker, cores = _Worker(), sorted(os.sched_getaffinity(0))
    # The ranks sleep between samples, and could otherwise both wake on one core.
    os.sched_setaffinity(0, cores[rank * len(cores) // 2 : (rank + 1) * len(cores) // 2] or cores)
    with suppress(EOFError, ConnectionError):  # The parent is gone.
        while True:
            method, *arguments = parent.recv()
            parent.send(("item", getattr(worker, method)(*arguments)))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
