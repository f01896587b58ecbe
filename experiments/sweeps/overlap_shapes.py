"""The transformer layer that an overlap sweep measures."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ...configs.checks import as_bool, require_positive_int
from ...configs.overlap.presets import OverlapPreset
from ...configs.units import cdiv

_LARGEST_CPU_HIDDEN, _MOST_CPU_TOKENS = 512, 1024
_SMALLEST_HEAD = 64


@dataclass(frozen=True)
class LayerShape:
    tokens: int  # Over all ranks.
    hidden: int
    ffn_hidden: int
    num_heads: int = 1
    num_kv_heads: int = 1
    gated: bool = False
    batch: int = 1
    frozen: bool = False  # Under LoRA, the layer's own weights get no gradients.

    def width(self, linear: str) -> int:
        """The size of a linear layer's sharded dimension, over all ranks."""
        keys = self.hidden // self.num_heads * self.num_kv_heads
        first = self.ffn_hidden * (2 if self.gated else 1)
        return {"qkv": self.hidden + 2 * keys, "proj": self.hidden, "fc1": first, "fc2": self.ffn_hidden}[linear]

    def of(self, gemm: str, ranks: int) -> tuple[int, int, int]:
        """M, K and N of one rank's GEMM, which is [M, K] times [K, N]."""
        linear, step = gemm.split("_")
        share = self.width(linear) // ranks
        if step == "wgrad":
            return share, self.tokens, self.hidden
        widens = (linear in ("qkv", "fc1")) == (step == "fprop")
        return (self.tokens, self.hidden, share) if widens else (self.tokens, share, self.hidden)

    def __str__(self) -> str:
        return (
            f"{self.tokens} tokens, hidden size {self.hidden}, {self.num_heads} heads, "
            f"{self.num_kv_heads} key-value heads, {'gated ' if self.gated else ''}MLP of {self.ffn_hidden}"
        )


_UNKNOWN_MODEL = LayerShape(8192, 8192, 32768, 64, 64)
# The MLP's width, the heads, the key-value heads, and whether the MLP is gated.
_MODELS = {
    "Llama 3 70B": (28672, 64, 8, True),
    "Llama 3.1 405B": (53248, 128, 8, True),
    "GPT-3 20B": (24576, 48, 48, False),
    "GPT-3 175B": (49152, 96, 96, False),
    "Nemotron 15B": (24576, 48, 8, False),
    "Nemotron 340B": (73728, 96, 8, False),
}


def shape_of(preset: OverlapPreset | None) -> LayerShape:
    if preset is None:
        return _UNKNOWN_MODEL
    tokens = preset.mbs * preset.seqlen // preset.cp
    return LayerShape(tokens, preset.hidden, *_MODELS[preset.model], preset.mbs, preset.lora)


def fit_shape(model: LayerShape, ranks: int, device_type: str, **given: Any) -> LayerShape:
    """What the user leaves open keeps the model's proportions. A CPU scales it down, and it is rounded to the ranks."""
    sizes = {name: size for name, size in given.items() if size is not None}
    gated = as_bool("gated", sizes.pop("gated", model.gated))
    for name, size in sizes.items():
        require_positive_int(name, size)
        if size % ranks:
            raise ValueError(f"{name}={size} does not divide among {ranks} ranks")

    def fitted(size: int, cpu_limit: int, unit: int) -> int:
        unit = math.lcm(128, 2 * ranks, unit)
        return cdiv(min(size, cpu_limit) if device_type == "cpu" else size, unit) * unit

    queries_per_key = model.num_heads // model.num_kv_heads
    tokens = sizes.get("tokens") or fitted(model.tokens, _MOST_CPU_TOKENS, model.batch * ranks)
    fewest_heads = sizes.get("num_heads") or sizes.get("num_kv_heads", ranks) * queries_per_key
    hidden = sizes.get("hidden") or fitted(model.hidden, _LARGEST_CPU_HIDDEN, fewest_heads)
    ffn_hidden = sizes.get("ffn_hidden") or cdiv(hidden * model.ffn_hidden, model.hidden * ranks) * ranks
    heads = sizes.get("num_heads") or _heads_for(model, hidden, math.gcd(fewest_heads, hidden))
    kv_heads = sizes.get("num_kv_heads") or heads // math.gcd(queries_per_key, heads // ranks)
    if hidden % heads or heads % kv_heads:
        raise ValueError(f"num_heads={heads} must divide hidden={hidden}, and be a multiple of num_kv_heads={kv_heads}")
    shape = LayerShape(tokens, hidden, ffn_hidden, heads, kv_heads, gated)
    return replace(shape, batch=math.gcd(model.batch, tokens // ranks), frozen=model.frozen)


def _heads_for(model: LayerShape, hidden: int, fewest: int) -> int:
    """As many as the model has, or fewer where they would be very small."""
    most = min(model.num_heads, hidden // _SMALLEST_HEAD)
    return max((heads for heads in range(fewest, most + 1, fewest) if hidden % heads == 0), default=fewest)
