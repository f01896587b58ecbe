"""One rank's part in timing a whole transformer layer, forward and backward, under several overlap configs."""

import functools
from collections.abc import Collection, Mapping, Sequence

import torch

from ...configs.formats.results import Row
from ...configs.overlap.layer import TransformerLayerTPOverlapCfg
from ...configs.overlap.methods import GEMMS
from ...parallel.communicator import Communicator
from ...parallel.layers.overlap import OverlappedGemm
from ...parallel.layers.transformer import ParallelTransformerLayer
from ..harness.cells import codec_cells
from ..harness.traces import trace_round_robin
from .overlap_measure import LAYER, OverlapJob, Run, common_cells, result_cells, verified_errors

_DEPTH = 4  # Collectives in a row whose roundings may differ, in each direction.


def measure_layer(
    comm: Communicator, job: OverlapJob, configs: Mapping[str, TransformerLayerTPOverlapCfg]
) -> list[Row]:
    """The first row has no overlap, and quantizes what the first of `configs` does."""
    shape, generator = job.shape, torch.Generator(comm.device).manual_seed(comm.rank)
    size = 2, shape.tokens // comm.world_size // shape.batch, shape.batch, shape.hidden
    x, gradient = torch.randn(size, generator=generator, dtype=job.dtype, device=comm.device)
    exact = _layer(comm, job, None, ())

    def run_of(overlap: TransformerLayerTPOverlapCfg, no_overlap: Collection[str] = ()) -> Run:
        layer = _layer(comm, job, overlap, no_overlap)
        layer.load_state_dict(exact.state_dict(), assign=True)
        return functools.partial(_step, layer, x, gradient)

    given, *_ = configs.values()
    runs = [run_of(given, GEMMS), *map(run_of, configs.values())]
    rounding = _DEPTH * (torch.finfo(job.dtype).eps + shape.ffn_hidden**0.5 * torch.finfo(torch.float32).eps)
    names = [f"the layer with the {name} settings" for name in configs]
    errors = verified_errors(comm, names, _step(exact, x, gradient), runs, rounding)
    traced = trace_round_robin(comm, runs, job.iterations, job.warmup)
    gemm_us, collective_us = traced[0].busy_us("gemm"), traced[0].busy_us("all_gather", "reduce_scatter")
    quantizing = [cfg for cfg in given.resolved().values() if getattr(cfg, "fp8_buf", False)]
    gemm = OverlappedGemm(comm, next(iter(quantizing), None))
    common = common_cells(comm, job, gemm, x, "all_gather") | codec_cells(gemm.traffic)
    common |= {"gemm": LAYER, "collective": None, "shape": f"{shape.tokens}x{shape.hidden}x{shape.ffn_hidden}"}
    common |= {"fp8_buf": int(bool(quantizing))}
    return [
        common | result_cells(each, traced[0], error, gemm_us, collective_us) | {"method": name}
        for name, each, error in zip(["none", *configs], traced, errors, strict=True)
    ]


def _layer(
    comm: Communicator, job: OverlapJob, overlap: TransformerLayerTPOverlapCfg | None, no_overlap: Collection[str]
) -> ParallelTransformerLayer:
    shape = job.shape
    layer = ParallelTransformerLayer(
        shape.hidden,
        shape.num_heads,
        comm,
        overlap,
        no_overlap=no_overlap,
        ffn_size=shape.ffn_hidden,
        num_kv_heads=shape.num_kv_heads,
        gated=shape.gated,
        bias=False,
        dtype=job.dtype,
    )
    return layer.requires_grad_(not shape.frozen)


def _step(layer: ParallelTransformerLayer, x: torch.Tensor, gradient: torch.Tensor) -> Sequence[torch.Tensor]:
    """The output, and the gradients of the input and of the weights."""
    with torch.enable_grad():
        y = layer(x := x.detach().requires_grad_())
        weights = [weight for weight in layer.parameters() if weight.requires_grad]
        return y.detach(), *torch.autograd.grad(y, [x, *weights], gradient)
