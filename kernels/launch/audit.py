"""`thinreduce.audit`: what the GPU compiler makes of our kernels, or of a user's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...configs.checks import require_positive_int
from ...configs.comm import CommConfig, config_or_default, name_codecs
from ...toolchain.audit.report import ARCHITECTURES, AuditReport, audit_specializations
from ...toolchain.specialization import bind, require_kernel, specialize
from ..wire import DTYPES
from .channel_tables import tables_of
from .specializations import gpu_specializations, specialize_call


def audit(
    config: CommConfig | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    world_size: int = 8,
    architectures: Sequence[int] = ARCHITECTURES,
    channel_scales: torch.Tensor | None = None,
    feedback: bool = False,
) -> AuditReport:
    """Compiles every kernel that this config launches on a GPU, and checks the rules. It needs no GPU.

    With `channel_scales`, those are the kernels that apply scales like these. With `feedback`, they are those of
    the calls with error feedback.
    """
    config = config_or_default(config)
    require_positive_int("world_size", world_size)
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(str, DTYPES))}, not {dtype!r}")
    channels = len(tables.scales) if (tables := tables_of(channel_scales)) else 0
    label = f"{name_codecs(config)} {str(dtype).removeprefix('torch.')}"
    kernels = gpu_specializations(config, dtype, world_size, channels, bool(feedback))
    named = [(f"{label} {name}", each) for name, each in kernels]
    return audit_specializations(named, architectures)


def audit_kernel(
    kernel: Any,
    /,
    *args: Any,
    num_warps: int = 4,
    maxnreg: int | None = None,
    architectures: Sequence[int] = ARCHITECTURES,
    **kwargs: Any,
) -> AuditReport:
    """Audits any Triton kernel for arguments like these, whose tensors may be on the CPU.

    If its first parameter is named `comm`, it is compiled as `Communicator.launch` would, so leave that one out.
    """
    require_kernel(kernel)
    if kernel.arg_names[:1] == ["comm"]:
        specialization = specialize_call(kernel, bind(kernel, args, kwargs, skip=1), num_warps)
    else:
        specialization = specialize(kernel, bind(kernel, args, kwargs), num_warps)
    specialization = replace(specialization, maxnreg=maxnreg or specialization.maxnreg)
    return audit_specializations([(kernel.__name__, specialization)], architectures)
