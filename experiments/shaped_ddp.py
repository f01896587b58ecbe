"""A DDP step that is bound by a slow link, with our hook vs. PyTorch's bf16 compression and vs. no hook.

    sudo .venv/bin/python experiments/shaped_ddp.py [--rate 1gbit] [--out FILE.csv]

Like shaped_link.py, it needs root and iproute2.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import thinreduce as tr
from thinreduce.configs.formats.results import Row
from thinreduce.experiments.harness.provenance import measured_row
from thinreduce.experiments.harness.timer import Timed, time_round_robin
from thinreduce.experiments.shaped_link import link_script, shaped_rows
from thinreduce.parallel.communicator import sibling

_LAYERS, _WIDTH, _BATCH = 8, 1024, 8
_BASELINE = "bf16_compress_hook"


def time_steps(world: tr.Communicator, codecs: list[str], iterations: int) -> Iterator[list[Row]]:
    """A step is the forward pass, the backward pass and SGD."""

    def step_with(state: Any, hook: Any) -> Timed:
        model = nn.Sequential(*(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(_LAYERS)))
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = torch.optim.SGD(model.parameters())
        if hook:
            # DDP rejects the bf16 hook by its name unless NCCL is there, although Gloo sums bf16 too.
            ddp.register_comm_hook(state, lambda state, bucket: hook(state, bucket))
        x = torch.randn(_BATCH, _WIDTH)

        def step() -> None:
            optimizer.zero_grad()
            ddp(x).square().mean().backward()
            optimizer.step()

        return Timed(step)

    communicators = [sibling(world, tr.CommConfig(codec, transport="process_group")) for codec in codecs]
    labels = [{"implementation": _BASELINE}, {"implementation": "no_hook"}]
    labels += [{"implementation": "thinreduce", "codec": codec} for codec in codecs]
    steps = [step_with(None, bf16_compress_hook), step_with(None, None)]
    steps += [step_with(comm, tr.ddp_hook) for comm in communicators]
    common = {"size_bytes": 4 * _LAYERS * _WIDTH * (_WIDTH + 1), "dtype": "float32"}
    timings = zip(labels, time_round_robin(world, steps, None, iterations, warmup=2), strict=True)
    yield [measured_row(world, "ddp", **common, **label, **timing.cells()) for label, timing in timings]
    for comm in communicators:
        comm.close()


def compare(rate: str, out: str | None, iterations: int, codec: str) -> None:
    task = functools.partial(time_steps, codecs=codec.split(","), iterations=iterations)
    baseline, *_ = rows = shaped_rows(task, rate, out)
    print(f"{baseline['size_bytes'] / 1e6:.1f} MB of fp32 gradients, measured on {baseline['hardware']}")
    for row in rows:
        speed = baseline["time_us"] / row["time_us"]
        print(f"{row['codec'] or row['implementation']:<20}{row['time_us'] / 1e3:6.1f} ms per step  {speed:.2f}x")


if __name__ == "__main__":
    script = link_script(__doc__, iterations=15)
    script.add_argument("--codec", default="int8,fp8_e4m3,int8_hadamard,int4")
    script.run(compare)
