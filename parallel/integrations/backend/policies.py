"""Which policy a process group follows."""

from typing import Any

import torch.distributed as dist

from ....configs.backend import Policy
from .group import QuantizingGroup
from .quantizer import QUANTIZERS, Quantizer

NAME = "thinreduce"
_launcher_policy: Policy | None = None


def set_launcher_policy(policy: Policy) -> None:
    global _launcher_policy
    _launcher_policy = policy


def launcher_policy() -> Policy | None:
    return _launcher_policy


def names_plain_backends(backend: str) -> bool:
    return {pair.rpartition(":")[2] for pair in backend.split(",")} <= {"nccl", "gloo", "undefined"}


def quantizer_of(group: Any) -> Quantizer | None:
    """None for a group that neither the launcher nor the backend's name has put in our care."""
    if isinstance(group, QuantizingGroup):
        return group.quantizer
    if group not in QUANTIZERS and (entry := dist.distributed_c10d._world.pg_map.get(group)):
        if NAME in entry[0] or (_launcher_policy and names_plain_backends(entry[0])):
            return Quantizer(group, group, _launcher_policy or Policy.of())
    return QUANTIZERS.get(group)
