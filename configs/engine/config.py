"""The settings of `parallelize`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, Self

from ..checks import as_bool, require_choice, require_known_keys, require_mapping, require_positive_int
from ..formats.config_files import FilePath, errors_in, read_document, write_document
from ..formats.mindspeed import settings_of_trainer_file
from .module_patterns import checked_patterns
from .plans import CommPlanConfig, CPPlanConfig, EPPlanConfig, FSDPPlanConfig, QuantizeConfig, TPPlanConfig, as_plan

FORMAT_VERSION = 1
_PLANS: dict[str, type] = {
    "fsdp_plan": FSDPPlanConfig,
    "tp_plan": TPPlanConfig,
    "cp_plan": CPPlanConfig,
    "ep_plan": EPPlanConfig,
    "quantization_plan": QuantizeConfig,
    "comm_plan": CommPlanConfig,
}


@dataclass
class ParallelEngineConfig:
    """The sizes of each kind of parallelism, and their plans. A plan may be given as a mapping, and is copied.

    The ranks form a mesh of data x FSDP x tensor, and again one of expert data x expert FSDP x expert. Each data size,
    if left at 1, is whatever fills the world. Context parallelism is carved out of the data and FSDP ranks.
    `tp_plan="auto"` takes a Hugging Face model's own plan.
    """

    data_parallel_size: int = 1
    fully_shard_parallel_size: int = 1
    tensor_parallel_size: int = 1
    context_parallel_size: int = 1
    expert_parallel_size: int = 1
    expert_fully_shard_parallel_size: int = 1
    expert_data_parallel_size: int = 1
    context_parallel_type: str = "ulysses"
    recompute: bool = False
    recompute_plan: list[str] = field(default_factory=list)
    fsdp_plan: FSDPPlanConfig = field(default_factory=FSDPPlanConfig)
    tp_plan: TPPlanConfig | Literal["auto"] = field(default_factory=TPPlanConfig)
    cp_plan: CPPlanConfig = field(default_factory=CPPlanConfig)
    ep_plan: EPPlanConfig = field(default_factory=EPPlanConfig)
    quantization_plan: QuantizeConfig = field(default_factory=QuantizeConfig)
    comm_plan: CommPlanConfig = field(default_factory=CommPlanConfig)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("_size"):
                require_positive_int(name, value)
        require_choice("context_parallel_type", self.context_parallel_type, ["ulysses"])
        self.recompute = as_bool("recompute", self.recompute)
        self.recompute_plan = checked_patterns("recompute_plan", self.recompute_plan)
        for name, kind in _PLANS.items():
            if name == "tp_plan" and isinstance(self.tp_plan, str):
                require_choice("tp_plan, unless it holds lists of patterns,", self.tp_plan, ["auto"])
            else:
                setattr(self, name, as_plan(name, getattr(self, name), kind))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        require_mapping("an engine config", data)
        settings = dict(data)
        require_positive_int("format_version", version := settings.pop("format_version", FORMAT_VERSION))
        if version > FORMAT_VERSION:
            raise ValueError(f"format version {version} needs a newer thinreduce")
        require_known_keys(settings, [each.name for each in fields(cls)])
        return cls(**settings)

    @classmethod
    def from_file(cls, path: FilePath) -> Self:
        """Reads what `to_file` wrote, or a MindSpeed-LLM training file with its `parallel` section."""
        document = read_document(path)
        with errors_in(path):
            is_trainer_file = not document.keys().isdisjoint(("parallel", "model", "training"))
            return cls.from_dict(settings_of_trainer_file(document) if is_trainer_file else document)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, apart from any function or object that was given."""
        return {"format_version": FORMAT_VERSION, **_as_data(self)}

    def to_file(self, path: FilePath) -> None:
        """Writes YAML, or JSON if the name ends in .json."""
        _require_plain("", data := self.to_dict())
        write_document(path, data)


def _as_data(value: Any) -> Any:
    is_config = is_dataclass(value) and type(value).__name__.endswith("Config")
    if is_config or isinstance(value, dict):
        return {name: _as_data(each) for name, each in (vars(value) if is_config else value).items()}
    return list(value) if isinstance(value, list) else value


def _require_plain(place: str, value: Any) -> None:
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            _require_plain(f"{place}.{key}", each)
    elif not isinstance(value, str | int | float | None):
        raise ValueError(f"{place[1:]} is {value!r:.60}, which a file cannot hold")
