"""Prints C for the other CUDA functions that PyTorch and Triton link to. Real definitions replace these."""

import re
import subprocess
import sys

# Nothing needs to be done for these.
HARMLESS = """
    cuInit cuFuncSetAttribute cuFuncSetCacheConfig cuLogsRegisterCallback cuLogsUnregisterCallback
    cudaDeviceEnablePeerAccess cudaEventDestroy cudaFuncSetAttribute cudaGraphDestroy cudaGraphExecDestroy
    cudaStreamDestroy __cudaPopCallConfiguration __cudaPushCallConfiguration
    ncclCommDeregister ncclCommDestroy ncclCommFinalize ncclCommRegister
""".split()  # noqa: SIM905
# These are looked up by name, so no library lists them.
LOOKED_UP = """
    cuCtxGetLimit cuCtxSetLimit cuPointerGetAttributes
    nvmlDeviceGetComputeRunningProcesses nvmlDeviceGetNvLinkRemotePciInfo_v2
""".split()  # noqa: SIM905
NEED_NO_DEVICE = r".*Error(String|Name)|ncclGet(Version|LastError)|cuFile.*"  # The real ones serve.


def body_of(name):
    if re.fullmatch(r"cublas.*([gG]em[mv].*|[dD]ot.*|Matmul)", name):
        return "return stand_in_drop_gemm();"
    if name in HARMLESS or name.startswith("cublas"):
        return "return 0;"
    return f'fputs("stand-in: {name} is missing\\n", stderr); return 3;'  # That is an error in each of the libraries.


if __name__ == "__main__":
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *sys.argv[1:]], text=True)
    imported = re.findall(r" U ((?:cuda|cu[A-Z]|cublas|nccl)\w*)", listing)
    print("#include <stdio.h>\nint stand_in_drop_gemm(void);")
    for name in sorted({*HARMLESS, *LOOKED_UP, *imported}):
        if not re.fullmatch(NEED_NO_DEVICE, name):
            print(f"__attribute__((weak)) int {name}() {{ {body_of(name)} }}")
