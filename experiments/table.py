"""Prints rows in the columns of nccl-tests, followed by ours."""

from ..configs.results import Row

_LAYOUT = "{:>12} {:>11} {:>9} {:>6} {:>10} {:>7} {:>7} {:>6}  {:<14} {:>8} {:>4} {:>11} {:>9}  {}"


def table_title(row: Row) -> str:
    return f"# {row['ranks']} ranks, {row['source']} on {row['hardware']}\n# {row['versions']}"


def table_header(row: Row) -> str:
    names = "size count type redop time algbw busbw #wrong what chunk sm wire error path"
    units = ["(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "", "", "(B)", "", "(B)", "(rel. L2)", ""]
    titles = ["#" + _LAYOUT.format(*cells)[1:] for cells in (names.split(), units)]
    return "\n".join([table_title(row), *titles])


def table_line(row: Row) -> str:
    start = [row["size_bytes"], row["count"], row["dtype"], row["op"]]
    what = row["codec"] or row["implementation"]
    if row["status"] != "ok":
        line = _LAYOUT.format(*start, *["-"] * 4, what, *[""] * 5).rstrip()
        return f"{line}  {row['status']}: {row['note']}"
    # A wrong result stops the sweep before it is timed, so a printed row has none.
    speed = [f"{row['time_us']:.1f}", f"{row['algbw_gbps']:.3f}", f"{row['busbw_gbps']:.3f}", 0]
    settings = ["-" if row[name] is None else row[name] for name in ("chunk_bytes", "num_sm", "wire_bytes")]
    return _LAYOUT.format(*start, *speed, what, *settings, f"{row['relative_error']:.2e}", _path(row))


def _path(row: Row) -> str:
    parts = [row["collective"], row["algorithm"], row["transport"]]
    return " ".join(part for part in parts if part not in (None, "all_reduce", "symmetric_memory"))
