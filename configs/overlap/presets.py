"""The overlap settings that NVIDIA tuned for NeMo (Apache-2.0), and their lookup by name or by workload."""

import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from ..checks import as_bool, require_positive_int
from .layer import TransformerLayerTPOverlapCfg
from .methods import BulkOverlapCfg, PipelineOverlapCfg, RingExchangeOverlapCfg, TPOverlapCfg

_SUGGESTIONS = 3


@dataclass(frozen=True)
class OverlapPreset:
    """A config, and the workload that it was tuned for.

    Attributes:
        hidden: The model's hidden size.
        tp: The tensor-parallel size.
        cp: The context-parallel size.
        mbs: The micro-batch size.
        lora: Whether it is for LoRA fine-tuning.
    """

    model: str
    dtype: str
    gpu: str
    hidden: int
    tp: int
    cp: int
    mbs: int
    seqlen: int
    lora: bool
    config: TransformerLayerTPOverlapCfg

    @property
    def name(self) -> str:
        """NeMo's name for it."""
        cp = f"_cp{self.cp}" if self.cp > 1 else ""
        shape = f"h{self.hidden}_tp{self.tp}{cp}_mbs{self.mbs}_seqlen{self.seqlen}"
        return f"userbuffers_{self.dtype}_{self.gpu}_{shape}{'_lora' if self.lora else ''}"


def _bulk(num_sm: int) -> BulkOverlapCfg:
    return BulkOverlapCfg(num_sm, cga_size=2, set_sm_margin=False)


def _pipe(num_sm: int, fp8_buf: bool = False) -> PipelineOverlapCfg:
    return PipelineOverlapCfg(num_sm, cga_size=2, num_splits=4, set_sm_margin=True, fp8_buf=fp8_buf)


def _layer(gather: TPOverlapCfg, proj: TPOverlapCfg, fc2: TPOverlapCfg, **rest: Any) -> TransformerLayerTPOverlapCfg:
    gathers: dict[str, Any] = dict.fromkeys(("qkv_fprop", "proj_dgrad", "fc1_fprop", "fc2_dgrad"), gather)
    return TransformerLayerTPOverlapCfg(**(gathers | rest), proj_fprop=proj, fc2_fprop=fc2)


_RING = RingExchangeOverlapCfg(set_sm_margin=True)
_FP8_RING = RingExchangeOverlapCfg(cga_size=2, set_sm_margin=True, fp8_buf=True)
_PAIRED_RING = RingExchangeOverlapCfg(aggregate=True)
_BULK_GEMMS = ("qkv_dgrad", "qkv_wgrad", "fc1_dgrad", "fc1_wgrad")

# model, dtype, gpu, hidden, tp, cp, mbs, seqlen; num_sm of the _BULK_GEMMS; proj_fprop, fc2_fprop
_PRETRAINING = (
    (("Llama 3 70B", "bf16", "h100", 8192, 4, 1, 1, 8192), (4, 24, 2, 4), _pipe(24), _pipe(16)),
    (("Llama 3 70B", "fp8", "h100", 8192, 4, 1, 1, 8192), (4, 24, 2, 4), _RING, _RING),
    (("Llama 3 70B", "bf16", "b200", 8192, 2, 1, 1, 8192), (16, 24, 2, 4), _pipe(32), _pipe(16)),
    (("Llama 3 70B", "fp8", "b200", 8192, 2, 1, 1, 8192), (4, 24, 2, 4), _RING, _RING),
    (("Llama 3.1 405B", "bf16", "h100", 16384, 8, 2, 1, 8192), (2, 24, 2, 2), _pipe(24), _pipe(8)),
    (("Llama 3.1 405B", "fp8", "h100", 16384, 8, 2, 1, 8192), (2, 24, 2, 2), _RING, _RING),
    (("Llama 3.1 405B", "bf16", "b200", 16384, 4, 2, 1, 8192), (8, 24, 2, 2), _pipe(32), _pipe(8)),
    (("Llama 3.1 405B", "fp8", "b200", 16384, 4, 2, 1, 8192), (8, 32, 2, 8), _RING, _RING),
    (("GPT-3 20B", "bf16", "h100", 6144, 2, 1, 2, 2048), (8, 16, 4, 16), _pipe(16), _pipe(24)),
    (("GPT-3 20B", "fp8", "h100", 6144, 2, 1, 2, 2048), (8, 16, 4, 16), _pipe(16, True), _pipe(24, True)),
    (("GPT-3 175B", "bf16", "h100", 12288, 4, 1, 1, 2048), (4, 4, 2, 4), _pipe(24), _RING),
    (("GPT-3 175B", "fp8", "h100", 12288, 4, 1, 1, 2048), (4, 4, 2, 4), _RING, _RING),
    (("GPT-3 175B", "bf16", "b200", 12288, 4, 1, 1, 2048), (4, 16, 2, 8), _RING, _RING),
    (("GPT-3 175B", "fp8", "b200", 12288, 4, 1, 1, 2048), (4, 16, 2, 8), _RING, _RING),
    (("Nemotron 15B", "bf16", "b200", 6144, 2, 1, 1, 4096), (8, 32, 2, 8), _RING, _RING),
    (("Nemotron 340B", "bf16", "b200", 18432, 8, 1, 1, 4096), (8, 32, 2, 8), _RING, _pipe(24)),
    (("Nemotron 340B", "fp8", "b200", 18432, 8, 1, 1, 4096), (8, 32, 2, 8), _RING, _RING),
)
# The workload as above; the four all-gather GEMMs; proj_fprop, fc2_fprop
_LORA = (
    (("Llama 3 70B", "fp8", "h100", 8192, 2, 1, 1, 4096), (_RING, _FP8_RING, _FP8_RING)),
    (("Llama 3.1 405B", "fp8", "h100", 16384, 4, 1, 1, 2048), (_PAIRED_RING, _pipe(32, True), _pipe(16, True))),
)
_PRESETS = [
    OverlapPreset(
        *workload,
        lora=False,
        config=_layer(RingExchangeOverlapCfg(), proj, fc2, **dict(zip(_BULK_GEMMS, map(_bulk, sms), strict=True))),
    )
    for workload, sms, proj, fc2 in _PRETRAINING
] + [
    OverlapPreset(*workload, lora=True, config=_layer(*gemms, qkv_dgrad=_bulk(2), fc1_dgrad=_pipe(16, True)))
    for workload, gemms in _LORA
]
OVERLAP_PRESETS: Mapping[str, OverlapPreset] = MappingProxyType({preset.name: preset for preset in _PRESETS})


def overlap_preset(
    name: str | None = None,
    *,
    gpu: str | None = None,
    dtype: str | None = None,
    hidden: int | None = None,
    tp: int | None = None,
    cp: int | None = None,
    mbs: int | None = None,
    seqlen: int | None = None,
    lora: bool | None = None,
    model: str | None = None,
) -> TransformerLayerTPOverlapCfg:
    """The one preset that fits all that is given. Case and punctuation do not matter, nor a name's `userbuffers_`."""
    workload = {"hidden": hidden, "tp": tp, "cp": cp, "mbs": mbs, "seqlen": seqlen}
    return find_preset(name=name, gpu=gpu, dtype=dtype, model=model, lora=lora, **workload).config


def find_preset(**given: Any) -> OverlapPreset:
    given = {field: value for field, value in given.items() if value is not None}
    query = {field: _comparable(field, value) for field, value in given.items()}
    asked = ", ".join(f"{field}={value!r}" for field, value in given.items()) or "an empty query"

    def distances(preset: OverlapPreset) -> list[float]:
        return [_distance(value, _comparable(field, getattr(preset, field))) for field, value in query.items()]

    matches = [preset for preset in _PRESETS if not any(distances(preset))]
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} overlap presets fit {asked}. Say more, or name one:{_listed(matches)}")
    if not matches:
        nearest = sorted(_PRESETS, key=lambda preset: (sum(map(bool, distances(preset))), sum(distances(preset))))
        raise ValueError(f"no overlap preset fits {asked}. The nearest are:{_listed(nearest[:_SUGGESTIONS])}")
    return matches[0]


def _comparable(field: str, value: Any) -> str | int:
    if field == "lora":
        return as_bool(field, value)
    if field not in ("name", "gpu", "dtype", "model"):
        require_positive_int(field, value)
        return value
    if not isinstance(value, str):
        raise TypeError(f"{field} must be a string, not {value!r}")
    return re.sub(r"^userbuffers|[\W_]", "", value.lower())


def _distance(wanted: Any, offered: Any) -> float:
    if isinstance(wanted, str):
        return 1 - difflib.SequenceMatcher(None, wanted, offered).ratio()
    return float(wanted != offered) if isinstance(wanted, bool) else abs(math.log2(wanted) - math.log2(offered))


def _listed(presets: list[OverlapPreset]) -> str:
    return "".join(f"\n  {preset.name} ({preset.model})" for preset in presets)
