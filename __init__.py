"""Quantized collectives in Triton, on GPUs and natively on the CPU."""

import importlib as _importlib
import typing as _typing

from . import _platform  # noqa: F401
from .configs.algorithm import Algorithm
from .configs.codec import Codec
from .configs.comm import CommConfig
from .configs.engine import ParallelEngineConfig
from .configs.engine_plans import (
    CommPlanConfig,
    CPPlanConfig,
    EPPlanConfig,
    FSDPPlanConfig,
    QuantizeConfig,
    TPPlanConfig,
)
from .configs.nccl_log import read_nccl_log
from .configs.overlap import (
    BulkOverlapCfg,
    PipelineOverlapCfg,
    RingExchangeOverlapCfg,
    TPOverlapCfg,
    TransformerLayerTPOverlapCfg,
)
from .configs.overlap_presets import OVERLAP_PRESETS, overlap_preset
from .configs.results import read_results
from .configs.sharding import ShardingConfigs, ShardingType
from .experiments.model.predict import predict
from .experiments.model_accuracy import accuracy
from .experiments.overlap_best import best_overlap
from .experiments.overlap_sweep import sweep_overlap
from .experiments.sweeps import sweep
from .experiments.tune import tune
from .experiments.workload import WrongResultError
from .kernels.auditing import audit, audit_kernel
from .kernels.catalog import ALGORITHMS, CODECS
from .kernels.packed import Packed, dequantize, quantize, reduce_packed
from .kernels.plan import Plan
from .kernels.reference import (
    error_bound,
    reference_all_gather,
    reference_all_reduce,
    reference_all_reduce_rmsnorm,
    reference_matmul_all_reduce,
    reference_reduce_scatter,
)
from .kernels.signalling import signal, wait, workspace
from .parallel.checking import check, traffic
from .parallel.communicator import Communicator
from .parallel.ddp import DDPState, ddp_hook
from .parallel.errors import CallMismatchError, CommAbortedError, CommError, CommSetupError, CommTimeoutError
from .parallel.feedback import ErrorFeedback
from .parallel.linear import ColumnParallelLinear, RowParallelLinear
from .parallel.mapping import Mapping
from .parallel.ops import all_gather, all_reduce, reduce_scatter
from .parallel.queues import Work
from .parallel.ranks import run_ranks
from .parallel.transformer import ParallelTransformerLayer
from .plots.figures import plot
from .toolchain.audit.report import AuditReport
from .toolchain.check.errors import CheckError, DeadlockError, RaceError
from .toolchain.errors import ToolchainError, UnsupportedOpError
from .toolchain.launcher import launch

if _typing.TYPE_CHECKING:
    from .parallel.counter import CollectiveCounts, count_collectives
    from .parallel.engine.apply import parallelize
    from .parallel.engine.state import ParallelState, parallel_state
    from .parallel.fsdp import quantize_fsdp
    from .parallel.styles import QuantizedRowwiseParallel

# These need DTensor, whose import would add a second to the start of every rank.
_MODULE_OF = {
    "CollectiveCounts": "counter",
    "count_collectives": "counter",
    "parallelize": "engine.apply",
    "ParallelState": "engine.state",
    "parallel_state": "engine.state",
    "quantize_fsdp": "fsdp",
    "QuantizedRowwiseParallel": "styles",
}

__all__ = [
    "ALGORITHMS",
    "CODECS",
    "OVERLAP_PRESETS",
    "Algorithm",
    "AuditReport",
    "BulkOverlapCfg",
    "CPPlanConfig",
    "CallMismatchError",
    "CheckError",
    "Codec",
    "CollectiveCounts",
    "ColumnParallelLinear",
    "CommAbortedError",
    "CommConfig",
    "CommError",
    "CommPlanConfig",
    "CommSetupError",
    "CommTimeoutError",
    "Communicator",
    "DDPState",
    "DeadlockError",
    "EPPlanConfig",
    "ErrorFeedback",
    "FSDPPlanConfig",
    "Mapping",
    "Packed",
    "ParallelEngineConfig",
    "ParallelState",
    "ParallelTransformerLayer",
    "PipelineOverlapCfg",
    "Plan",
    "QuantizeConfig",
    "QuantizedRowwiseParallel",
    "RaceError",
    "RingExchangeOverlapCfg",
    "RowParallelLinear",
    "ShardingConfigs",
    "ShardingType",
    "TPOverlapCfg",
    "TPPlanConfig",
    "ToolchainError",
    "TransformerLayerTPOverlapCfg",
    "UnsupportedOpError",
    "Work",
    "WrongResultError",
    "accuracy",
    "all_gather",
    "all_reduce",
    "audit",
    "audit_kernel",
    "best_overlap",
    "check",
    "count_collectives",
    "ddp_hook",
    "dequantize",
    "error_bound",
    "launch",
    "overlap_preset",
    "parallel_state",
    "parallelize",
    "plot",
    "predict",
    "quantize",
    "quantize_fsdp",
    "read_nccl_log",
    "read_results",
    "reduce_packed",
    "reduce_scatter",
    "reference_all_gather",
    "reference_all_reduce",
    "reference_all_reduce_rmsnorm",
    "reference_matmul_all_reduce",
    "reference_reduce_scatter",
    "run_ranks",
    "signal",
    "sweep",
    "sweep_overlap",
    "traffic",
    "tune",
    "wait",
    "workspace",
]


def __getattr__(name: str) -> _typing.Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f".parallel.{_MODULE_OF[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
