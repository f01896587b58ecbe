"""`thinreduce.sweep`: bandwidth against message size, chunk size or SM count."""

import functools
from dataclasses import replace
from typing import Any

import torch

from ...configs.checks import require_choice
from ...configs.comm import is_portable
from ...configs.formats.results import PathLike, Row
from ...configs.formats.saved_tensors import load_inputs
from ...kernels.launch.arguments import require_op
from ...plots.selection import name_of_row
from ..harness.arguments import as_list, message_sizes, parse_dtype, require_few_points, require_samples
from ..harness.ranks import choose_device, count_ranks, run_on_ranks
from ..harness.recorder import Recorder, Table
from ..model.systems import System, load_gpu_system, modelled_ranks
from .batches import Job, make_batches
from .measured import measure, require_room
from .modelled import model

KINDS = ("size", "chunk", "sm")
_LAYOUT = "{:>12} {:>11} {:>9} {:>6} {:>10} {:>7} {:>7} {:>6}  {:<20} {:>8} {:>4} {:>11} {:>9}  {}"


def sweep(
    kind: str = "size",
    *,
    min_bytes: int | str | None = None,
    max_bytes: int | str | None = None,
    factor: int = 4,
    iterations: int = 20,
    warmup: int = 3,
    ranks: Any = None,
    device: torch.device | str | None = None,
    graph: bool = False,
    dtype: Any = None,
    op: str = "sum",
    collective: Any = "all_reduce",
    input: Any = None,
    out: PathLike | None = None,
    append: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    codec: Any = None,
    algorithm: Any = None,
    transport: Any = None,
    group_size: Any = None,
    chunk_bytes: Any = None,
    num_sm: Any = None,
    ranks_per_numa: Any = None,
    timeout_s: Any = None,
    gather_codec: Any = None,
    system: PathLike | None = None,
    baselines: bool | None = None,
) -> list[Row]:
    """Measures the all-reduce and its baselines against message "size", "chunk" size or "sm" count.

    `ranks`, `dtype`, `collective` and each `CommConfig` field take one value or a list, and lists multiply.
    With `system`, a profile's name or a file, nothing is measured: the rows are modelled for that system.
    `baselines` adds rows for NCCL or Gloo. Measuring your own `Codec` or `Algorithm` does so only if it is True.
    docs/sweeps.md explains the rest. Rows reach `out` as they finish.
    After Ctrl-C or an error, the exception's `rows` holds the finished ones.
    """
    if kind == "overlap":
        raise ValueError("overlap settings have a sweep of their own: call sweep_overlap")
    require_choice("kind", kind, KINDS)
    require_op(op)
    require_samples(iterations, warmup)
    profile = None if system is None else _profile(system, device, graph, input, collective, op)
    place = choose_device(device)
    target = "model" if profile else place.type
    if graph and place.type != "cuda":
        raise ValueError("graph replays CUDA graphs, and needs a cuda device")
    inputs, input_name = (None, "gaussian") if input is None else load_inputs(input)
    dtypes = as_list("dtype", (inputs[0].dtype if inputs else "bf16") if dtype is None else dtype)
    sizes = {}
    for each in map(parse_dtype, dtypes):
        input_bytes = inputs[0].numel() * each.itemsize if inputs else None
        sizes[each] = message_sizes(kind, "cuda" if profile else place.type, min_bytes, max_bytes, factor, input_bytes)
    fields = {"codec": codec, "algorithm": algorithm, "transport": transport, "group_size": group_size}
    fields |= {"chunk_bytes": chunk_bytes, "num_sm": num_sm, "ranks_per_numa": ranks_per_numa, "timeout_s": timeout_s}
    fields |= {"gather_codec": gather_codec}
    batches = make_batches(kind, target, sizes, fields, as_list("collective", collective))
    if baselines is None:
        # Released programs rely on every row having a codec when they measure their own objects.
        baselines = bool(profile) or all(is_portable(config) for batch in batches for config in batch.configs)
    if not baselines:
        batches = tuple(replace(batch, with_baselines=False) for batch in batches)
    asked = [None] if ranks is None else as_list("ranks", ranks)
    require_few_points(len(asked), sum(len(batch.configs) for batch in batches))
    job = Job(kind, batches, op, iterations, warmup, graph, inputs, input_name)
    if profile:
        counts = [modelled_ranks(profile, count) for count in asked]
    else:
        counts = [count_ranks(count, place, {"the input": len(inputs)} if inputs else None) for count in asked]
        for count in counts:
            require_room(job, count, place)
    table = Table(kind, len(batches) * len(counts), _header, _line)
    with Recorder(out, append, overwrite, table if progress else None) as recorder:
        for count in counts:
            if profile:
                for rows in model(profile, count, job):
                    recorder.add(rows)
            else:
                run_on_ranks(functools.partial(measure, job=job), count, place, recorder.add)
    return recorder.rows


def _profile(system: PathLike, device: Any, graph: bool, input: Any, collective: Any, op: str) -> System:
    others = {"device": device is not None, "graph": graph, "input": input is not None, "op": op != "sum"}
    others["collective"] = not {"all_reduce", "all_reduce_feedback"}.issuperset(as_list("collective", collective))
    if given := [name for name, is_given in others.items() if is_given]:
        raise ValueError(f"the model is of a summing all-reduce and runs nothing, so {given[0]} cannot go with system")
    return load_gpu_system(system)


def _header(row: Row) -> str:
    names = "size count type redop time algbw busbw #wrong what chunk sm wire error path"
    units = ["(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "", "", "(B)", "", "(B)", "(rel. L2)", ""]
    return "\n".join("#" + _LAYOUT.format(*cells)[1:] for cells in (names.split(), units))


def _line(row: Row) -> str:
    start = [row["size_bytes"], row["count"], row["dtype"], row["op"]]
    what = name_of_row(row)
    if row["status"] != "ok":
        line = _LAYOUT.format(*start, *["-"] * 4, what, *[""] * 5).rstrip()
        return f"{line}  {row['status']}: {row['note']}"
    # A wrong result stops the sweep before it is timed, so a printed row has none.
    speed = [f"{row['time_us']:.1f}", f"{row['algbw_gbps']:.3f}", f"{row['busbw_gbps']:.3f}", 0]
    settings = ["-" if row[name] is None else row[name] for name in ("chunk_bytes", "num_sm", "wire_bytes")]
    parts = [row["collective"], row["algorithm"], row["transport"]]
    path = " ".join(part for part in parts if part not in (None, "all_reduce", "symmetric_memory"))
    if row["source"] == "modelled":
        return _LAYOUT.format(
            *start, *speed[:3], "-", what, *settings, "-", ", ".join(filter(None, [path, row["note"]]))
        )
    if row["codec"] and row["check"] == "tolerance":
        path += ", checked against a tolerance"
    return _LAYOUT.format(*start, *speed, what, *settings, f"{row['relative_error']:.2e}", path)
