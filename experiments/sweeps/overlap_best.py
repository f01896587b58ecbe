"""Chooses the fastest settings from the rows of an overlap sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace

from ...configs.formats.results import Row
from ...configs.overlap.layer import TransformerLayerTPOverlapCfg
from ...configs.overlap.methods import GEMMS, TPOverlapCfg, default_overlap


def best_overlap(rows: Iterable[Row], base: TransformerLayerTPOverlapCfg | None = None) -> TransformerLayerTPOverlapCfg:
    """The fastest setting of each GEMM in the rows of one overlap sweep. The other GEMMs keep those of `base`.

    It never chooses `atomic_gemm`, which TransformerEngine takes only in its FP8 mode.
    """
    rows = [row for row in rows if row["experiment"] == "overlap"]
    if not rows:
        raise ValueError("there are no rows of an overlap sweep")
    if len({(row["overlap_config"], row["hardware"], row["ranks"], row["size_bytes"]) for row in rows}) > 1:
        raise ValueError("the rows come from overlap sweeps of several configs, shapes or nodes: pass those of one")
    best = base or TransformerLayerTPOverlapCfg()
    for gemm in GEMMS:
        own = [row for row in rows if row["gemm"] == gemm and row["method"] != "none" and not row["atomic_gemm"]]
        wgrad = gemm.replace("dgrad", "wgrad")
        if gemm.endswith("wgrad") and best.resolved()[gemm] is None:
            continue
        if gemm != wgrad and wgrad in GEMMS:
            own = _rows_of_faster_pairing(own, [row for row in rows if row["gemm"] == wgrad], best.resolved()[gemm])
        if own:
            cfg = _cfg_of(min(own, key=lambda row: row["time_us"]), getattr(best, gemm))
            takes_the_scatter = gemm != wgrad and wgrad in GEMMS and cfg.method != "bulk"
            best = replace(best, **{gemm: cfg} | ({wgrad: None} if takes_the_scatter else {}))  # type: ignore[arg-type]
    return best


def slower_than_no_overlap(rows: Sequence[Row]) -> list[str]:
    """The GEMMs that no setting sped up. Megatron's file has no way to turn overlap off for one."""
    gains = [(row["gemm"], row["hidden_share"]) for row in rows if row["method"] != "none"]
    return [gemm for gemm in dict(gains) if max(share for name, share in gains if name == gemm) <= 0]


def _rows_of_faster_pairing(dgrad: list[Row], wgrad: list[Row], current: TPOverlapCfg | None) -> list[Row]:
    """A dgrad that runs the reduce-scatter leaves the all-gather and the wgrad GEMM with nothing to overlap with."""
    bulk = [row for row in dgrad if row["method"] == "bulk"]
    scattering = [row for row in dgrad if row["method"] != "bulk"]
    if not (bulk and scattering and wgrad):
        return bulk if current and current.method == "bulk" else scattering

    def least(rows: list[Row]) -> float:
        return min(row["time_us"] for row in rows)

    exposed = bulk[0]["collective_us"] + wgrad[0]["gemm_us"]
    return bulk if least(bulk) + least(wgrad) <= least(scattering) + exposed else scattering


def _cfg_of(row: Row, current: TPOverlapCfg | None) -> TPOverlapCfg:
    cfg = current if current and current.method == row["method"] else default_overlap(row["gemm"], row["method"])
    return replace(cfg, **{field.name: row[field.name] for field in fields(cfg)})
