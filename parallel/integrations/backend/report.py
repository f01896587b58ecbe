"""Counts what the backend quantized, and the bytes that this saved."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ....configs.comm import name_codecs
from ....configs.units import format_bytes
from ....kernels.launch.collectives import COLLECTIVES
from ....kernels.launch.plan import LaunchDescriptor
from ...communicator import Communicator, dispatcher_of
from .calls import Call

_MOST_PLANS = 1024


@dataclass(frozen=True)
class QuantizedCalls:
    """One rank's quantized calls of one kind in one group.

    Attributes:
        ranks: The group's global ranks.
        sent_bytes: The packets that went to the peers, with their scales.
        exact_bytes: What a bandwidth-optimal exact collective would have sent.
    """

    ranks: tuple[int, ...]
    collective: str
    dtype: torch.dtype
    codec: str
    calls: int
    smallest_bytes: int
    largest_bytes: int
    sent_bytes: int
    exact_bytes: int


@dataclass(frozen=True)
class BackendReport:
    """What one rank has issued. `exact_calls` counts collectives, and leaves out point-to-point calls."""

    rows: tuple[QuantizedCalls, ...]
    exact_calls: int

    @property
    def quantized_calls(self) -> int:
        return sum(row.calls for row in self.rows)

    @property
    def saved_bytes(self) -> int:
        return sum(row.exact_bytes - row.sent_bytes for row in self.rows)

    def __str__(self) -> str:
        summary = f"thinreduce: {self.quantized_calls} calls quantized, {self.exact_calls} exact"
        if not self.rows:
            return summary
        saved = f"{format_bytes(abs(self.saved_bytes))} {'saved' if self.saved_bytes >= 0 else 'more sent'}"
        table = [["ranks", "collective", "dtype", "codec", "calls", "message size", "sent", "if exact"]]
        for row in self.rows:
            sizes = dict.fromkeys(map(format_bytes, (row.smallest_bytes, row.largest_bytes)))
            kind = _name_group(row.ranks), row.collective, str(row.dtype).removeprefix("torch."), row.codec
            amounts = map(format_bytes, (row.sent_bytes, row.exact_bytes))
            table.append([*kind, str(row.calls), " to ".join(sizes), *amounts])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([f"{summary}, {saved} on this rank (counted)", *lines])


def _name_group(ranks: Sequence[int]) -> str:
    return ",".join(map(str, ranks if len(ranks) <= 4 else [*ranks[:2], "...", ranks[-1]]))


@dataclass
class Ledger:
    """One group's counts. They outlive it, so that a report can follow `destroy_process_group`."""

    ranks: tuple[int, ...]
    exact_calls: int = 0
    rows: dict[tuple[str, torch.dtype, str], QuantizedCalls] = field(default_factory=dict)
    _plans: dict[tuple[Any, ...], LaunchDescriptor] = field(default_factory=dict)

    def record(self, comm: Communicator, call: Call) -> None:
        dtype, size, ranks = call.inputs[0].dtype, call.nbytes, comm.world_size
        plan = self._plan(comm, call)
        if call.collective == "all_to_all":
            parts = [length for peer, length in enumerate(call.settings["input_split_sizes"]) if peer != comm.rank]
            sent, exact = plan.for_parts(parts).wire_bytes, sum(parts) * dtype.itemsize
        else:
            sent, exact = plan.wire_bytes, size * (ranks - 1) * (2 if call.collective == "all_reduce" else 1) // ranks
        key = call.collective, dtype, name_codecs(plan.config)
        row = self.rows.get(key) or QuantizedCalls(self.ranks, *key, 0, size, size, 0, 0)
        self.rows[key] = replace(
            row,
            calls=row.calls + 1,
            smallest_bytes=min(row.smallest_bytes, size),
            largest_bytes=max(row.largest_bytes, size),
            sent_bytes=row.sent_bytes + sent,
            exact_bytes=row.exact_bytes + exact,
        )

    def _plan(self, comm: Communicator, call: Call) -> LaunchDescriptor:
        collective, first = COLLECTIVES[call.collective], call.inputs[0]
        numel = 0 if collective.uneven else sum(each.numel() for each in call.inputs)
        if (key := (call.collective, numel, first.dtype, first.device)) not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            dispatcher = dispatcher_of(comm)
            if collective.uneven:
                self._plans[key] = dispatcher.all_to_all_plan(first.new_empty(0), None, None)
            else:
                self._plans[key] = dispatcher.plan(collective, numel, first.dtype, None)
        return self._plans[key]


def report_of(ledgers: Sequence[Ledger]) -> BackendReport:
    rows = tuple(row for ledger in ledgers for row in ledger.rows.values())
    return BackendReport(rows, sum(ledger.exact_calls for ledger in ledgers))
