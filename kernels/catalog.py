"""The objects behind the names that a config accepts."""

from types import MappingProxyType

from ..configs.algorithm import Algorithm
from ..configs.codec import Codec
from ..configs.comm import CommConfig
from .float_codecs import FP8_E4M3, FP8_E5M2, MXFP8, NONE
from .hierarchical import HIERARCHICAL
from .integer_codecs import INT4, INT6, INT8, INT8_HADAMARD
from .one_shot import ONE_SHOT
from .two_shot import TWO_SHOT

_LARGEST_PACKED_GROUP = 128  # Packing combines the quarters of a tile, so even the smallest needs four groups.

CODECS = MappingProxyType(
    {codec.name: codec for codec in (FP8_E4M3, INT8, NONE, FP8_E5M2, MXFP8, INT8_HADAMARD, INT6, INT4)}
)
ALGORITHMS = MappingProxyType({algorithm.name: algorithm for algorithm in (TWO_SHOT, ONE_SHOT, HIERARCHICAL)})


def codec_of(config: CommConfig) -> Codec:
    if config.codec == "auto":
        raise ValueError("codec='auto' is a communicator's choice: name a codec here, or pass comm.explain(x).config")
    return CODECS[config.codec] if isinstance(config.codec, str) else config.codec


def group_size_of(config: CommConfig) -> int:
    codec = codec_of(config)
    size = config.group_size or codec.group_size
    if codec.group_sizes and size not in codec.group_sizes:
        raise ValueError(f"{codec.name} takes group_size {' or '.join(map(str, codec.group_sizes))}, not {size}")
    if (codec.bits or 8) < 8 and size > _LARGEST_PACKED_GROUP:
        raise ValueError(f"{codec.name} is packed, so its group_size is at most {_LARGEST_PACKED_GROUP}, not {size}")
    return size


def algorithm_of(config: CommConfig, world_size: int) -> Algorithm:
    """For "auto" it gives the right bits; a plan may pick `one_shot` instead, which has the same."""
    island_size = config.ranks_per_numa or world_size
    if world_size % island_size:
        raise ValueError(f"ranks_per_numa={island_size} does not divide the {world_size} ranks")
    if config.algorithm in ("auto", "hierarchical", HIERARCHICAL):
        # One island, or islands of one rank, would only add a rounding.
        return HIERARCHICAL if 1 < island_size < world_size else TWO_SHOT
    return ALGORITHMS[config.algorithm] if isinstance(config.algorithm, str) else config.algorithm
