"""`thinreduce.sweep_overlap`: tries overlap settings on each GEMM of a transformer layer, and on the whole layer."""

import functools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...configs.checks import require_choice
from ...configs.comm import CommConfig, config_or_default, name_codecs
from ...configs.formats.results import PathLike, Row
from ...configs.overlap.layer import TransformerLayerTPOverlapCfg
from ...configs.overlap.methods import GEMMS
from ...configs.overlap.presets import OverlapPreset, find_preset
from ...plots.selection import name_of_row
from ..harness.arguments import as_list, parse_dtype, require_samples
from ..harness.cells import require_distinct_names
from ..harness.ranks import choose_device, count_ranks, is_first_rank, is_launched_rank, run_on_ranks
from ..harness.recorder import Recorder, Table
from .overlap_measure import LAYER, METHODS, OverlapJob, make_trials, measure_overlap
from .overlap_shapes import fit_shape, shape_of

_DEFAULT_SMS = {"cpu": (1, 4), "cuda": (2, 4, 8, 16, 32)}
_DEFAULT_DTYPES = {"cpu": "fp32", "cuda": "bf16"}  # Many CPUs have no fast bf16 GEMM.
_MOST_DEFAULT_RANKS = 8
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
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
    gated: bool | None = None,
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
    value or a list. The GEMM "layer" is the whole layer, forward and backward. docs/overlap.md explains the rest.
    """
    require_samples(iterations, warmup)
    name, layer, preset = load_overlap(overlap)
    place = choose_device(device)
    if ranks is None and preset and place.type == "cpu" and not is_launched_rank():
        ranks = preset.tp
    ranks = count_ranks(ranks, place, most=preset.tp if preset else _MOST_DEFAULT_RANKS)
    sizes = {"tokens": tokens, "hidden": hidden, "ffn_hidden": ffn_hidden, "num_heads": num_heads}
    shape = fit_shape(shape_of(preset), ranks, place.type, **sizes, num_kv_heads=num_kv_heads, gated=gated)
    gemms = _choices("gemm", gemm, (*GEMMS, LAYER), (*GEMMS, LAYER))
    methods = _choices("method", method, METHODS, METHODS[:3])
    splits = as_list("num_splits", (2, 4, 8) if num_splits is None else num_splits)
    sms = as_list("num_sm", _DEFAULT_SMS[place.type] if num_sm is None else num_sm)
    trials = make_trials(layer, [each for each in gemms if each != LAYER], methods, splits, sms)
    element, whole = parse_dtype(dtype or _DEFAULT_DTYPES[place.type]), layer if LAYER in gemms else None
    job = OverlapJob(name, shape, element, config_or_default(config), trials, iterations, warmup, whole)
    require_distinct_names([job.config])
    if not job.settings:
        raise ValueError(f"method {method} suits none of the GEMMs {gemm}")
    job.require_memory(ranks, place)
    for caveat in _caveats(job, preset, ranks) if is_first_rank() else ():
        warnings.warn(caveat, stacklevel=2)
    with Recorder(out, append, overwrite, overlap_table(job) if progress else None) as recorder:
        run_on_ranks(functools.partial(measure_overlap, job=job), ranks, place, recorder.add)
    return recorder.rows


def overlap_table(job: OverlapJob) -> Table:
    return Table("overlap", len(job.trials) + bool(job.layer), functools.partial(_header, job), _line)


def _caveats(job: OverlapJob, preset: OverlapPreset | None, ranks: int) -> Iterator[str]:
    if preset and ranks != preset.tp:
        yield (
            f"{preset.name} was tuned for a tensor-parallel size of {preset.tp}, and this sweep has {ranks} ranks, "
            "so its GEMMs and messages have other shapes"
        )
    codecs = {"reduce_scatter": job.config.codec, "all_gather": job.config.gather_codec or job.config.codec}
    if not (collectives := sorted(job.quantized_collectives)):
        yield (
            f"this sweep quantizes nothing: the overlap config ({job.name}) sets fp8_buf on none of the GEMMs that are "
            f"measured, so the codec {name_codecs(job.config)} is not used"
        )
    elif all(codecs[each] == "none" for each in collectives):
        yield f"this sweep quantizes nothing: the codec is none for {' and '.join(collectives)}, where fp8_buf is set"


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


def _header(job: OverlapJob, row: Row) -> str:
    titles = _LAYOUT.format(
        "# gemm", "M x K x N", "collective", "method", "splits", "sm", "time (us)", "hidden", "GEMM time", ""
    )
    return f"# {job.name}, {row['dtype']}: {job.shape}\n{titles.rstrip()}"


def _line(row: Row) -> str:
    method = "atomic_gemm" if row["atomic_gemm"] else row["method"]
    settings = [row["gemm"], row["shape"], row["collective"], method, row["num_splits"], row["num_sm"]]
    results = [f"{row['time_us']:.0f}", f"{row['hidden_share']:.0%}"]
    results.append(f"{row['gemm_slowdown']:.2f}x" if row["gemm_slowdown"] else "-")
    remark = ", ".join(filter(None, [None if name_of_row(row) == "none" else name_of_row(row), row["note"]]))
    return _LAYOUT.format(*(each or "-" for each in settings), *results, remark).rstrip()
