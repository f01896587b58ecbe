"""The all-reduces that users would otherwise call."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .timer import Timed

_SYMMETRIC_OPS = {
    "torch_one_shot": "one_shot_all_reduce_out",
    "torch_two_shot": "two_shot_all_reduce_",
    "torch_multimem": "multimem_all_reduce_",
}


@dataclass(frozen=True)
class Baseline:
    timed: Timed
    result: torch.Tensor


def baselines(x: torch.Tensor, op: str) -> dict[str, Baseline | str]:
    """Each baseline on the default group, or the reason why it cannot take this input."""
    buffer = torch.empty_like(x)
    reduce_op = dist.ReduceOp.AVG if op == "avg" else dist.ReduceOp.SUM
    timed = Timed(lambda: dist.all_reduce(buffer, reduce_op), lambda: buffer.copy_(x))
    found: dict[str, Baseline | str] = {"nccl" if x.is_cuda else "gloo": Baseline(timed, buffer)}
    return found | _symmetric_memory_baselines(x, op) if x.is_cuda else found


def _symmetric_memory_baselines(x: torch.Tensor, op: str) -> dict[str, Baseline | str]:
    import torch.distributed._symmetric_memory as symmetric_memory

    if op != "sum" or x.dtype == torch.float16 or x.nbytes % 16:
        return dict.fromkeys(_SYMMETRIC_OPS, "it takes only sums of bf16 or fp32, in multiples of 16 bytes")
    assert dist.group.WORLD is not None
    group = dist.group.WORLD.group_name
    shared, out = symmetric_memory.empty(x.numel(), dtype=x.dtype, device=x.device), torch.empty_like(x)
    handle = symmetric_memory.rendezvous(shared, group)

    def baseline(name: str, *output: torch.Tensor) -> Baseline:
        call: Callable[..., object] = getattr(torch.ops.symm_mem, _SYMMETRIC_OPS[name])
        # The copy into symmetric memory is not timed, which favours the baseline.
        timed = Timed(lambda: call(shared, "sum", group, *output), lambda: shared.copy_(x))
        return Baseline(timed, output[0] if output else shared)

    return {
        "torch_one_shot": baseline("torch_one_shot", out),
        "torch_two_shot": baseline("torch_two_shot"),
        "torch_multimem": baseline("torch_multimem") if handle.multicast_ptr else "these GPUs have no multicast",
    }
