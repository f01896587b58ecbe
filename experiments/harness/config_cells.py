"""A config, as the cells of a row of results."""

from ...configs.comm import CommConfig, name_of
from ...configs.formats.results import CONFIG_COLUMNS, Row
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
    return {f"requested_{name}": value for name, value in config_cells(config).items()}
