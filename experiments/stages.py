"""Each stage's bandwidth on one device, vs. a plain copy.

    python experiments/stages.py [--device cuda] [--size 256M] [--codec int8]

Bandwidth counts the bytes that a kernel reads and writes, so a stage that is bound by memory matches the copy.
"""

import functools
from collections.abc import Iterator, Sequence

import torch

import thinreduce as tr
from thinreduce.configs.units import cdiv, format_bytes, parse_bytes
from thinreduce.experiments.harness.arguments import require_memory
from thinreduce.experiments.harness.provenance import describe_versions
from thinreduce.experiments.harness.script import Script
from thinreduce.experiments.harness.timer import Timed, time_round_robin
from thinreduce.kernels.context import NO_CONTEXT
from thinreduce.kernels.launch.packed import stage_wire
from thinreduce.kernels.launch.stage_kernels import bind_dequantize, bind_quantize, bind_reduce
from thinreduce.toolchain.host.build import cpu_info

_SUMMANDS = 4


def stages(x: torch.Tensor, config: tr.CommConfig) -> Iterator[tuple[str, Timed, int]]:
    """Each stage with the bytes that it moves, once its result has been checked."""
    wire, out = stage_wire(config, x.dtype, x.device.type), torch.empty_like(x)
    sums = x.new_empty(1, cdiv(len(x), wire.TILE), wire.PACKET_BYTES, dtype=torch.uint8)
    quantize, dequantize = bind_quantize(x, 0, wire, NO_CONTEXT), bind_dequantize(out, 0, wire, NO_CONTEXT)
    reduce = bind_reduce(sums, None, wire, NO_CONTEXT)
    quantize(x[None], sums, 0, 0)
    stacked = torch.cat([sums] * _SUMMANDS)
    for name, run, nbytes in [
        ("quantize", lambda: quantize(x[None], sums, 0, 0), x.nbytes + sums.nbytes),
        ("reduce", lambda: reduce(stacked, sums, 0, 0), stacked.nbytes + sums.nbytes),
        ("dequantize", lambda: dequantize(sums, out[None], 0, 0), sums.nbytes + out.nbytes),
    ]:
        run()
        yield name, Timed(run), nbytes
    head = slice(1 << 20)
    if not torch.equal(out[head].cpu(), tr.reference_all_reduce([x[head].cpu()] * _SUMMANDS, config)):
        raise tr.WrongResultError(f"the stages of {config.codec} differ from the reference")


def measure(comm: tr.Communicator, size: int, codecs: Sequence[str]) -> None:
    if size < 2:
        raise ValueError("--size is less than one element")
    require_memory((3 + _SUMMANDS) * size, 1, comm.device, "--size")
    x = torch.randn(size // 2, device=comm.device).bfloat16()
    copy = torch.empty_like(x)
    on_gpu = comm.device.type == "cuda"
    hardware = torch.cuda.get_device_name(comm.device) if on_gpu else f"CPU: {cpu_info('model name', 'Model')}"
    print(f"{format_bytes(size)} of bf16, measured on {hardware}\n{describe_versions(comm.device)}")
    for codec in codecs:
        points = [("copy", Timed(lambda: copy.copy_(x)), 2 * size), *stages(x, tr.CommConfig(codec=codec))]
        # On a GPU, graphs keep Python's launch time out of the result.
        timings = time_round_robin(comm, [timed for _, timed, _ in points], size, iterations=20, warmup=3, graph=on_gpu)
        rates = [nbytes / timing.median_us / 1e3 for (_, _, nbytes), timing in zip(points, timings, strict=True)]
        cells = [
            f"{name} {rate:6.1f} GB/s ({rate / rates[0]:4.0%})"
            for (name, _, _), rate in zip(points, rates, strict=True)
        ]
        print(f"{codec:<14}" + "   ".join(cells))


def run(device: str, size: int | None, codec: str | None) -> None:
    size = size or (64 << 20 if device == "cpu" else 256 << 20)
    tr.run_ranks(functools.partial(measure, size=size, codecs=[codec] if codec else list(tr.CODECS)), 1, device)


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    script.add_argument("--size", type=parse_bytes, help="default: 256M on a GPU, 64M on the CPU")
    script.add_argument("--codec", choices=list(tr.CODECS), help="default: all of them")
    script.run(run)
