"""`thinreduce.accuracy`: what each codec's all-reduce does to a language model's predictions."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ...configs.checks import require_positive_int
from ...configs.codec import has_context
from ...configs.comm import CODEC_NAMES, MOST_LOCAL_RANKS, CommConfig
from ...configs.formats.results import PathLike, Row
from ...kernels.launch.catalog import CODECS, algorithm_of, codecs_of, require_stages
from ...kernels.launch.packed import stage_wire
from ...kernels.reference_sums import quantized_sum
from ...parallel.run_ranks import run_ranks
from ...toolchain.host.build import cpu_info
from ..harness.arguments import parse_dtype
from ..harness.provenance import row_measured_on
from ..harness.ranks import choose_device
from ..harness.recorder import Recorder
from ..row_parallel import Reduce, row_parallel_layers, split_over_ranks
from .accuracy_model import calibrate_scales, load_model
from .accuracy_texts import default_texts, read_texts, require_held_out, tokenize

BASELINE = "tensorrt_llm_format"
_BASELINE_GROUP, _BASELINE_BYTES = 496, 512
_CALIBRATION_TOKENS = 256
_Scales = dict[int, torch.Tensor]  # By the layer's number.


def accuracy(
    model: PathLike = "openai-community/gpt2",
    text: PathLike | Sequence[PathLike] | None = None,
    *,
    ranks: int = 4,
    configs: Sequence[CommConfig] | None = None,
    tokens: int = 1024,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | str | None = None,
    out: PathLike | None = None,
    on_row: Callable[[Row], None] | None = None,
    calibrate: PathLike | Sequence[PathLike] | None = None,
) -> list[Row]:
    """Splits a Hugging Face causal model's row-parallel layers over `ranks`, and reduces with the real kernels.

    It reads the first `tokens` tokens of each text file. There is a row for each text and config, and for the
    baseline, and for each of those a row for every layer. By default the configs are the built-in codecs.

    With `calibrate`, each config that quantizes both phases runs a second time, with channel scales from the first 256
    tokens of these text files. It raises `ValueError` if a text that is measured shares a passage with them.
    """
    require_positive_int("ranks", ranks)
    require_positive_int("tokens", tokens)
    if ranks > MOST_LOCAL_RANKS:
        raise ValueError(f"ranks must be at most {MOST_LOCAL_RANKS}, not {ranks}")
    if ranks < 2:
        raise ValueError("one rank does not quantize: ranks must be 2 or more")
    place, dtype = choose_device(device), parse_dtype(dtype)
    texts = default_texts() if text is None else read_texts("text", text, tokens)
    samples = {} if calibrate is None else read_texts("calibrate", calibrate, _CALIBRATION_TOKENS)
    configs = configs or [CommConfig(codec) for codec in CODEC_NAMES]
    scales: _Scales = {}  # Filled once the model is loaded, which a bad config should not have to wait for.
    candidates = list(_candidates(configs, ranks, dtype, place, scales if samples else None))
    hardware = torch.cuda.get_device_name(place) if place.type == "cuda" else f"CPU: {cpu_info('model name')}"
    common = row_measured_on(place, "accuracy", hardware=hardware, ranks=ranks, model=Path(model).name)
    common |= {"collective": "all_reduce", "op": "sum", "dtype": str(dtype).removeprefix("torch.")}
    with Recorder(out) as recorder, torch.no_grad():
        network, tokenizer = load_model(model, dtype, place)
        row_parallel_layers(network, ranks)
        longest = getattr(network.config, "max_position_embeddings", max(tokens, _CALIBRATION_TOKENS))
        text_ids = tokenize(tokenizer, texts, min(tokens, longest), place)
        sample_ids = tokenize(tokenizer, samples, min(_CALIBRATION_TOKENS, longest), place)
        require_held_out(tokenizer, text_ids, sample_ids)
        scales |= calibrate_scales(network, list(sample_ids.values()), ranks)
        for name, ids in text_ids.items():
            exact = _log_probabilities(network, ids)
            for cells, all_reduce in candidates:
                for results in _evaluate(network, ids, exact, ranks, all_reduce):
                    recorder.add([row := common | cells | results | {"input": name}])
                    if on_row:
                        on_row(row)
    return recorder.rows


def _candidates(
    configs: Sequence[CommConfig], ranks: int, dtype: torch.dtype, device: torch.device, scales: _Scales | None
) -> Iterator[tuple[Row, Reduce]]:
    def with_kernels(config: CommConfig, scales: _Scales, layer: int, partials: Sequence[torch.Tensor]) -> torch.Tensor:
        return run_ranks(
            lambda comm: comm.all_reduce(partials[comm.rank], channel_scales=scales.get(layer)),
            ranks,
            device,
            _reseeded(config, layer),
        )[0]

    baseline = SimpleNamespace(codec=CODECS["fp8_e4m3"], group_size=_BASELINE_GROUP)
    cells: Row = {"implementation": BASELINE, "group_size": _BASELINE_GROUP}
    cells |= {"bits_per_value": 8 * _BASELINE_BYTES / _BASELINE_GROUP}
    yield cells, lambda _, partials: quantized_sum(partials, baseline, "sum")
    for config in configs:
        wire, algorithm = stage_wire(config, dtype, device.type), algorithm_of(config, ranks)
        first, second = codecs_of(config)
        own_scales = scales if first.bits and second.bits else None
        require_stages(algorithm, config, own_scales is not None)
        cells = {"implementation": "thinreduce", "codec": first.name, "group_size": wire.GROUP}
        cells |= {"gather_codec": None if second is first else second.name, "bits_per_value": wire.bits_per_value}
        cells |= {"algorithm": algorithm.name, "requested_group_size": config.group_size}
        cells |= {"requested_ranks_per_numa": config.ranks_per_numa}
        yield cells, functools.partial(with_kernels, config, {})
        if own_scales is not None:
            yield cells | {"channel_scales": "calibrated"}, functools.partial(with_kernels, config, own_scales)


def _reseeded(config: CommConfig, layer: int) -> CommConfig:
    """Each layer has a new communicator, whose first call would draw the same noise as every other layer's."""
    codecs = codecs_of(config)
    new = {each: replace(each, seed=(each.seed + layer) % 2**32) if has_context(each) else each for each in codecs}
    return replace(config, codec=new[codecs[0]], gather_codec=config.gather_codec and new[codecs[1]])


def _evaluate(network: Any, ids: torch.Tensor, exact: torch.Tensor, ranks: int, all_reduce: Reduce) -> list[Row]:
    """A row for each layer's own error, given the input that it got, and then one for the whole model."""
    layers = []

    def reduce(number: int, partials: Sequence[torch.Tensor]) -> torch.Tensor:
        result, total = all_reduce(number, partials), torch.stack(list(partials)).double().sum(0)
        error = ((result - total).norm() / total.norm()).item()
        layers.append({"layer": number, "relative_error": error, "size_bytes": result.nbytes, "count": result.numel()})
        return result

    with split_over_ranks(network, ranks, reduce):
        found = _log_probabilities(network, ids)
    # A block at a time, because the terms nearly cancel and fp64 logits are large.
    blocks = zip(exact.split(64), found.split(64), strict=True)
    divergence = sum(_divergence(first, second) for first, second in blocks) / len(exact)
    whole = {
        **layers[-1],
        "layer": None,
        "relative_error": sum(layer["relative_error"] for layer in layers) / len(layers),
        "kl_divergence": divergence,
        "perplexity": torch.nn.functional.nll_loss(found[:-1], ids[0, 1:]).double().exp().item(),
        "top1_agreement": (found.argmax(-1) == exact.argmax(-1)).double().mean().item(),
    }
    return [*layers, whole]


def _divergence(exact: torch.Tensor, found: torch.Tensor) -> float:
    exact, found = exact.double().log_softmax(-1), found.double().log_softmax(-1)
    return (exact.exp() * (exact - found)).sum().item()


def _log_probabilities(network: Any, ids: torch.Tensor) -> torch.Tensor:
    return network(input_ids=ids, use_cache=False).logits[0].float().log_softmax(-1)
