"""Decides how many ranks an experiment has and what they are, and runs it on them."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist

from ...configs.checks import require_positive_int
from ...configs.comm import MOST_LOCAL_RANKS, CommConfig
from ...parallel.communicator import Communicator
from ...parallel.run_ranks import run_ranks
from ...parallel.transport.topology import resolve_device
from .processes import Task, UnsendableError, joined, on_processes


def run_on_ranks(task: Task, ranks: int, device: torch.device, on_item: Callable[[Any], object]) -> None:
    """Passes on what rank 0 yields, or under torchrun, what this rank does.

    The ranks are torchrun's, or else new processes. They are threads if they must share a GPU.
    """

    def pass_on(comm: Communicator) -> None:
        for item in task(comm):
            if comm.rank == 0 or is_launched_rank():
                on_item(item)

    if is_launched_rank():
        with joined(device.type, int(os.environ.get("LOCAL_RANK", 0))) as comm:
            return pass_on(comm)
    if _each_has_a_device(ranks, device):
        try:
            with closing(on_processes(task, ranks, device.type)) as items:
                for item in items:
                    on_item(item)
            return
        except UnsendableError as error:
            warnings.warn(
                f"your codec or algorithm cannot be sent to another process ({error}), "
                "so the ranks are threads, and there is no NCCL or Gloo baseline",
                stacklevel=3,
            )
    run_ranks(pass_on, ranks, device, CommConfig(timeout_s=600))


def _each_has_a_device(ranks: int, device: torch.device) -> bool:
    return device.type == "cpu" or ranks <= torch.cuda.device_count()


def is_launched_rank() -> bool:
    """Whether torchrun, or the caller, has already made this process one rank of several."""
    return dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def is_first_rank() -> bool:
    """Of the ranks that torchrun started, only this one prints and writes files."""
    if dist.is_initialized():
        return dist.get_rank() == 0
    return not is_launched_rank() or os.environ["RANK"] == "0"


def choose_device(device: torch.device | str | None) -> torch.device:
    return resolve_device(device, "cuda" if torch.cuda.is_available() else "cpu")


def count_ranks(
    ranks: int | None, device: torch.device, others: Mapping[str, int] | None = None, most: int = MOST_LOCAL_RANKS
) -> int:
    """`others` are counts that the experiment's inputs imply. With no claim it is one per GPU, up to `most`."""
    claims = {}
    if ranks is not None:
        require_positive_int("ranks", ranks)
        claims["ranks"] = ranks
    claims |= others or {}
    if is_launched_rank():
        claims["the launcher"] = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    if len(set(claims.values())) > 1:
        raise ValueError("the numbers of ranks disagree: " + ", ".join(f"{n} from {who}" for who, n in claims.items()))
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    count = next(iter(claims.values()), max(2, min(gpus, most)))
    if count < 2 or (count > MOST_LOCAL_RANKS and not is_launched_rank()):
        raise ValueError(f"an experiment on one node takes 2 to {MOST_LOCAL_RANKS} ranks, not {count}")
    return count
