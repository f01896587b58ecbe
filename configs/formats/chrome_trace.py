"""A timeline in Chrome's trace event format, which Perfetto opens: a process per rank, and a thread per program."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .atomic_write import replace_file


class ProgramSpan(NamedTuple):
    rank: int
    program: int
    name: str
    start_us: float
    end_us: float


def write_trace(path: Path, spans: Sequence[ProgramSpan], about: Mapping[str, str]) -> None:
    events: list[dict[str, Any]] = []
    for rank in sorted({span.rank for span in spans}):
        name = f"rank {rank} ({about['source']})"
        events.append({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": name}})
    for rank, program in sorted({span[:2] for span in spans}):
        events.append(
            {"ph": "M", "name": "thread_name", "pid": rank, "tid": program, "args": {"name": f"program {program}"}}
        )
    for rank, program, name, start_us, end_us in spans:
        # In whole nanoseconds, as a viewer keeps them. Otherwise neighbours could seem to overlap.
        start_ns, end_ns = round(1e3 * start_us), round(1e3 * end_us)
        times = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
        events.append({"ph": "X", "name": name, "pid": rank, "tid": program, **times})
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}).encode())
