"""The plans inside a `ParallelEngineConfig`. All but the last have MindSpeed-LLM's names and meanings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import torch

from ..checks import as_bool, require_choice, require_known_keys, require_mapping, require_positive_int
from ..comm import CommConfig
from ..formats.config_files import errors_in
from .module_patterns import checked_patterns

_DTYPE_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
DTYPE_OF = {short: getattr(torch, long) for long, short in _DTYPE_ALIASES.items()}
DISPATCHERS = ("eager", "fused", "mc2")
LINEAR_CONVERTER = "quantize.linear.mx"
_FULLY_SHARD_KEYWORDS = ("reshard_after_forward", "shard_placement_fn", "mp_policy", "offload_policy")
_Plan = TypeVar("_Plan")


@dataclass
class FSDPPlanConfig:
    """How `fully_shard` wraps the model, whose root comes last.

    Attributes:
        ignored_modules: Modules whose parameters stay whole and keep their dtype. Their gradients are still averaged.
        apply_modules: Patterns, or a mapping from each to more keywords for `fully_shard`. Later ones override.
        param_dtype: Of the gathered parameters, such as "bf16". This and the next three are `MixedPrecisionPolicy`'s.
        num_to_forward_prefetch: How many wrapped modules ahead to gather. With 0, FSDP decides.
    """

    ignored_modules: list[str] = field(default_factory=list)
    apply_modules: Any = field(default_factory=dict)
    param_dtype: str | torch.dtype | None = None
    reduce_dtype: str | torch.dtype | None = None
    output_dtype: str | torch.dtype | None = None
    cast_forward_inputs: bool = True
    num_to_forward_prefetch: int = 0
    num_to_backward_prefetch: int = 0

    def __post_init__(self) -> None:
        _check_patterns(self, "ignored_modules")
        keywords = self.apply_modules if isinstance(self.apply_modules, Mapping) else {}
        patterns = checked_patterns("apply_modules", list(keywords) or self.apply_modules or None)
        with errors_in("apply_modules"):
            self.apply_modules = {pattern: _sharding_keywords(keywords.get(pattern) or {}) for pattern in patterns}
        for name in ("param_dtype", "reduce_dtype", "output_dtype"):
            if (dtype := getattr(self, name)) is not None:
                text = str(dtype).removeprefix("torch.")
                require_choice(name, _DTYPE_ALIASES.get(text, text), DTYPE_OF)
                setattr(self, name, _DTYPE_ALIASES.get(text, text))
        self.cast_forward_inputs = as_bool("cast_forward_inputs", self.cast_forward_inputs)
        for name in ("num_to_forward_prefetch", "num_to_backward_prefetch"):
            if count := getattr(self, name):
                require_positive_int(name, count)
            setattr(self, name, count or 0)


@dataclass
class TPPlanConfig:
    """Patterns for PyTorch's three tensor-parallel styles."""

    colwise_parallel: list[str] = field(default_factory=list)
    rowwise_parallel: list[str] = field(default_factory=list)
    sequence_parallel: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        _check_patterns(self, "colwise_parallel", "rowwise_parallel", "sequence_parallel")


@dataclass
class CPPlanConfig:
    """With `is_pack`, each row holds several sequences, and every call must bring the `position_ids` that part them."""

    context_parallel_type: str = "ulysses"
    is_pack: bool = False

    def __post_init__(self) -> None:
        if self.context_parallel_type is None:
            self.context_parallel_type = "ulysses"
        require_choice("context_parallel_type", self.context_parallel_type, ["ulysses"])
        self.is_pack = as_bool("is_pack", self.is_pack)


@dataclass
class EPPlanConfig:
    """Which modules hold the experts, and how tokens reach them.

    Attributes:
        dispatcher: "eager", "fused", "mc2", or a function `(group, module, *arguments)` that replaces `forward`.
        apply_efsdp_modules: The modules for expert FSDP. By default they are `apply_modules`.
    """

    apply_modules: list[str] = field(default_factory=list)
    dispatcher: str | Callable[..., Any] = "eager"
    apply_efsdp_modules: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        _check_patterns(self, "apply_modules", "apply_efsdp_modules")
        if self.dispatcher is None:
            self.dispatcher = "eager"
        if not callable(self.dispatcher):
            require_choice("dispatcher", self.dispatcher, DISPATCHERS)


@dataclass
class QuantizeConfig:
    """Quantizes the matmuls of linear layers, if `quant_recipe` is "mxfp8". For traffic, see `CommPlanConfig`.

    Attributes:
        quant_format: "E4M3", the default, or "HYBRID", which has E5M2 for gradients.
        quant_apply_modules: Linear layers, or modules that contain them. By default `model.layers.{*}`.
    """

    quant_format: str | None = None
    quant_recipe: str | None = None
    block_size: int = 32
    quant_apply_modules: list[str] = field(default_factory=list)
    quant_ignored_modules: list[str] = field(default_factory=list)
    converters: list[str] = field(default_factory=list)
    quant_gmm: bool = False
    gemm_gradient_accumulation_fusion: bool = False
    extra_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, choices in (("quant_format", ("E4M3", "HYBRID")), ("quant_recipe", ("mxfp8",))):
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), choices)
        if self.block_size != 32:
            raise ValueError(f"block_size must be 32, as MXFP8 defines it, not {self.block_size!r:.60}")
        _check_patterns(self, "quant_apply_modules", "quant_ignored_modules", "converters")
        for converter in self.converters:
            require_choice("converters", converter, (LINEAR_CONVERTER, "quantize.moe.mx"))
        for name in ("quant_gmm", "gemm_gradient_accumulation_fusion"):
            setattr(self, name, as_bool(name, getattr(self, name)))
        require_mapping("extra_args", self.extra_args or {})
        self.extra_args = dict(self.extra_args or {})


@dataclass
class CommPlanConfig:
    """A `CommConfig`, its fields or a codec's name, for each kind of traffic. None leaves it exact, and to PyTorch.

    Attributes:
        activations: Tensor parallelism's activations, and their gradients.
        gradients: The parameters' gradients, between shards and between replicas.
        parameters: FSDP's all-gathers.
        experts: The all-to-alls of expert parallelism, which take tokens to their experts and back.
        context: The all-to-alls of context parallelism, around attention.
        exempt: Patterns for parameters, or for modules, that `gradients` and `parameters` leave unquantized.
        carry: Whether each row-wise layer's rounding error goes into the next, if a trial run shows that this is right.
    """

    activations: CommConfig | None = None
    gradients: CommConfig | None = None
    parameters: CommConfig | None = None
    experts: CommConfig | None = None
    context: CommConfig | None = None
    exempt: list[str] = field(default_factory=list)
    carry: bool = False

    def __post_init__(self) -> None:
        _check_patterns(self, "exempt")
        self.carry = as_bool("carry", self.carry)
        for name, value in vars(self).items():
            if value is not None and name not in ("exempt", "carry"):
                setattr(self, name, as_plan(name, {"codec": value} if isinstance(value, str) else value, CommConfig))


def as_plan(name: str, value: Any, kind: type[_Plan]) -> _Plan:
    """A checked copy, from None, a mapping or an instance."""
    settings = {} if value is None else vars(value) if isinstance(value, kind) else value
    with errors_in(name):
        require_mapping(f"a {kind.__name__}", settings)
        require_known_keys(settings, [each.name for each in fields(kind)])  # type: ignore[arg-type]
        return kind(**settings)


def _check_patterns(plan: Any, *names: str) -> None:
    for name in names:
        setattr(plan, name, checked_patterns(name, getattr(plan, name)))


def _sharding_keywords(keywords: Any) -> dict[str, Any]:
    require_mapping("a pattern's keywords", keywords)
    require_known_keys(keywords, _FULLY_SHARD_KEYWORDS, "keyword of fully_shard")
    checked = {name: value for name, value in keywords.items() if value is not None}
    for name, value in checked.items():
        if name == "reshard_after_forward":
            checked[name] = as_bool(name, value)
        elif isinstance(value, str | int | float | list | Mapping):
            raise TypeError(f"{name} must be the object that fully_shard takes, not {value!r:.60}")
    return checked
