"""A sweep of CUDA graph replays skips what a graph cannot capture, and goes on."""

import torch
from helpers import in_processes

import thinreduce as tr
from thinreduce.experiments.harness import timer
from thinreduce.experiments.sweeps.bandwidth import Batch, Job, measure


def test_points_that_a_graph_cannot_capture_are_skipped():
    configs = tuple(tr.CommConfig("int8", transport=name) for name in ("process_group", "symmetric_memory"))
    job = Job("size", (Batch(4096, torch.bfloat16, configs, True),), "sum", 1, 0, True, None, "gaussian")

    def rank(rank):
        timer._as_graph = lambda comm, run, times: run
        with tr.Communicator(device="cpu") as comm:
            (rows,) = measure(comm, job)
        return [(row["implementation"], row["status"], row.get("note") or "") for row in rows]

    expected = [
        ("thinreduce", "skipped", "a CUDA graph cannot capture the process_group transport"),
        ("thinreduce", "ok", ""),
        ("gloo", "skipped", "a CUDA graph cannot capture Gloo"),
    ]
    assert in_processes(rank, 2, 120) == [expected] * 2
