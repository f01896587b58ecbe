"""Runs every row of `ShardingConfigs` on DTensors, and checks its collectives and its values.

python experiments/sharded_ops.py [--ranks 4]
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from thinreduce.configs.sharding import ShardingConfigs, ShardingType
from thinreduce.experiments.harness.processes import on_processes
from thinreduce.experiments.harness.script import Script
from thinreduce.parallel.communicator import Communicator
from thinreduce.parallel.integrations.count_collectives import count_collectives

_KEYS, _HEAD_SIZE, _SCALE = 6, 4, 0.5
_TOLERANCE = 1e-12  # The values are fp64, and only the order of their sums differs.


class _Operand(NamedTuple):
    """`axes` has a letter for each dimension: "b" for the batch, "h" for heads, "q" for rows, and "." for the rest."""

    values: torch.Tensor
    axes: str


@dataclass(frozen=True)
class Outcome:
    label: str
    expected: dict[str, int]
    counts: dict[str, int]
    nbytes: int
    error: float  # The largest in the loss and any gradient, relative to that tensor's largest value.

    @property
    def ok(self) -> bool:
        return self.counts == self.expected and self.error < _TOLERANCE


def run_table(comm: Communicator) -> Iterator[Outcome]:
    """Every rank of the default group must run it to the end."""
    table = ShardingConfigs(comm.world_size)
    if table.device_count != comm.world_size:
        raise ValueError(f"the table has at most {table.device_count} ranks, not {comm.world_size}")

    @functools.cache
    def mesh_of(shape: tuple[int, int], names: tuple[str, str | None]) -> DeviceMesh:
        used = tuple(filter(None, names))
        return init_device_mesh(comm.device.type, shape[: len(used)], mesh_dim_names=used)

    for name, op, operands, (shape, names, sharding, *_, expected) in _cases(table):
        label = f"{name}, {sharding.name} on {shape[0]}x{shape[1]}"
        yield Outcome(label, expected, *_compare(op, operands, mesh_of(shape, names), sharding))


def _cases(table: ShardingConfigs) -> Iterator[tuple[str, Callable[..., Any], list[_Operand], tuple[Any, ...]]]:
    size, rows, generator = table.device_count, 2 * table.device_count, torch.Generator().manual_seed(0)

    def random(axes: str, *shape: int) -> _Operand:
        return _Operand(torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_(), axes)

    def mask(kind: str, keys: int) -> _Operand:
        """Added to the scores. No row is masked whole."""
        hidden = torch.zeros(size, 1, rows, keys, dtype=torch.bool)
        if kind == "causal":
            hidden |= torch.ones(rows, keys, dtype=torch.bool).triu(1)
        elif kind in ("masked", "padding"):
            hidden |= torch.arange(keys) > torch.randint(1, keys - 1, (size, 1, 1, 1), generator=generator)
        return _Operand(torch.where(hidden, -torch.inf, 0.0).double(), "b.q.")

    def qkv(keys: int) -> list[_Operand]:
        return [random("bh..", size, size, length, _HEAD_SIZE) for length in (rows, keys, keys)]

    for row in table.layernorm_refs:
        # The scale and the shift are one tensor, so that their gradients share an all-reduce.
        yield "layernorm", _layernorm, [random("b..", size, 3, 16), random("..", 2, 16)], row
    for row in table.softmax_refs:
        for kind in table.softmax_types:
            yield f"softmax {kind}", _softmax, [random("bhq.", size, size, rows, _KEYS), mask(kind, _KEYS)], row
    for row in table.self_attn_refs:
        for kind in table.self_attn_mask_types:
            bias = [] if row[3] == "none" else [random(".h..", 1, size, rows, rows)]
            op = functools.partial(_attention, bias_type=str(row[3]))
            yield f"self-attention, bias {row[3]}, mask {kind}", op, [*qkv(rows), mask(kind, rows), *bias], row
    for row in table.cross_attn_refs:
        for kind in table.cross_attn_mask_types:
            yield f"cross-attention, mask {kind}", _attention, [*qkv(_KEYS), mask(kind, _KEYS)], row


def _layernorm(x: Any, affine: Any) -> Any:
    scale, shift = affine.unbind()
    return F.layer_norm(x, x.shape[-1:], scale, shift)


def _softmax(scores: Any, mask: Any) -> Any:
    return (scores * _SCALE + mask).softmax(-1)


def _attention(q: Any, k: Any, v: Any, mask: Any, bias: Any = None, bias_type: str = "none") -> Any:
    # matmul would flatten the batch into the heads, which DTensor cannot do while both are split.
    scores = (q.unsqueeze(3) * k.unsqueeze(2)).sum(-1)
    weights = _softmax(
        scores + bias if bias_type == "pre_scale" else scores, mask + bias if bias_type == "post_scale" else mask
    )
    return (weights.unsqueeze(4) * v.unsqueeze(2)).sum(3)


def _compare(
    op: Callable[..., Any], operands: list[_Operand], mesh: DeviceMesh, sharding: ShardingType
) -> tuple[dict[str, int], int, float]:
    split = {"dp": "b", "tp": "q" if sharding.name.endswith("ROW") else "h"}

    def distributed(operand: _Operand) -> torch.Tensor:
        dims = [operand.axes.find(split[name]) for name in mesh.mesh_dim_names or ()]
        placements = [Replicate() if dim < 0 else Shard(dim) for dim in dims]
        sharded = distribute_tensor(operand.values.detach(), mesh, placements, src_data_rank=None)
        return sharded.requires_grad_(operand.values.requires_grad)

    def loss_and_gradients(inputs: list[Any]) -> list[Any]:
        loss = op(*inputs).square().mean()  # A softmax's plain mean is constant.
        return [loss.detach(), *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])]

    inputs = list(map(distributed, operands))
    with count_collectives() as counter:
        results = list(map(_without_partial_sums, loss_and_gradients(inputs)))
    exact = loss_and_gradients([operand.values for operand in operands])
    errors = [(x.full_tensor().cpu() - y).abs().max() / y.abs().max() for x, y in zip(results, exact, strict=True)]
    return counter.counts, sum(counter.bytes.values()), torch.stack(errors).max().item()


def _without_partial_sums(x: DTensor) -> DTensor:
    """A value that is partial along both mesh dimensions takes one all-reduce, over all ranks."""
    mesh, placements = x.device_mesh, x.placements
    if mesh.ndim == 1 or not all(placement.is_partial() for placement in placements):
        return x.redistribute(mesh, [Replicate() if each.is_partial() else each for each in placements])
    total = x.to_local().clone()
    dist.all_reduce(total)
    for size, placement in zip(mesh.shape, placements, strict=True):
        total /= size if placement.is_partial("avg") else 1
    return DTensor.from_local(total, mesh, [Replicate()] * mesh.ndim)


def _lines(comm: Communicator) -> Iterator[tuple[str, bool]]:
    for outcome in run_table(comm):
        verdict = "ok" if outcome.ok else f"WRONG: expected {outcome.expected}, error {outcome.error:.1e}"
        yield f"{outcome.label:<66}{outcome.counts} {outcome.nbytes:6} bytes  {verdict}", outcome.ok


def run(ranks: int) -> int:
    failures = 0
    for line, ok in on_processes(_lines, ranks, "cuda" if torch.cuda.device_count() >= ranks else "cpu"):
        print(line)
        failures += not ok
    return 1 if failures else 0


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_argument("--ranks", type=int, default=4, choices=range(2, 9))
    script.run(run)
