"""Finishes the stand-in in each Python process, as PyTorch, Triton and thinreduce get imported."""

import copy
import ctypes
import functools
import importlib.machinery
import os
import sys
import warnings
from unittest import mock

DRIVER = ctypes.CDLL(None)


def patch_torch(torch):
    ctypes.CDLL(f"{os.environ['STAND_IN']}/aten.so").stand_in_wrap_ops()
    # These have no CPU kernel of the same name.
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)

    def sleep(cycles):
        DRIVER.stand_in_sleep(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), ctypes.c_long(cycles))

    def all_reduce(original, keys, x, op, group, *out):
        """PyTorch's symmetric-memory kernels, the sweeps' baselines, check their arguments, and NCCL computes."""
        DRIVER.stand_in_mute(True)
        try:
            result = original.call_boxed(keys, x, op, group, *out)
        finally:
            DRIVER.stand_in_mute(False)
        torch.distributed.all_reduce(result.copy_(x))
        return result

    torch.cuda._sleep = sleep
    patch_torch.library = library = torch.library.Library("symm_mem", "IMPL")
    for name in ("one_shot_all_reduce_out", "two_shot_all_reduce_"):
        original = torch.library.get_kernel(f"symm_mem::{name}", "CUDA")
        with warnings.catch_warnings(action="ignore"):
            library.impl(name, functools.partial(all_reduce, original), "CUDA", with_keyset=True)


def patch_triton(compiler):
    """Triton loads and launches a kernel as on a GPU, and the driver then runs its CPU build."""
    load = compiler.CompiledKernel._init_handles

    def load_and_bind(kernel):
        if kernel.module is None:
            load(kernel)
            bind_cpu_build(kernel)

    compiler.CompiledKernel._init_handles = load_and_bind


def bind_cpu_build(kernel):
    from thinreduce.toolchain.host import executable
    from thinreduce.toolchain.specialization import Specialization, leaves

    source, lower = kernel.src, executable.lower
    types, constants = tuple(source.signature.values()), tuple(source.constants.items())
    with mock.patch.multiple(
        executable,
        lower=lambda specialization: without_gpu_assembly(lower(specialization)),
        load_library=functools.partial(executable.load_library, optimize=False),  # Compiling takes most of the time.
    ):
        host = executable.HostExecutable(
            Specialization(source.fn, types, constants, (), 1, kernel.metadata.debug, None, ())
        )
    kinds = [kind for kind in leaves(types) if kind != "constexpr"]
    parameters = "".join("p" if kind[0] == "*" else str(max(1, int(kind.lstrip("iufp")) // 8)) for kind in kinds)
    frame_bytes = host._frame_bytes + (4 << 20)  # Unoptimized code needs more stack.
    numbers = map(ctypes.c_uint64, (kernel.function, host._address, frame_bytes))
    DRIVER.stand_in_bind(*numbers, parameters.encode(), host._runtime.tr_start, host._runtime.tr_resume)


def without_gpu_assembly(module):
    """On a GPU, channel scaling multiplies and widens bf16 values in assembly. The emulator tests that PTX."""
    from dataclasses import replace

    from thinreduce.toolchain.ir import Value

    for block in [block for op in module.walk(module.entry) for region in op.regions for block in region]:
        for op in [op for op in block.ops if "fma.rn.bf16x2" in op.attributes.get("asm_string", "")]:
            product = replace(op, name="arith.mulf", attributes={}, results=[Value(op.operands[0].type)])
            product.result.producer = product
            block.ops.insert(block.ops.index(op), product)
            op.name, op.operands, op.attributes = "arith.extf", product.results, {}
    return module


def skip_gpu_compiler(gpu):
    """Loads an empty kernel under the real one's signature, for which Triton's launcher packs the arguments."""
    import triton

    @triton.jit
    def empty():
        pass

    def compile_empty(specialization, capability):
        nothing = gpu.Specialization(empty, (), (), (), specialization.num_warps, False, None, ())
        compiled = copy.copy(compile_once(nothing, capability))
        compiled.src, compiled.metadata = (
            specialization.source(),
            compiled.metadata._replace(debug=specialization.debug),
        )
        return compiled

    compile_once = functools.cache(gpu.compile_for_gpu)
    gpu.GpuExecutable.__init__ = mock.patch.object(gpu, "compile_for_gpu", compile_empty)(gpu.GpuExecutable.__init__)


PATCHES = {"torch": patch_torch, "triton.compiler.compiler": patch_triton}
if os.environ.get("STAND_IN_COMPILES") != "1":
    PATCHES["thinreduce.toolchain.gpu"] = skip_gpu_compiler


class PatchOnImport:
    def find_spec(self, name, path=None, target=None):
        if name not in PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), PATCHES[name](module))
        return spec


sys.meta_path.insert(0, PatchOnImport())
