"""One GEMM and its collective, run the way an overlap config says. Tensors are matrices, with a row per token."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ...configs.comm import AUTO_QUANTIZER, ClusteredConfig
from ...configs.overlap.methods import PipelineOverlapCfg, RingExchangeOverlapCfg, TPOverlapCfg
from ...configs.units import cdiv
from ...kernels.launch.catalog import codecs_of
from ...kernels.launch.collectives import ALL_GATHER, COLLECTIVES, REDUCE_SCATTER
from ...kernels.launch.plan import LaunchDescriptor
from ..communicator import Communicator, dispatcher_of, end_process_on_failure, matmul
from ..transport.topology import fit_clusters
from .gemm import GemmRunner
from .ring_exchange import parts_per_chunk, ring_gather_matmul, ring_matmul_scatter


class OverlappedGemm:
    """With no `cfg` the two run one after the other. So they do without `overlaps`, but `fp8_buf` still counts.

    Attributes:
        traffic: The config of the collective's calls.
    """

    def __init__(self, comm: Communicator, cfg: TPOverlapCfg | None, overlaps: bool = True) -> None:
        end_process_on_failure(comm)
        self.comm, self._asked = comm, cfg
        self._cfg = cfg if overlaps and comm.world_size > 1 else None
        settings = dict(vars(comm.config))
        if not getattr(cfg, "fp8_buf", False):
            settings |= {"codec": "none", "group_size": None, "gather_codec": None}
        elif comm.config.codec == "auto":
            settings["codec"] = AUTO_QUANTIZER  # fp8_buf has made the choice.
        if self._cfg:
            settings |= {"num_sm": self._cfg.num_sm, "cga_size": self._cfg.cga_size}
        self.traffic = ClusteredConfig(**settings)
        self._aggregates = getattr(self._cfg, "aggregate", False) and comm.world_size % 2 == 0
        margin = self._cfg.num_sm if self._cfg and self._cfg.set_sm_margin else 0
        self.multiply = GemmRunner(comm, min(margin, dispatcher_of(comm).resources.max_sm - 1))

    def gather_matmul(self, x: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`all_gather(x) @ b`, and the gathered rows."""
        if fused := self._fused("all_gather", x.shape, x.dtype):
            return matmul(self.comm, ALL_GATHER, x, b, fused)
        if self._cfg:
            return ring_gather_matmul(self.multiply, x, b, self.traffic, self._aggregates)
        gathered = self.comm.all_gather(x, config=self.traffic)
        return self.multiply(gathered, b), gathered

    def matmul_scatter(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """`reduce_scatter(a @ b)`."""
        if fused := self._fused("reduce_scatter", torch.Size((len(a), b.shape[1])), a.dtype):
            return matmul(self.comm, REDUCE_SCATTER, a, b, fused)
        if isinstance(self._cfg, RingExchangeOverlapCfg):
            return ring_matmul_scatter(self.multiply, a, b, self.traffic)
        if not isinstance(self._cfg, PipelineOverlapCfg):
            return self.comm.reduce_scatter(self.multiply(a, b), config=self.traffic)
        out, splits = a.new_empty(len(a) // self.comm.world_size, b.shape[1]), self._splits(b.shape[1])
        works = [
            self.comm.reduce_scatter(self.multiply(a, columns), config=self.traffic, async_op=True)
            for columns in b.tensor_split(splits, dim=1)
        ]
        # Each piece is put in place here, while later ones travel, so that the next call never waits for a copy.
        for work, columns in zip(works, out.tensor_split(splits, dim=1), strict=True):
            columns.copy_(work.wait())
        return out

    def matmul_overlapped(
        self, a: torch.Tensor, b: torch.Tensor, collective: str, x: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`a @ b`, and an "all_gather" or "reduce_scatter" of `x`, on which it does not depend."""
        result = getattr(self.comm, collective)(x, config=self.traffic, async_op=bool(self._cfg))
        return self.multiply(a, b), result.wait() if self._cfg else result

    def explain(self, collective: str, tokens: int, hidden: int, dtype: torch.dtype) -> str:
        """What runs when the collective's larger tensor is [tokens, hidden], and each field that is not honoured."""
        ranks, cfg = self.comm.world_size, self._cfg
        shape = torch.Size((tokens // ranks if collective == "all_gather" else tokens, hidden))
        fused = self._fused_plan(collective, shape, dtype)
        if fused and fused.gemm:
            summary = f"{collective} and GEMM in one launch of {fused.gemm.programs} program(s)"
            notes = list(self._notes_on_fused(collective, fused))
        else:
            summary, plan = self._unfused(collective, tokens // ranks, hidden, dtype)
            notes = [f"atomic_gemm: {fused.reasons[0]}"] if fused else []
            notes += self._notes_on_launches(plan) if cfg else []
        if getattr(cfg, "aggregate", False) and (collective != "all_gather" or not self._aggregates):
            notes.append("aggregate: not used, because it needs an all-gather over an even number of ranks")
        codec = codecs_of(self.traffic)[collective == "all_gather"]
        quantizes = codec.bits is not None and ranks > 1
        if getattr(self._asked, "fp8_buf", False) and not quantizes:
            notes.append("fp8_buf: not used, because the communicator has one rank or the codec none")
        traffic = codec.name if quantizes else "unquantized"
        return "\n  - ".join([f"{cfg.method if cfg else 'no overlap'}: {summary}, {traffic}", *notes])

    def _splits(self, columns: int) -> int:
        assert isinstance(self._cfg, PipelineOverlapCfg)
        return max(1, min(self._cfg.num_splits, columns))

    def _fused_plan(self, collective: str, shape: torch.Size, dtype: torch.dtype) -> LaunchDescriptor | None:
        if not getattr(self._cfg, "atomic_gemm", False):
            return None
        # In a reduce-scatter the GEMM's own programs send its tiles, so there are as many as the device holds.
        config = self.traffic if collective == "all_gather" else replace(self.traffic, num_sm=None)
        return dispatcher_of(self.comm).gemm_plan(COLLECTIVES[collective], shape, dtype, config)

    def _fused(self, collective: str, shape: torch.Size, dtype: torch.dtype) -> ClusteredConfig | None:
        """The config of the one launch, if that is asked for and possible."""
        plan = self._fused_plan(collective, shape, dtype)
        return replace(self.traffic, num_sm=plan.config.num_sm) if plan and plan.gemm else None

    def _unfused(self, collective: str, rows: int, hidden: int, dtype: torch.dtype) -> tuple[str, LaunchDescriptor]:
        """A summary, and the plan of the largest call. `rows` is one rank's share."""
        ranks, cfg = self.comm.world_size, self._cfg
        if isinstance(cfg, RingExchangeOverlapCfg):
            doubled = self._aggregates and collective == "all_gather"
            parts = 1 if doubled else parts_per_chunk(ranks, rows)
            hops = ranks // 2 if doubled else (ranks - 1) * parts
            rows = 2 * rows if doubled and ranks > 2 else rows // parts
            summary, collective = (
                f"{collective} in {hops} step(s) of {rows} tokens, each overlapped with a GEMM",
                "permute",
            )
        elif isinstance(cfg, PipelineOverlapCfg):
            splits = self._splits(hidden)
            hidden = cdiv(hidden, splits)
            summary = f"{splits} GEMM(s) of {hidden} features, each reduce-scattered during the next"
        else:
            summary = f"{collective} overlapped with the GEMM" if cfg else f"{collective} and GEMM sequentially"
        numel = rows * hidden * (ranks if collective == "reduce_scatter" else 1)
        plan = dispatcher_of(self.comm).plan(COLLECTIVES[collective], numel, dtype, self.traffic)
        return summary + (f", on {plan.config.num_sm} program(s)" if plan.config.num_sm else ""), plan

    def _notes_on_launches(self, plan: LaunchDescriptor) -> Iterator[str]:
        assert self._cfg
        yield from (reason for reason in plan.reasons if reason.startswith("num_sm"))
        if plan.config.num_sm:
            yield from self._note_on_clusters(plan.config.num_sm)
        elif self._cfg.cga_size > 1:
            yield "cga_size: not used, because the process group launches the transfers"
        if (
            self.comm.device.type == "cuda"
            and isinstance(self._cfg, RingExchangeOverlapCfg)
            and plan.config.num_sm == 1
        ):
            yield "num_sm: programs move the chunks, where TransformerEngine uses the copy engine, so try more than 1"
        if self._cfg.set_sm_margin and self.comm.device.type == "cpu":
            yield "set_sm_margin: not used, because on a CPU the operating system shares out the cores"

    def _notes_on_fused(self, collective: str, plan: LaunchDescriptor) -> Iterator[str]:
        yield from (reason for reason in plan.reasons if reason.startswith("num_sm"))
        assert plan.gemm
        yield from self._note_on_clusters(plan.gemm.programs)
        if collective == "all_gather":
            yield f"set_sm_margin: implied, since {plan.config.num_sm} program(s) move rows and the others multiply"
            if self._aggregates:
                yield "aggregate: not used, because every rank's rows arrive together"
        else:
            unused = "num_splits, num_sm" if isinstance(self._cfg, PipelineOverlapCfg) else "num_sm"
            yield f"{unused}, set_sm_margin: not used, because each program sends the tiles that it multiplies"

    def _note_on_clusters(self, programs: int) -> Iterator[str]:
        if reason := fit_clusters(self.traffic, programs, self.comm.device)[1]:
            yield f"cga_size: not used, because {reason}"
