"""What a group that quantizes every sum adds to a call that stays exact: an all-reduce of one float, vs. on Gloo.

python experiments/backend_overhead.py
"""

import functools
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

import thinreduce as tr
from thinreduce.experiments.harness.processes import on_processes
from thinreduce.experiments.harness.script import Script
from thinreduce.parallel.transport.topology import processor_name


def time_calls(world: tr.Communicator, iterations: int) -> Iterator[tuple[str, float, float]]:
    """The median microseconds to issue a call, and to complete it. The two groups take turns."""
    wrapped, x = dist.new_group(backend="thinreduce", pg_options=tr.BackendOptions()), torch.zeros(1)
    groups = {"gloo": dist.new_group(backend="gloo"), "thinreduce": wrapped}
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in groups}
    for _ in range(iterations):
        for name, group in groups.items():
            start = time.perf_counter()
            work = dist.all_reduce(x, group=group, async_op=True)
            issued = time.perf_counter()
            work.wait()
            del work  # Or the other group's call would pay for freeing it.
            samples[name].append((issued - start, time.perf_counter() - start))
    for name, pairs in samples.items():
        issue, complete = (1e6 * statistics.median(column) for column in zip(*pairs, strict=True))
        yield name, issue, complete


def compare(iterations: int) -> None:
    print(f"Measured on {processor_name(torch.device('cpu'))}, with 2 processes")
    for name, issue, complete in on_processes(functools.partial(time_calls, iterations=iterations), 2, "cpu"):
        print(f"{name:<12}{issue:6.1f} us to issue, {complete:6.1f} us to complete")


if __name__ == "__main__":
    Script(__doc__, iterations=5000).run(compare)
