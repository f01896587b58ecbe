"""Quantized collectives in Triton, on GPUs and natively on the CPU."""

from .configs.algorithm import Algorithm
from .configs.codec import Codec
from .configs.comm import CommConfig
from .kernels.catalog import ALGORITHMS, CODECS
from .kernels.packed import Packed, dequantize, quantize, reduce_packed
from .kernels.plan import Plan
from .kernels.reference import error_bound, reference_all_reduce
from .kernels.signalling import signal, wait, workspace
from .parallel.communicator import Communicator
from .parallel.errors import CallMismatchError, CommAbortedError, CommError, CommTimeoutError
from .parallel.queues import Work
from .parallel.ranks import run_ranks
from .toolchain.errors import ToolchainError, UnsupportedOpError
from .toolchain.launcher import launch
