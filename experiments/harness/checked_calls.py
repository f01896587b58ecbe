"""The calls that `thinreduce check` and `thinreduce emulate` make. Each result is compared with its reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...configs.comm import CommConfig
from ...kernels.launch.collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from ...parallel.communicator import Communicator, dispatcher_of, matmul
from .arguments import require_memory
from .collectives import Call, Tensors
from .tolerance import WrongResultError, uses_context

_LONG_MESSAGE = 1 << 27  # A short one gets smaller tiles on a GPU.


@dataclass(frozen=True)
class Sizes:
    # Chunks per program, programs, tiles per piece, whether it is in place, and the op.
    all_reduces: Sequence[tuple[int, int, int, bool, str]]
    programs: int  # Of the other collectives,
    gemm_rows: int  # and a rank's share of a GEMM's M.
    dtype: torch.dtype = torch.bfloat16


# Eight chunks take every ring round twice.
FOR_CHECKER = Sizes(
    [
        (8, 2, 1, False, "sum"),
        (8, 2, 1, True, "sum"),
        (1, 1, 1, False, "sum"),
        (0, 1, 1, False, "sum"),
        (4, 1, 2, True, "sum"),
        (1, 3, 1, False, "sum"),
    ],
    programs=2,
    gemm_rows=150,
)
# A GPU's tiles are larger, and emulating them is slower. Four chunks still wrap a ring.
FOR_EMULATOR = Sizes([(4, 1, 1, False, "sum"), (1, 2, 2, True, "avg"), (0, 1, 1, False, "sum")], 1, gemm_rows=70)


class CheckedCalls:
    """A new communicator's calls. It follows the count of those whose codecs have a context, which sets their seeds."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._number = comm, 0

    def run(self, collective: str, inputs: Tensors, config: CommConfig | None = None, **arguments: Any) -> Any:
        """Each rank passes every rank's input. The reference is computed on their device."""
        call = Call(collective, self._comm, arguments.pop("x", inputs[self._comm.rank]), config, **arguments)
        found = call.run()
        if call.x.is_cuda:
            self._comm.synchronize()  # It raises if the call has failed.
        if collective == "all_reduce":
            plan = self._comm.explain(call.x, config)
            call, found = replace(call, config=plan.config, shards=plan.shards), found.to(inputs[0].device)
        self.verify(f"{collective} of {call.x.numel()} elements", call, found, inputs)
        return found

    def verify(self, name: str, call: Call, found: Any, inputs: Tensors) -> None:
        call = replace(call, number=self._number)
        self._number += uses_context(call.used_config)
        if error := call.describe_error(found, inputs):
            raise WrongResultError(f"{name} on rank {self._comm.rank} {error}")


def all_collectives(comm: Communicator, sizes: Sizes = FOR_CHECKER) -> int:
    """Returns the number of calls."""
    calls, groups = CheckedCalls(comm), [mixed_calls, other_collectives]
    if comm.config.algorithm in ("auto", "two_shot") and not comm.config.ranks_per_numa:
        groups += [uneven_calls, overlapped_calls]  # These do not depend on the algorithm.
    return sum(group(comm, sizes, calls) for group in groups)


def mixed_calls(comm: Communicator, sizes: Sizes = FOR_CHECKER, calls: CheckedCalls | None = None) -> int:
    """Back-to-back all-reduces that wrap the rings, end in partial tiles and change the workspace's layout."""
    generator, itemsize, calls = torch.Generator().manual_seed(0), sizes.dtype.itemsize, calls or CheckedCalls(comm)
    for chunks, programs, piece_tiles, in_place, op in sizes.all_reduces:
        config = _with_chunks(comm, sizes.dtype, piece_tiles, programs)
        length = max(0, chunks * (config.num_sm or 1) * (config.chunk_bytes or 0) // itemsize - 77)
        # Every rank makes every rank's input, in fp32 first.
        require_memory((4 + itemsize) * comm.world_size * length, comm.world_size, comm.device, "chunk_bytes or num_sm")
        inputs = list(torch.randn(comm.world_size, length, generator=generator).to(sizes.dtype))
        x = inputs[comm.rank].clone()
        calls.run("all_reduce", inputs, config, x=x, op=op, out=x if in_place else None)
    return len(sizes.all_reduces)


def other_collectives(comm: Communicator, sizes: Sizes = FOR_CHECKER, calls: CheckedCalls | None = None) -> int:
    """The same for reduce-scatter, all-gather and the fused RMSNorm."""
    ranks, hidden, generator = comm.world_size, 4000, torch.Generator().manual_seed(0)
    inputs = list(torch.randn(ranks, 8 * ranks, hidden, generator=generator).to(sizes.dtype))
    x, weight = inputs[comm.rank], torch.rand(hidden, generator=generator).to(sizes.dtype)
    chunk_bytes, calls = _tile_bytes(comm, sizes.dtype) * ranks, calls or CheckedCalls(comm)
    config = comm.explain(x, replace(comm.config, chunk_bytes=chunk_bytes, num_sm=sizes.programs)).config
    one_hop = replace(config, algorithm="auto")  # These two cannot run a user's all-reduce.
    calls.run("reduce_scatter", inputs, one_hop)
    calls.run("all_gather", [each[:8] for each in inputs], one_hop)
    calls.run("all_reduce_rmsnorm", inputs, config, residual=x, weight=weight)
    return 3


def uneven_calls(comm: Communicator, sizes: Sizes = FOR_CHECKER, calls: CheckedCalls | None = None) -> int:
    """The same for an all-to-all. One part wraps the rings, while the others end early or are empty."""
    ranks, generator = comm.world_size, torch.Generator().manual_seed(0)
    tile_bytes, row_length = _tile_bytes(comm, sizes.dtype), 48
    config = replace(comm.config, gather_codec=None, chunk_bytes=tile_bytes * ranks, num_sm=sizes.programs)
    tile_rows = tile_bytes // sizes.dtype.itemsize // row_length
    rows = [[(sender + 2 * receiver) % 3 * tile_rows for receiver in range(ranks)] for sender in range(ranks)]
    rows[0][-1] = 4 * sizes.programs * tile_rows
    inputs = [torch.randn(sum(sent), row_length, generator=generator).to(sizes.dtype) for sent in rows]
    (calls or CheckedCalls(comm)).run("all_to_all", inputs, config, rows=rows)
    return 1


def overlapped_calls(comm: Communicator, sizes: Sizes = FOR_CHECKER, calls: CheckedCalls | None = None) -> int:
    """The same for a ring's hop and the fused GEMMs. Their small integers multiply exactly in any order."""
    ranks, rank, generator = comm.world_size, comm.rank, torch.Generator().manual_seed(0)
    a = torch.randint(-4, 5, (ranks, sizes.gemm_rows * ranks, 128), generator=generator).to(sizes.dtype)
    b = torch.randint(-4, 5, (ranks, 128, 128), generator=generator).to(sizes.dtype)
    # On the CPU, a chunk of one tile makes the tiles smaller, so that these short messages wrap the rings.
    chunk_bytes = _tile_bytes(comm, sizes.dtype) * (ranks if dispatcher_of(comm).resources.device_type == "cuda" else 1)
    config = replace(comm.config, algorithm="two_shot", chunk_bytes=chunk_bytes, num_sm=sizes.programs)
    products, calls = list((a.float() @ b.float()).to(sizes.dtype)), calls or CheckedCalls(comm)
    calls.run("ring_hop", list(a), config, out=torch.empty_like(a[rank]))
    # A fused GEMM must give what its collective alone would.
    total = comm.matmul_all_reduce(a[rank], b[rank], config)
    calls.verify("matmul_all_reduce", Call("all_reduce", comm, products[rank], config), total, products)
    if not dispatcher_of(comm).gemm_plan(ALL_REDUCE, a[rank].shape, a[rank].dtype, config).gemm:
        return 2
    scattered = matmul(comm, REDUCE_SCATTER, a[rank], b[rank], config)
    calls.verify("matmul_reduce_scatter", Call("reduce_scatter", comm, products[rank], config), scattered, products)
    shards = list(a[:, : sizes.gemm_rows])
    product, gathered = matmul(comm, ALL_GATHER, shards[rank], b[rank], config)
    calls.verify("all_gather_matmul's gather", Call("all_gather", comm, shards[rank], config), gathered, shards)
    # Decoded rows are no integers, so this sum rounds.
    exact, magnitude = gathered.double() @ b[rank].double(), gathered.double().abs() @ b[rank].double().abs()
    if not ((product - exact).abs() <= torch.finfo(sizes.dtype).eps * exact.abs() + 2.0**-17 * magnitude).all():
        raise WrongResultError("all_gather_matmul's product differs from the exact one by more than rounding explains")
    return 4


def _tile_bytes(comm: Communicator, dtype: torch.dtype) -> int:
    plan = dispatcher_of(comm).plan(ALL_REDUCE, _LONG_MESSAGE, dtype, replace(comm.config, chunk_bytes=None))
    return plan.wire.TILE * dtype.itemsize


def _with_chunks(comm: Communicator, dtype: torch.dtype, piece_tiles: int, programs: int) -> CommConfig:
    """The communicator's own settings stand."""
    config, tile_bytes = comm.config, _tile_bytes(comm, dtype)
    plan = dispatcher_of(comm).plan(ALL_REDUCE, 0, dtype, replace(config, chunk_bytes=tile_bytes))
    chunk_bytes = config.chunk_bytes or tile_bytes * piece_tiles * (comm.world_size if plan.algorithm.sharded else 1)
    return replace(config, chunk_bytes=chunk_bytes, num_sm=config.num_sm or programs)
