"""The variants of our kernels that get compiled. The launchers and the audit both take them from here."""

import itertools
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
from .gather_gemm import gather_gemm_kernel
from .gemm import Gemm
from .gemm_plan import GemmPlan, plan_gather_gemm, plan_gemm_reduce
from .gemm_reduce import gemm_reduce_kernel
from .packed import stage_wire
from .permute import permute_kernel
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


def collective_kernel(plan: Plan, op: str, target: int = 0) -> tuple[Any, tuple[Any, ...]]:
    """The plan's kernel, and its arguments after the input and the output. Only a permute has a `target`."""
    message, average, wire = _message(plan), tl.constexpr(op == "avg"), tl.constexpr(plan._wire)
    # The stride is a plain integer, so that shards which start on 16 bytes get wide accesses.
    if plan._collective == "reduce_scatter":
        return reduce_scatter_kernel, (message, plan._numel, average, wire)
    if plan._collective == "all_gather":
        return all_gather_kernel, (message, plan._numel, wire)
    if plan._collective == "permute":
        return permute_kernel, (message, Int32(target), wire)
    return plan._algorithm.kernel, (message, average, wire)


def rmsnorm_arguments(plan: Plan, norm: Norm, program_rows: int) -> tuple[Any, ...]:
    constants = tl.constexpr(plan._algorithm.kernel), tl.constexpr(plan._wire)
    return _message(plan)._replace(solo=Int32(1)), norm, Int64(program_rows), *constants


def exchange_arguments(plan: Plan, stride: int) -> tuple[Any, ...]:
    return _message(plan), Int32(stride), tl.constexpr(plan._wire)


def gemm_call(
    plan: GemmPlan,
    world_size: int,
    shape: tuple[int, int, int],
    transposed: bool,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    gathered: torch.Tensor | None = None,
) -> tuple[Any, tuple[Any, ...]]:
    """A fused GEMM's kernel and arguments. `shape` is the rows of `a`, the depth, and the columns of `b`."""
    (rows, depth, columns), constants = shape, (tl.constexpr(transposed), tl.constexpr(plan._wire))
    # The depth and the columns are plain integers, so that rows which start on 16 bytes get wide accesses.
    if plan._collective == "all_gather":
        gemm = Gemm(gathered, b, Int32(world_size), Int32(rows), columns, depth)
        movers, block_rows = Int32(plan.config.num_sm or 1), tl.constexpr(plan._block_rows)
        return gather_gemm_kernel, (a, gemm, out, _message(plan), movers, block_rows, *constants)
    scatters = plan._collective == "reduce_scatter"
    bands = world_size if scatters else 1
    gemm = Gemm(a, b, Int32(bands), Int32(rows // bands), columns, depth)
    return gemm_reduce_kernel, (gemm, out, tl.constexpr(scatters), *constants)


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

    for collective, op in (*(("reduce_scatter", op) for op in OPS), ("permute", "sum"), ("all_gather", "sum")):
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
    yield from _gemm_specializations(config, dtype, resources)


def _gemm_specializations(
    config: CommConfig, dtype: torch.dtype, resources: Resources
) -> Iterator[tuple[str, Specialization]]:
    """A linear layer's forward and backward GEMMs, and the all-reduce of a decoding step."""
    resources, size, tensor = replace(resources, max_sm=2), 4096 * resources.world_size, stand_in(dtype)
    plans = {
        "matmul_all_reduce": plan_gemm_reduce(config, size, size, dtype, resources, "all_reduce"),
        "matmul_all_reduce of few rows": plan_gemm_reduce(config, 1, size, dtype, resources, "all_reduce"),
        "matmul_reduce_scatter": plan_gemm_reduce(config, size, size, dtype, resources, "reduce_scatter"),
        "all_gather_matmul": plan_gather_gemm(config, size, size, dtype, resources),
    }
    for (name, plan), transposed in itertools.product(plans.items(), (True, False)):
        if plan._programs:
            call = gemm_call(plan, resources.world_size, (size, size, size), transposed, *[tensor] * 4)
            yield name + ", b transposed" * transposed, specialize_call(*call, plan._warps)


def _message(plan: Plan) -> Message:
    return Message(Int64(plan._numel), Int32(plan._piece_tiles), Int32(plan.config.ranks_per_numa or 1), Int32(0))


def _any_call() -> Call:
    words = stand_in(torch.int64)
    return Call(words, words, words, Int32(), Int32(), Int64(), Int64(), (Int64(),) * 4)
