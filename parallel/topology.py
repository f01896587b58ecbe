"""Where each rank runs, and what that leaves the ranks able to do together."""

import itertools
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..kernels.layout import MAX_PROGRAMS, MAX_RANKS
from ..kernels.plan import Resources

DEFAULT_SM = {"cpu": 8, "cuda": 64}


class Place(NamedTuple):
    """One rank's report. It travels as JSON."""

    machine: str
    process: int
    device_type: str
    processors: list[int] | int  # The cores that it may use, or its GPU's number of SMs.
    gpu: str = ""  # A UUID, because ranks may number the GPUs differently.
    reachable_gpus: Sequence[str] = ()
    numa_node: int = 0


def resolve_device(device: Any, default: str) -> torch.device:
    try:
        device = torch.device(default if device is None else device)
    except RuntimeError as error:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but PyTorch sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def locate(device: torch.device) -> Place:
    boot = Path("/proc/sys/kernel/random/boot_id")
    # Containers that cannot see each other's processes cannot pass memory either, so each counts as a machine.
    machine = f"{socket.gethostname()} {boot.exists() and boot.read_text()} {os.readlink('/proc/self/ns/pid')}"
    if device.type == "cpu":
        cores = sorted(os.sched_getaffinity(0))
        nodes = {node.name for core in cores for node in Path(f"/sys/devices/system/cpu/cpu{core}").glob("node[0-9]*")}
        return Place(machine, os.getpid(), "cpu", cores, numa_node=int(nodes.pop()[4:]) if len(nodes) == 1 else 0)
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    reachable = [
        str(gpu.uuid)
        for index, gpu in enumerate(gpus)
        if index == device.index or torch.cuda.can_device_access_peer(device.index, index)
    ]
    own = gpus[device.index]
    node = next(node for node, members in gpu_islands().items() if device.index in members)
    return Place(machine, os.getpid(), "cuda", own.multi_processor_count, str(own.uuid), reachable, node)


def equal_runs(labels: Sequence[Any]) -> int | None:
    """The length of the runs of equal labels, if there are several runs, all of one length above 1."""
    lengths = [len(list(run)) for _, run in itertools.groupby(labels)]
    return lengths[0] if len(set(lengths)) == 1 and 1 < lengths[0] < len(labels) else None


def ranks_on_one_gpu(places: Sequence[Place]) -> str | None:
    """Neither transport works for processes that share a GPU."""
    first_user: dict[str, int] = {}
    for rank, place in enumerate(places):
        first = first_user.setdefault(place.gpu, rank)
        if place.gpu and (places[first].machine, places[first].process) != (place.machine, place.process):
            if os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") != "1":
                return f"ranks {first} and {rank} use the same GPU: call torch.cuda.set_device(LOCAL_RANK) first"
    return None


def obstacle_to_sharing(places: Sequence[Place]) -> str | None:
    """Why these ranks cannot map each other's memory, or None if nothing is known to prevent it."""
    if len(places) > MAX_RANKS.value:
        return f"at most {MAX_RANKS.value} ranks can share memory, and there are {len(places)}"
    for rank, place in enumerate(places):
        for peer, other in enumerate(places):
            if place.machine != other.machine:
                return f"ranks {rank} and {peer} are on different machines"
            if place.gpu and other.gpu not in place.reachable_gpus:
                return f"rank {rank}'s GPU has no peer access to rank {peer}'s, or CUDA_VISIBLE_DEVICES hides it"
    return None


def processors_per_rank(places: Sequence[Place]) -> int:
    """The cores or SMs that every rank can count on, given those that it shares with others."""

    neighbourhoods: dict[tuple[str, str], list[Any]] = {}
    for place in places:
        neighbourhoods.setdefault((place.machine, place.gpu), []).append(place.processors)

    def share(processors: list[int] | int, neighbours: list[Any]) -> int:
        if isinstance(processors, int):
            return processors // len(neighbours)
        return len(processors) // sum(not set(processors).isdisjoint(other) for other in neighbours)

    return max(1, min(share(each, neighbours) for neighbours in neighbourhoods.values() for each in neighbours))


def resources_of(places: Sequence[Place]) -> Resources:
    device_type, processors = places[0].device_type, processors_per_rank(places)
    # On the CPU, programs beyond the cores become fibers, so any number of them is resident.
    max_sm = MAX_PROGRAMS.value if device_type == "cpu" else min(MAX_PROGRAMS.value, processors)
    return Resources(device_type, len(places), min(processors, DEFAULT_SM[device_type]), max_sm)


def gpu_islands() -> dict[int, list[int]]:
    """This machine's visible GPUs, by the NUMA node that their PCIe slots hang from."""
    islands: dict[int, list[int]] = {}
    for index in range(torch.cuda.device_count()):
        gpu: Any = torch.cuda.get_device_properties(index)  # The stubs lack the PCI fields.
        slot = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        node = Path("/sys/bus/pci/devices", slot, "numa_node")
        # Virtual machines hide the node, or give -1.
        islands.setdefault(max(0, int(node.read_text())) if node.exists() else 0, []).append(index)
    return islands
