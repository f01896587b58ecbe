"""What an overlap sweep measures, and one rank's part: it checks, times and traces each GEMM, and the layer."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...configs.comm import CommConfig
from ...configs.formats.results import Row, rounded
from ...configs.overlap.layer import TransformerLayerTPOverlapCfg
from ...configs.overlap.methods import GEMMS, TPOverlapCfg, default_overlap, usable_methods
from ...parallel.communicator import Communicator, gather_values, sibling
from ...parallel.layers.overlap import OverlappedGemm
from ...parallel.layers.transformer import ParallelTransformerLayer
from ..harness.arguments import combinations, require_few_points, require_memory, workspace_bytes
from ..harness.cells import code_digest, codec_cells, message_cells
from ..harness.provenance import measured_row
from ..harness.tolerance import WrongResultError
from ..harness.traces import Traced, trace_round_robin
from .overlap_best import best_overlap
from .overlap_shapes import LayerShape

METHODS = ("bulk", "pipeline", "ring_exchange", "atomic_gemm")
LAYER = "layer"  # In place of a GEMM's name.
Run = Callable[[], Sequence[torch.Tensor]]  # It returns the results that depend on a collective.
_SETTINGS = ("num_sm", "num_splits", "cga_size", "set_sm_margin", "aggregate", "atomic_gemm")
_DEPTH = 4  # A layer's collectives in a row whose roundings may differ, in each direction.


@dataclass(frozen=True)
class Trial:
    """Settings that do the same work, so they are timed round-robin, along with one run with no overlap."""

    gemm: str
    collective: str
    cfgs: tuple[TPOverlapCfg, ...]
    given: TPOverlapCfg | None  # The one of them that the user's config has.


@dataclass(frozen=True)
class OverlapJob:
    name: str  # Of the preset or the file.
    shape: LayerShape
    dtype: torch.dtype
    config: CommConfig
    trials: tuple[Trial, ...]
    iterations: int
    warmup: int
    layer: TransformerLayerTPOverlapCfg | None = None  # If the whole layer is timed too, its config.

    def require_memory(self, ranks: int, device: torch.device) -> None:
        def bytes_per_rank(trial: Trial) -> int:
            (m, k, n), message = self.shape.of(trial.gemm, ranks), self.shape.tokens * self.shape.hidden
            gathered = message if trial.cfgs[0].method == "bulk" else m * n
            checked = gathered if trial.collective == "all_gather" else message // ranks  # Three times, in fp64.
            return (m * k + 2 * (k * n + m * n) + message) * self.dtype.itemsize + 24 * checked

        # The layer holds its weights and activations, and the gradients of both, for two runs at a time.
        widths = sum(map(self.shape.width, ("qkv", "proj", "fc1", "fc2"))) // ranks
        values = 4 * widths * (self.shape.hidden + self.shape.tokens) + 8 * self.shape.tokens * self.shape.hidden
        needed = max([*map(bytes_per_rank, self.trials), values * self.dtype.itemsize if self.layer else 0])
        needed += workspace_bytes(self.widest_config, ranks, device)
        require_memory(needed, ranks, device, "the tokens, the hidden sizes or the chunk size")

    @property
    def settings(self) -> list[tuple[str, TPOverlapCfg]]:
        """All that are measured, each with its GEMM."""
        of_layer = [(gemm, cfg) for gemm, cfg in self.layer.resolved().items() if cfg] if self.layer else []
        return of_layer + [(trial.gemm, cfg) for trial in self.trials for cfg in trial.cfgs]

    @property
    def widest_config(self) -> CommConfig:
        return replace(self.config, num_sm=max(cfg.num_sm for _, cfg in self.settings))

    @property
    def quantized_collectives(self) -> set[str]:
        return {_collective_of(gemm, cfg.method) for gemm, cfg in self.settings if getattr(cfg, "fp8_buf", False)}


def _collective_of(gemm: str, method: str) -> str:
    if method == "bulk":
        return "all_gather" if gemm.endswith("dgrad") else "reduce_scatter"
    return "reduce_scatter" if "pipeline" in usable_methods(gemm) else "all_gather"


def make_trials(
    overlap: TransformerLayerTPOverlapCfg,
    gemms: Sequence[str],
    methods: Sequence[str],
    splits: Sequence[int],
    sms: Sequence[int],
) -> tuple[Trial, ...]:
    require_few_points(len(gemms), len(splits), len(sms))
    trials = []
    for gemm in gemms:
        given = overlap.resolved()[gemm]
        cfgs = dict.fromkeys([*filter(None, [given]), *_variants(gemm, given, methods, splits, sms)])
        for collective in ("all_gather", "reduce_scatter"):
            if same := tuple(cfg for cfg in cfgs if _collective_of(gemm, cfg.method) == collective):
                trials.append(Trial(gemm, collective, same, given if given in same else None))
    return tuple(trials)


def _variants(
    gemm: str, given: TPOverlapCfg | None, methods: Sequence[str], splits: Sequence[int], sms: Sequence[int]
) -> Iterator[TPOverlapCfg]:
    """They keep the given `fp8_buf`: a search for speed must not change what is rounded."""
    for method in usable_methods(gemm):
        base = given if given and given.method == method else default_overlap(gemm, method)
        changes: dict[str, Sequence[int]] = {"num_sm": sms, **({"num_splits": splits} if method == "pipeline" else {})}
        if method != "bulk":
            changes |= {"fp8_buf": [getattr(given, "fp8_buf", False)], "atomic_gemm": [False]}
        variants = [replace(base, **change) for change in combinations(changes)]
        if method in methods:
            yield from variants
        if method == "ring_exchange" and "atomic_gemm" in methods:
            yield from (replace(cfg, atomic_gemm=True) for cfg in variants)  # type: ignore[call-arg]


def measure_overlap(world: Communicator, job: OverlapJob) -> Iterator[list[Row]]:
    """Yields each trial's rows, and then the layer's. Every rank must run it to the end."""
    rows: list[Row] = []
    with sibling(world, job.widest_config) as comm:
        for trial in job.trials:
            rows += (batch := _measure_trial(comm, job, trial))
            yield batch
        if job.layer:
            # Every rank has the same times, so all choose alike.
            best = {"best": best_overlap(rows, job.layer)} if rows else {}
            yield _measure_layer(comm, job, {"given": job.layer, **best})


class _Operands:
    def __init__(self, comm: Communicator, job: OverlapJob, trial: Trial) -> None:
        generator = torch.Generator(comm.device).manual_seed(comm.rank)
        random = functools.partial(torch.randn, generator=generator, dtype=job.dtype, device=comm.device)
        m, k, n = self.shape = job.shape.of(trial.gemm, comm.world_size)
        self.collective, self.is_bulk = trial.collective, trial.cfgs[0].method == "bulk"
        # Each is stored as a layer has it.
        self.a = random(k, m).T if trial.gemm.endswith("wgrad") else random(m, k)
        self.b = (random(n, k).T if trial.gemm.endswith("fprop") else random(k, n)) * k**-0.5
        self.x = random(
            job.shape.tokens // (comm.world_size if self.collective == "all_gather" else 1), job.shape.hidden
        )

    def run(self, gemm: OverlappedGemm) -> Sequence[torch.Tensor]:
        if self.is_bulk:
            return gemm.matmul_overlapped(self.a, self.b, self.collective, self.x)[1:]
        if self.collective == "all_gather":
            return gemm.gather_matmul(self.x, self.b)[:1]
        return [gemm.matmul_scatter(self.a, self.b)]


def _measure_trial(comm: Communicator, job: OverlapJob, trial: Trial) -> list[Row]:
    """The first row has no overlap."""
    operands, sequential = _Operands(comm, job, trial), OverlappedGemm(comm, trial.cfgs[0], overlaps=False)
    gemms = [sequential, *(OverlappedGemm(comm, cfg) for cfg in trial.cfgs)]
    runs: list[Run] = [functools.partial(operands.run, gemm) for gemm in gemms]
    rounding = torch.finfo(job.dtype).eps + operands.shape[1] ** 0.5 * torch.finfo(torch.float32).eps
    names = [f"{trial.gemm} with {cfg}" for cfg in trial.cfgs]
    errors = _verified_errors(comm, names, operands.run(OverlappedGemm(comm, None)), runs, rounding)
    alone = [
        functools.partial(sequential.multiply, operands.a, operands.b),
        functools.partial(getattr(comm, trial.collective), operands.x, config=sequential.traffic),
    ]
    gemm, collective, *traced = trace_round_robin(comm, [*alone, *runs], job.iterations, job.warmup)
    gemm_us, collective_us = gemm.timing.median_us, collective.timing.median_us
    common = _common_cells(comm, job, sequential, operands.x, trial.collective)
    common |= {"gemm": trial.gemm, "shape": "x".join(map(str, operands.shape))}
    common |= {"fp8_buf": int(getattr(trial.cfgs[0], "fp8_buf", False))}
    rows = []
    for cfg, each, error in zip([None, *trial.cfgs], traced, errors, strict=True):
        row = common | _setting_cells(cfg) | _result_cells(each, traced[0], error, gemm_us, collective_us)
        rows.append(row | {"note": "as given" if cfg and cfg == trial.given else None})
    return rows


def _measure_layer(
    comm: Communicator, job: OverlapJob, configs: Mapping[str, TransformerLayerTPOverlapCfg]
) -> list[Row]:
    """The first row has no overlap, and quantizes what the first of `configs` does."""
    shape, generator = job.shape, torch.Generator(comm.device).manual_seed(comm.rank)
    size = 2, shape.tokens // comm.world_size // shape.batch, shape.batch, shape.hidden
    x, gradient = torch.randn(size, generator=generator, dtype=job.dtype, device=comm.device)
    options: dict[str, Any] = {"bias": False, "dtype": job.dtype}
    options |= {"ffn_size": shape.ffn_hidden, "num_kv_heads": shape.num_kv_heads, "gated": shape.gated}
    exact = ParallelTransformerLayer(shape.hidden, shape.num_heads, comm, **options).requires_grad_(not shape.frozen)

    def run_of(overlap: TransformerLayerTPOverlapCfg, no_overlap: Collection[str] = ()) -> Run:
        layer = ParallelTransformerLayer(shape.hidden, shape.num_heads, comm, overlap, no_overlap=no_overlap, **options)
        layer.requires_grad_(not shape.frozen).load_state_dict(exact.state_dict(), assign=True)
        return functools.partial(_step, layer, x, gradient)

    given, *_ = configs.values()
    runs = [run_of(given, GEMMS), *map(run_of, configs.values())]
    rounding = _DEPTH * (torch.finfo(job.dtype).eps + shape.ffn_hidden**0.5 * torch.finfo(torch.float32).eps)
    names = [f"the layer with the {name} settings" for name in configs]
    errors = _verified_errors(comm, names, _step(exact, x, gradient), runs, rounding)
    traced = trace_round_robin(comm, runs, job.iterations, job.warmup)
    gemm_us, collective_us = traced[0].busy_us("gemm"), traced[0].busy_us("all_gather", "reduce_scatter")
    quantizing = [cfg for cfg in given.resolved().values() if getattr(cfg, "fp8_buf", False)]
    gemm = OverlappedGemm(comm, next(iter(quantizing), None))
    common = _common_cells(comm, job, gemm, x, "all_gather") | codec_cells(gemm.traffic)
    common |= {"gemm": LAYER, "collective": None, "shape": f"{shape.tokens}x{shape.hidden}x{shape.ffn_hidden}"}
    common |= {"fp8_buf": int(bool(quantizing))}
    return [
        common | _result_cells(each, traced[0], error, gemm_us, collective_us) | {"method": name}
        for name, each, error in zip(["none", *configs], traced, errors, strict=True)
    ]


def _step(layer: ParallelTransformerLayer, x: torch.Tensor, gradient: torch.Tensor) -> Sequence[torch.Tensor]:
    """The output, and the gradients of the input and of the weights."""
    with torch.enable_grad():
        y = layer(x := x.detach().requires_grad_())
        weights = [weight for weight in layer.parameters() if weight.requires_grad]
        return y.detach(), *torch.autograd.grad(y, [x, *weights], gradient)


def _verified_errors(
    comm: Communicator, names: Sequence[str], exact: Sequence[torch.Tensor], runs: Sequence[Run], rounding: float
) -> list[float]:
    """Overlap may reorder sums and move the codec's groups, but must not err much more than the first run."""

    def error_of(found: torch.Tensor, expected: torch.Tensor) -> float:
        return ((found.double() - expected).norm() / expected.double().norm()).nan_to_num(1e9).item()

    own = [max(map(error_of, run(), exact)) for run in runs]
    errors = list(map(max, zip(*gather_values(comm, own), strict=True)))
    for name, error in zip(names, errors[1:], strict=True):
        if error > 2 * (errors[0] + rounding):
            raise WrongResultError(f"{name} errs by {error:.2e}, and by {errors[0]:.2e} with no overlap")
    return errors


def _common_cells(comm: Communicator, job: OverlapJob, gemm: OverlappedGemm, x: torch.Tensor, collective: str) -> Row:
    count, config = job.shape.tokens * job.shape.hidden, comm.explain(x, gemm.traffic, collective).config
    cells: Row = {"collective": collective, "transport": config.transport}
    cells |= {f"requested_{name}": getattr(job.config, name) for name in ("group_size", "chunk_bytes")}
    cells["code_digest"] = code_digest([job.config])
    row = measured_row(comm, "overlap", implementation="thinreduce", overlap_config=job.name, check="tolerance")
    return row | message_cells(count, job.dtype) | codec_cells(config) | cells


def _result_cells(run: Traced, sequential: Traced, error: float, gemm_us: float, collective_us: float) -> Row:
    hidden = (sequential.timing.median_us - run.timing.median_us) / collective_us
    results = {"gemm_us": gemm_us, "collective_us": collective_us, "hidden_share": hidden, "relative_error": error}
    if not any("matmul" in span.name for span in run.spans):  # A fused launch has no GEMM apart.
        results["gemm_slowdown"] = run.busy_us("gemm") / gemm_us
    return run.cells() | {name: rounded(value) for name, value in results.items()}


def _setting_cells(cfg: TPOverlapCfg | None) -> Row:
    settings = {name: int(getattr(cfg, name)) for name in _SETTINGS if hasattr(cfg, name)}
    return {"method": cfg.method if cfg else "none", **settings}
