"""How one GEMM overlaps with its collective: the three methods, where each applies, and their defaults.

The names, fields and defaults are those of NeMo and TransformerEngine, so settings pass between us unchanged.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, InitVar, asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from ..checks import as_bool, require_choice, require_known_keys, require_mapping, require_positive_int

_GATHER = ("ring_exchange",)
_SCATTER = ("pipeline", "ring_exchange")
_DGRAD = ("bulk", "pipeline", "ring_exchange")
_WGRAD = ("bulk",)
_USABLE_METHODS = {  # The default comes first.
    "qkv_fprop": _GATHER,
    "qkv_dgrad": _DGRAD,
    "qkv_wgrad": _WGRAD,
    "proj_fprop": _SCATTER,
    "proj_dgrad": _GATHER,
    "fc1_fprop": _GATHER,
    "fc1_dgrad": _DGRAD,
    "fc1_wgrad": _WGRAD,
    "fc2_fprop": _SCATTER,
    "fc2_dgrad": _GATHER,
}
GEMMS = tuple(_USABLE_METHODS)

_COUNTS = ("num_sm", "cga_size", "num_splits")
_FLAGS = ("set_sm_margin", "aggregate", "fp8_buf", "atomic_gemm")
_UPSTREAM_FLAGS = ("is_reduce_scatter", "use_ce", "pipeline_rs_overlap_first_gemm")
_UPSTREAM_PRIORITIES = ("comm_priority", "gemm_priority")
_KEYS = ("method", *_COUNTS, *_FLAGS, *_UPSTREAM_FLAGS, *_UPSTREAM_PRIORITIES)


@dataclass(frozen=True)
class TPOverlapCfg:
    """The base of the three methods.

    Attributes:
        num_sm: Programs that the collective runs on.
        cga_size: Programs in each of its clusters.
        set_sm_margin: Whether the GEMM leaves `num_sm` multiprocessors free.
    """

    _: KW_ONLY
    # Keys of a file that only TransformerEngine acts on. As an InitVar they pass through `replace`, but not `asdict`.
    _kept: InitVar[tuple[tuple[str, Any], ...]] = ()

    def __post_init__(self, _kept: tuple[tuple[str, Any], ...]) -> None:
        method = getattr(type(self), "method", None)
        if method is None:
            raise TypeError("TPOverlapCfg is a base: use BulkOverlapCfg, PipelineOverlapCfg or RingExchangeOverlapCfg")
        if self.method != method:
            raise ValueError(f"method must be {method!r} in a {type(self).__name__}, not {self.method!r}")
        for field in fields(self):
            object.__setattr__(self, field.name, _checked(field.name, getattr(self, field.name)))
        object.__setattr__(self, "_kept", _kept)

    if TYPE_CHECKING:  # The subclasses declare all the fields, each in the order that NeMo gives them.

        def __getattr__(self, name: str) -> Any: ...


@dataclass(frozen=True)
class BulkOverlapCfg(TPOverlapCfg):
    """One whole collective overlaps with a GEMM that does not depend on it."""

    num_sm: int
    cga_size: int
    set_sm_margin: bool
    method: str = "bulk"


@dataclass(frozen=True)
class PipelineOverlapCfg(TPOverlapCfg):
    """The GEMM runs in pieces, and each is reduce-scattered while the next computes.

    Attributes:
        num_splits: Pieces of the output features.
        fp8_buf: Whether the traffic is quantized, with the communicator's codec.
        atomic_gemm: Whether one launch computes all the pieces, and signals each.
    """

    num_sm: int
    cga_size: int
    num_splits: int
    set_sm_margin: bool
    fp8_buf: bool = False
    atomic_gemm: bool = False
    method: str = "pipeline"


@dataclass(frozen=True)
class RingExchangeOverlapCfg(TPOverlapCfg):
    """The tokens are cut into a chunk per rank, and one chunk travels while another is multiplied.

    Attributes:
        aggregate: Whether an all-gather pairs the ranks first, and then moves double chunks in half the steps.
        fp8_buf: Whether the traffic is quantized, with the communicator's codec.
        atomic_gemm: Whether one launch computes all the chunks, with a signal for each.
    """

    aggregate: bool = False
    method: str = "ring_exchange"
    num_sm: int = 1
    cga_size: int = 1
    set_sm_margin: bool = False
    fp8_buf: bool = False
    atomic_gemm: bool = False


def usable_methods(gemm: str) -> tuple[str, ...]:
    """The methods that suit this GEMM's collective, with the default first."""
    require_choice("gemm", gemm, GEMMS)
    return _USABLE_METHODS[gemm]


def require_usable(gemm: str, cfg: TPOverlapCfg) -> None:
    if not isinstance(cfg, TPOverlapCfg):
        raise TypeError(f"{gemm} must be a BulkOverlapCfg, PipelineOverlapCfg or RingExchangeOverlapCfg, not {cfg!r}")
    _require_method(gemm, cfg.method)


def default_overlap(gemm: str, method: str | None = None) -> TPOverlapCfg:
    """What TransformerEngine runs outside its FP8 mode, given only the method or not even that."""
    usable = usable_methods(gemm)
    method = usable[0] if method is None else method
    _require_method(gemm, method)
    if method == "bulk":
        return BulkOverlapCfg(num_sm=16, cga_size=2, set_sm_margin=True)
    if method == "pipeline":
        return PipelineOverlapCfg(num_sm=16, cga_size=2, num_splits=4, set_sm_margin=True)
    if usable == _SCATTER:  # These keep the launch shape of their default method.
        return RingExchangeOverlapCfg(num_sm=16, cga_size=2, set_sm_margin=True)
    return RingExchangeOverlapCfg()


def entry_from_dict(gemm: str, entry: Any) -> TPOverlapCfg:
    settings = checked_entry(entry)
    default = default_overlap(gemm, settings.get("method"))
    own = {field.name: settings.pop(field.name) for field in fields(default) if field.name in settings}
    return replace(default, **own, _kept=tuple(settings.items()))


def entry_to_dict(cfg: TPOverlapCfg) -> dict[str, Any]:
    """Every field is written, since TransformerEngine's defaults are not those of the classes."""
    return {"method": cfg.method, **asdict(cfg), **dict(vars(cfg)["_kept"])}


def checked_entry(entry: Mapping[str, Any]) -> dict[str, Any]:
    require_mapping("the entry", entry)
    require_known_keys(entry, _KEYS)
    return {key: _checked(key, value) for key, value in entry.items()}


def _checked(key: str, value: Any) -> Any:
    if key in _FLAGS + _UPSTREAM_FLAGS:
        return as_bool(key, value)
    if key in _COUNTS:
        require_positive_int(key, value)
    elif key in _UPSTREAM_PRIORITIES and type(value) is not int:
        raise TypeError(f"{key} must be an integer, not {value!r}")
    elif key == "method" and not isinstance(value, str):
        require_choice(key, value, _DGRAD)
    return value


def _require_method(gemm: str, method: str) -> None:
    require_choice("method", method, _DGRAD)
    if method not in (usable := usable_methods(gemm)):
        collective = "an all-gather" if usable == _GATHER else "a reduce-scatter"
        raise ValueError(f"{gemm} overlaps with {collective} by method {' or '.join(usable)}, not {method}")
