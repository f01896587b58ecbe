"""Column- and row-parallel linear layers with sequence parallelism. Activations are sharded along dim 0."""

import math
from collections.abc import Collection
from typing import Any, Self

import torch
from torch import nn

from ...configs.checks import require_choice, require_positive_int
from ...configs.overlap.methods import BulkOverlapCfg, TPOverlapCfg, usable_methods
from ...kernels.launch.arguments import require_tensor
from ...kernels.launch.collectives import REDUCE_SCATTER
from ..communicator import Communicator, require_communicator
from .linear_autograd import GatherThenMultiply, MultiplyThenScatter, replicated
from .overlap import OverlappedGemm


class _ParallelLinear(nn.Module):
    _SHARDED_DIM: int  # Of the weight.
    _LIKE: str  # The GEMMs of a transformer layer that this kind of layer runs.
    _collectives: tuple[str | None, ...]  # Those of fprop, dgrad and wgrad.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        comm: Communicator,
        bias: bool,
        dtype: torch.dtype | None,
        cfgs: dict[str, Any],
        no_overlap: Collection[str],
    ) -> None:
        super().__init__()
        require_communicator(comm)
        shape = [out_features, in_features]
        for dim, name in enumerate(("out_features", "in_features")):
            require_positive_int(name, shape[dim])
            if dim == self._SHARDED_DIM:
                shape[dim] = share_of(name, shape[dim], comm)
        for name, cfg in cfgs.items():
            if cfg is not None and not isinstance(cfg, TPOverlapCfg):
                raise TypeError(f"{name} must be an overlap config or None, not {cfg!r}")
            if cfg is not None:
                require_choice(f"{name}'s method", cfg.method, usable_methods(f"{self._LIKE}_{name}"))
        skipped = names_in("no_overlap", no_overlap, cfgs)
        self.in_features, self.out_features, self.comm = in_features, out_features, comm
        self._gemms = {name: OverlappedGemm(comm, cfg, name not in skipped) for name, cfg in cfgs.items()}
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device=comm.device))
        self.bias = nn.Parameter(self.weight.new_empty(shape[0])) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Weights as `nn.Linear` draws them, and a zero bias. The shards differ even if all ranks have one seed."""
        seed = int(torch.randint(2**62, (), device="cpu")) + self.comm.rank
        bound, generator = self.in_features**-0.5, torch.Generator(self.comm.device).manual_seed(seed)
        nn.init.uniform_(self.weight, -bound, bound, generator)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @classmethod
    def from_linear(cls, linear: nn.Linear, comm: Communicator, **overlap: Any) -> Self:
        """This rank's shard of a layer that all ranks hold. The keywords are the constructor's overlap settings."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, not {type(linear).__name__}")
        has_bias = linear.bias is not None
        layer = cls(linear.in_features, linear.out_features, comm, has_bias, dtype=linear.weight.dtype, **overlap)
        for name, whole in linear.named_parameters():
            is_sharded = name == "weight" or cls._SHARDED_DIM == 0
            shard = whole.chunk(comm.world_size, cls._SHARDED_DIM)[comm.rank] if is_sharded else whole
            layer.get_parameter(name).requires_grad_(whole.requires_grad).detach().copy_(shard.detach())
        return layer

    def explain(self, tokens: int) -> str:
        """What each GEMM runs for this many tokens over all ranks, and each field that cannot be honoured."""
        return "\n".join(f"{name}: {text}" for name, text in explanations_of(self, tokens).items())

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, ranks={self.comm.world_size}"

    def _operands(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The input as a matrix, and the weight, both in the dtype to compute in."""
        require_tensor("x", x)
        features, dtype = self.weight.shape[1], _compute_dtype(self.weight)
        if x.dim() < 2 or x.shape[-1] != features:
            raise ValueError(f"x must be [tokens, ..., {features}] on each rank, not {tuple(x.shape)}")
        if _compute_dtype(x) != dtype or x.device != self.weight.device:
            raise ValueError(f"x is {x.dtype} on {x.device}, but the weight is {dtype} on {self.weight.device}")
        return x.reshape(math.prod(x.shape[:-1]), features).to(dtype), self.weight.to(dtype)


class ColumnParallelLinear(_ParallelLinear):
    """Takes this rank's tokens, and gives all tokens with this rank's share of `out_features`.

    Args:
        fprop: Overlaps the all-gather of the input: a ring exchange.
        dgrad: If bulk, it overlaps the input's second all-gather. Otherwise, the reduce-scatter of its own result.
        wgrad: Overlaps that reduce-scatter instead: bulk.
        no_overlap: Those of the three that keep their `fp8_buf` but run sequentially, as one that is None does.
    """

    _SHARDED_DIM, _LIKE = 0, "qkv"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        comm: Communicator,
        bias: bool = True,
        *,
        fprop: TPOverlapCfg | None = None,
        dgrad: TPOverlapCfg | None = None,
        wgrad: TPOverlapCfg | None = None,
        no_overlap: Collection[str] = (),
        dtype: torch.dtype | None = None,
    ) -> None:
        cfgs = {"fprop": fprop, "dgrad": dgrad, "wgrad": wgrad}
        super().__init__(in_features, out_features, comm, bias, dtype, cfgs, no_overlap)
        self._dgrad_scatters = dgrad is not None and not isinstance(dgrad, BulkOverlapCfg)
        if self._dgrad_scatters and wgrad is not None:
            raise ValueError("wgrad must be None unless dgrad is bulk or None: dgrad already runs its reduce-scatter")
        backward = ("reduce_scatter", None) if self._dgrad_scatters else ("all_gather", "reduce_scatter")
        self._collectives = "all_gather", *backward

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = GatherThenMultiply.apply(*self._operands(x), self._gemms, self._dgrad_scatters)
        y = y.view(len(x) * self.comm.world_size, *x.shape[1:-1], y.shape[1])
        return y if self.bias is None else y + self.bias.to(y.dtype)


class RowParallelLinear(_ParallelLinear):
    """Takes all tokens with this rank's share of `in_features`, and gives this rank's tokens.

    Args:
        fprop: Overlaps the reduce-scatter of the output: a pipeline or a ring exchange.
        dgrad: Overlaps the all-gather of the output's gradient: a ring exchange.
        no_overlap: Those of the two that keep their `fp8_buf` but run sequentially, as one that is None does.
    """

    _SHARDED_DIM, _LIKE = 1, "proj"
    _collectives = "reduce_scatter", "all_gather"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        comm: Communicator,
        bias: bool = True,
        *,
        fprop: TPOverlapCfg | None = None,
        dgrad: TPOverlapCfg | None = None,
        no_overlap: Collection[str] = (),
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, comm, bias, dtype, {"fprop": fprop, "dgrad": dgrad}, no_overlap)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        operands, shape = self._operands(x), REDUCE_SCATTER.output_shape(x, self.comm.world_size)
        y = MultiplyThenScatter.apply(*operands, self._gemms).view(*shape[:-1], self.out_features)
        return y if self.bias is None else y + replicated(self.bias, self.comm).to(y.dtype)


def explanations_of(linear: _ParallelLinear, tokens: int) -> dict[str, str]:
    """By the GEMM's name."""
    require_positive_int("tokens", tokens)
    share_of("tokens", tokens, linear.comm)
    hidden, dtype = linear.weight.shape[1 - linear._SHARDED_DIM], _compute_dtype(linear.weight)
    return {
        name: gemm.explain(collective, tokens, hidden, dtype)
        if collective
        else "no overlap: dgrad runs the reduce-scatter, and the input is gathered before this GEMM"
        for (name, gemm), collective in zip(linear._gemms.items(), linear._collectives, strict=True)
    }


def share_of(field: str, count: int, comm: Communicator) -> int:
    if count % comm.world_size:
        raise ValueError(f"{field}={count} does not divide among {comm.world_size} ranks")
    return count // comm.world_size


def names_in(field: str, names: Collection[str], valid: Collection[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        require_choice(field, name, valid)
    return names


def _compute_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
