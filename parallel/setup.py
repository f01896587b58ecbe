"""Brings the ranks of a new communicator to one view of their devices and workspace, and connects them."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..configs.comm import CommConfig
from ..kernels.plan import Resources, plan_all_reduce, workspace_for
from ..kernels.wire import DTYPES
from .errors import CallMismatchError, CommError, CommSetupError
from .link import Link
from .memory import allocate
from .teams import Team
from .topology import Place, locate, obstacle_to_sharing, processors_per_rank, resources_of

_Settings = tuple[torch.device, CommConfig, int | None]
_REFUSAL_TIMEOUT_S = 10.0  # How long a rank that already has its error waits to pass it on.


def connect(team: Team, settings: Callable[[], _Settings]) -> tuple[torch.device, CommConfig, Resources, Link]:
    """A rank whose `settings` raise still reports to its peers, so that they fail with it and do not wait."""
    try:
        device, config, workspace_bytes = settings()
    except (TypeError, ValueError) as error:
        with contextlib.suppress(CommError):
            team.gather({"refusal": str(error)}, _REFUSAL_TIMEOUT_S)
        raise
    timeout_s = config.timeout_s or team.default_timeout_s
    reports = _gather_reports(team, {"place": locate(device)}, timeout_s)
    places = [Place(*report["place"]) for report in reports]
    _require_same("device type", [place.device_type for place in places])
    if obstacle := obstacle_to_sharing(places):
        raise CommSetupError(f"the ranks cannot share memory: {obstacle}")

    resources = resources_of(places)
    try:
        resources = replace(resources, workspace_bytes=workspace_bytes or workspace_for(config, resources))
        for dtype in DTYPES:
            plan_all_reduce(config, 0, dtype, resources)
    except ValueError as error:
        team.gather({"refusal": str(error)}, timeout_s)
        raise
    sizes = [report["size"] for report in _gather_reports(team, {"size": resources.workspace_bytes}, timeout_s)]
    _require_same("workspace_bytes", sizes)
    memory = allocate(team, device, sizes[0], timeout_s)
    return device, config, resources, Link(team, device, memory, resources, processors_per_rank(places))


def _gather_reports(team: Team, report: dict[str, Any], timeout_s: float) -> list[dict[str, Any]]:
    reports = team.gather(report, timeout_s)
    for rank, other in enumerate(reports):
        if "refusal" in other:
            raise CallMismatchError(f"rank {rank} refused its arguments: {other['refusal']}")
    return reports


def _require_same(name: str, values: list[Any]) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise CallMismatchError(f"ranks differ in {name}: {values[0]} on rank 0, {value} on rank {rank}")
