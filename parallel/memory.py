"""Allocates one workspace per rank, and maps all of them into every rank."""

import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..kernels.layout import DATA
from .errors import CommSetupError
from .teams import ProcessTeam, Team

_island_groups: WeakKeyDictionary[dist.ProcessGroup, dict[range, Any]] = WeakKeyDictionary()


@dataclass
class SymmetricMemory:
    workspaces: list[torch.Tensor]  # int64, in rank order, with the control words zeroed.
    keep_alive: Any = None


def allocate(team: Team, device: torch.device, nbytes: int, timeout_s: float, island_size: int) -> SymmetricMemory:
    """Connects each run of `island_size` ranks. It succeeds on all ranks, or raises on all with a rank's reason."""
    first = team.rank // island_size * island_size
    island = range(first, first + island_size)

    def together(action: str, attempt: Callable[[], Any]) -> list[Any]:
        try:
            outcome = [attempt(), None]
        except (OSError, RuntimeError, MemoryError) as error:
            outcome = [None, str(error) or type(error).__name__]
        outcomes = team.gather(outcome, timeout_s)
        if failures := [f"rank {rank} could not {action}: {why}" for rank, (_, why) in enumerate(outcomes) if why]:
            raise CommSetupError("; ".join(failures))
        return [outcomes[rank][0] for rank in island]

    words = -(-nbytes // 8)
    if not isinstance(team, ProcessTeam) or team.size == 1:
        return _between_threads(together, team, device, words)
    if device.type == "cuda":
        return _between_gpus(together, team, island, device, words)
    return _between_processes(together, island_size, words)


_Together = Callable[[str, Callable[[], Any]], list[Any]]


def _cleared(workspace: torch.Tensor) -> torch.Tensor:
    workspace[: DATA.value].zero_()
    if workspace.is_cuda:
        torch.cuda.current_stream(workspace.device).synchronize()
    return workspace


def _between_threads(together: _Together, team: Team, device: torch.device, words: int) -> SymmetricMemory:
    def create() -> torch.Tensor:
        return _cleared(torch.empty(words, dtype=torch.int64, device=device))

    return SymmetricMemory(together("allocate its workspace", create) if team.size > 1 else [create()])


def _between_processes(together: _Together, ranks: int, words: int) -> SymmetricMemory:
    """Uses files without a name, which peers open through /proc. Not even SIGKILL can leave one behind."""
    descriptors: list[int] = []
    workspaces: list[torch.Tensor] = []

    def create() -> tuple[str, str]:
        # The kernel would kill a process before it refused such a file.
        if 8 * words * ranks > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2:
            raise MemoryError(f"{ranks} workspaces of {8 * words} bytes would take over half the machine's memory")
        name = f"thinreduce-{os.urandom(16).hex()}"
        descriptors.append(os.memfd_create(name))
        # Reserving the pages now turns a shortage into an error, where touching them later would be a SIGBUS.
        os.posix_fallocate(descriptors[0], 0, 8 * words)
        return f"/proc/{os.getpid()}/fd/{descriptors[0]}", name

    def map_all() -> None:
        for path, name in files:
            # In another process namespace, that path would be some stranger's file.
            if name not in os.readlink(path):
                raise OSError(f"{path} is not the peer's workspace")
            with open(path, "r+b") as file:
                workspaces.append(torch.frombuffer(mmap.mmap(file.fileno(), 8 * words), dtype=torch.int64))

    try:
        files = together("allocate its workspace", create)
        together("map its peers' memory (ranks must share a machine, a user and a process namespace)", map_all)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return SymmetricMemory(workspaces)


def _between_gpus(
    together: _Together, team: ProcessTeam, island: range, device: torch.device, words: int
) -> SymmetricMemory:
    import torch.distributed._symmetric_memory as symmetric_memory

    owners: list[Any] = []
    workspaces: list[torch.Tensor] = []

    def create() -> None:
        owners.append(symmetric_memory.empty(words, dtype=torch.int64, device=device))
        _cleared(owners[0])

    def map_all() -> None:
        group = team.group if len(island) == team.size else _island_group(team, island)
        handle = symmetric_memory.rendezvous(owners[0], group)
        if handle is None:
            raise RuntimeError("the rendezvous returned no handle")
        owners.append(handle)
        # A pooled tensor need not start its allocation, and `get_buffer` does not add that offset.
        offset = (owners[0].data_ptr() - handle.buffer_ptrs[island.index(team.rank)]) // 8
        workspaces.extend(handle.get_buffer(rank, (words,), torch.int64, offset) for rank in range(len(island)))

    with torch.cuda.device(device):
        # The rendezvous can hang if any rank stays away, so it starts only when all of them have their memory.
        together("allocate symmetric memory", create)
        together("map its peers' memory", map_all)
    return SymmetricMemory(workspaces, owners)


def _island_group(team: ProcessTeam, island: range) -> Any:
    """The rendezvous needs a registered group, and uses only its store. One serves all communicators of these ranks."""
    groups = _island_groups.setdefault(team.group, {})
    if island not in groups:
        ranks = [dist.get_global_rank(team.group, rank) for rank in island]
        groups[island] = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
    return groups[island]
