"""A tensor- and sequence-parallel transformer layer, in which an overlap config decides what each GEMM runs."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...configs.checks import require_positive_int
from ...configs.overlap.layer import TransformerLayerTPOverlapCfg
from ...configs.overlap.methods import GEMMS
from ..communicator import Communicator, require_communicator
from .linear import ColumnParallelLinear, RowParallelLinear, explanations_of, names_in, share_of
from .linear_autograd import replicated


class ParallelTransformerLayer(nn.Module):
    """Pre-norm self-attention and an MLP, on this rank's part of the sequence: [positions, batch, hidden_size].

    Args:
        overlap: With None, every collective is unquantized and does not overlap with its GEMM.
        no_overlap: GEMMs that do not overlap with their collective, whatever `overlap` says.
        ffn_size: The MLP's width. By default four times `hidden_size`.
        num_kv_heads: Fewer than `num_heads` is grouped-query attention.
        gated: SwiGLU instead of GELU.

    The rows of `qkv` go by key-value head: its queries, its key, its value. Those of a gated `fc1` alternate between
    gate and value. So each rank's shard is a contiguous part of the unsharded weight, whatever the number of ranks.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        comm: Communicator,
        overlap: TransformerLayerTPOverlapCfg | None = None,
        *,
        no_overlap: Collection[str] = (),
        ffn_size: int | None = None,
        num_kv_heads: int | None = None,
        gated: bool = False,
        causal: bool = True,
        bias: bool = True,
        eps: float = 1e-5,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_communicator(comm)
        if overlap is not None and not isinstance(overlap, TransformerLayerTPOverlapCfg):
            raise TypeError(f"overlap must be a TransformerLayerTPOverlapCfg or None, not {overlap!r}")
        require_positive_int("hidden_size", hidden_size)
        ffn_size = 4 * hidden_size if ffn_size is None else ffn_size
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        for field, count in (("num_heads", num_heads), ("num_kv_heads", num_kv_heads), ("ffn_size", ffn_size)):
            require_positive_int(field, count)
            share_of(field, count, comm)
        if hidden_size % num_heads or num_heads % num_kv_heads:
            raise ValueError(
                f"num_heads={num_heads} must divide hidden_size={hidden_size}, "
                f"and be a multiple of num_kv_heads={num_kv_heads}"
            )
        self.comm, self.hidden_size, self.gated, self.causal = comm, hidden_size, gated, causal
        self._head_size, self._queries_per_key = hidden_size // num_heads, num_heads // num_kv_heads
        cfgs, skipped = overlap.resolved() if overlap else {}, names_in("no_overlap", no_overlap, GEMMS)

        def settings(linear: str) -> dict[str, Any]:
            own = {gemm.removeprefix(f"{linear}_"): gemm for gemm in GEMMS if gemm.startswith(linear)}
            in_turn = [step for step, gemm in own.items() if gemm in skipped]
            return {step: cfgs.get(gemm) for step, gemm in own.items()} | {"no_overlap": in_turn, "dtype": dtype}

        qkv_size = (num_heads + 2 * num_kv_heads) * self._head_size
        self.attention_norm = nn.LayerNorm(hidden_size, eps, bias=bias, device=comm.device, dtype=dtype)
        self.qkv = ColumnParallelLinear(hidden_size, qkv_size, comm, bias, **settings("qkv"))
        self.proj = RowParallelLinear(hidden_size, hidden_size, comm, bias, **settings("proj"))
        self.mlp_norm = nn.LayerNorm(hidden_size, eps, bias=bias, device=comm.device, dtype=dtype)
        self.fc1 = ColumnParallelLinear(hidden_size, ffn_size * (2 if gated else 1), comm, bias, **settings("fc1"))
        self.fc2 = RowParallelLinear(ffn_size, hidden_size, comm, bias, **settings("fc2"))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.dim() != 3 or x.shape[-1] != self.hidden_size:
            raise ValueError(f"x must be this rank's [positions, batch, {self.hidden_size}], not {tuple(x.shape)}")
        x = x + self.proj(self._attend(self.qkv(self._normalize(self.attention_norm, x))))
        wide = self.fc1(self._normalize(self.mlp_norm, x))
        return x + self.fc2(F.silu(wide[..., 0::2]) * wide[..., 1::2] if self.gated else F.gelu(wide))

    def explain(self, tokens: int) -> str:
        """What each GEMM runs for this many tokens over all ranks, and each field that cannot be honoured."""
        linears = {"qkv": self.qkv, "proj": self.proj, "fc1": self.fc1, "fc2": self.fc2}
        return "\n".join(
            f"{name}_{step}: {text}"
            for name, linear in linears.items()
            for step, text in explanations_of(linear, tokens).items()
        )

    def _normalize(self, norm: nn.LayerNorm, x: torch.Tensor) -> torch.Tensor:
        bias = None if norm.bias is None else replicated(norm.bias, self.comm)
        return F.layer_norm(x, norm.normalized_shape, replicated(norm.weight, self.comm), bias, norm.eps)

    def _attend(self, qkv: torch.Tensor) -> torch.Tensor:
        by_key = qkv.unflatten(-1, (-1, self._queries_per_key + 2, self._head_size))
        parts = by_key.split([self._queries_per_key, 1, 1], dim=3)
        query, key, value = (part.flatten(2, 3).permute(1, 2, 0, 3) for part in parts)
        attended = F.scaled_dot_product_attention(
            query, key, value, is_causal=self.causal, enable_gqa=self._queries_per_key > 1
        )
        return attended.permute(2, 0, 1, 3).flatten(2)
