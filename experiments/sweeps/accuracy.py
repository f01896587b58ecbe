"""`thinreduce.accuracy`: what each codec's all-reduce does to a language model's predictions."""

import statistics
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...configs.checks import as_bool, require_positive_int
from ...configs.comm import CODEC_NAMES, MOST_LOCAL_RANKS, CommConfig
from ...configs.formats.results import PathLike, Row
from ...configs.layer_configs import LayerChoice, as_config, configs_by_layer
from ...configs.meanings import for_activations
from ...parallel.integrations.residual_stream import sums_reach_the_stream
from ...toolchain.host.build import cpu_info
from ..harness.arguments import parse_dtype
from ..harness.cells import require_distinct_names, short_digest
from ..harness.provenance import row_measured_on
from ..harness.ranks import choose_device
from ..harness.recorder import Recorder
from ..row_parallel import row_parallel_layers, split_over_ranks
from .accuracy_candidates import Sum, baseline, require_possible, shared_cells, variants
from .accuracy_model import calibrate_scales, load_model
from .accuracy_texts import default_texts, read_texts, require_held_out, tokenize

_CALIBRATION_TOKENS = 256
_PROBE_TOKENS = 16


def accuracy(
    model: PathLike = "openai-community/gpt2",
    text: PathLike | Sequence[PathLike] | None = None,
    *,
    ranks: int = 4,
    configs: Sequence[LayerChoice] | LayerChoice | None = None,
    tokens: int = 1024,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | str | None = None,
    out: PathLike | None = None,
    on_row: Callable[[Row], None] | None = None,
    calibrate: PathLike | Sequence[PathLike] | None = None,
    carry: bool = False,
    sensitivity: bool = False,
) -> list[Row]:
    """Splits a Hugging Face causal model's row-parallel layers over `ranks`, and reduces with the real kernels.

    It reads the first `tokens` tokens of each text file. There is a row for each text and config, and for the
    baseline, and for each of those a row for every layer.

    Args:
        configs: By default the built-in codecs, which on 2 ranks quantize only once. An entry may give each layer its
            own config: as a function `f(number)` or `f(number, name)`, or as a mapping whose keys are layers' numbers,
            their names, or fnmatch patterns of names.
        calibrate: Each config that quantizes its inputs also runs with channel scales from the first 256 tokens of
            these text files. It raises `ValueError` if a text that is measured shares a passage with them.
        carry: Each config that quantizes also runs with every sum's rounding error carried into the next sum, on top
            of any channel scales. If the sums do not reach the model's residual stream unchanged, it warns instead.
        sensitivity: Each layer's row gets the `kl_divergence` with only that layer quantized, at a forward pass each.
    """
    require_positive_int("ranks", ranks)
    require_positive_int("tokens", tokens)
    if ranks > MOST_LOCAL_RANKS:
        raise ValueError(f"ranks must be at most {MOST_LOCAL_RANKS}, not {ranks}")
    if ranks < 2:
        raise ValueError("one rank does not quantize: ranks must be 2 or more")
    carry, sensitivity = as_bool("carry", carry), as_bool("sensitivity", sensitivity)
    place, dtype = choose_device(device), parse_dtype(dtype)
    texts = default_texts() if text is None else read_texts("text", text, tokens)
    samples = {} if calibrate is None else read_texts("calibrate", calibrate, _CALIBRATION_TOKENS)

    def check(configs: Sequence[CommConfig]) -> None:
        require_distinct_names(configs)
        for config in dict.fromkeys(configs):
            require_possible(config, ranks, dtype, place, bool(samples))

    # A bad config should not have to wait for the model, but those by layer need its layers' names.
    choices = _as_choices(configs, ranks)
    check([as_config(each) for each in choices if not (isinstance(each, Mapping) or callable(each))])
    hardware = torch.cuda.get_device_name(place) if place.type == "cuda" else f"CPU: {cpu_info('model name')}"
    common = row_measured_on(place, "accuracy", hardware=hardware, ranks=ranks, model=Path(model).name)
    common |= {"collective": "all_reduce", "op": "sum", "dtype": str(dtype).removeprefix("torch.")}
    with Recorder(out) as recorder, torch.no_grad():
        network, tokenizer = load_model(model, dtype, place)
        names = {module: name for name, module in network.named_modules()}
        layers = {names[layer]: layer for layer in row_parallel_layers(network, ranks)}
        by_layer = dict.fromkeys(_layer_configs(choice, list(layers), ranks) for choice in choices)
        check([config for each in by_layer for config in each])
        longest = getattr(network.config, "max_position_embeddings", max(tokens, _CALIBRATION_TOKENS))
        common["tokens"] = min(tokens, longest)
        text_ids = tokenize(tokenizer, texts, common["tokens"], place)
        sample_ids = tokenize(tokenizer, samples, min(_CALIBRATION_TOKENS, longest), place)
        require_held_out(tokenizer, text_ids, sample_ids)
        scales = calibrate_scales(network, list(sample_ids.values()), ranks)
        calibration = f"{' + '.join(sample_ids)} {short_digest([ids.tolist() for ids in sample_ids.values()])}"
        carry = carry and _can_carry(network, layers, next(iter(text_ids.values())))
        ours = [each for configs in by_layer for each in variants(configs, ranks, scales, calibration, carry)]
        for name, ids in text_ids.items():
            trial, alone = _Trial(network, layers, ranks, ids), {}
            for cells, start_pass in (baseline(), *ours):
                rows = trial.rows(start_pass())
                # One layer alone has nowhere to carry its error, so the variants that carry repeat the others' results.
                if sensitivity and (key := tuple((cells | {"carry": None}).items())) not in alone:
                    alone[key] = [trial.divergence_of_layer(number, start_pass()) for number in range(len(layers))]
                for results in rows:
                    if sensitivity and results["layer"] is not None:
                        results["kl_divergence"] = alone[key][results["layer"]]
                    recorder.add([row := common | cells | results | {"input": name}])
                    if on_row:
                        on_row(row)
    return recorder.rows


def _as_choices(configs: Any, ranks: int) -> list[LayerChoice]:
    if configs is not None and (isinstance(configs, Mapping | str) or not isinstance(configs, Iterable)):
        return [configs]
    return list(configs or ()) or [for_activations(CommConfig(codec), ranks) for codec in CODEC_NAMES]


def _can_carry(network: Any, layers: Mapping[str, torch.nn.Module], ids: torch.Tensor) -> bool:
    if sums_reach_the_stream(network, list(layers.values()), lambda: _logits(network, ids[:, :_PROBE_TOKENS])):
        return True
    warnings.warn(
        "this model's row-parallel sums do not all reach its residual stream unchanged, so carrying an error from one "
        "to the next would only add noise: the carried rows are left out",
        stacklevel=3,
    )
    return False


class _Trial:
    """Forward passes over one text, each compared with the unsplit model's."""

    def __init__(self, network: Any, layers: Mapping[str, torch.nn.Module], ranks: int, ids: torch.Tensor) -> None:
        self._network, self._layers, self._ranks, self._ids = network, list(layers.items()), ranks, ids
        self._exact = _logits(network, ids)

    def rows(self, all_reduce: Sum) -> list[Row]:
        """A row for each layer's own error, given the input that it got, and then one for the whole model."""
        layers: list[Row] = []

        def reduce(number: int, partials: Sequence[torch.Tensor]) -> torch.Tensor:
            (result, ran), total = all_reduce(number, partials), torch.stack(list(partials)).double().sum(0)
            cells = {"layer": number, "layer_name": self._layers[number][0]}
            cells |= {"relative_error": ((result - total).norm() / total.norm()).item()}
            layers.append(ran | cells | {"size_bytes": result.nbytes, "count": result.numel()})
            return result

        with split_over_ranks(self._network, self._ranks, reduce):
            found = _logits(self._network, self._ids)
        whole = {
            **shared_cells(layers),
            **{name: layers[-1][name] for name in ("size_bytes", "count")},
            **{name: statistics.mean(each[name] for each in layers) for name in ("relative_error", "bits_per_value")},
            "layer": None,
            "layer_name": None,
            "kl_divergence": self._divergence(found),
            "perplexity": torch.nn.functional.cross_entropy(found[:-1], self._ids[0, 1:]).double().exp().item(),
            "top1_agreement": (found.argmax(-1) == self._exact.argmax(-1)).double().mean().item(),
        }
        return [*layers, whole]

    def divergence_of_layer(self, number: int, all_reduce: Sum) -> float:
        """The other layers are not even split, since in 16 bits their partial sums would round too."""
        name, layer = self._layers[number]
        only = torch.nn.ModuleDict({name.rpartition(".")[2]: layer})
        with split_over_ranks(only, self._ranks, lambda _, partials: all_reduce(number, partials)[0]):
            return self._divergence(_logits(self._network, self._ids))

    def _divergence(self, found: torch.Tensor) -> float:
        """In fp64, because the terms nearly cancel, and so in blocks that fit the cache."""
        total = 0.0
        for blocks in zip(self._exact.split(8), found.split(8), strict=True):
            exact, other = (block.double().log_softmax(-1) for block in blocks)
            total += (exact.exp() * (exact - other)).sum().item()
        return total / len(found)


def _logits(network: Any, ids: torch.Tensor) -> torch.Tensor:
    return network(input_ids=ids, use_cache=False).logits[0].float()


def _layer_configs(choice: LayerChoice, names: list[str], ranks: int) -> tuple[CommConfig, ...]:
    """A choice by layer means what it does in a calibration file, so on two ranks it quantizes once."""
    is_by_layer = isinstance(choice, Mapping) or callable(choice)
    return tuple(for_activations(each, ranks) if is_by_layer else each for each in configs_by_layer(choice, names))
