"""The variants of our kernels that get compiled. The launchers and the audit both take them from here."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from ..configs.comm import CommConfig
from ..toolchain.specialization import Int32, Int64, Specialization, bind, specialize, stand_in
from .all_gather import all_gather_kernel
from .arguments import OPS
from .catalog import ALGORITHMS
from .chunks import Message
from .exchange import exchange_kernel
from .packed import stage_wire
from .plan import Plan, Resources, plan_call
from .reduce_scatter import reduce_scatter_kernel
from .rmsnorm import Norm, all_reduce_rmsnorm_kernel, rmsnorm_kernel
from .signalling import Call, entry_kernel, idle_kernel, leave_kernel
from .stage_kernels import STAGE_REGISTERS, dequantize_kernel, quantize_kernel, reduce_kernel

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


def collective_kernel(plan: Plan, op: str) -> tuple[Any, tuple[Any, ...]]:
    """The plan's kernel, and its arguments after the input and the output."""
    message, average, wire = _message(plan), tl.constexpr(op == "avg"), tl.constexpr(plan._wire)
    # The stride is a plain integer, so that shards which start on 16 bytes get wide accesses.
    if plan._collective == "reduce_scatter":
        return reduce_scatter_kernel, (message, plan._numel, average, wire)
    if plan._collective == "all_gather":
        return all_gather_kernel, (message, plan._numel, wire)
    return plan._algorithm.kernel, (message, average, wire)


def rmsnorm_arguments(plan: Plan, norm: Norm, program_rows: int) -> tuple[Any, ...]:
    constants = tl.constexpr(plan._algorithm.kernel), tl.constexpr(plan._wire)
    return _message(plan)._replace(solo=Int32(1)), norm, Int64(program_rows), *constants


def exchange_arguments(plan: Plan, stride: int) -> tuple[Any, ...]:
    return _message(plan), Int32(stride), tl.constexpr(plan._wire)


def specialize_collective(plan: Plan, op: str, aligned: Sequence[bool] = (True, True)) -> Specialization:
    """`aligned` says whether the input and the output start on 16 bytes."""
    kernel, rest = collective_kernel(plan, op)
    return specialize_call(
        kernel, (*(stand_in(plan._wire.dtype, each) for each in aligned), *rest), plan._wire.num_warps
    )


def gpu_specializations(
    config: CommConfig, dtype: torch.dtype, world_size: int
) -> Iterator[tuple[str, Specialization]]:
    """Everything that this config launches on a GPU for aligned tensors, each with its name.

    "auto" stands for the whole family. A named algorithm stands for its all-reduce, alone and fused.
    """
    resources, tensor = (
        Resources("cuda", world_size, 1, 1, numa_size=2 if world_size % 2 == 0 else None),
        stand_in(dtype),
    )
    config = replace(config, transport="auto")
    norm = Norm(tensor, tensor, tensor, 1e-6, 4096)
    for algorithm in ALGORITHMS if config.algorithm == "auto" else [config.algorithm]:
        plan = plan_call(replace(config, algorithm=algorithm), _ANY_LENGTH, dtype, resources)
        for op in OPS:
            yield f"{plan._algorithm.name} {op}", specialize_collective(plan, op)
        arguments = (tensor, tensor, *rmsnorm_arguments(plan, norm, 1))
        yield (
            f"{plan._algorithm.name} rmsnorm",
            specialize_call(all_reduce_rmsnorm_kernel, arguments, plan._wire.num_warps),
        )
    if config.algorithm != "auto":
        return

    for collective, op in (("reduce_scatter", "sum"), ("reduce_scatter", "avg"), ("all_gather", "sum")):
        plan = plan_call(config, _ANY_LENGTH * world_size, dtype, resources, collective)
        yield f"{collective} {op}", specialize_collective(plan, op)
    wire, packets = stage_wire(config, dtype, "cuda"), stand_in(torch.uint8)
    yield "exchange", specialize_call(exchange_kernel, (packets, packets, *exchange_arguments(plan, 0)), wire.num_warps)
    yield "rmsnorm", specialize(rmsnorm_kernel, (tensor, norm))
    stages = {
        "quantize": (quantize_kernel, tensor, 0, 0, packets),
        **{f"reduce {op}": (reduce_kernel, packets, 0, 0, packets, 0, op == "avg") for op in OPS},
        **{f"reduce to values {op}": (reduce_kernel, packets, 0, 0, tensor, 0, op == "avg") for op in OPS},
        "dequantize": (dequantize_kernel, packets, tensor, 0, 0),
    }
    for name, (kernel, *args) in stages.items():
        yield name, specialize(kernel, bind(kernel, (*args, wire), {}), wire.num_warps, STAGE_REGISTERS)


def _message(plan: Plan) -> Message:
    return Message(Int64(plan._numel), Int32(plan._piece_tiles), Int32(plan.config.ranks_per_numa or 1), Int32(0))


def _any_call() -> Call:
    words = stand_in(torch.int64)
    return Call(words, words, words, Int32(), Int32(), Int64(), Int64(), (Int64(),) * 4)
