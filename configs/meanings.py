"""What is quantized without being asked for call by call, and how.

A tensor's size and dtype do not say whether it can bear noise: counts, masks and weights cannot. Its meaning does.
"""

from dataclasses import replace

from .comm import CommConfig

GRADIENTS, ACTIVATIONS, PARAMETERS = "gradients", "activations", "parameters"

DEFAULT_CODECS = {
    # Adam divides each element by its own size, so relative error counts, and a zero must stay zero.
    GRADIENTS: "fp8_e4m3",
    # The outputs of row-parallel layers. A model feels absolute error, and there are outliers.
    ACTIVATIONS: "int8_hadamard",
    # Only on request, and only the copies that FSDP2 gathers for a pass.
    PARAMETERS: "int8_hadamard",
}

# What a call most likely carries, in a group that was told to quantize calls of any meaning.
LIKELY_MEANINGS = {
    "all_reduce": GRADIENTS,
    "reduce_scatter": GRADIENTS,
    "all_gather": PARAMETERS,
    "all_to_all": ACTIVATIONS,
}

# A parameter with fewer values travels exact. Such norms, biases and gates steer a whole layer, and cost few bytes.
SMALL_PARAMETER = 4096


def for_activations(config: CommConfig, ranks: int) -> CommConfig:
    """Two ranks can each add up the whole message for no more bytes, and then need not round the sum."""
    is_open = config.gather_codec is None and config.algorithm == "auto" and config.codec not in ("auto", "none")
    return replace(config, gather_codec="none") if ranks == 2 and is_open else config
