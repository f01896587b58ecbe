"""Loads a Hugging Face causal model, and calibrates the channel scales of its row-parallel layers."""

import collections
import os
from collections.abc import Sequence
from typing import Any

import torch

from ...configs.formats.results import PathLike
from ...kernels.codecs.calibration import ChannelStatistics
from ..row_parallel import split_over_ranks


def load_model(model: PathLike, dtype: torch.dtype, device: torch.device) -> tuple[Any, Any]:
    """The network and its tokenizer."""
    if os.path.exists(model) and not os.path.isdir(model):  # transformers would read all of it, as a config.
        raise ValueError(f"{model} is a file: give a model's folder, or its name on the Hub")
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise RuntimeError('accuracy needs transformers: in the repository, run pip install ".[models]"') from error
    network = AutoModelForCausalLM.from_pretrained(os.fspath(model)).to(device, dtype).eval()
    return network, AutoTokenizer.from_pretrained(os.fspath(model))


@torch.no_grad()
def calibrate_scales(network: Any, samples: Sequence[torch.Tensor], ranks: int) -> dict[int, torch.Tensor]:
    """By the layer's number. Each sample is [1, tokens] of token ids."""
    statistics: dict[int, ChannelStatistics] = collections.defaultdict(ChannelStatistics)

    def exact(layer: int, partials: Sequence[torch.Tensor]) -> torch.Tensor:
        statistics[layer].add(total := torch.stack(list(partials)).sum(0))
        return total

    with split_over_ranks(network, ranks, exact):
        for ids in samples:
            network(input_ids=ids, use_cache=False)
    return {layer: each.scales() for layer, each in statistics.items() if each.has_samples}
