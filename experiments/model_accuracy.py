"""`thinreduce.accuracy`: what each codec's all-reduce does to a language model's predictions."""

import datetime
import functools
import os
import pydoc_data.topics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..configs.checks import require_positive_int
from ..configs.comm import CODEC_NAMES, CommConfig, name_of
from ..configs.results import PathLike, ResultsFile, Row, make_row
from ..configs.tables import decode_text
from ..kernels.catalog import CODECS, algorithm_of
from ..kernels.packed import stage_wire
from ..kernels.reference_sums import quantized_sum
from ..parallel.ranks import run_ranks
from ..parallel.topology import resolve_device
from ..toolchain.host.build import cpu_info
from .job import as_list, parse_dtype
from .provenance import describe_versions
from .row_parallel import row_parallel_layers, split_over_ranks

BASELINE = "tensorrt_llm_format"
_BASELINE_GROUP, _BASELINE_BYTES = 496, 512
# Every Python has these chapters of its manual, so the default needs no download.
_DEFAULT_TOPICS = ("execmodel", "objects", "compound")
_AllReduce = Callable[[Sequence[torch.Tensor]], torch.Tensor]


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
) -> list[Row]:
    """Splits a Hugging Face causal model's row-parallel layers over `ranks`, and reduces with the real kernels.

    It reads the first `tokens` tokens of each text file. There is a row for each text and config, and for the
    baseline, and beside each of those a row for every layer. By default the configs are the built-in codecs.
    """
    require_positive_int("ranks", ranks)
    require_positive_int("tokens", tokens)
    if ranks < 2:
        raise ValueError("one rank does not quantize: ranks must be 2 or more")
    place, dtype = resolve_device(device, "cuda" if torch.cuda.is_available() else "cpu"), parse_dtype(dtype)
    texts = _read_texts(text)
    candidates = list(_candidates(configs or [CommConfig(codec) for codec in CODEC_NAMES], ranks, dtype, place))
    common = {
        "experiment": "accuracy",
        "status": "ok",
        "collective": "all_reduce",
        "source": "measured",
        "op": "sum",
        "model": Path(model).name,
        "ranks": ranks,
        "dtype": str(dtype).removeprefix("torch."),
        "device": place.type,
        "hardware": torch.cuda.get_device_name(place) if place.type == "cuda" else f"CPU: {cpu_info('model name')}",
        "versions": describe_versions(place),
        "date": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
    rows: list[Row] = []
    with ExitStack() as cleanup, torch.no_grad():
        file = cleanup.enter_context(ResultsFile(out)) if out else None
        network, tokenizer = _load(model, dtype, place)
        row_parallel_layers(network, ranks)
        tokens = min(tokens, getattr(network.config, "max_position_embeddings", tokens))
        for name, content in texts.items():
            ids = tokenizer(content, return_tensors="pt", truncation=True, max_length=tokens)["input_ids"].to(place)
            if ids.shape[1] < 2:
                raise ValueError(f"{name} has fewer than two tokens, so nothing in it can be predicted")
            exact = _log_probabilities(network, ids)
            for cells, all_reduce in candidates:
                for figures in _evaluate(network, ids, exact, ranks, all_reduce):
                    rows.append(make_row(**common, **cells, **figures, input=name))
                    for sink in filter(None, (file.write if file else None, on_row)):
                        sink(rows[-1])
    return rows


def _candidates(
    configs: Sequence[CommConfig], ranks: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[Row, _AllReduce]]:
    def with_kernels(config: CommConfig, partials: Sequence[torch.Tensor]) -> torch.Tensor:
        return run_ranks(lambda comm: comm.all_reduce(partials[comm.rank]), ranks, device, config)[0]

    baseline = SimpleNamespace(codec=CODECS["fp8_e4m3"], group_size=_BASELINE_GROUP)
    cells = {"implementation": BASELINE, "group_size": _BASELINE_GROUP}
    yield cells | {"bits_per_value": 8 * _BASELINE_BYTES / _BASELINE_GROUP}, lambda x: quantized_sum(x, baseline, "sum")
    for config in configs:
        wire = stage_wire(config, dtype, device.type)
        cells = {"implementation": "thinreduce", "codec": name_of(config.codec), "group_size": wire.GROUP}
        cells |= {"algorithm": algorithm_of(config, ranks).name, "requested_group_size": config.group_size}
        cells |= {"requested_ranks_per_numa": config.ranks_per_numa}
        cells |= {"bits_per_value": 8 * (wire.CODE_BYTES + wire.scale_bytes) / wire.TILE}
        yield cells, functools.partial(with_kernels, config)


def _evaluate(network: Any, ids: torch.Tensor, exact: torch.Tensor, ranks: int, all_reduce: _AllReduce) -> list[Row]:
    """A row for each layer's own error, given the input that it got, and then one for the whole model."""
    layers = []

    def reduce(number: int, partials: Sequence[torch.Tensor]) -> torch.Tensor:
        result, total = all_reduce(partials), torch.stack(list(partials)).double().sum(0)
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


def _read_texts(text: PathLike | Sequence[PathLike] | None) -> dict[str, str]:
    if text is None:
        return {f"Python's manual: {topic}": pydoc_data.topics.topics[topic] for topic in _DEFAULT_TOPICS}
    paths = [Path(path) for path in as_list("text", text)]
    names = [path.name for path in paths]
    return {
        path.name if names.count(path.name) == 1 else str(path): decode_text(path.read_bytes()).replace("\r\n", "\n")
        for path in paths
    }


def _load(model: PathLike, dtype: torch.dtype, device: torch.device) -> tuple[Any, Any]:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise RuntimeError('accuracy needs transformers: in the repository, run pip install ".[models]"') from error
    network = AutoModelForCausalLM.from_pretrained(os.fspath(model)).to(device, dtype).eval()
    return network, AutoTokenizer.from_pretrained(os.fspath(model))
