"""A collective over a slow network: two ranks in network namespaces, joined by a link shaped with `tc tbf`.

    sudo .venv/bin/python experiments/shaped_link.py [--rate 1gbit] [--collective all_reduce] [--out FILE.csv]

It needs root and iproute2. It touches only the namespaces that it makes, and removes them.
"""

import functools
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from thinreduce.configs.comm import CODEC_NAMES, CommConfig
from thinreduce.configs.formats.results import Row
from thinreduce.configs.units import format_bytes, parse_bytes
from thinreduce.experiments.harness.arguments import require_memory
from thinreduce.experiments.harness.processes import Task, on_processes
from thinreduce.experiments.harness.recorder import Recorder, Table
from thinreduce.experiments.harness.script import Script
from thinreduce.experiments.sweeps.batches import Batch, Job
from thinreduce.experiments.sweeps.measured import measure

_DEVICE = "shaped"
_COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")


@contextmanager
def shaped_pair(rate: str) -> Iterator[list[list[str]]]:
    """Yields, for each end of the link, the command that runs a program there."""
    if missing := [tool for tool in ("ip", "tc") if shutil.which(tool) is None]:
        raise OSError(f"`{missing[0]}` was not found: install iproute2, and run as root.")
    names = [f"thinreduce-{os.getpid()}-{end}" for end in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")  # The link goes with it.
        _run(f"ip -n {names[0]} link add {_DEVICE} type veth peer name {_DEVICE} netns {names[1]}")
        for end, name in enumerate(names):
            _run(f"ip -n {name} address add 10.0.0.{end + 1}/24 dev {_DEVICE}")
            _run(f"ip -n {name} link set {_DEVICE} up")
            _run(f"ip -n {name} link set lo up")
            _run(f"tc -n {name} qdisc add dev {_DEVICE} root tbf burst 128kb latency 50ms rate", rate)
        yield [["ip", "netns", "exec", name, "env", f"GLOO_SOCKET_IFNAME={_DEVICE}"] for name in names]


def _run(command: str, *more: str) -> None:
    done = subprocess.run([*command.split(), *more], capture_output=True, text=True)
    if done.returncode:
        denied = "not permitted" in done.stderr or "denied" in done.stderr
        advice = " This benchmark lacks the privileges to make network namespaces: run it as root." if denied else ""
        raise OSError(f"`{' '.join([command, *more])}` failed: {done.stderr.strip()}.{advice}")


def shaped_rows(task: Task, rate: str, out: str | None = None, table: Table | None = None) -> list[Row]:
    """Runs `task` at both ends of a link, and returns the rows that it yields. `out` and `table` are a `Recorder`'s."""
    recorder = Recorder(out, table=table)
    with recorder, shaped_pair(rate) as ends, closing(on_processes(task, 2, "cpu", ends)) as batches:
        for batch in batches:
            recorder.add([row | {"hardware": f"{row['hardware']}, {rate} link shaped by tc"} for row in batch])
    return recorder.rows


def link_script(docstring: str | None, iterations: int) -> Script:
    script = Script(docstring, iterations)
    script.add_argument("--rate", default="1gbit", help="in tc's units")
    script.add_argument("--out", help="where to save the rows")
    return script


def compare(rate: str, out: str | None, iterations: int, size: int, collective: str, codec: str) -> None:
    configs = tuple(CommConfig(name, transport="process_group") for name in codec.split(","))
    if size < 2:
        raise ValueError("--size is less than one element")
    require_memory((2 + len(configs)) * size, 2, torch.device("cpu"), "--size")
    batch = Batch(size, torch.bfloat16, configs, with_baselines=True, collective=collective)
    job = Job("size", (batch,), iterations=iterations, warmup=2)
    *_, baseline = rows = shaped_rows(functools.partial(measure, job=job), rate, out)
    if skipped := [row["note"] for row in rows if row["status"] != "ok"]:
        raise ValueError(skipped[0])
    subject = f"{collective} of {format_bytes(size)} of bf16"
    print(f"{subject}, measured on {baseline['hardware']}\n{baseline['versions']}")
    exact_bytes = size if collective == "all_reduce" else size / 2  # That a rank must send.
    for row in rows:
        limit = f" of a possible {exact_bytes / row['wire_bytes']:.2f}" if row["wire_bytes"] else ""
        speed = f"{row['time_us'] / 1e3:6.1f} ms  {baseline['time_us'] / row['time_us']:.2f}x{limit}"
        print(f"{row['codec'] or 'gloo':<14}{speed}")


if __name__ == "__main__":
    script = link_script(__doc__, iterations=15)
    script.add_argument("--size", type=parse_bytes, default=16 << 20)
    script.add_argument("--collective", choices=_COLLECTIVES, default="all_reduce")
    script.add_argument("--codec", default=",".join(CODEC_NAMES))
    script.run(compare)
