"""Counts what the launcher or the backend quantized and the bytes that this saved, and says why calls stayed exact."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ....configs.units import format_bytes

_NOTHING_RECOGNISED = (
    "nothing was quantized, because this process ran no DDP model, FSDP2 model or row-parallel layer on NCCL or Gloo.\n"
    "The launcher does not reach processes that were started with spawn. For a framework's own DDP, see --every-sum."
)


@dataclass(frozen=True)
class QuantizedCalls:
    """One rank's quantized calls of one kind in one group.

    Attributes:
        ranks: The group's global ranks.
        sent_bytes: The packets that went to the peers, with their scales.
        exact_bytes: What a bandwidth-optimal exact collective would have sent.
        meaning: "gradients", "activations" or "parameters", or "unknown" in a group that quantizes every sum.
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
    meaning: str


@dataclass(frozen=True)
class BackendReport:
    """What one rank has issued.

    Attributes:
        exact_calls: The collectives that reached thinreduce and stayed exact. Those on an unwrapped group do not.
        reasons: Why calls stayed exact that could have been quantized.
        calibrated: How many "calls" were of layers in the launcher's calibration file, and how many of those took
            "channel_scales", "codecs" and the carry's "feedback" from it.
    """

    rows: tuple[QuantizedCalls, ...]
    exact_calls: int
    reasons: tuple[str, ...] = ()
    calibrated: Mapping[str, int] = field(default_factory=Counter, hash=False)

    @property
    def quantized_calls(self) -> int:
        return sum(row.calls for row in self.rows)

    @property
    def saved_bytes(self) -> int:
        return sum(row.exact_bytes - row.sent_bytes for row in self.rows)

    def __str__(self) -> str:
        summary = f"thinreduce: {self.quantized_calls} calls quantized, {self.exact_calls} exact"
        if not self.rows:
            return "\n".join([summary, *(self.reasons or [_NOTHING_RECOGNISED])])
        saved = f"{format_bytes(abs(self.saved_bytes))} {'saved' if self.saved_bytes >= 0 else 'more sent'}"
        table = [["ranks", "collective", "dtype", "codec", "calls", "message size", "sent", "if exact", "meaning"]]
        for row in self.rows:
            sizes = dict.fromkeys(map(format_bytes, (row.smallest_bytes, row.largest_bytes)))
            kind = _name_group(row.ranks), row.collective, str(row.dtype).removeprefix("torch."), row.codec
            amounts = map(format_bytes, (row.sent_bytes, row.exact_bytes))
            table.append([*kind, str(row.calls), " to ".join(sizes), *amounts, row.meaning])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        if counts := self.calibrated:
            lines.append(
                f"the calibration applied to {counts['calls']} calls: {counts['channel_scales']} had channel scales, "
                f"{counts['codecs']} had a codec from the file, and {counts['feedback']} carried their error"
            )
        return "\n".join([f"{summary}, {saved} on this rank (counted)", *lines, *self.reasons])


def _name_group(ranks: Sequence[int]) -> str:
    return ",".join(map(str, ranks if len(ranks) <= 4 else [*ranks[:2], "...", ranks[-1]]))


@dataclass
class Ledger:
    """One group's counts. They outlive it, so that a report can follow `destroy_process_group`."""

    exact_calls: int = 0
    rows: dict[tuple[Any, ...], QuantizedCalls] = field(default_factory=dict)
    reasons: dict[str, None] = field(default_factory=dict)  # An ordered set.
    calibrated: Counter[str] = field(default_factory=Counter)

    def add(self, call: QuantizedCalls) -> None:
        key = call.meaning, call.collective, call.dtype, call.codec
        if row := self.rows.get(key):
            call = replace(
                row,
                calls=row.calls + 1,
                smallest_bytes=min(row.smallest_bytes, call.smallest_bytes),
                largest_bytes=max(row.largest_bytes, call.largest_bytes),
                sent_bytes=row.sent_bytes + call.sent_bytes,
                exact_bytes=row.exact_bytes + call.exact_bytes,
            )
        self.rows[key] = call


LEDGERS: list[Ledger] = []


def report_of(ledgers: Sequence[Ledger]) -> BackendReport:
    rows = tuple(row for ledger in ledgers for row in ledger.rows.values())
    reasons = dict.fromkeys(reason for ledger in ledgers for reason in ledger.reasons)
    calibrated: Counter[str] = sum((ledger.calibrated for ledger in ledgers), Counter())
    return BackendReport(rows, sum(ledger.exact_calls for ledger in ledgers), tuple(reasons), calibrated)
