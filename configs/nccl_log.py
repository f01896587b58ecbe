"""Reads what nccl-tests prints, as result rows. The times are the out-of-place ones."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from .results import PathLike, Row, bandwidths, make_row, rounded
from .tables import decode_text

_LAUNCHER_TAG = re.compile(r"^(?:\[[\w,]+\]<std\w+>:|\[\d+\]|\s*\d+: )", re.MULTILINE)
# NCCL's own lines may land in the middle of a row.
_DEBUG_LINE = re.compile(r"(?:\[[^\]\n]{0,40}\] )?(?<![\w.-])[\w.-]+:\d+:\d+ \[\d+\] [^\n]*\n")
_DEVICE = re.compile(r"#\s+Rank\s+\d+ .*? on +(\S+) device +\d+ \[[^\]]*\] +(.+)")
_ROW = re.compile(r"\s*\d+\s+\d+\s+(?:u?int\d+|half|float|double|bfloat16|f8e\dm\d)\s")
_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
_COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather")


@dataclass
class _Run:
    """One of the runs that a log may hold."""

    collective: str | None = None
    heading: list[str] = field(default_factory=list)
    devices: list[tuple[str, str]] = field(default_factory=list)  # Host and GPU, by rank.
    lines: list[list[str]] = field(default_factory=list)
    launch: str = "eager"


def is_nccl_log(path: PathLike) -> bool:
    text = decode_text(Path(path).read_bytes())
    is_marked = any(mark in text for mark in ("nThread", "NCCL INFO", "nccl-tests version"))
    return "format_version" not in text and (is_marked or any(map(_ROW.match, _lines(text))))


def read_nccl_log(path: PathLike) -> list[Row]:
    """The rows of an nccl-tests log, marked as imported. Launcher tags and debug lines may be in it."""
    text, runs = decode_text(Path(path).read_bytes()), [_Run()]
    for line in _lines(text):
        if runs[-1].lines and re.match(r"#.*(nThread|Collective test starting)", line):
            runs.append(_Run())
        run = runs[-1]
        if _ROW.match(line):
            run.lines.append(line.split())
        elif device := _DEVICE.match(line):
            run.devices.append((device[1], device[2].strip()))
        elif name := re.match(r"#.*test starting: (\w+?)(?:_perf\w*)?\s*$", line):
            run.collective = name[1]
        elif re.match(r"#\s+size\s+count", line):
            run.heading = line[1:].split()
        elif re.match(r"#.*graph: *[1-9]", line):
            run.launch = "graph"
    version = re.search(r"NCCL version ([\w.+]+)|nccl-library=(\d+)", text)
    versions = f"NCCL {version[1] or version[2]}" if version else None
    try:
        rows = [row | {"versions": versions} for run in runs if run.lines for row in _rows(run)]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not rows:
        raise ValueError(f"{path} has no timed rows of nccl-tests: give the text that a finished run printed")
    return rows


def _lines(text: str) -> list[str]:
    lines = "\n".join(line[:2000] for line in text.splitlines()) + "\n"
    return _DEBUG_LINE.sub("", _LAUNCHER_TAG.sub("", lines)).splitlines()


def _rows(run: _Run) -> list[Row]:
    points = [point for cells in run.lines if (point := _point(cells, run.heading))]
    if not points:
        return []
    *_, fastest_algbw, fastest_busbw = max(points, key=lambda point: point[2])
    ratio, reduces = fastest_busbw / max(fastest_algbw, 1e-9), points[0][0][3] in ("sum", "avg", "prod", "max", "min")
    ranks = len(run.devices) or _ranks_from(ratio, fastest_algbw)
    is_all_reduce = ratio > 1.5 * (ranks - 1) / ranks
    collective = run.collective or (
        "all_gather" if not reduces else "all_reduce" if is_all_reduce else "reduce_scatter"
    )
    expected = bandwidths(1, 1e-3, ranks, collective)[1]
    if collective not in _COLLECTIVES or abs(ratio - expected) > 0.01 + 0.02 / max(fastest_algbw, 1e-9):
        raise ValueError(f"by its name or its busbw, this is no {', '.join(_COLLECTIVES)} over {ranks} ranks")
    machines = len({host for host, _ in run.devices})
    hardware = f"{ranks} x {run.devices[0][1] if run.devices else 'unnamed GPU'}" + f", on {machines} machines" * (
        machines > 1
    )
    common = {"experiment": "size", "status": "ok", "implementation": "nccl", "collective": collective, "ranks": ranks}
    common |= {"device": "cuda", "launch": run.launch, "hardware": hardware, "source": "imported"}
    rows = []
    for cells, time_us, _, _ in points:
        algbw, busbw = map(rounded, bandwidths(int(cells[0]), time_us, ranks, collective))
        message = {"size_bytes": int(cells[0]), "count": int(cells[1]), "dtype": _DTYPES.get(cells[2], cells[2])}
        speed = {"time_us": time_us, "algbw_gbps": algbw, "busbw_gbps": busbw}
        rows.append(make_row(**common, **message, **speed, op=cells[3] if reduces else "sum"))
    return rows


def _point(cells: list[str], heading: list[str]) -> tuple[list[str], float, float, float] | None:
    """The cells, the time and both bandwidths. None for size 0, and for a row that was cut short."""
    if "algbw" in heading and "busbw" in heading:
        time = next((at for at, name in enumerate(heading) if name.endswith("time")), heading.index("algbw") - 1)
        columns = [time, heading.index("algbw"), heading.index("busbw")]
    else:
        time = next(
            (at for at, cell in enumerate(cells) if at > 2 and re.fullmatch(r"[\d.]+(e\+\d+)?", cell)), len(cells)
        )
        columns = [time, time + 1, time + 2]
    try:
        time_us, algbw, busbw = (float(cells[at]) for at in columns)
        cells[columns[-1] + 1]  # Without a later cell, the last of the three may be incomplete.
    except (IndexError, ValueError):
        return None
    if not (int(cells[0]) and time_us > 0):
        return None
    if not abs(int(cells[0]) / time_us / 1e3 - algbw) <= 0.011 + 0.06 * algbw:
        raise ValueError(f"in the row of {cells[0]} bytes, the time {time_us:g} us does not give the algbw {algbw:g}")
    return cells, time_us, algbw, busbw


def _ranks_from(ratio: float, algbw: float) -> int:
    """Without the list of devices, the ratio of the two bandwidths tells, if their digits are enough."""
    slack = 0.016 / max(algbw, 1e-9)
    fitting = [
        ranks for ranks in range(2, 4097) if abs((2 if ratio > 1 - slack else 1) * (ranks - 1) / ranks - ratio) <= slack
    ]
    if len(fitting) != 1:
        raise ValueError("it does not list its devices, and its bandwidths do not tell the number of ranks")
    return fitting[0]
