"""Runs a test's body in one process per rank, each with a GPU and a process group.

A process that has used CUDA cannot fork, and a new one takes seconds to import PyTorch. So a server forks the ranks,
and each loads the test's file again.
"""

import datetime
import faulthandler
import functools
import inspect
import multiprocessing
import multiprocessing.connection
import os
import runpy
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

_TIMEOUT_S, _AFTER_A_FAILURE_S = 240, 8
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "thinreduce", "torch._dynamo", "torch.distributed.fsdp"])


class Outcome(NamedTuple):
    status: int
    output: str


def on_gpus(ranks=None, **settings):
    """Makes a test of a body that every rank runs. By default each GPU has a rank, and there must be two."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            assert_success(run_processes(body, arguments, ranks, **settings))

        return pytest.mark.processes(pytest.mark.gpus(ranks or 2)(test))

    return decorate


def assert_success(outcomes):
    report = "\n".join(f"rank {rank} exited with {status}:\n{output}" for rank, (status, output) in enumerate(outcomes))
    assert not any(status for status, _ in outcomes), report


def run_processes(body, arguments, ranks=None, device="cuda", environment=(), makes_group=True):
    """Each rank's `Outcome` of `body(**arguments)`. Without `makes_group`, the body calls `init_process_group`."""
    ranks = ranks or max(2, torch.cuda.device_count())
    with tempfile.TemporaryDirectory() as folder:
        job = place_of(body), arguments, device, makes_group
        shared = {**os.environ, "WORLD_SIZE": str(ranks), "RANKS_FOLDER": folder, **dict(environment)}
        processes = [
            _CONTEXT.Process(target=_rank, args=(*job, shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))))
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            _join(processes)
        finally:
            for process in filter(lambda each: each.pid, processes):
                process.kill()
                process.join()
        return [Outcome(each.exitcode, Path(folder, f"{rank}.log").read_text()) for rank, each in enumerate(processes)]


def place_of(body):
    return inspect.getfile(inspect.unwrap(body)), body.__name__


def body_at(file, name):
    return inspect.unwrap(runpy.run_path(file, run_name=Path(file).stem)[name])


def init_process_group(backend, **settings):
    rank, ranks, folder = (os.environ[name] for name in ("RANK", "WORLD_SIZE", "RANKS_FOLDER"))
    settings.setdefault("timeout", datetime.timedelta(seconds=100))
    dist.init_process_group(backend, f"file://{folder}/store", rank=int(rank), world_size=int(ranks), **settings)


def _join(processes):
    deadline = time.monotonic() + _TIMEOUT_S + 5
    while (running := [each.sentinel for each in processes if each.is_alive()]) and time.monotonic() < deadline:
        multiprocessing.connection.wait(running, 0.1)
        if any(each.exitcode for each in processes):
            deadline = min(deadline, time.monotonic() + _AFTER_A_FAILURE_S)


def _rank(place, arguments, device, makes_group, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    log = os.open(f"{environment['RANKS_FOLDER']}/{environment['RANK']}.log", os.O_CREAT | os.O_WRONLY)
    os.dup2(log, 1), os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.dump_traceback_later(_TIMEOUT_S, exit=True)
    torch.set_num_threads(1)
    backend = "gloo"
    if device == "cuda":
        torch.cuda.set_device(int(environment["RANK"]) % torch.cuda.device_count())
        torch.cuda.init()  # Otherwise a device mesh would choose the GPU by LOCAL_RANK.
        if torch.cuda.device_count() >= int(environment["WORLD_SIZE"]):
            backend = "nccl"
        else:
            # NCCL rejects two ranks on one GPU. The processes are time-sliced, which is slow but makes progress.
            os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    if makes_group:
        init_process_group(backend)
    torch.manual_seed(0)
    body_at(*place)(**arguments)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
