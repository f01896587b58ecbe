"""Brings the ranks of a new communicator to one view of their devices, and connects them in the best way they can."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..configs.comm import CommConfig, name_of
from ..kernels.plan import Resources, plan_call, workspace_for
from ..kernels.wire import DTYPES
from .errors import CallMismatchError, CommError, CommSetupError
from .group_levels import GlooLevel, GroupLevel, NcclLevel
from .levels import IslandLevel, Level
from .link import Link
from .memory import allocate
from .staged import StagedTransport
from .teams import Team, ThreadTeam
from .topology import (
    Place,
    equal_runs,
    locate,
    obstacle_to_sharing,
    processors_per_rank,
    ranks_on_one_gpu,
    resources_of,
)
from .watch import Watch

_Settings = tuple[torch.device, CommConfig, int | None]
_REFUSAL_TIMEOUT_S = 10.0  # How long a rank that already has its error waits to pass it on.


def connect(
    team: Team, settings: Callable[[], _Settings]
) -> tuple[torch.device, CommConfig, Resources, Link | StagedTransport]:
    """A rank whose `settings` raise still reports to its peers, so that they fail with it and do not wait."""
    try:
        device, config, workspace_bytes = settings()
    except (TypeError, ValueError) as error:
        with contextlib.suppress(CommError):
            team.gather({"refusal": str(error)}, _REFUSAL_TIMEOUT_S)
        raise
    return device, config, *_Connector(team, device, config, workspace_bytes).connect()


class _Connector:
    def __init__(self, team: Team, device: torch.device, config: CommConfig, workspace_bytes: int | None) -> None:
        self._team, self._device, self._config, self._workspace_bytes = team, device, config, workspace_bytes
        self._timeout_s = config.timeout_s or team.default_timeout_s
        shape = {"device type": device.type, "transport": config.transport, "ranks_per_numa": config.ranks_per_numa}
        shape["being hierarchical"] = name_of(config.algorithm) == "hierarchical"
        self._places = [Place(*report["place"]) for report in self._agree(shape, place=locate(device))]

    def connect(self) -> tuple[Resources, Link | StagedTransport]:
        config, places = self._config, self._places
        if clash := ranks_on_one_gpu(places):
            raise CommSetupError(clash)
        numa_size = equal_runs([(place.machine, place.numa_node) for place in places])
        island_size = config.ranks_per_numa or equal_runs([place.machine for place in places])
        if name_of(config.algorithm) == "hierarchical":
            island_size = island_size or numa_size
        resources = replace(
            resources_of(places),
            island_size=island_size,
            numa_size=numa_size,
            machines=len({place.machine for place in places}),
        )

        obstacle = "it was asked for" if config.transport == "process_group" else obstacle_to_sharing(places)
        if obstacle is None:
            resources = self._checked(resources)
            try:
                return resources, self._link(resources)
            except CommSetupError as error:
                if config.transport != "auto" or isinstance(self._team, ThreadTeam) or self._team.size == 1:
                    raise
                obstacle = str(error)
                warnings.warn(f"falling back to the process_group transport: {obstacle}", stacklevel=4)
        elif config.transport == "symmetric_memory":
            raise CommSetupError(f"the ranks cannot share memory: {obstacle}")
        return self._over_process_groups(replace(resources, transport="process_group", workspace_bytes=0), obstacle)

    def _over_process_groups(self, resources: Resources, reason: str) -> tuple[Resources, StagedTransport]:
        team, size = self._team, resources.island_size or 1
        threads = isinstance(team, ThreadTeam)
        if threads and self._device.type == "cuda":
            raise ValueError("NCCL cannot join ranks that share a GPU, so transport='process_group' needs processes")
        self._checked(resources)
        store = team.new_store(self._timeout_s)
        watch = Watch(team, store)

        def group(members: Sequence[int]) -> GroupLevel:
            if self._device.type == "cuda":
                return NcclLevel(store, members, team.rank, watch, self._timeout_s)
            return GlooLevel(store, members, team.rank, watch, self._timeout_s, loopback=threads)

        islands: list[Level] = []
        if 1 < size < team.size:
            first = team.rank // size * size
            inside = self._island_in_shared_memory(size, watch) if self._config.transport == "auto" else None
            islands = [inside or group(range(first, first + size)), group(range(team.rank % size, team.size, size))]
            reason += "; inside each island, packets go through symmetric memory" * bool(inside)
        transport = StagedTransport(team, self._device, watch, group(range(team.size)), islands)
        return replace(resources, transport_reason=f"process_group, because {reason}"), transport

    def _island_in_shared_memory(self, size: int, watch: Watch) -> IslandLevel | None:
        places = self._places
        if any(obstacle_to_sharing(places[start : start + size]) for start in range(0, len(places), size)):
            return None
        resources = replace(resources_of(places), world_size=size)
        resources = replace(resources, workspace_bytes=workspace_for(CommConfig(), resources))
        with contextlib.suppress(CommSetupError):
            return IslandLevel(self._link(resources), resources, watch)
        return None

    def _link(self, resources: Resources) -> Link:
        assert resources.workspace_bytes
        memory = allocate(self._team, self._device, resources.workspace_bytes, self._timeout_s, resources.world_size)
        return Link(self._team, self._device, memory, resources, processors_per_rank(self._places))

    def _checked(self, resources: Resources) -> Resources:
        """Sizes the workspace, and refuses on every rank a config that any rank cannot run."""
        config = replace(self._config, codec="none") if self._config.codec == "auto" else self._config  # The widest.
        try:
            if resources.workspace_bytes is None:
                size = self._workspace_bytes or workspace_for(config, resources)
                resources = replace(resources, workspace_bytes=size)
            for dtype in DTYPES:
                plan_call(config, 0, dtype, resources)
        except ValueError as error:
            self._team.gather({"refusal": str(error)}, self._timeout_s)
            raise
        self._agree({"workspace_bytes": resources.workspace_bytes})
        return resources

    def _agree(self, alike: dict[str, Any], **own: Any) -> list[dict[str, Any]]:
        """Every rank's report. What is in `alike` must be the same on all."""
        reports = self._team.gather(alike | own, self._timeout_s)
        for rank, report in enumerate(reports):
            if "refusal" in report:
                raise CallMismatchError(f"rank {rank} refused its arguments: {report['refusal']}")
        for rank, report in enumerate(reports):
            for name in alike:
                if report[name] != reports[0][name]:
                    values = f"{reports[0][name]} on rank 0, {report[name]} on rank {rank}"
                    raise CallMismatchError(f"ranks differ in {name}: {values}")
        return reports
