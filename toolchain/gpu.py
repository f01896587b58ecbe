"""A kernel compiled by Triton for an NVIDIA GPU, and its launcher."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.cache import get_cache_manager

from .errors import ToolchainError, naming_the_cache
from .specialization import Specialization

_CHECKSUM = "thinreduce.sha256"
_GENERATIONS = 32


class Gpu(NamedTuple):
    sm_count: int
    threads: int  # That an SM holds.
    shared_bytes: int  # That a block can have.


# A100, L40S, H100 SXM, B200 and RTX 5090.
GPUS = {
    80: Gpu(108, 2048, 163 << 10),
    89: Gpu(142, 1536, 99 << 10),
    90: Gpu(132, 2048, 227 << 10),
    100: Gpu(148, 2048, 227 << 10),
    120: Gpu(170, 1536, 99 << 10),
}


def compile_for_gpu(specialization: Specialization, capability: int) -> CompiledKernel:
    """Compiles down to machine code. This needs no GPU.

    Triton trusts its cache, so each entry gets a checksum here. One that fails it is compiled under a new key.
    """
    source, target = specialization.source(), GPUTarget("cuda", capability, 32)
    with naming_the_cache():
        for source.generation in range(_GENERATIONS):
            try:
                compiled = triton.compile(source, target=target, options=specialization.options())
                cache = get_cache_manager(compiled.hash)
                if source.was_lowered:
                    cache.put(_checksum(compiled), _CHECKSUM, binary=False)
                elif Path(cache.get_file(_CHECKSUM)).read_text() != _checksum(compiled):
                    raise ToolchainError(f"Too many kernels are corrupt: delete {triton.knobs.cache.dir}.")
                break
            except Exception:  # Reading a corrupt entry can raise anything.
                if source.was_lowered or source.generation == _GENERATIONS - 1:
                    raise
    return compiled


def _checksum(compiled: CompiledKernel) -> str:
    return hashlib.sha256(repr((compiled.metadata, sorted(compiled.asm.items()))).encode()).hexdigest()


class _Borrowed(CompiledKernel):
    """A copy that shares a loaded kernel's module, and so must not unload it."""

    def __init__(self, loaded: CompiledKernel, cluster_size: int) -> None:
        self.__dict__.update(vars(loaded))
        warps, _, *others = loaded.packed_metadata
        self.packed_metadata = (warps, cluster_size, *others)

    def __del__(self) -> None:
        pass


class GpuExecutable:
    def __init__(self, specialization: Specialization, device: torch.device) -> None:
        major, minor = torch.cuda.get_device_capability(device)
        self._device, self._cluster_size = device, 1
        self._compiled = compile_for_gpu(specialization, 10 * major + minor)
        with torch.cuda.device(device):
            # Indexing loads the module. That may wait for running kernels, so it must not be left to the launch.
            self._compiled[1, 1, 1]

    def in_clusters(self, size: int) -> "GpuExecutable":
        """The same kernel, launched in thread-block clusters of independent programs. `size` must divide the grid."""
        if size == 1:
            return self
        # Compiling with num_ctas would spread each program over a cluster. Told only to the launcher, it groups them.
        clustered = copy.copy(self)
        clustered._cluster_size, clustered._compiled = size, _Borrowed(self._compiled, size)
        return clustered

    def prepare(
        self,
        grid: tuple[int, int, int],
        arguments: Callable[..., Sequence[Any]],
        tensors: int = 0,
        threads: int = 1,
        while_waiting: Callable[[], None] | None = None,
    ) -> Callable[..., None]:
        """A launch enqueues the kernel on the device's current stream."""
        run = self._compiled[grid[0] // self._cluster_size, grid[1], grid[2]]

        def launch(*given: torch.Tensor) -> None:
            # Given a tensor in place of its address, Triton would ask the driver where it is.
            args = arguments(*[each.data_ptr() for each in given])
            if torch.cuda.current_device() == self._device.index:  # Switching costs microseconds even then.
                run(*args)
                return
            with torch.cuda.device(self._device):
                run(*args)

        return launch
