"""A message, a config or a time, as the cells of a row of results."""

import torch

from ...configs.comm import CommConfig, name_of
from ...configs.formats.results import CONFIG_COLUMNS, Row, bandwidths, rounded
from ...kernels.launch.catalog import codecs_of


def gather_name(config: CommConfig) -> str | None:
    """None if both phases have the same codec."""
    if config.gather_codec is None:
        return None
    first, second = codecs_of(config)
    return None if first is second else second.name


def codec_cells(config: CommConfig) -> Row:
    return {"codec": name_of(config.codec), "gather_codec": gather_name(config)}


def config_cells(config: CommConfig) -> Row:
    cells = {name: getattr(config, name) for name in CONFIG_COLUMNS}
    return cells | codec_cells(config) | {"algorithm": name_of(config.algorithm)}


def requested_cells(config: CommConfig) -> Row:
    """Of one of our points, before it has a plan."""
    requested = {f"requested_{name}": value for name, value in config_cells(config).items()}
    return {"implementation": "thinreduce", **codec_cells(config), **requested}


def message_cells(count: int, dtype: torch.dtype) -> Row:
    return {"size_bytes": count * dtype.itemsize, "count": count, "dtype": str(dtype).removeprefix("torch.")}


def speed_cells(row: Row, time_us: float) -> Row:
    speeds = time_us, *bandwidths(row["size_bytes"], time_us, row["ranks"], row["collective"])
    return dict(zip(("time_us", "algbw_gbps", "busbw_gbps"), map(rounded, speeds), strict=True))


def skipped(row: Row, reason: str) -> Row:
    return row | {"status": "skipped", "note": reason}
