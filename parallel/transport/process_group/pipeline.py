"""The chunks of a call over a process group.

A chunk's work is a generator that pauses after starting each exchange. Several chunks are under way at once, so the
codec works on one while the others travel. Each begins the same way: it expects its packets, starts the comparison of
the calls, quantizes, and finishes the comparison before it sends. Only the first chunk finds any comparing left to do.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from ....configs.units import cdiv
from ....kernels.codecs.fp8 import NONE
from ....kernels.launch.ownership import PHASES
from ....kernels.launch.plan import LaunchDescriptor
from ....kernels.launch.splits import Splits, possible_alignments
from ....kernels.launch.stage_kernels import bind_dequantize, bind_parts, bind_quantize, bind_reduce
from ....kernels.wire import Wire
from .comparison import Comparison
from .subgroups import BackendSubgroup, Pending, Send, Subgroup

_Steps = Iterator[int]
_Residuals = Sequence[torch.Tensor]
# An exchange gets this many rounds before its result is needed, so that the link has a backlog while the codec works.
_ROUNDS_IN_FLIGHT = 3


def timeout_of(plan: LaunchDescriptor) -> float:
    assert plan.config.timeout_s
    return plan.config.timeout_s


class Scratch:
    """Buffers that outlive a call, since on a CPU the page faults of a long new one cost as much as its transfer."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._free: list[torch.Tensor] = []

    def take(self, nbytes: int) -> torch.Tensor:
        if self._free and len(buffer := self._free.pop()) >= nbytes:
            return buffer
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def give_back(self, buffer: torch.Tensor) -> None:
        if self.device.type == "cpu":  # PyTorch's allocator does this for a GPU, and knows about streams.
            self._free.append(buffer)

    def release(self) -> None:
        self._free.clear()


class Pipeline:
    """Any collective but the all-to-all. Making one loads every kernel that it will launch."""

    def __init__(
        self,
        plan: LaunchDescriptor,
        subgroups: Sequence[Subgroup],
        rank: int,
        divisor: int | None,
        targets: Sequence[int],
        scratch: Scratch,
        aligned: Sequence[bool],
    ) -> None:
        self._scratch, device = scratch, scratch.device
        wire, collective, ranks = plan.wire, plan.collective, math.prod(subgroup.size for subgroup in subgroups)
        self._wire, self._collective, self._numel, self._timeout_s = wire, collective, plan.numel, timeout_of(plan)
        self._subgroups, self._rank, self._ranks, self._targets, self._device = subgroups, rank, ranks, targets, device
        self._chunk_length = plan.piece_tiles * wire.TILE * (ranks if plan.algorithm.sharded else 1)
        self._source_rows = ranks if collective.scatters else 1
        self._target_rows = ranks if collective.gathers else 1
        self._is_sharded, self._is_as_is = plan.algorithm.sharded, wire.codec is NONE and collective.is_one_hop
        self._strides = [plan.ownership().stride(phase) for phase in PHASES if wire.HAS_FEEDBACK]

        source, target = (_example(wire.dtype, device, each) for each in aligned)
        packets = _example(torch.uint8, device)
        context, has_islands = plan.context, len(subgroups) > 1
        if not self._is_as_is:
            self._quantize = bind_quantize(source, plan.numel if collective.scatters else 0, wire, context)
        if collective.reduces:
            sums = target if collective.is_one_hop else packets
            self._reduce = bind_reduce(sums, divisor, wire.island if has_islands else wire, context)
        if has_islands:
            self._reduce_in_island = bind_reduce(packets, None, wire, context, in_island=True)
        if not (self._is_as_is or (collective.reduces and collective.is_one_hop)):
            arriving = wire.gather if collective.reduces else wire
            self._dequantize = bind_dequantize(target, plan.numel if collective.gathers else 0, arriving, context)
        for subgroup in subgroups:
            subgroup.prepare(wire)
            subgroup.prepare(wire.gather)

    def run(self, comparison: Comparison, source: torch.Tensor, target: torch.Tensor, residuals: _Residuals) -> None:
        numel, length = self._numel, self._chunk_length
        one_hop = self._one_hop_as_is if self._is_as_is else self._one_hop
        steps = self._sharded_all_reduce if self._is_sharded else one_hop
        sources, targets = source.view(self._source_rows, numel), target.view(self._target_rows, numel)

        def chunk(start: int) -> _Steps:
            held = [each[start // length * stride :] for each, stride in zip(residuals, self._strides, strict=True)]
            return steps(
                comparison, sources[:, start : start + length], targets[:, start : start + length], start, held
            )

        if not numel:
            comparison.finish()
        elif numel <= length:
            for _ in steps(comparison, sources, targets, 0, residuals):
                pass
        else:
            _interleave(map(chunk, range(0, numel, length)))

    def _sharded_all_reduce(
        self, comparison: Comparison, source: torch.Tensor, target: torch.Tensor, start: int, residuals: _Residuals
    ) -> _Steps:
        wire, origin, rank = self._wire, start, self._rank
        gathers: list[tuple[torch.Tensor, Send]] = []
        tiles = cdiv(source.shape[1], wire.TILE * self._ranks) * self._ranks
        for subgroup in self._subgroups:
            received, send = self._expect(subgroup, subgroup.size, tiles // subgroup.size, wire)
            if not gathers:
                packets = self._encode(comparison, source, tiles, start, rank, residuals)
            finish, tiles = send(packets.view_as(received)), tiles // subgroup.size
            gathers.append(self._expect(subgroup, subgroup.size, tiles, wire.gather))
            yield from _in_flight(finish)
            (rank, member), is_last = divmod(rank, subgroup.size), subgroup is self._subgroups[-1]
            origin += member * tiles * wire.TILE
            packets = self._packets(1, tiles, wire.gather if is_last else wire)
            reduce = self._reduce if is_last else self._reduce_in_island
            reduce(received, packets, origin, rank * subgroup.size, residuals, self._numel - origin)
        for received, send in reversed(gathers):
            yield from _in_flight(send(packets))
            packets = received.view(1, -1, received.shape[2])
        self._dequantize(packets, target, start, 0, residuals)

    def _one_hop(
        self, comparison: Comparison, source: torch.Tensor, target: torch.Tensor, start: int, residuals: _Residuals
    ) -> _Steps:
        origin = start + self._rank * self._numel if self._collective.gathers else start
        wire, sender = self._wire, self._targets[self._rank] if self._targets else self._rank
        senders, tiles = 1 if self._collective.point_to_point else self._ranks, cdiv(source.shape[1], wire.TILE)
        received, send = self._expect(self._subgroups[0], senders, tiles, wire)
        yield from _in_flight(send(self._encode(comparison, source, tiles, origin, sender, residuals)))
        self._write_output(received, target, start, residuals)

    def _one_hop_as_is(
        self, comparison: Comparison, source: torch.Tensor, target: torch.Tensor, start: int, _: _Residuals
    ) -> _Steps:
        """Values that need no encoding travel from and to the caller's tensors. On a CPU, copies would slow a GEMM."""
        if not self._collective.reduces:
            yield from self._exchange_as_is(comparison, source, target)
            return
        wire, ranks, length = self._wire, self._ranks, source.shape[1]
        nbytes = ranks * cdiv(length, wire.TILE) * wire.PACKET_BYTES
        buffer = self._scratch.take(nbytes)
        yield from self._exchange_as_is(
            comparison, source, buffer[:nbytes].view(wire.dtype).view(ranks, -1)[:, :length]
        )
        self._write_output(buffer[:nbytes].view(ranks, -1, wire.PACKET_BYTES), target, start, ())
        self._scratch.give_back(buffer)

    def _exchange_as_is(self, comparison: Comparison, sent: torch.Tensor, received: torch.Tensor) -> _Steps:
        send = self._subgroups[0].expect(received, self._wire, self._timeout_s, self._targets)
        comparison.finish()
        return _in_flight(send(sent))

    def _packets(self, rows: int, tiles: int, wire: Wire) -> torch.Tensor:
        return torch.empty(rows, tiles, wire.PACKET_BYTES, dtype=torch.uint8, device=self._device)

    def _expect(self, subgroup: Subgroup, rows: int, tiles: int, wire: Wire) -> tuple[torch.Tensor, Send]:
        received = self._packets(rows, tiles, wire)
        return received, subgroup.expect(received, wire, self._timeout_s, self._targets)

    def _encode(
        self, comparison: Comparison, source: torch.Tensor, tiles: int, origin: int, sender: int, residuals: _Residuals
    ) -> torch.Tensor:
        """Packets that may be sent."""
        comparison.start()
        if residuals:  # Quantizing changes them, which a mismatch must not.
            comparison.finish()
        self._quantize(
            source, packets := self._packets(self._source_rows, tiles, self._wire), origin, sender, residuals
        )
        comparison.finish()
        return packets

    def _write_output(self, received: torch.Tensor, target: torch.Tensor, start: int, residuals: _Residuals) -> None:
        wire = self._wire
        if not self._collective.reduces:
            self._dequantize(received, target, start, self._rank)
        elif self._collective.is_one_hop:
            self._reduce(received, target, start + self._rank * self._numel, 0)
        else:
            # A one-shot quantizes the sum again, which gives it the two-shot's bits.
            packets = self._packets(1, received.shape[1], wire.gather)
            self._reduce(received, packets, start, 0, residuals, target.shape[1])
            self._dequantize(packets, target, start, 0, residuals)


class PartsPipeline:
    """An all-to-all. Every rank makes as many exchanges as the longest part of any rank has pieces."""

    def __init__(
        self,
        plan: LaunchDescriptor,
        world: BackendSubgroup,
        device: torch.device,
        aligned: Sequence[bool],
        row_length: int,
    ) -> None:
        wire, self._piece_tiles, self._timeout_s = plan.wire, plan.piece_tiles, timeout_of(plan)
        self._wire, self._world, self._device = wire, world, device
        if wire.codec is NONE:
            return
        bounds, pairs = self._on_device(Splits(*[(0,) * (world.size + 1)] * 2)), range(world.size**2)
        # For a codec's context, each pair of ranks counts as a sender of its own.
        senders = pairs[world.rank * world.size :][: world.size], pairs[world.rank :: world.size]
        values = [_example(wire.dtype, device, each) for each in aligned]
        self._encode, self._decode = (
            {
                each: bind_parts(
                    values[side], bounds[side], senders[side], wire, plan.context, is_aligned=each, encodes=not side
                )
                for each in possible_alignments(row_length)
            }
            for side in (0, 1)
        )

    def run(self, comparison: Comparison, splits: Splits, source: torch.Tensor, target: torch.Tensor) -> None:
        def has_values(first: int) -> bool:
            return not first or first * self._wire.TILE < comparison.longest_part

        firsts = itertools.takewhile(has_values, itertools.count(0, self._piece_tiles))
        if self._wire.codec is NONE:
            _interleave(self._chunk_as_is(comparison, splits, source, target, first) for first in firsts)
        else:
            bounds = self._on_device(splits)
            _interleave(self._chunk(comparison, splits, bounds, source, target, first) for first in firsts)

    def _on_device(self, splits: Splits) -> torch.Tensor:
        """A copy from pageable memory would wait for the stream."""
        pinned = torch.tensor(splits, device="cpu", pin_memory=self._device.type == "cuda")
        return pinned.to(self._device, non_blocking=True)

    def _chunk(
        self,
        comparison: Comparison,
        splits: Splits,
        bounds: torch.Tensor,
        source: torch.Tensor,
        target: torch.Tensor,
        first: int,
    ) -> _Steps:
        (outgoing, sent), (incoming, received) = (self._packets(each, first) for each in splits)
        send = self._world.expect_parts(received, self._timeout_s)
        comparison.start()
        self._encode[splits.is_aligned](source, bounds[0], first, outgoing)
        comparison.finish()
        yield from _in_flight(send(sent))
        self._decode[splits.is_aligned](target, bounds[1], first, incoming)

    def _chunk_as_is(
        self, comparison: Comparison, splits: Splits, source: torch.Tensor, target: torch.Tensor, first: int
    ) -> _Steps:
        sent, received = (
            [tensor[piece] for piece in self._pieces(bounds, first)]
            for tensor, bounds in zip((source, target), splits, strict=True)
        )
        send = self._world.expect_parts(received, self._timeout_s)
        comparison.finish()
        yield from _in_flight(send(sent))

    def _packets(self, bounds: Sequence[int], first: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """A row for each rank's piece, and the start of each row that the piece fills."""
        tiles = [cdiv(piece.stop - piece.start, self._wire.TILE) for piece in self._pieces(bounds, first)]
        packets = torch.empty(len(tiles), max(tiles), self._wire.PACKET_BYTES, dtype=torch.uint8, device=self._device)
        return packets, [row[:count] for row, count in zip(packets, tiles, strict=True)]

    def _pieces(self, bounds: Sequence[int], first: int) -> list[slice]:
        begin, end = first * self._wire.TILE, (first + self._piece_tiles) * self._wire.TILE
        return [slice(min(start + begin, stop), min(start + end, stop)) for start, stop in itertools.pairwise(bounds)]


def _example(dtype: torch.dtype, device: torch.device, is_aligned: bool = True) -> torch.Tensor:
    """Every chunk is as aligned as its tensor."""
    return torch.empty(2, dtype=dtype, device=device)[0 if is_aligned else 1 :]


def _in_flight(finish: Pending) -> _Steps:
    yield from range(_ROUNDS_IN_FLIGHT)
    finish()


def _interleave(chunks: Iterable[_Steps]) -> None:
    """Starts one chunk per round, and moves each older one a step on. Every rank thus issues the same order."""
    under_way: list[_Steps] = []
    waiting = iter(chunks)
    while under_way := [*itertools.islice(waiting, 1), *under_way]:
        under_way = [steps for steps in under_way if next(steps, None) is not None]
