"""Triton's real CUDA launcher passes our nested arguments as the compiled kernel declares them.

The driver is a stand-in that records the launch, so this needs no GPU, and shows nothing about running on one.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl


@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of PyTorch would load the stand-in too")
@pytest.mark.integration
def test_an_all_reduce_reaches_the_driver_with_the_right_parameters(tmp_path):
    source = Path(__file__).with_name("fake_cuda_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
    paths = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(tmp_path))
    subprocess.run([sys.executable, __file__], env={**os.environ, **paths}, check=True, timeout=500)


def test_precomputed_arguments_rebuild_only_the_tuples_that_change():
    from thinreduce.toolchain.launcher import precompute_arguments

    calls = []

    def arguments(x, y):
        calls.append(None)
        return (1, (2.5, None)), (y, (), (x,), x), "constant"

    quick = precompute_arguments(arguments, 2)
    first, second = quick(10, 20), quick(30, 40)
    assert len(calls) == 1 and first[0] is second[0]
    assert (first, second) == (arguments(10, 20), arguments(30, 40))


def launch_through_the_stand_in():
    from triton.backends.nvidia.driver import CudaDriver
    from triton.tools.tensor_descriptor import TensorDescriptor

    import thinreduce as tr
    from thinreduce.configs.comm import ClusteredConfig
    from thinreduce.kernels.launch import resources
    from thinreduce.parallel.communicator import dispatcher_of
    from thinreduce.parallel.transport import symmetric_memory as link
    from thinreduce.parallel.transport.topology import fit_clusters
    from thinreduce.toolchain import launcher
    from thinreduce.toolchain.emulate.kernel import EmulatedKernel
    from thinreduce.toolchain.gpu import GpuExecutable
    from thinreduce.toolchain.specialization import specialize

    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda index: 0
    driver.get_device_capability = torch.cuda.get_device_capability = lambda device: (9, 0)
    torch.cuda.current_device = lambda: 0
    torch.cuda.device = lambda device: contextlib.nullcontext()
    triton.runtime.driver.set_active(driver)
    resources._DEFAULTS["cpu"] = resources._DEFAULTS["cuda"]
    loaded, library = [], ctypes.CDLL("libcuda.so.1")
    sizes = (ctypes.c_int * 64).in_dll(library, "parameter_bytes")
    parameters = (ctypes.c_uint64 * 64).in_dll(library, "parameters")

    class Compared(GpuExecutable):
        """The emulator must give a kernel the same parameter bits as the driver gets."""

        def __init__(self, specialization, device, architecture=90):
            super().__init__(specialization, device)
            self.emulated = EmulatedKernel(specialization, architecture)

        def prepare(self, grid, arguments, *others, **keywords):
            declared = re.findall(r"\.param \.\w(\d+) ", self._compiled.asm["ptx"].split("{")[0])
            run = super().prepare(grid, arguments, *others, **keywords)

            def launch(*tensors):
                sizes[:] = parameters[:] = [0] * 64
                sizes[: len(declared)] = [int(bits) // 8 for bits in declared]
                run(*tensors)
                self.seen = parameters[: len(declared)]
                assert self.seen == self.emulated.pack(arguments(*tensors)).tolist()

            return launch

    def load(specialization, device, while_compiling):
        loaded.append(Compared(specialization, device))
        return loaded[-1]

    def rank(comm):
        if comm.rank == 1:
            x, out = torch.zeros(2, 1_000_000).bfloat16()
            comm.prepare(x)
            comm.all_reduce(x, out=out)
            (seen,) = [each.seen for each in loaded if hasattr(each, "seen")]
            tables = [
                dispatcher_of(comm).transport.addresses,
                dispatcher_of(comm).transport.memory.workspaces[1],
                dispatcher_of(comm).transport.status,
            ]
            assert seen[:8] == [
                *(t.data_ptr() for t in tables),
                1,
                2,
                dispatcher_of(comm).resources.half_bytes,
                7 * 10**9,
                1_000_000,
            ]
            # After the rest of the signature. Triton appends two null scratch pointers.
            assert seen[11:] == [x.data_ptr(), out.data_ptr(), 1_000_000, 2, 1, 0, 0, 0]
            assert list((ctypes.c_uint * 6).in_dll(library, "launched")) == [3, 1, 1, 128, 1, 1]
            assert ctypes.c_uint.in_dll(library, "cluster_size").value == 1
            comm.all_reduce(x, out=out, config=ClusteredConfig(num_sm=4, chunk_bytes=65536, cga_size=2))
            assert list((ctypes.c_uint * 6).in_dll(library, "launched")) == [4, 1, 1, 128, 1, 1]
            assert ctypes.c_uint.in_dll(library, "cluster_size").value == 2
            comm.all_to_all(x.view(-1, 16)[:5], [7, 0], [2, 3], out=out.view(-1, 16)[:7])
            bounds, message = [0, 32, *[80] * 15, 0, *[112] * 16], [2**32, 2, 1, 0]
            assert loaded[-1].seen[11:] == [x.data_ptr(), out.data_ptr(), *bounds, *message, 0, 0]
        dispatcher_of(comm).rendezvous.gather(None, 200)
        comm.abort()

    @triton.jit
    def scalars_kernel(x_ptr, negative, wide, fraction, flag, pair):
        pass

    args = torch.zeros(4), -5, 2**40 + 1, 0.1, True, (7, -2.5)
    Compared(specialize(scalars_kernel, args, 4, None), torch.device("cpu")).prepare((1, 1, 1), lambda: args)()

    @triton.jit
    def descriptor_kernel(source, target_ptr, stride):
        tl.make_tensor_descriptor(target_ptr, [8, 16], [16, stride], [8, 16]).store([0, 0], source.load([0, 0]))

    # Without TMA, a descriptor's fields are parameters, and the stride of 1 has become a constant.
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)),
        mock.patch.object(launcher, "load") as loading,
    ):
        loading.side_effect = lambda variant, device: Compared(variant, device, 80)
        source = TensorDescriptor.from_tensor(torch.zeros(5, 16), [8, 16])
        tuned = triton.autotune([triton.Config({}, num_warps=2, num_stages=1)], [])(descriptor_kernel)
        tr.launch(tuned, lambda meta: (3, 2), source, torch.zeros(8, 16), 1)
    assert parameters[:5] == [source.base.data_ptr(), 5, 16, 16, 1]
    assert list((ctypes.c_uint * 6).in_dll(library, "launched")) == [3, 2, 1, 64, 1, 1]

    link.load = load
    link.fit_clusters = lambda config, programs, device: fit_clusters(config, programs, torch.device("cuda"))
    tr.run_ranks(rank, 2, config=tr.CommConfig(num_sm=3, chunk_bytes=65536, timeout_s=7))


if __name__ == "__main__":
    launch_through_the_stand_in()
