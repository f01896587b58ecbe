"""The overlap settings of a transformer layer's ten GEMMs, and their form in Megatron's YAML."""

import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any, Self

from ..checks import nearest_name, require_known_keys, require_mapping
from ..formats.config_files import (
    MAX_BLOCK_KEYS,
    Anchored,
    FilePath,
    Keys,
    dotted,
    errors_in,
    find_blocks,
    read_document,
    write_document,
)
from ..formats.interpolation import Interpolator
from .methods import (
    GEMMS,
    TPOverlapCfg,
    checked_entry,
    default_overlap,
    entry_from_dict,
    entry_to_dict,
    require_usable,
)

_UPSTREAM_GEMMS = ("proj_wgrad", "fc2_wgrad")
_NAMES = GEMMS + _UPSTREAM_GEMMS
_BLOCK_KEYS = ("ub_tp_comm_overlap_cfg", "tp_comm_overlap_cfg")
_DGRAD_OF = {"qkv_wgrad": "qkv_dgrad", "fc1_wgrad": "fc1_dgrad"}
_ATOMIC_PAIRS = (("qkv_fprop", "proj_fprop"), ("fc1_fprop", "fc2_fprop"))


@dataclass(frozen=True)
class TransformerLayerTPOverlapCfg:
    """How each GEMM overlaps with its collective. None means TransformerEngine's default, not "no overlap"."""

    qkv_dgrad: TPOverlapCfg | None = None
    qkv_wgrad: TPOverlapCfg | None = None
    fc1_dgrad: TPOverlapCfg | None = None
    fc1_wgrad: TPOverlapCfg | None = None
    qkv_fprop: TPOverlapCfg | None = None
    proj_dgrad: TPOverlapCfg | None = None
    fc1_fprop: TPOverlapCfg | None = None
    fc2_dgrad: TPOverlapCfg | None = None
    proj_fprop: TPOverlapCfg | None = None
    fc2_fprop: TPOverlapCfg | None = None
    _: KW_ONLY
    _kept: InitVar[tuple[tuple[str, Any], ...]] = ()  # Entries of a file for GEMMs that only TransformerEngine has.

    def __post_init__(self, _kept: tuple[tuple[str, Any], ...]) -> None:
        object.__setattr__(self, "_kept", _kept)
        for gemm, cfg in self._entries().items():
            require_usable(gemm, cfg)
        for wgrad, dgrad in _DGRAD_OF.items():
            if getattr(self, wgrad) is not None and self._scatters(dgrad):
                raise ValueError(
                    f"{wgrad} must be left out: with method {getattr(self, dgrad).method}, "
                    f"{dgrad} runs the reduce-scatter that {wgrad} would overlap with"
                )

    def resolved(self) -> dict[str, TPOverlapCfg | None]:
        """What each GEMM runs, with defaults filled in. Only a wgrad whose dgrad is not bulk stays None."""
        idle = [wgrad for wgrad, dgrad in _DGRAD_OF.items() if self._scatters(dgrad)]
        return {gemm: None if gemm in idle else getattr(self, gemm) or default_overlap(gemm) for gemm in GEMMS}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Takes GEMM names to entries. Omitted keys get TransformerEngine's defaults."""
        config = cls._parse(data)
        config._warn_of_kept("")
        return config

    @classmethod
    def from_file(cls, path: FilePath, key: str | None = None) -> Self:
        """Reads YAML or JSON. The config may be nested; among several, `key` gives the dotted path of one.

        OmegaConf's `${...}` may refer to other keys of the file and to environment variables.
        """
        document = read_document(path)
        with errors_in(path):
            key, block = _overlap_block(document, key)
        with errors_in(f"{path}: {key}" if key else path):
            config = cls._parse(block)
        config._warn_of_kept(f"{path}: ")
        return config

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """What TransformerEngine takes as `ub_cfgs`."""
        entries = {gemm: entry_to_dict(cfg) for gemm, cfg in self._entries().items()}
        return entries | {gemm: dict(entry) for gemm, entry in vars(self)["_kept"]}

    def to_file(self, path: FilePath, comment: str = "") -> None:
        """Writes a file for Megatron's `--tp-comm-overlap-cfg`, and warns of what TransformerEngine would refuse."""
        atomic = {gemm: cfg for gemm, cfg in self._entries().items() if getattr(cfg, "atomic_gemm", False)}
        rings = {gemm for gemm, cfg in atomic.items() if cfg.method == "ring_exchange"}
        refusals = [f"atomic_gemm on {', '.join(atomic)} outside its FP8 mode"] if atomic else []
        refusals += [
            f"an atomic ring_exchange on only one of {first} and {second}"
            for first, second in _ATOMIC_PAIRS
            if (first in rings) != (second in rings)
        ]
        notes = [f"TransformerEngine refuses {', and '.join(refusals)}."] if refusals else []
        for note in notes:
            warnings.warn(f"{path}: {note}", stacklevel=2)
        if scattering := [dgrad for dgrad in _DGRAD_OF.values() if self._scatters(dgrad)]:
            notes.append(f"Megatron needs tp_comm_overlap_rs_dgrad to run {' and '.join(scattering)} this way.")
        write_document(path, self.to_dict(), "\n".join([*comment.splitlines(), *notes]))

    @classmethod
    def _parse(cls, data: Mapping[str, Any]) -> Self:
        require_mapping("an overlap config", data)
        require_known_keys(data, _NAMES, "GEMM")
        entries: dict[str, TPOverlapCfg] = {}
        kept = {}
        for gemm, entry in data.items():
            with errors_in(gemm):
                if entry is None:
                    continue
                if gemm in _UPSTREAM_GEMMS:
                    kept[gemm] = checked_entry(entry)
                else:
                    entries[gemm] = entry if isinstance(entry, TPOverlapCfg) else entry_from_dict(gemm, entry)
        return cls(**entries, _kept=tuple(kept.items()))

    def _entries(self) -> dict[str, TPOverlapCfg]:
        return {gemm: cfg for gemm in GEMMS if (cfg := getattr(self, gemm)) is not None}

    def _scatters(self, dgrad: str) -> bool:
        return getattr(self, dgrad) is not None and getattr(self, dgrad).method != "bulk"

    def _warn_of_kept(self, prefix: str) -> None:
        names = [f"{gemm}.{key}" for gemm, cfg in self._entries().items() for key, _ in vars(cfg)["_kept"]]
        names += [gemm for gemm, _ in vars(self)["_kept"]]
        if names:
            warnings.warn(f"{prefix}no effect here, but kept for writing back: {', '.join(names)}", stacklevel=3)


def _overlap_block(document: dict[Any, Any], key: str | None) -> tuple[str, dict[Any, Any]]:
    """The block's dotted path, and its entries with their expressions evaluated."""
    blocks = find_blocks(document, lambda name, block: name in _BLOCK_KEYS or any(gemm in block for gemm in _NAMES))
    if key is not None and blocks:
        require_known_keys([key], map(dotted, blocks), "overlap config")
        blocks = {keys: block for keys, block in blocks.items() if dotted(keys) == key}
    # With no name spelt right, the block that comes close gets the message about its typo.
    # Comparing names is slow, so only the first of a long file's keys are tried.
    tries = iter(range(MAX_BLOCK_KEYS))
    blocks = blocks or find_blocks(
        document, lambda _, block: any(nearest_name(name, _NAMES, 0.8) for name, _ in zip(block, tries, strict=False))
    )
    if not blocks and document:
        raise ValueError(f"no overlap config: no mapping in it has any of the keys {', '.join(GEMMS)}")
    interpolator = Interpolator(document)
    found = {dotted(keys): _resolved(interpolator, keys, block) for keys, block in blocks.items()}
    first = next(iter(found.items()), ("", {}))
    if any(block != first[1] for block in found.values()):
        raise ValueError(f"several overlap configs: choose one of {', '.join(found)} with key=")
    return first


def _resolved(interpolator: Interpolator, keys: Keys, block: Mapping[Any, Any]) -> dict[Any, Any]:
    """Leaves out what is there only for the GEMMs to refer to, by an alias or an expression."""
    entries = {name: interpolator.resolve((*keys, name)) for name in block if nearest_name(name, _NAMES)}
    for name, entry in block.items():
        if not (name in entries or isinstance(entry, Anchored) or (*keys, name) in interpolator.referenced):
            entries[name] = entry
    return entries
