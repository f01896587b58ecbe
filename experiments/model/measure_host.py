"""Measures the host's costs of a call over a process group, between two processes of this node.

    python -m thinreduce.experiments.model.measure_host [--device cuda] [--record]

With --record, the model uses the result from then on.
"""

import functools
import json
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ...configs.comm import CommConfig
from ...configs.formats.atomic_write import replace_file
from ...kernels.launch.collectives import ALL_REDUCE
from ...kernels.launch.resources import default_tile
from ...parallel.communicator import Communicator, dispatcher_of, sibling
from ...parallel.transport.process_group.pipeline import Pipeline, Scratch
from ..harness.checked_calls import CheckedCalls
from ..harness.processes import on_processes
from ..harness.provenance import measured_row
from ..harness.script import Script
from ..harness.timer import Timed, time_round_robin
from .host_costs import RECORD, HostCosts

_RANKS, _CHUNKS, _EXCHANGES_PER_CHUNK = 2, 8, 2


def measure(world: Communicator, iterations: int) -> Iterator[HostCosts]:
    """The chunks have one tile per rank, so that their bytes take no time to speak of."""
    config = CommConfig("int8", "two_shot", "process_group", chunk_bytes=1)
    length = _CHUNKS * _RANKS * default_tile(world.device.type, 1)
    x = torch.linspace(-1, 1, length, dtype=torch.bfloat16, device=world.device)
    with sibling(world, config, tuning=False) as comm:
        CheckedCalls(comm).run("all_reduce", [x.cpu()] * _RANKS, x=x)
        calls = [Timed(functools.partial(comm.all_reduce, each)) for each in (x[:0], x)]
        timings = time_round_robin(comm, [*calls, Timed(_without_a_backend(comm, x))], x.nbytes, iterations, warmup=2)
        row = measured_row(comm, "host")
    (empty_us, full_us, python_us), exchanges = (each.median_us for each in timings), _CHUNKS * _EXCHANGES_PER_CHUNK
    costs = round(empty_us), round((full_us - empty_us) / exchanges), round(python_us / exchanges)
    yield HostCosts(*costs, row["device"], row["source"], row["hardware"], row["versions"])


def _without_a_backend(comm: Communicator, x: torch.Tensor) -> Callable[[], None]:
    """The same chunks and launches, with no packet moved and no call compared."""

    def nothing(*_: object) -> None:
        pass

    subgroup: Any = SimpleNamespace(size=_RANKS, prepare=nothing, expect=lambda *_: lambda sent: nothing)
    comparison: Any = SimpleNamespace(start=nothing, finish=nothing)
    plan = dispatcher_of(comm).plan(ALL_REDUCE, len(x), x.dtype, None)
    pipeline = Pipeline(plan, [subgroup], comm.rank, None, (), Scratch(comm.device), (True, True))
    return functools.partial(pipeline.run, comparison, x, torch.empty_like(x), ())


def report(device: str, iterations: int, record: bool) -> None:
    if device == "cuda" and torch.cuda.device_count() < _RANKS:
        raise ValueError(f"--device cuda needs {_RANKS} GPUs")
    (costs,) = on_processes(functools.partial(measure, iterations=iterations), _RANKS, device)
    print(f"{costs}\n{costs.versions}")
    if record:
        replace_file(RECORD, (json.dumps(costs._asdict(), indent=1) + "\n").encode())


if __name__ == "__main__":
    script = Script(__doc__, iterations=100)
    script.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    script.add_argument("--record", action="store_true", help=f"overwrite {RECORD}")
    script.run(report)
