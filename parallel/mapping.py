"""Which ranks work together under tensor, pipeline, context and expert parallelism."""

import copy
import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from typing import Any, Self, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..configs.checks import require_choice, require_positive_int
from ..configs.comm import CommConfig, config_or_default
from ..configs.formats.config_files import FilePath, errors_in
from ..configs.formats.tensorrt_llm import arguments_of, read_block, warn_if_order_is_open, with_world_size
from ..configs.mapping.rank_axis import Placement, RankAxis
from ..configs.mapping.sizes import resolve_sizes
from .communicator import Communicator
from .errors import CallMismatchError
from .transport.rendezvous import ProcessRendezvous, all_or_none
from .transport.topology import equal_runs

AXES = ("tp", "pp", "cp", "moe_tp", "moe_ep", "moe_cluster")
# PyTorch keeps a group alive until it is destroyed, and the cache must not hold its sockets open after that.
_groups: weakref.WeakValueDictionary[RankAxis, dist.ProcessGroup] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def _views(axis: str) -> tuple[property, property, property, Callable[["Mapping"], bool]]:
    return (
        property(lambda self: _digit_of(self, axis).position(self.rank), doc="This rank's position along the axis."),
        property(lambda self: list(axis_of(self, axis).group(self.rank)), doc="The ranks of this rank's group."),
        property(lambda self: [list(group) for group in axis_of(self, axis).groups()], doc="All groups of the axis."),
        lambda self: getattr(self, f"{axis}_size") > 1,
    )


@dataclass
class Mapping:
    """TensorRT-LLM's layout of ranks, as seen by `rank`, which is the only field that can be set afterwards.

        rank = (pp_rank * cp_size + cp_rank) * tp_size + tp_rank
        tp_rank = (moe_tp_rank * moe_cluster_size + moe_cluster_rank) * moe_ep_size + moe_ep_rank

    A size of -1 is derived from the others. Nothing is tabulated, so a rank's view costs only as much as its groups.

    Attributes:
        auto_parallel: Leaves the layout to a compiler. TP, PP and CP are 1, and each rank is alone in its groups.
        cp_innermost: Swaps TP and CP in the first formula, as newer releases of TensorRT-LLM do.
        ranks_per_numa: Consecutive ranks in each NUMA island of a node. By default a node is one island.
    """

    world_size: int = 1
    rank: int = 0
    gpus_per_node: int = 8
    _: KW_ONLY
    cp_size: int = 1
    cp_config: dict[str, Any] | None = None
    tp_size: int = 1
    pp_size: int = 1
    moe_cluster_size: int = -1
    moe_tp_size: int = -1
    moe_ep_size: int = -1
    attn_tp_size: int = -1
    attn_cp_size: int = -1
    auto_parallel: bool = False
    enable_attention_dp: bool = False
    cp_innermost: bool = False
    ranks_per_numa: int | None = None

    tp_rank, tp_group, tp_groups, has_tp = _views("tp")
    pp_rank, pp_group, pp_groups, has_pp = _views("pp")
    cp_rank, cp_group, cp_groups, has_cp = _views("cp")
    moe_tp_rank, moe_tp_group, moe_tp_groups, has_moe_tp = _views("moe_tp")
    moe_ep_rank, moe_ep_group, moe_ep_groups, has_moe_ep = _views("moe_ep")
    moe_cluster_rank, moe_cluster_group, moe_cluster_groups, has_moe_cluster = _views("moe_cluster")

    def __post_init__(self) -> None:
        if not isinstance(self.cp_config, dict | None):
            raise TypeError(f"cp_config must be a dict, not {self.cp_config!r}")
        vars(self).update(resolve_sizes(vars(self)), cp_config=copy.deepcopy(self.cp_config or {}))
        self._checked(self.rank)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            if name != "rank":
                raise AttributeError(f"only rank can be set: make a new Mapping to change {name}")
            self._checked(value)
        super().__setattr__(name, value)

    def __hash__(self) -> int:
        # Without the rank, so that setting it does not lose a mapping that is a key.
        return hash((self.world_size, self.gpus_per_node, *digits_of(self, moe=True).items()))

    @property
    def node_rank(self) -> int:
        return self.get_node_rank(self.rank)

    @property
    def local_rank(self) -> int:
        return self.get_local_rank(self.rank)

    @property
    def island_rank(self) -> int:
        return self.get_island_rank(self.rank)

    @property
    def islands(self) -> list[list[int]]:
        ranks, size = range(self.world_size), placement_of(self).island_size
        return [list(ranks[first : first + size]) for first in ranks[::size]]

    def get_node_rank(self, rank: int) -> int:
        return self._checked(rank) // self.gpus_per_node

    def get_local_rank(self, rank: int) -> int:
        return self._checked(rank) % self.gpus_per_node

    def get_island_rank(self, rank: int) -> int:
        """The number of that rank's island, counted over the whole world."""
        return self._checked(rank) // placement_of(self).island_size

    def is_multi_node(self) -> bool:
        return self.world_size > self.gpus_per_node

    def is_first_pp_rank(self) -> bool:
        return self.pp_rank == 0

    def is_last_pp_rank(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def is_second_last_pp_rank(self) -> bool:
        return self.pp_rank == self.pp_size - 2

    def prev_pp_rank(self) -> int:
        """This rank's peer in the stage before. The first stage gets the last."""
        return axis_of(self, "pp").group(self.rank)[self.pp_rank - 1]

    def next_pp_rank(self) -> int:
        """This rank's peer in the stage after. The last stage gets the first."""
        return axis_of(self, "pp").group(self.rank)[(self.pp_rank + 1) % self.pp_size]

    def pp_layers(self, num_layers: int) -> list[int]:
        """This stage's consecutive layers. The first stages take the remainder."""
        return self._share("pp", "num_layers", num_layers)

    def ep_experts(self, num_experts: int) -> list[int]:
        """This rank's consecutive experts. The first ranks take the remainder."""
        return self._share("moe_ep", "num_experts", num_experts)

    def process_group(self, axis: str) -> dist.ProcessGroup:
        """The process group of `<axis>_group`. The first call for an axis is collective over the whole world."""
        return _process_group_of(axis_of(self, axis), self.rank)

    def device_mesh(self, device_type: str | None = None, *, moe: bool = False) -> DeviceMesh:
        """The world as a mesh over pp, cp and tp, outermost first. With `moe`, the three MoE axes replace tp."""
        if device_type is None:
            device_type = "cuda" if torch.cuda.is_available() else "cpu"
        require_choice("device_type", device_type, ("cpu", "cuda"))
        axes = digits_of(self, moe)
        groups = [_process_group_of(axis, self.rank) for axis in axes.values()]
        ranks = torch.arange(self.world_size, device="cpu").view([axis.size for axis in axes.values()])
        return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=tuple(axes))

    def communicator(
        self,
        axis: str = "tp",
        device: torch.device | str | None = None,
        config: CommConfig | None = None,
        workspace_bytes: int | None = None,
    ) -> Communicator:
        """A new communicator over `process_group(axis)`, which knows the group's islands. The caller closes it."""
        config = with_islands(config, axis_of(self, axis).group(self.rank), self.ranks_per_numa)
        return Communicator(self.process_group(axis), device, config, workspace_bytes)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, mapping: dict[str, Any]) -> Self:
        """Reads `to_dict()`, ours or TensorRT-LLM's. A misspelt key is an error, and an unknown one a warning."""
        return cls(**with_world_size(arguments_of(mapping, [field.name for field in fields(cls)])))

    @classmethod
    def from_file(cls, path: FilePath, rank: int | None = None, **overrides: Any) -> Self:
        """Reads the `config.json` of a checkpoint or an engine. Keywords add to its settings, or replace them."""
        block = read_block(path)
        if rank is not None:
            overrides["rank"] = rank
        with errors_in(path):
            arguments = arguments_of(block, [field.name for field in fields(cls)], f"{path}: ") | overrides
            mapping = cls(**with_world_size(arguments))
        warn_if_order_is_open(path, arguments)
        return mapping

    def _share(self, axis: str, name: str, count: int) -> list[int]:
        require_positive_int(name, count)
        size, position = getattr(self, f"{axis}_size"), getattr(self, f"{axis}_rank")
        if count < size:
            raise ValueError(f"{name} is {count}, which leaves some ranks with none: {axis}_size is {size}")
        each, remainder = divmod(count, size)
        first = position * each + min(position, remainder)
        return list(range(first, first + each + (position < remainder)))

    def _checked(self, rank: int) -> int:
        if isinstance(rank, bool) or not isinstance(rank, int):
            raise TypeError(f"rank must be an integer, not {rank!r}")
        if not 0 <= rank < self.world_size:
            raise ValueError(f"rank must be from 0 to {self.world_size - 1}, not {rank}")
        return rank


def placement_of(mapping: Mapping) -> Placement:
    return Placement(mapping.gpus_per_node, mapping.ranks_per_numa or mapping.gpus_per_node)


def digits_of(mapping: Mapping, moe: bool) -> dict[str, RankAxis]:
    """The digits of a rank, outermost first."""
    tp = ["moe_tp", "moe_cluster", "moe_ep"] if moe else ["tp"]
    names = ["pp", *tp, "cp"] if mapping.cp_innermost else ["pp", "cp", *tp]
    sizes = [getattr(mapping, f"{name}_size") for name in names]
    return {name: RankAxis(sizes[at], math.prod(sizes[at + 1 :]), mapping.world_size) for at, name in enumerate(names)}


def axis_of(mapping: Mapping, axis: str) -> RankAxis:
    # TensorRT-LLM's cluster groups hold all TP ranks with one moe_tp_rank, so under EP they are the EP groups.
    return _digit_of(mapping, "moe_ep" if axis == "moe_cluster" and mapping.moe_ep_size > 1 else axis)


def _digit_of(mapping: Mapping, axis: str) -> RankAxis:
    require_choice("axis", axis, AXES)
    return digits_of(mapping, moe=axis.startswith("moe"))[axis]


def with_islands(config: CommConfig | None, group: range, ranks_per_numa: int | None) -> CommConfig:
    """A communicator counts only its own ranks: a group of every second rank has islands of half the size."""
    config = config_or_default(config)
    if ranks_per_numa is None or config.ranks_per_numa is not None:
        return config
    return replace(config, ranks_per_numa=equal_runs([rank // ranks_per_numa for rank in group]))


def _process_group_of(axis: RankAxis, rank: int) -> dist.ProcessGroup:
    """This process's group. Axes with the same groups share one, whichever mapping they belong to."""
    if not dist.is_initialized():
        raise RuntimeError("torch.distributed is not initialized: call init_process_group first")
    if axis.size == 1:
        axis = axis._replace(stride=1)

    def check_and_describe() -> str:
        if (rank, axis.world_size) != (dist.get_rank(), dist.get_world_size()):
            raise ValueError(
                f"the mapping is for rank {rank} of {axis.world_size}, "
                f"but this process is rank {dist.get_rank()} of {dist.get_world_size()}"
            )
        return f"{axis.size} ranks, {axis.stride} apart"

    with _lock:
        if (group := _groups.get(axis)) in dist.distributed_c10d._world.pg_map:  # Unless it has been destroyed.
            check_and_describe()
        else:
            # Ranks that make different groups would wait for each other in vain, so all of them raise instead.
            world = ProcessRendezvous(None)
            asked = all_or_none(world, check_and_describe, world.default_timeout_s, "refused its mapping")
            for peer, groups in enumerate(asked):
                if groups != asked[0]:
                    raise CallMismatchError(f"rank 0 asked for groups of {asked[0]}, and rank {peer} of {groups}")
            group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in axis.groups()])
            _groups[axis] = group
    return cast(dist.ProcessGroup, group)
