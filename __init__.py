"""Quantized collectives in Triton, on GPUs and natively on the CPU."""

import importlib as _importlib
import typing as _typing

from . import _platform  # noqa: F401
from .configs.algorithm import Algorithm
from .configs.backend import BackendOptions
from .configs.codec import Codec
from .configs.comm import CommConfig
from .configs.engine.config import ParallelEngineConfig
from .configs.engine.plans import (
    CommPlanConfig,
    CPPlanConfig,
    EPPlanConfig,
    FSDPPlanConfig,
    QuantizeConfig,
    TPPlanConfig,
)
from .configs.formats.nccl_log import read_nccl_log
from .configs.formats.results import read_results
from .configs.overlap.layer import TransformerLayerTPOverlapCfg
from .configs.overlap.methods import BulkOverlapCfg, PipelineOverlapCfg, RingExchangeOverlapCfg, TPOverlapCfg
from .configs.overlap.presets import OVERLAP_PRESETS, overlap_preset
from .configs.sharding import ShardingConfigs, ShardingType
from .experiments.harness.tolerance import WrongResultError
from .experiments.model.predict import predict
from .experiments.sweeps.accuracy import accuracy
from .experiments.sweeps.bandwidth import sweep
from .experiments.sweeps.overlap import sweep_overlap
from .experiments.sweeps.overlap_best import best_overlap
from .experiments.sweeps.tune import tune
from .kernels.codecs.calibration import channel_scales
from .kernels.launch.audit import audit, audit_kernel
from .kernels.launch.catalog import ALGORITHMS, CODECS
from .kernels.launch.packed import Packed, dequantize, quantize, reduce_packed
from .kernels.launch.plan import Plan
from .kernels.reference import (
    error_bound,
    reference_all_gather,
    reference_all_reduce,
    reference_all_reduce_rmsnorm,
    reference_all_to_all,
    reference_matmul_all_reduce,
    reference_reduce_scatter,
)
from .kernels.signalling import signal, wait, workspace
from .kernels.tagged import receive_tagged, send_tagged
from .parallel.checking import check, emulate, traffic
from .parallel.communicator import Communicator
from .parallel.error_feedback import ErrorFeedback
from .parallel.errors import CallMismatchError, CommAbortedError, CommError, CommSetupError, CommTimeoutError
from .parallel.exactness import exact
from .parallel.integrations.backend import registration as _backend
from .parallel.integrations.backend.registration import backend_report
from .parallel.integrations.backend.report import BackendReport
from .parallel.integrations.custom_ops import all_gather, all_reduce, all_to_all, reduce_scatter
from .parallel.integrations.ddp import DDPState, ddp_hook
from .parallel.layers.linear import ColumnParallelLinear, RowParallelLinear
from .parallel.layers.transformer import ParallelTransformerLayer
from .parallel.mapping import Mapping
from .parallel.run_ranks import run_ranks
from .parallel.transport.work import Work
from .plots.figures import plot
from .toolchain.audit.report import AuditReport
from .toolchain.check.errors import CheckError, DeadlockError, RaceError
from .toolchain.errors import ToolchainError, UnsupportedOpError
from .toolchain.launcher import launch

if _typing.TYPE_CHECKING:
    from .parallel.engine.parallelize import parallelize
    from .parallel.engine.state import ParallelState, parallel_state
    from .parallel.integrations.calibration import calibrate, load_channel_scales, save_channel_scales
    from .parallel.integrations.count_collectives import CollectiveCounts, count_collectives
    from .parallel.integrations.dtensor_styles import QuantizedRowwiseParallel
    from .parallel.integrations.fsdp import quantize_fsdp

_backend.register()

# These need DTensor, whose import would add a second to the start of every rank.
_MODULE_OF = {
    "calibrate": "integrations.calibration",
    "load_channel_scales": "integrations.calibration",
    "save_channel_scales": "integrations.calibration",
    "CollectiveCounts": "integrations.count_collectives",
    "count_collectives": "integrations.count_collectives",
    "parallelize": "engine.parallelize",
    "ParallelState": "engine.state",
    "parallel_state": "engine.state",
    "quantize_fsdp": "integrations.fsdp",
    "QuantizedRowwiseParallel": "integrations.dtensor_styles",
}

__all__ = [
    "ALGORITHMS",
    "CODECS",
    "OVERLAP_PRESETS",
    "Algorithm",
    "AuditReport",
    "BackendOptions",
    "BackendReport",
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
    "all_to_all",
    "audit",
    "audit_kernel",
    "backend_report",
    "best_overlap",
    "calibrate",
    "channel_scales",
    "check",
    "count_collectives",
    "ddp_hook",
    "dequantize",
    "emulate",
    "error_bound",
    "exact",
    "launch",
    "load_channel_scales",
    "overlap_preset",
    "parallel_state",
    "parallelize",
    "plot",
    "predict",
    "quantize",
    "quantize_fsdp",
    "read_nccl_log",
    "read_results",
    "receive_tagged",
    "reduce_packed",
    "reduce_scatter",
    "reference_all_gather",
    "reference_all_reduce",
    "reference_all_reduce_rmsnorm",
    "reference_all_to_all",
    "reference_matmul_all_reduce",
    "reference_reduce_scatter",
    "run_ranks",
    "save_channel_scales",
    "send_tagged",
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
