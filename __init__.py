"""Quantized collectives in Triton, on GPUs and natively on the CPU."""

from .configs.algorithm import Algorithm
from .configs.codec import Codec
from .configs.comm import CommConfig
from .configs.results import read_results
from .experiments.sweeps import sweep
from .experiments.workload import WrongResultError
from .kernels.catalog import ALGORITHMS, CODECS
from .kernels.packed import Packed, dequantize, quantize, reduce_packed
from .kernels.plan import Plan
from .kernels.reference import error_bound, reference_all_reduce
from .kernels.signalling import signal, wait, workspace
from .parallel.communicator import Communicator
from .parallel.errors import CallMismatchError, CommAbortedError, CommError, CommSetupError, CommTimeoutError
from .parallel.queues import Work
from .parallel.ranks import run_ranks
from .plots.figures import plot
from .toolchain.errors import ToolchainError, UnsupportedOpError
from .toolchain.launcher import launch

__all__ = [
    "ALGORITHMS",
    "CODECS",
    "Algorithm",
    "CallMismatchError",
    "Codec",
    "CommAbortedError",
    "CommConfig",
    "CommError",
    "CommSetupError",
    "CommTimeoutError",
    "Communicator",
    "Packed",
    "Plan",
    "ToolchainError",
    "UnsupportedOpError",
    "Work",
    "WrongResultError",
    "dequantize",
    "error_bound",
    "launch",
    "plot",
    "quantize",
    "read_results",
    "reduce_packed",
    "reference_all_reduce",
    "run_ranks",
    "signal",
    "sweep",
    "wait",
    "workspace",
]
