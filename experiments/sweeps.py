"""`thinreduce.sweep`: bandwidth against message size, chunk size or SM count."""

import functools
from typing import Any

import torch

from ..configs.checks import require_choice
from ..configs.results import PathLike, Row
from ..kernels.arguments import require_op
from .job import KINDS, Job, as_list, make_batches, message_sizes, parse_dtype
from .measure import measure
from .running import Experiment, choose_device, count_ranks, require_samples, run_experiment
from .saved_tensors import load_inputs


def sweep(
    kind: str = "size",
    *,
    min_bytes: int | str | None = None,
    max_bytes: int | str | None = None,
    factor: int = 4,
    iterations: int = 20,
    warmup: int = 3,
    ranks: int | None = None,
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
) -> list[Row]:
    """Measures the all-reduce beside its baselines against message "size", "chunk" size or "sm" count.

    `dtype`, `collective` and each `CommConfig` field take one value or a list, and lists multiply.
    docs/sweeps.md explains the rest. Rows reach `out` as they finish.
    After Ctrl-C, the exception's `rows` holds the finished ones.
    """
    if kind == "overlap":
        raise ValueError("overlap settings have a sweep of their own: call sweep_overlap")
    require_choice("kind", kind, KINDS)
    require_op(op)
    require_samples(iterations, warmup)
    place = choose_device(device)
    if graph and place.type != "cuda":
        raise ValueError("graph replays CUDA graphs, and needs a cuda device")
    inputs, input_name = (None, "gaussian") if input is None else load_inputs(input)
    dtypes = as_list("dtype", (inputs[0].dtype if inputs else "bf16") if dtype is None else dtype)
    sizes = {
        each: message_sizes(
            kind, place.type, min_bytes, max_bytes, factor, inputs[0].numel() * each.itemsize if inputs else None
        )
        for each in map(parse_dtype, dtypes)
    }
    fields = {
        "codec": codec,
        "algorithm": algorithm,
        "transport": transport,
        "group_size": group_size,
        "chunk_bytes": chunk_bytes,
        "num_sm": num_sm,
        "ranks_per_numa": ranks_per_numa,
        "timeout_s": timeout_s,
    }
    job = Job(
        kind,
        make_batches(kind, place.type, sizes, fields, as_list("collective", collective)),
        op,
        iterations,
        warmup,
        graph,
        inputs,
        input_name,
    )
    ranks = count_ranks(ranks, place, {"the input": len(inputs)} if inputs else None)
    experiment = Experiment(kind, functools.partial(measure, job=job), len(job.batches), job.is_portable)
    return run_experiment(experiment, ranks, place, out, append, overwrite, progress)
