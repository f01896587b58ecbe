"""Quantized collectives in Triton, on GPUs and natively on the CPU."""

from . import _platform  # noqa: F401
from .configs.algorithm import Algorithm
from .configs.codec import Codec
from .configs.comm import CommConfig
from .configs.overlap import (
    BulkOverlapCfg,
    PipelineOverlapCfg,
    RingExchangeOverlapCfg,
    TPOverlapCfg,
    TransformerLayerTPOverlapCfg,
)
from .configs.overlap_presets import OVERLAP_PRESETS, overlap_preset
from .configs.results import read_results
from .experiments.model_accuracy import accuracy
from .experiments.overlap_best import best_overlap
from .experiments.overlap_sweep import sweep_overlap
from .experiments.sweeps import sweep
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
from .parallel.errors import CallMismatchError, CommAbortedError, CommError, CommSetupError, CommTimeoutError
from .parallel.feedback import ErrorFeedback
from .parallel.linear import ColumnParallelLinear, RowParallelLinear
from .parallel.mapping import Mapping
from .parallel.queues import Work
from .parallel.ranks import run_ranks
from .parallel.transformer import ParallelTransformerLayer
from .plots.figures import plot
from .toolchain.audit.report import AuditReport
from .toolchain.check.errors import CheckError, DeadlockError, RaceError
from .toolchain.errors import ToolchainError, UnsupportedOpError
from .toolchain.launcher import launch

__all__ = [
    "ALGORITHMS",
    "CODECS",
    "OVERLAP_PRESETS",
    "Algorithm",
    "AuditReport",
    "BulkOverlapCfg",
    "CallMismatchError",
    "CheckError",
    "Codec",
    "ColumnParallelLinear",
    "CommAbortedError",
    "CommConfig",
    "CommError",
    "CommSetupError",
    "CommTimeoutError",
    "Communicator",
    "DeadlockError",
    "ErrorFeedback",
    "Mapping",
    "Packed",
    "ParallelTransformerLayer",
    "PipelineOverlapCfg",
    "Plan",
    "RaceError",
    "RingExchangeOverlapCfg",
    "RowParallelLinear",
    "TPOverlapCfg",
    "ToolchainError",
    "TransformerLayerTPOverlapCfg",
    "UnsupportedOpError",
    "Work",
    "WrongResultError",
    "accuracy",
    "audit",
    "audit_kernel",
    "best_overlap",
    "check",
    "dequantize",
    "error_bound",
    "launch",
    "overlap_preset",
    "plot",
    "quantize",
    "read_results",
    "reduce_packed",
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
    "wait",
    "workspace",
]
