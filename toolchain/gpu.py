"""A kernel compiled by Triton for an NVIDIA GPU, and its launcher."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from .specialization import Specialization


def compile_for_gpu(specialization: Specialization, capability: int) -> CompiledKernel:
    """Compiles down to machine code. This needs no GPU."""
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(specialization.source(), target=target, options=specialization.options())


class _Borrowed(CompiledKernel):
    """A copy that shares a loaded kernel's module, and so must not unload it."""

    def __init__(self, loaded: CompiledKernel) -> None:
        self.__dict__.update(vars(loaded))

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
        clustered._cluster_size, clustered._compiled = size, _Borrowed(self._compiled)
        warps, _, *others = self._compiled.packed_metadata
        clustered._compiled.packed_metadata = (warps, size, *others)
        return clustered

    def __call__(
        self,
        grid: tuple[int, int, int],
        args: Sequence[Any],
        threads: int = 1,
        while_waiting: Callable[[], None] | None = None,
    ) -> None:
        """Enqueues the kernel on the device's current stream. The last two arguments concern only the CPU."""
        run = self._compiled[grid[0] // self._cluster_size, grid[1], grid[2]]
        if torch.cuda.current_device() == self._device.index:  # Switching costs microseconds even then.
            run(*args)
            return
        with torch.cuda.device(self._device):
            run(*args)
