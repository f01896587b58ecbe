"""What an overlap sweep measures: each GEMM's shape, and the settings to try on it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..configs.comm import CommConfig
from ..configs.overlap import TPOverlapCfg, TransformerLayerTPOverlapCfg, default_overlap, usable_methods

METHODS = ("bulk", "pipeline", "ring_exchange", "atomic_gemm")


@dataclass(frozen=True)
class LayerShape:
    tokens: int  # Over all ranks.
    hidden: int
    ffn_hidden: int

    def of(self, gemm: str, ranks: int) -> tuple[int, int, int]:
        """One rank's GEMM is [m, k] times [k, n]. Returns m, k and n."""
        layer, step = gemm.split("_")
        share = {"qkv": 3 * self.hidden, "proj": self.hidden}.get(layer, self.ffn_hidden) // ranks
        if step == "wgrad":
            return share, self.tokens, self.hidden
        widens = (layer in ("qkv", "fc1")) == (step == "fprop")
        return (self.tokens, self.hidden, share) if widens else (self.tokens, share, self.hidden)


@dataclass(frozen=True)
class Trial:
    """Settings that do the same work, so they are timed in turn beside one run with no overlap."""

    gemm: str
    collective: str
    cfgs: tuple[TPOverlapCfg, ...]
    given: TPOverlapCfg | None  # The one of them that the user's config has.


@dataclass(frozen=True)
class OverlapJob:
    name: str  # Of the preset or the file.
    shape: LayerShape
    dtype: torch.dtype
    config: CommConfig
    trials: tuple[Trial, ...]
    iterations: int
    warmup: int


def collective_of(gemm: str, method: str) -> str:
    if method == "bulk":
        return "all_gather" if gemm.endswith("dgrad") else "reduce_scatter"
    return "reduce_scatter" if "pipeline" in usable_methods(gemm) else "all_gather"


def make_trials(
    overlap: TransformerLayerTPOverlapCfg,
    gemms: Sequence[str],
    methods: Sequence[str],
    splits: Sequence[int],
    sms: Sequence[int],
) -> tuple[Trial, ...]:
    trials = []
    for gemm in gemms:
        given = overlap.resolved()[gemm]
        cfgs = dict.fromkeys([*filter(None, [given]), *_variants(gemm, given, methods, splits, sms)])
        for collective in ("all_gather", "reduce_scatter"):
            if same := tuple(cfg for cfg in cfgs if collective_of(gemm, cfg.method) == collective):
                trials.append(Trial(gemm, collective, same, given if given in same else None))
    return tuple(trials)


def _variants(
    gemm: str, given: TPOverlapCfg | None, methods: Sequence[str], splits: Sequence[int], sms: Sequence[int]
) -> Iterator[TPOverlapCfg]:
    """They keep the given `fp8_buf`: a search for speed must not change what is rounded."""
    for method in usable_methods(gemm):
        base = given if given and given.method == method else default_overlap(gemm, method)
        changes: dict[str, Sequence[int]] = {"num_sm": sms, **({"num_splits": splits} if method == "pipeline" else {})}
        if method != "bulk":
            changes |= {"fp8_buf": [getattr(given, "fp8_buf", False)], "atomic_gemm": [False]}
        variants = [
            replace(base, **dict(zip(changes, values, strict=True)))  # type: ignore[arg-type]
            for values in itertools.product(*changes.values())
        ]
        if method in methods:
            yield from variants
        if method == "ring_exchange" and "atomic_gemm" in methods:
            yield from (replace(cfg, atomic_gemm=True) for cfg in variants)  # type: ignore[call-arg]
