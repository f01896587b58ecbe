"""The objects behind the names that a config accepts."""

from types import MappingProxyType

from ..configs.algorithm import Algorithm
from ..configs.codec import Codec
from ..configs.comm import CommConfig
from .float_codecs import FP8_E4M3, NONE
from .integer_codecs import INT8
from .two_shot import TWO_SHOT

CODECS = MappingProxyType({codec.name: codec for codec in (FP8_E4M3, INT8, NONE)})
ALGORITHMS = MappingProxyType({algorithm.name: algorithm for algorithm in (TWO_SHOT,)})


def codec_of(config: CommConfig) -> Codec:
    return CODECS[config.codec] if isinstance(config.codec, str) else config.codec


def group_size_of(config: CommConfig) -> int:
    return config.group_size or codec_of(config).group_size


def algorithm_of(config: CommConfig) -> Algorithm:
    if config.algorithm == "auto":
        return TWO_SHOT
    return ALGORITHMS[config.algorithm] if isinstance(config.algorithm, str) else config.algorithm
