"""The calls that `thinreduce check` and `thinreduce emulate` make. Each result is compared with its reference."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ...configs.comm import CommConfig
from ...kernels.launch.catalog import gather_config_of
from ...kernels.launch.collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from ...kernels.reference import (
    reference_all_gather,
    reference_all_reduce,
    reference_all_reduce_rmsnorm,
    reference_all_to_all,
    reference_matmul_all_reduce,
    reference_permute,
    reference_reduce_scatter,
)
from ...parallel.communicator import Communicator, dispatcher_of, matmul, permute
from .arguments import require_memory
from .tolerance import all_reduce_is_exact, codec_is_exact, describe_excess, rmsnorm_is_exact
from .workload import WrongResultError, describe_difference, rmsnorm, rmsnorm_tolerance, uses_context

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


class CallNumbers:
    """Follows a communicator's count of the calls whose codecs have a context. Their seeds derive from it."""

    def __init__(self) -> None:
        self._count = 0

    def take(self, config: CommConfig) -> int:
        number = self._count
        self._count += uses_context(config)
        return number


def all_collectives(comm: Communicator, sizes: Sizes = FOR_CHECKER) -> int:
    """Returns the number of calls."""
    numbers = CallNumbers()
    calls = mixed_calls(comm, sizes, numbers) + other_collectives(comm, sizes, numbers)
    if comm.config.algorithm in ("auto", "two_shot") and not comm.config.ranks_per_numa:
        # These do not depend on the algorithm.
        calls += uneven_calls(comm, sizes, numbers) + overlapped_calls(comm, sizes, numbers)
    return calls


def mixed_calls(comm: Communicator, sizes: Sizes = FOR_CHECKER, numbers: CallNumbers | None = None) -> int:
    """Back-to-back all-reduces that wrap the rings, end in partial tiles and change the workspace's layout."""
    generator, itemsize = torch.Generator().manual_seed(0), sizes.dtype.itemsize
    numbers = numbers or CallNumbers()
    for chunks, programs, piece_tiles, in_place, op in sizes.all_reduces:
        config = _with_chunks(comm, sizes.dtype, piece_tiles, programs)
        length = max(0, chunks * (config.num_sm or 1) * (config.chunk_bytes or 0) // itemsize - 77)
        # Every rank makes every rank's input, in fp32 first.
        require_memory((4 + itemsize) * comm.world_size * length, comm.world_size, comm.device, "chunk_bytes or num_sm")
        inputs = torch.randn(comm.world_size, length, generator=generator).to(sizes.dtype)
        checked_all_reduce(comm, list(inputs), config, op, in_place, numbers.take(config))
    return len(sizes.all_reduces)


def checked_all_reduce(
    comm: Communicator,
    inputs: Sequence[torch.Tensor],
    config: CommConfig | None = None,
    op: str = "sum",
    in_place: bool = False,
    number: int = 0,
) -> None:
    x = inputs[comm.rank].clone()
    result = comm.all_reduce(x, op, x if in_place else None, config)
    plan, call = comm.explain(x, config), f"all_reduce of {x.numel()} elements"
    if all_reduce_is_exact(plan.config, comm.world_size):
        _require_equal(call, result, reference_all_reduce(inputs, plan.config, op, shards=plan.shards, call=number))
    else:
        _require_close(call, result, inputs, plan.config, op)


def other_collectives(comm: Communicator, sizes: Sizes, numbers: CallNumbers) -> int:
    """The same for reduce-scatter, all-gather and the fused RMSNorm."""
    ranks, hidden, generator = comm.world_size, 4000, torch.Generator().manual_seed(0)
    inputs = torch.randn(ranks, 8 * ranks, hidden, generator=generator).to(sizes.dtype)
    x, weight = inputs[comm.rank], torch.rand(hidden, generator=generator).to(sizes.dtype)
    chunk_bytes = _tile_bytes(comm, sizes.dtype) * ranks
    config = comm.explain(x, replace(comm.config, chunk_bytes=chunk_bytes, num_sm=sizes.programs)).config
    _require_scattered("reduce_scatter", comm.reduce_scatter(x, config=config), inputs, comm.rank, config, numbers)
    _require_gathered("all_gather", comm.all_gather(x[:8], config=config), inputs[:, :8], config, numbers)
    (normalized, residual), number = comm.all_reduce_rmsnorm(x, x, weight, config=config), numbers.take(config)
    if rmsnorm_is_exact(config, ranks):
        expected, expected_residual = reference_all_reduce_rmsnorm(inputs, x, weight, config=config, call=number)
        _require_equal("all_reduce_rmsnorm's residual", residual, expected_residual)
    else:
        _require_close("all_reduce_rmsnorm's residual", residual, [*inputs, x], config)
        expected = (rmsnorm(residual) * weight).to(x.dtype)
    if not ((normalized.double() - expected).abs() <= rmsnorm_tolerance(expected)).all():
        raise WrongResultError("all_reduce_rmsnorm differs from its reference by more than the order of a sum explains")
    return 3


def uneven_calls(comm: Communicator, sizes: Sizes = FOR_CHECKER, numbers: CallNumbers | None = None) -> int:
    """The same for an all-to-all. One part wraps the rings, while the others end early or are empty."""
    ranks, rank, generator = comm.world_size, comm.rank, torch.Generator().manual_seed(0)
    tile_bytes, row_length = _tile_bytes(comm, sizes.dtype), 48
    config = replace(comm.config, gather_codec=None, chunk_bytes=tile_bytes * ranks, num_sm=sizes.programs)
    tile_rows = tile_bytes // sizes.dtype.itemsize // row_length
    rows = [[(sender + 2 * receiver) % 3 * tile_rows for receiver in range(ranks)] for sender in range(ranks)]
    rows[0][-1] = 4 * sizes.programs * tile_rows
    inputs = [torch.randn(sum(sent), row_length, generator=generator).to(sizes.dtype) for sent in rows]
    received, number = [sent[rank] for sent in rows], (numbers or CallNumbers()).take(config)
    result = comm.all_to_all(inputs[rank], received, rows[rank], config=config)
    if codec_is_exact(config):
        _require_equal("all_to_all", result, reference_all_to_all(inputs, config, rows, call=number)[rank])
        return 1
    for part, x, sent in zip(result.split(received), inputs, rows, strict=True):
        if len(part):
            _require_close("all_to_all", part, [x.split(sent)[rank]], config)
    return 1


def overlapped_calls(comm: Communicator, sizes: Sizes = FOR_CHECKER, numbers: CallNumbers | None = None) -> int:
    """The same for a ring's hop and the fused GEMMs. Their small integers multiply exactly in any order."""
    ranks, rank, generator = comm.world_size, comm.rank, torch.Generator().manual_seed(0)
    a = torch.randint(-4, 5, (ranks, sizes.gemm_rows * ranks, 128), generator=generator).to(sizes.dtype)
    b = torch.randint(-4, 5, (ranks, 128, 128), generator=generator).to(sizes.dtype)
    # On the CPU, a chunk of one tile makes the tiles smaller, so that these short messages wrap the rings.
    chunk_bytes = _tile_bytes(comm, sizes.dtype) * (ranks if dispatcher_of(comm).resources.device_type == "cuda" else 1)
    config = replace(comm.config, algorithm="two_shot", chunk_bytes=chunk_bytes, num_sm=sizes.programs)
    targets, numbers = tuple((each + 1) % ranks for each in range(ranks)), numbers or CallNumbers()
    one_hop, products = replace(config, gather_codec=None), (a.float() @ b.float()).to(sizes.dtype)
    passed_on = permute(comm, a[rank], torch.empty_like(a[rank]), targets, config).wait()
    hop = functools.partial(reference_permute, a, targets, one_hop, numbers.take(one_hop))
    _require_right("a ring's hop", passed_on, lambda: hop()[rank], [a[rank - 1]], one_hop)
    product = comm.matmul_all_reduce(a[rank], b[rank], config)
    reference = functools.partial(reference_matmul_all_reduce, a, b, config, call=numbers.take(config))
    _require_right("matmul_all_reduce", product, reference, list(products), config)
    if not dispatcher_of(comm).gemm_plan(ALL_REDUCE, a[rank].shape, a[rank].dtype, config).gemm:
        return 2
    scattered = matmul(comm, REDUCE_SCATTER, a[rank], b[rank], config)
    _require_scattered("matmul_reduce_scatter", scattered, products, rank, config, numbers)
    shards = a[:, : sizes.gemm_rows]
    product, gathered = matmul(comm, ALL_GATHER, shards[rank], b[rank], config)
    _require_gathered("all_gather_matmul's gathered rows", gathered, shards, config, numbers)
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


def _require_scattered(
    call: str, found: torch.Tensor, inputs: torch.Tensor, rank: int, config: CommConfig, numbers: CallNumbers
) -> None:
    config = replace(config, gather_codec=None)
    reference = functools.partial(reference_reduce_scatter, inputs, config, call=numbers.take(config))
    _require_right(call, found, lambda: reference()[rank], [x.chunk(len(inputs))[rank] for x in inputs], config)


def _require_gathered(
    call: str, found: torch.Tensor, shards: torch.Tensor, config: CommConfig, numbers: CallNumbers
) -> None:
    config = gather_config_of(config)
    reference = functools.partial(reference_all_gather, shards, config, call=numbers.take(config))
    _require_right(call, found, reference, [shards.flatten(0, 1)], config)


def _require_right(
    call: str,
    found: torch.Tensor,
    reference: Callable[[], torch.Tensor],
    terms: Sequence[torch.Tensor],
    config: CommConfig,
) -> None:
    """Equal to the reference, or if the codec has none, close to the sum of `terms`."""
    if codec_is_exact(config):
        _require_equal(call, found, reference())
    else:
        _require_close(call, found, terms, config)


def _require_close(
    call: str, found: torch.Tensor, inputs: Sequence[torch.Tensor], config: CommConfig, op: str = "sum"
) -> None:
    if excess := describe_excess(found, inputs, op, config):
        raise WrongResultError(f"{call} is wrong: {excess}")


def _require_equal(call: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    if difference := describe_difference(found, expected):
        raise WrongResultError(f"{call} differs from its reference: {difference}")
