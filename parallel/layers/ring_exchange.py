"""All-gather and reduce-scatter as point-to-point steps, each overlapped with the GEMM of another chunk of tokens."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ...configs.comm import CommConfig
from ...configs.units import cdiv
from ...kernels.context import NO_CONTEXT
from ...kernels.launch.arguments import plain
from ...kernels.launch.catalog import gather_config_of
from ...kernels.launch.packed import stage_wire
from ...kernels.launch.stage_kernels import bind_dequantize, bind_quantize
from ..communicator import permute
from .gemm import GemmRunner


class _Hop(NamedTuple):
    sent: slice  # Of the blocks that make up the gathered tensor.
    received: slice
    targets: tuple[int, ...]


def parts_per_chunk(world_size: int, shard_rows: int) -> int:
    """One chunk's GEMM overlaps with nothing. Between two ranks that is half the work, so their chunks are halved."""
    return 2 if world_size == 2 and shard_rows % 2 == 0 else 1


def ring_gather_matmul(
    multiply: GemmRunner, x: torch.Tensor, b: torch.Tensor, config: CommConfig, aggregate: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`all_gather(x) @ b`, and the gathered rows. A chunk is quantized once, and its packets are passed on."""
    comm, (rows, depth) = multiply.comm, x.shape
    parts = 1 if aggregate else parts_per_chunk(comm.world_size, rows)
    gathered = x.new_empty(comm.world_size * parts, rows // parts, depth)
    product = x.new_empty(*gathered.shape[:2], b.shape[1])
    own = slice(comm.rank * parts, (comm.rank + 1) * parts)

    config = gather_config_of(config)
    wire = stage_wire(config, x.dtype, x.device.type)
    if wire.HAS_CONTEXT:
        raise ValueError(
            f"a ring exchange passes packets on without their context, so it cannot gather with {wire.codec}"
        )
    if is_exact := config.codec == "none":
        travelling = gathered
        travelling[own] = x.reshape(gathered[own].shape)
    else:
        length = x.numel() // parts
        packets = x.new_empty(len(gathered), cdiv(length, wire.TILE), wire.PACKET_BYTES, dtype=torch.uint8)
        bind_quantize(values := plain(x).view(parts, length), length, wire, NO_CONTEXT)(values, packets[own], 0, 0)
        # Every block is aligned if the second is.
        dequantize = bind_dequantize(gathered[1 % len(gathered)], length, wire, NO_CONTEXT)
        travelling = packets.view(torch.float32)  # Moved bit for bit.

    # The communicator runs its calls in order, so each hop finds what the one before it brought.
    hops, as_is = _hops(comm.rank, comm.world_size, parts, aggregate), replace(config, codec="none", group_size=None)
    works = [permute(comm, travelling[hop.sent], travelling[hop.received], hop.targets, as_is) for hop in hops]
    arrivals = [(None, own), *zip(works, (hop.received for hop in hops), strict=True)]
    if aggregate:
        arrivals[:2] = [(works[0], _blocks(comm.rank // 2, 2))]
    for work, blocks in arrivals:
        if work:
            work.wait()
        if not is_exact:
            dequantize(packets[blocks], gathered[blocks].flatten(1), 0, 0)
        multiply(gathered[blocks].flatten(0, 1), b, product[blocks].flatten(0, 1))
    return product.flatten(0, 1), gathered.flatten(0, 1)


def ring_matmul_scatter(multiply: GemmRunner, a: torch.Tensor, b: torch.Tensor, config: CommConfig) -> torch.Tensor:
    """`reduce_scatter(a @ b)`. Each partial chunk goes straight to its owner, which adds them up once, at the end."""
    comm, ranks = multiply.comm, multiply.comm.world_size
    rows = len(a) // ranks
    parts = parts_per_chunk(ranks, rows)
    chunks = a.unflatten(0, (ranks, parts, rows // parts))
    partials = a.new_empty(ranks, parts, rows // parts, b.shape[1])
    works = []
    for distance in range(1, ranks):
        targets, sender = _shifted(ranks, distance), (comm.rank - distance) % ranks
        for piece, arrived in zip(chunks[targets[comm.rank]], partials[sender], strict=True):
            works.append(permute(comm, multiply(piece, b), arrived, targets, config))
    # This rank's own chunk travels nowhere, so it comes last.
    multiply(chunks[comm.rank].flatten(0, 1), b, partials[comm.rank].flatten(0, 1))
    for work in works:
        work.wait()
    return partials.sum(0, dtype=torch.float32).to(a.dtype).flatten(0, 1)


def _hops(rank: int, ranks: int, parts: int, aggregate: bool) -> list[_Hop]:
    def part_of(owner: int, part: int) -> slice:
        return _blocks(owner % ranks * parts + part, 1)

    if aggregate:
        swap = _Hop(_blocks(rank, 1), _blocks(rank ^ 1, 1), tuple(each ^ 1 for each in range(ranks)))
        pair, pairs = rank // 2, ranks // 2
        return [swap] + [
            _Hop(_blocks((pair - step) % pairs, 2), _blocks((pair - step - 1) % pairs, 2), _shifted(ranks, 2))
            for step in range(pairs - 1)
        ]
    return [
        _Hop(part_of(rank - step, part), part_of(rank - step - 1, part), _shifted(ranks, 1))
        for step in range(ranks - 1)
        for part in range(parts)
    ]


def _blocks(index: int, size: int) -> slice:
    return slice(index * size, (index + 1) * size)


def _shifted(ranks: int, distance: int) -> tuple[int, ...]:
    return tuple((rank + distance) % ranks for rank in range(ranks))
