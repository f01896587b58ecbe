"""`thinreduce.sweep_overlap`: tries overlap settings on each GEMM of a transformer layer."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import torch

from ..configs.checks import require_choice, require_positive_int
from ..configs.comm import CommConfig, config_or_default
from ..configs.overlap import GEMMS, TransformerLayerTPOverlapCfg
from ..configs.overlap_presets import OverlapPreset, find_preset
from ..configs.results import PathLike, Row
from .job import as_list, parse_dtype
from .overlap_job import METHODS, LayerShape, OverlapJob, make_trials
from .overlap_measure import measure_overlap
from .running import Experiment, choose_device, count_ranks, require_samples, run_experiment
from .table import table_title

_DEFAULT_SMS = {"cpu": (1, 4), "cuda": (2, 4, 8, 16, 32)}
_DEFAULT_DTYPES = {"cpu": "fp32", "cuda": "bf16"}  # Many CPUs have no fast bf16 GEMM.
_UNKNOWN_WORKLOAD = {"tokens": 8192, "hidden": 8192, "tp": 8}
_LARGEST_CPU_HIDDEN, _MOST_CPU_TOKENS = 512, 1024
_LAYOUT = "{:<11} {:<16} {:<15} {:<14} {:>6} {:>4} {:>10} {:>7} {:>9}  {}"


def sweep_overlap(
    overlap: TransformerLayerTPOverlapCfg | PathLike | None = None,
    *,
    gemm: Any = None,
    method: Any = None,
    num_splits: Any = None,
    num_sm: Any = None,
    tokens: int | None = None,
    hidden: int | None = None,
    ffn_hidden: int | None = None,
    dtype: torch.dtype | str | None = None,
    config: CommConfig | None = None,
    iterations: int = 10,
    warmup: int = 2,
    ranks: int | None = None,
    device: torch.device | str | None = None,
    out: PathLike | None = None,
    append: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> list[Row]:
    """Times each GEMM with no overlap, as `overlap` sets it, and with other methods, `num_splits` and `num_sm`.

    `overlap` is a config, a file or the name of a preset. `gemm`, `method`, `num_splits` and `num_sm` each take one
    value or a list. docs/overlap.md explains the rest.
    """
    require_samples(iterations, warmup)
    name, layer, preset = load_overlap(overlap)
    workload = _UNKNOWN_WORKLOAD
    if preset:
        workload = {"tokens": preset.mbs * preset.seqlen // preset.cp, "hidden": preset.hidden, "tp": preset.tp}
    place = choose_device(device)
    ranks = count_ranks(ranks, place, most=workload["tp"])
    job = OverlapJob(
        name,
        _shape(workload, ranks, place.type, tokens, hidden, ffn_hidden),
        parse_dtype(dtype or _DEFAULT_DTYPES[place.type]),
        config_or_default(config),
        make_trials(
            layer,
            _choices("gemm", gemm, GEMMS, GEMMS),
            _choices("method", method, METHODS, METHODS[:3]),
            as_list("num_splits", (2, 4, 8) if num_splits is None else num_splits),
            as_list("num_sm", _DEFAULT_SMS[place.type] if num_sm is None else num_sm),
        ),
        iterations,
        warmup,
    )
    if not job.trials:
        raise ValueError(f"method {method} suits none of the GEMMs {gemm}")
    return run_experiment(overlap_experiment(job), ranks, place, out, append, overwrite, progress)


def overlap_experiment(job: OverlapJob) -> Experiment:
    measure = functools.partial(measure_overlap, job=job)
    return Experiment("overlap", measure, len(job.trials), job.config._is_portable, _header, _line)


def load_overlap(overlap: Any) -> tuple[str, TransformerLayerTPOverlapCfg, OverlapPreset | None]:
    """A label, the config, and the preset if it names one."""
    if overlap is None:
        return "defaults", TransformerLayerTPOverlapCfg(), None
    if isinstance(overlap, TransformerLayerTPOverlapCfg):
        return "custom", overlap, None
    if not isinstance(overlap, str | os.PathLike):
        raise TypeError(f"overlap must be a TransformerLayerTPOverlapCfg, a file or a preset's name, not {overlap!r}")
    if isinstance(overlap, str) and not Path(overlap).suffix and not Path(overlap).exists():
        preset = find_preset(name=overlap)
        return preset.name, preset.config, preset
    return Path(overlap).name, TransformerLayerTPOverlapCfg.from_file(overlap), None


def _choices(field: str, given: Any, valid: tuple[str, ...], default: tuple[str, ...]) -> list[str]:
    names = as_list(field, default if given is None else given)
    for name in names:
        require_choice(field, name, valid)
    return names


def _shape(
    workload: dict[str, int], ranks: int, device_type: str, tokens: int | None, hidden: int | None, ffn: int | None
) -> LayerShape:
    """What the user leaves open is the workload's, which a CPU scales down and rounds up to fit the ranks."""

    def fitted(size: int, cpu_limit: int) -> int:
        unit = math.lcm(128, 2 * ranks)
        return -(-min(size, cpu_limit if device_type == "cpu" else size) // unit) * unit

    tokens = fitted(workload["tokens"], _MOST_CPU_TOKENS) if tokens is None else tokens
    hidden = fitted(workload["hidden"], _LARGEST_CPU_HIDDEN) if hidden is None else hidden
    shape = LayerShape(tokens, hidden, 4 * hidden if ffn is None else ffn)
    for name, size in vars(shape).items():
        require_positive_int(name, size)
        if size % ranks:
            raise ValueError(f"{name}={size} does not divide among {ranks} ranks")
    return shape


def _header(row: Row) -> str:
    titles = _LAYOUT.format(
        "# gemm", "m x k x n", "collective", "method", "splits", "sm", "time (us)", "hidden", "GEMM time", ""
    )
    return f"{table_title(row)}\n# {row['overlap_config']}, {row['dtype']}\n{titles.rstrip()}"


def _line(row: Row) -> str:
    method = "atomic_gemm" if row["atomic_gemm"] else row["method"]
    settings = [row["gemm"], row["shape"], row["collective"], method, row["num_splits"] or "-", row["num_sm"] or "-"]
    slowdown = f"{row['gemm_slowdown']:.2f}x" if row["gemm_slowdown"] else "-"
    remark = ", ".join(filter(None, [row["codec"] != "none" and row["codec"], row["note"]]))
    return _LAYOUT.format(*settings, f"{row['time_us']:.0f}", f"{row['hidden_share']:.0%}", slowdown, remark).rstrip()
