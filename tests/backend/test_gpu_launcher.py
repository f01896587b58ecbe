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

import pytest
import torch


@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of PyTorch would load the stand-in too")
def test_an_all_reduce_reaches_the_driver_with_the_right_parameters(tmp_path):
    source = Path(__file__).with_name("fake_cuda_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
    paths = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(tmp_path))
    subprocess.run([sys.executable, __file__], env={**os.environ, **paths}, check=True, timeout=200)


def launch_through_the_stand_in():
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    import thinreduce as tr
    from thinreduce.configs.comm import ClusteredConfig
    from thinreduce.kernels import plan
    from thinreduce.parallel import clusters, link
    from thinreduce.toolchain.gpu import GpuExecutable

    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda index: 0
    driver.get_device_capability = torch.cuda.get_device_capability = lambda device: (9, 0)
    torch.cuda.current_device = lambda: 0
    torch.cuda.device = lambda device: contextlib.nullcontext()
    triton.runtime.driver.set_active(driver)
    plan._DEFAULTS["cpu"] = plan._DEFAULTS["cuda"]
    loaded, library = [], ctypes.CDLL("libcuda.so.1")

    def load(specialization, device, while_compiling):
        loaded.append(GpuExecutable(specialization, device))
        return loaded[-1]

    def rank(comm):
        if comm.rank == 1:
            x, out = torch.zeros(2, 1_000_000).bfloat16()
            comm.prepare(x)
            declared = re.findall(r"\.param \.\w(\d+) ", loaded[0]._compiled.asm["ptx"].split("{")[0])
            (ctypes.c_int * 64).in_dll(library, "parameter_bytes")[: len(declared)] = [int(n) // 8 for n in declared]
            comm.all_reduce(x, out=out)
            seen = (ctypes.c_uint64 * 64).in_dll(library, "parameters")[: len(declared)]
            tables = [comm._transport.addresses, comm._transport.memory.workspaces[1], comm._transport.status]
            assert seen[:8] == [*(t.data_ptr() for t in tables), 1, 2, comm._resources.half_bytes, 7 * 10**9, 1_000_000]
            # After the rest of the signature. Triton appends two null scratch pointers.
            assert seen[11:] == [x.data_ptr(), out.data_ptr(), 1_000_000, 2, 1, 0, 0, 0]
            assert list((ctypes.c_uint * 6).in_dll(library, "launched")) == [3, 1, 1, 256, 1, 1]
            assert ctypes.c_uint.in_dll(library, "cluster_size").value == 1
            comm.all_reduce(x, out=out, config=ClusteredConfig(num_sm=4, chunk_bytes=65536, cga_size=2))
            assert list((ctypes.c_uint * 6).in_dll(library, "launched")) == [4, 1, 1, 256, 1, 1]
            assert ctypes.c_uint.in_dll(library, "cluster_size").value == 2
        comm._team.gather(None, 200)
        comm.abort()

    link.load = load
    link.fit_clusters = lambda config, programs, device: clusters.fit_clusters(config, programs, torch.device("cuda"))
    tr.run_ranks(rank, 2, config=tr.CommConfig(num_sm=3, chunk_bytes=65536, timeout_s=7))


if __name__ == "__main__":
    launch_through_the_stand_in()
