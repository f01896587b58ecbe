"""Reads what nccl-tests and rccl-tests print, as result rows. The times are the out-of-place ones.

Each pattern is searched for anywhere in a line, so whatever a launcher or an editor put in front does not matter. The
rank count is checked against the rows themselves: busbw / algbw is 2(n-1)/n for an all-reduce and (n-1)/n otherwise.
"""

import itertools
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..units import format_bytes
from .results import Row, bandwidths, make_row, rounded
from .text_files import BLOCK_BYTES, FilePath, stream_text

MAX_BYTES = 1 << 30  # With NCCL_DEBUG=INFO, every rank prints about 100 KB.
MAX_ROWS = 100_000
MAX_PREAMBLE_BYTES = 32 << 20  # Other output before the first header.
_MAX_LINE = 2000  # Characters. The rest of a line is ignored.

_TYPE = r"u?int\d+|half|float|double|bfloat16|fp?8_?e\dm\d"
_REDUCTIONS = ("sum", "avg", "prod", "max", "min", "mulsum")
_OP = "|".join((*_REDUCTIONS, "none"))
_NUMBER = r"-?\d[\d.]{0,20}(?:e[+-]\d\d?)?"
# No word boundary ends it, since a debug line's host name may follow without a space.
_ROW = re.compile(rf"(?<![\w.])(\d{{1,15}}) (\d{{1,15}}) ({_TYPE}|[a-z]\w*(?= (?:{_OP}) ))(?: ({_OP}))?")
_TIMING = re.compile(rf"(?<!\S){_NUMBER} \d+\.\d+ \d+\.\d+(?!\S)")
_STRAY_ROW = re.compile(rf"\b(?:{_TYPE}) (?:{_OP}) -?\d|\d\.\d\d (?:\d+|N/A|\de[+-]\d+) [\d.]+ \d+\.\d\d \d+\.\d\d")
# The lines around a table, in the order in which they are printed.
_FRAME = re.compile(
    r"(?P<version>[nr]ccl-tests version \S+(?: .*library=(?P<library>\d+))?)"
    r"|(?P<start>Collective test starting: (?P<collective>\w+?)(?:_perf\w*)?(?!\w))"
    r"|(?P<settings>nThreads?:? \d+(?: .*graph: ?(?P<graph>[1-9]))?)"
    r"|(?P<device>Rank (?P<rank>\d{1,7}) (?:Group (?P<group>\d+) )?(?:Pid (?P<pid>\d+) )?(?:.{0,40}? )?"
    r"on (?P<host>\S+) (?P<slot>device (?P<index>\d+) \[[^\]]*\]) ?(?P<gpu>.*))"
    r"|(?P<heading>size count type)"
    r"|(?P<footer>Out of bounds values|Avg bus bandwidth|Collective test concluded)"
)
# What tells a log from other text. Each of the header's begins with a literal, which makes the search fast.
_HEADER_SIGNS = [
    re.compile(r"nThread\s+\d+\s+nGpus"),
    re.compile(r"Rank\s+\d+\s+(?:Group|Pid).{0,200}\sdevice\s+\d+\s+\["),
    re.compile(r"algbw[\s|*`]+busbw"),
]
_ROW_SIGN = re.compile(rf"\d \d+ (?:{_TYPE}) (?:{_OP}|-?\d)")
_LINE_END = re.compile(r"\r{0,2}\n|\r(?!\r?\Z)")  # At the end of a block, the \n may be yet to come.
_ORDER = ("version", "start", "settings", "device", "heading", "row", "footer")
_LIBRARY = re.compile(r"([NR]CCL) version (?:: )?(\d[\w.+]*)")
_DEBUG = re.compile(rf"(?<!\S)\S*:\d+:\d+ \[\d+\] .*?(?= \d+ \d+ (?:{_TYPE}) |# |$)")
_ELLIPSIS = re.compile(r"\.\.\.|…|\b(?:snip|omitted|truncated)\b")
# Colours, Open MPI's tags and Markdown.
_DECORATION = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\[[\w,@-]+\]<std\w+>: ?|\||[*`\0\ufeff]+")
_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
_ITEM_BYTES = {"half": 2, "float": 4, "double": 8, "bfloat16": 2}
_PASSES = {"all_reduce": 2, "reduce_scatter": 1, "all_gather": 1, "all_to_all": 1}  # The 2 in 2(n-1)/n.
_MAX_RANKS = 1 << 20
_MAYBE_ALL_TO_ALL = (
    "taken for all_gather, though alltoall prints the same columns. To say which it is, start the run with the line "
    "'# Collective test starting: all_gather_perf', or alltoall_perf"
)


class Run(NamedTuple):
    """One table of rising sizes. `nodes` is None if the log does not show it, and `why_no_nodes` then says why."""

    line: int
    gpu: str
    nodes: int | None
    rows: list[Row]
    why_no_nodes: str


class _Point(NamedTuple):
    line: int
    size: int
    elements: int
    kind: tuple[str, str, bool]  # The type, the op, and whether the collective has a root.
    time_us: float
    ratio: tuple[float, float]  # The least and the greatest busbw / algbw that the printed digits allow.
    checks: tuple[str, ...]  # The #wrong cells that the row has: out of place, and in place.


@dataclass
class _Launch:
    """What one start of a test program printed."""

    stage: int = -1  # The furthest entry of _ORDER so far.
    collective: str | None = None
    graph: bool = False
    library: str | None = None
    ranks: int | None = None  # From NCCL's debug output.
    devices: dict[int, re.Match[str]] = field(default_factory=dict)
    is_clipped: bool = False  # Whether an ellipsis follows the last device.
    rows: list[tuple[int, re.Match[str], list[str]]] = field(default_factory=list)  # The line, and the cells after it.


def is_nccl_log(path: FilePath) -> bool:
    blocks = stream_text(path, MAX_BYTES)
    first = next(blocks, "")
    return "format_version" not in first and _skip_preamble(itertools.chain([first], blocks)) is not None


def read_nccl_log(path: FilePath) -> list[Row]:
    """The rows of an nccl-tests or rccl-tests log, marked as imported.

    The log may be tagged, indented or clipped, and may hold debug output and several runs. A warning names each row
    that is left out, and each run whose node count is not in the log. If no row can be read, it raises a ValueError.
    """
    runs = read_runs(path)
    for reason in dict.fromkeys(run.why_no_nodes for run in runs if run.nodes is None):
        lines = _listed([run.line for run in runs if run.why_no_nodes == reason])
        warnings.warn(f"{path}, {lines}: the node count is unknown: {reason}", stacklevel=2)
    return [row for run in runs for row in run.rows]


def read_runs(path: FilePath) -> list[Run]:
    problems: dict[str, list[int]] = defaultdict(list)
    runs = []
    for launch in _launches(path, problems):
        points = []
        for line, head, cells in launch.rows:
            try:
                points.append(_point(line, head, cells))
            except ValueError as error:
                problems[f"left out, since {error}"].append(line)
        for table in (tables := _tables(points)):
            # A later table of another rank count is from another launch, whose other lines were not kept.
            is_foreign = _shared_ratio(tables[0][-1], table[-1]) is None
            try:
                runs.append(_run(_Launch() if is_foreign else launch, table))
            except ValueError as error:
                problems[f"left out, since {error}"] += [point.line for point in table]
                continue
            is_certain = launch.collective or _checks(table)[1] in ("0", "0e+00")  # alltoall never passes in place.
            if runs[-1].rows[0]["collective"] == "all_gather" and not is_certain:
                problems[_MAYBE_ALL_TO_ALL].append(table[0].line)
    messages = [f"{_listed(lines)}: {problem}" for problem, lines in problems.items()]
    if not runs:
        reasons = "; ".join(messages[:5]) or "give the text that a finished run printed"
        raise ValueError(f"{path} has no timed rows of nccl-tests that can be read: {reasons}")
    for message in messages:
        warnings.warn(f"{path}, {message}", stacklevel=3)
    return runs


def _skip_preamble(blocks: Iterator[str]) -> tuple[int, str] | None:
    """Reads up to the first sign of nccl-tests. Returns the last two blocks, after the number of their first line."""
    number, previous = 1, ""
    for block in itertools.islice(blocks, MAX_PREAMBLE_BYTES // BLOCK_BYTES):
        text = previous[-_MAX_LINE:] + block
        # Rows are slow to search for, so a table without any header has to be in the first block.
        if any(sign.search(text) for sign in _HEADER_SIGNS) or (not previous and _ROW_SIGN.search(_words(block))):
            return number, previous + block
        number, previous = number + previous.count("\n"), block
    return None


def _lines(path: FilePath) -> Iterator[tuple[int, str]]:
    """Each line's number, and its words."""
    blocks = stream_text(path, MAX_BYTES)
    if (start := _skip_preamble(blocks)) is None:
        raise ValueError(
            f"{path} is not an nccl-tests log: it has no header of one in its first "
            f"{format_bytes(MAX_PREAMBLE_BYTES)}, and no row in its first {format_bytes(BLOCK_BYTES)}"
        )
    (number, text), unfinished = start, ""
    for block in itertools.chain([text], blocks, ["\n"]):
        *lines, unfinished = _LINE_END.split(unfinished[:_MAX_LINE] + block)
        yield from ((index, _words(line[:_MAX_LINE])) for index, line in enumerate(lines, number) if line)
        number += len(lines)


def _words(text: str) -> str:
    """With one space between them."""
    return " ".join(_DECORATION.sub(_blank, text).split())


def _blank(decoration: re.Match[str]) -> str:
    return " " if decoration[0][-1] in "| " else ""


def _launches(path: FilePath, problems: dict[str, list[int]]) -> list[_Launch]:
    launches = [_Launch()]
    by_tag: dict[str, _Launch] = {}
    launch, tag, row_count = launches[0], "", 0
    for number, line in _lines(path):
        if " Init COMPLETE" in line and not launch.rows and (ranks := re.search(r" nranks (\d{1,7}) ", line)):
            launch.ranks = int(ranks[1])
        if "CCL version" in line and launch.stage < _ORDER.index("footer") and (library := _LIBRARY.search(line)):
            launch.library = launch.library or " ".join(library.groups())
        if not (line := _DEBUG.sub(_before_debug, line) if "] " in line else line):
            continue
        if (found := _ROW.search(line) or _FRAME.search(line)) is None:
            cells = launch.rows[-1][2] if launch.stage == _ORDER.index("row") else None
            if cells is not None and len(cells) < 7 and (rest := _TIMING.search(line)):
                cells += _numbers(line[rest.start() :])  # Other output broke the row in two.
            elif _STRAY_ROW.search(line) or (cells and re.fullmatch(r" ?\d+( \d+( \w+)?)?", line.removeprefix(tag))):
                problems["left out, since the row is cut short"].append(number)
            elif launch.stage == _ORDER.index("device") and _ELLIPSIS.search(line):
                launch.is_clipped = True
            continue
        # Jobs that ran at the same time are told apart by their tags.
        tag, kind = line[: found.start()].strip("# "), found.lastgroup or "row"
        launch, stage = by_tag.get(tag, launches[-1]), _ORDER.index(kind)
        is_listed = kind == "device" and int(found["rank"]) <= next(reversed(launch.devices), -1)
        if stage < launch.stage or (stage == launch.stage and kind in _ORDER[:3]) or is_listed:
            launches.append(launch := _Launch())
        by_tag[tag], launch.stage = launch, stage
        if kind == "row":
            rest_of_row = line[found.end() :]
            if tag.endswith((":", "]")):  # Some launchers tag each write, and a row takes three.
                rest_of_row = rest_of_row.replace(tag, " ")
            launch.rows.append((number, found, _numbers(rest_of_row)))
            if (row_count := row_count + 1) > MAX_ROWS:
                raise ValueError(f"{path}: over the limit of {MAX_ROWS:,} rows")
        elif kind == "device":
            launch.devices[int(found["rank"])], launch.is_clipped = found, False
        else:
            launch.collective = found["collective"] or launch.collective
            launch.graph |= bool(found["graph"])
            launch.library = f"NCCL {found['library']}" if found["library"] else launch.library
    return launches


def _before_debug(debug: re.Match[str]) -> str:
    """A debug line's host name may be glued to a cell. Words are kept, but a number could end in the name's digits."""
    word = re.match(rf"{_TYPE}|{_OP}", debug[0])
    return word[0] if word else ""


def _numbers(text: str) -> list[str]:
    return list(itertools.takewhile(re.compile(f"{_NUMBER}|N/A").fullmatch, text.split()))


def _point(line: int, head: re.Match[str], cells: list[str]) -> _Point:
    size, elements = int(head[1]), int(head[2])
    if not size:
        raise ValueError("a message of 0 bytes has no bandwidth")
    if not elements or size % (elements * _ITEM_BYTES.get(head[3], 1)):
        raise ValueError("the size is no multiple of the count")
    problem = "the row is cut short"
    for start in range(min(3, len(cells) - 2)):  # The root may come first, and so may a continued line's number.
        # The last cell is complete if it has both decimals, or if another follows.
        if not re.match(r"\d+\.?\d*(e\+\d+)? \d+\.\d+ \d+\.(\d\d|\d )", " ".join(cells[start : start + 4])):
            continue
        time, algbw, busbw = (_interval(cell) for cell in cells[start : start + 3])
        problem = "the size and the time do not give the algbw"
        time_us, printed = float(cells[start]), float(cells[start + 1])
        if time[0] > 0 and abs(size / time_us / 1e3 - printed) <= 0.011 + 0.06 * printed:
            narrower = max(algbw[0], size / time[1] / 1e3), min(algbw[1], size / time[0] / 1e3)
            low, high = narrower if narrower[0] <= narrower[1] else algbw
            has_root = start > 0 and cells[0] != "-1"
            ratio = busbw[0] / high, busbw[1] / max(low, 1e-12)
            kind, checks = (head[3], head[4] or "none", has_root), tuple(cells[start + 3 : start + 8 : 4])
            return _Point(line, size, elements, kind, time_us, ratio, checks)
    raise ValueError(problem)


def _interval(cell: str) -> tuple[float, float]:
    """The values that would be printed as this."""
    digits, _, exponent = cell.partition("e")
    error = 0.51 * 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    return float(cell) - error, float(cell) + error


def _tables(points: list[_Point]) -> list[list[_Point]]:
    """A new table begins where the sizes start again, or where a row cannot have the rank count of those before it."""
    tables: list[list[_Point]] = []
    for point in points:
        if tables and point.size > (last := tables[-1][-1]).size and point.kind[:2] == last.kind[:2]:
            if ratio := _shared_ratio(point, last):
                tables[-1].append(point._replace(ratio=ratio))  # So the last point has what all of them allow.
                continue
        tables.append([point])
    return tables


def _shared_ratio(first: _Point, second: _Point) -> tuple[float, float] | None:
    low, high = max(first.ratio[0], second.ratio[0]), min(first.ratio[1], second.ratio[1])
    return (low, high) if low <= high else None


def _run(launch: _Launch, table: list[_Point]) -> Run:
    devices = list(launch.devices.values())
    listed = max(launch.devices, default=-1) + 1
    if len({device["group"] for device in devices}) > 1 and len(devices) == listed:  # NCCL_TESTS_SPLIT.
        devices = [device for device in devices if device["group"] == devices[0]["group"]]
        listed = len(devices)
    collective, ranks = _identify(launch, table, listed)
    nodes, why_no_nodes = _count_nodes(devices, ranks)
    gpu = next((device["gpu"] for device in devices if device["gpu"]), "unnamed GPU")
    hardware = f"{ranks} x {gpu}"
    if devices and nodes != 1:
        hardware += f", on {nodes or 'an unknown number of'} machines"
    dtype, op, _ = table[0].kind
    common = {"experiment": "size", "status": "ok", "implementation": "nccl", "collective": collective, "ranks": ranks}
    common |= {"dtype": _DTYPES.get(dtype, dtype), "op": op if op in _REDUCTIONS else "sum", "device": "cuda"}
    common |= {"launch": "graph" if launch.graph else "eager", "hardware": hardware, "versions": launch.library}
    rows = []
    for point in table:
        algbw, busbw = map(rounded, bandwidths(point.size, point.time_us, ranks, collective))
        speed = {"time_us": point.time_us, "algbw_gbps": algbw, "busbw_gbps": busbw}
        rows.append(make_row(**common, **speed, size_bytes=point.size, count=point.elements, source="imported"))
    return Run(table[0].line, gpu, nodes, rows, why_no_nodes)


def _count_nodes(devices: list[re.Match[str]], ranks: int) -> tuple[int | None, str]:
    """The count, or None and the reason."""
    if len(devices) != ranks:
        return None, "it needs every '# Rank' line"
    hosts = defaultdict(list)
    for device in devices:
        hosts[device["host"]].append(device)
    # Where each task sees only its own GPU, all list device 0, and neighbours may print the same bus too.
    # Containers that share one host name look like that as well, but their process ids repeat.
    are_tasks = len({device["index"] for device in devices}) == 1
    are_tasks &= len(hosts) > 1 or len({device["pid"] for device in devices}) == ranks
    for listed in hosts.values():
        slots = [device["slot"] for device in listed]
        if are_tasks:
            slots = [slot for slot, _ in itertools.groupby(slots)]
        if len(set(slots)) < len(slots):
            return None, "a host lists a GPU twice, so nodes share a host name or ranks share a GPU"
    return len(hosts), ""


def _checks(table: list[_Point]) -> tuple[str, ...]:
    """The #wrong cells of the last row that has both."""
    return next((point.checks for point in reversed(table) if len(point.checks) == 2), ("N/A", "N/A"))


def _identify(launch: _Launch, table: list[_Point], listed: int) -> tuple[str, int]:
    """The collective and the rank count. The device list may be clipped, so `listed` is only a lower bound."""
    point, (out_of_place, in_place) = table[-1], _checks(table)
    dtype, op, has_root = point.kind
    # The count of a reduce-scatter, an all-gather or an all-to-all is per rank.
    shards = point.size // point.elements // _ITEM_BYTES.get(dtype, point.size)
    names = ["all_reduce", "reduce_scatter"] if op in _REDUCTIONS else ["all_gather"]
    if launch.collective:
        names = ["all_to_all" if launch.collective == "alltoall" else launch.collective]
    elif out_of_place != "N/A" and in_place == "N/A":  # Only these two cannot run in place.
        names = ["sendrecv" if shards <= 1 <= point.ratio[1] else "all_to_all"]
    elif has_root and point.ratio[0] <= 1:
        names = ["a collective with a root"]
    if names[0] not in _PASSES:
        raise ValueError(f"this is none of {', '.join(_PASSES)}, but {names[0]}")

    def ranks_at(share: float) -> float:
        return 1 / (1 - share) if share < 1 else _MAX_RANKS

    fitting = {}
    for name in names:
        low, high = (ranks_at(ratio / _PASSES[name]) for ratio in point.ratio)
        fitting[name] = range(max(math.ceil(low), listed, 1), min(math.floor(high) + 1, _MAX_RANKS))
    if shards > 1:
        fitting.pop("all_reduce", None)
    for ranks in (shards if shards > 1 else 0, launch.ranks, 0 if launch.is_clipped else listed):
        for name, counts in fitting.items():
            if ranks and ranks in counts:
                return name, ranks
    if shards == 1 and fitting.get("all_reduce"):
        fitting = {"all_reduce": fitting["all_reduce"]}
    if (candidates := sum(map(len, fitting.values()))) == 1:
        return next((name, counts[0]) for name, counts in fitting.items() if counts)
    if not candidates:
        over = f"{listed} or more ranks" if listed else "any number of ranks"
        raise ValueError(f"by its busbw, this is no {' or '.join(names)} over {over}")
    missing = "all its devices" if listed else "its devices"
    raise ValueError(f"the run does not list {missing}, and its bandwidths have too few digits to tell the rank count")


def _listed(lines: list[int]) -> str:
    shown = ", ".join(map(str, lines[:5])) + (f" and {len(lines) - 5} more" if len(lines) > 5 else "")
    return f"line {shown}" if len(lines) == 1 else f"lines {shown}"
