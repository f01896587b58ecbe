"""The variants of our kernels that get compiled. The launchers and the audit both take them from here."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton.language as tl

from ..configs.comm import CommConfig
from ..toolchain.specialization import Int32, Int64, Specialization, bind, specialize, stand_in
from .arguments import OPS
from .packed import STAGE_REGISTERS, dequantize_kernel, quantize_kernel, reduce_kernel, stage_wire
from .plan import Plan, Resources, kernel_arguments, plan_all_reduce
from .signalling import Call, entry_kernel, idle_kernel, leave_kernel

# Neither the length nor the number of ranks is compiled in. Together with chunk_bytes, the latter can shrink the tile.
_ANY_LENGTH = 1 << 24
_REGISTERS_PER_SM = 65536


def specialize_call(kernel: Any, args: tuple[Any, ...], num_warps: int) -> Specialization:
    """`kernel(comm, *args)` as a call of a communicator."""
    # Left to itself, ptxas spills registers to make room on the SM for a second program that will never come.
    maxnreg = min(255, _REGISTERS_PER_SM // (32 * num_warps)) if num_warps else None
    return specialize(entry_kernel, (_any_call(), args, tl.constexpr(kernel)), num_warps, maxnreg, bool(kernel.debug))


def specialize_leave() -> Specialization:
    return specialize(leave_kernel, (_any_call(),))


def specialize_idle() -> Specialization:
    return specialize_call(idle_kernel, (), num_warps=4)


def specialize_all_reduce(plan: Plan, op: str, aligned: Sequence[bool] = (True, True)) -> Specialization:
    """`aligned` says whether the input and the output start on 16 bytes."""
    pointers = [stand_in(plan._wire.dtype, each) for each in aligned]
    return specialize_call(plan._algorithm.kernel, (*pointers, *kernel_arguments(plan, 0, op)), plan._wire.num_warps)


def gpu_specializations(
    config: CommConfig, dtype: torch.dtype, world_size: int
) -> Iterator[tuple[str, Specialization]]:
    """Everything that this config launches on a GPU for aligned tensors, each with its name."""
    plan = plan_all_reduce(config, _ANY_LENGTH, dtype, Resources("cuda", world_size, default_sm=1, max_sm=1))
    for op in OPS:
        yield f"{plan._algorithm.name} {op}", specialize_all_reduce(plan, op)
    wire, tensor, packets = stage_wire(config, dtype, "cuda"), stand_in(dtype), stand_in(torch.uint8)
    stages = {
        "quantize": (quantize_kernel, tensor, 0, packets),
        **{f"reduce {op}": (reduce_kernel, packets, 0, packets, op == "avg") for op in OPS},
        "dequantize": (dequantize_kernel, packets, tensor, 0),
    }
    for name, (kernel, *args) in stages.items():
        yield name, specialize(kernel, bind(kernel, (*args, wire), {}), wire.num_warps, STAGE_REGISTERS)


def _any_call() -> Call:
    words = stand_in(torch.int64)
    return Call(words, words, words, Int32(), Int32(), Int64(), Int64(), (Int64(),) * 4)
