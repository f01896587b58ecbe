"""The process_group transport: stage kernels around exchanges of packets, with the same bits as the fused kernels.

A chunk's work is a generator that pauses after starting each exchange. Several chunks are under way at once, so the
codec works on one while the others travel.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager

import torch

from ...configs.units import cdiv
from ...kernels.codecs.fp8 import NONE
from ...kernels.hierarchical import HIERARCHICAL
from ...kernels.launch.plan import LaunchDescriptor
from ...kernels.launch.splits import Splits, possible_alignments
from ...kernels.live_wire import ISLAND_PHASE, located
from ...kernels.stage_kernels import convert_parts, dequantize_into, quantize_rows, reduce_into, reduce_to_packets
from ...kernels.wire import AnyWire
from ...toolchain.specialization import Specialization
from ..errors import CallMismatchError, CommAbortedError, CommError, aborted_by
from .protocol import BoundAllToAll, BoundCollective, BoundKernel, Transport
from .rendezvous import Rendezvous
from .signature import Signature, describe_mismatch, describe_splits
from .subgroups import CANCEL_TIMEOUT_S, BackendSubgroup, Pending, Subgroup
from .threads import heartbeat, in_background
from .watchdog import Watchdog

_Steps = Iterator[int]
# An exchange gets this many rounds before its result is needed, so that the link has a backlog while the codec works.
_ROUNDS_IN_FLIGHT = 6


class ProcessGroupTransport(Transport):
    """
    Args:
        islands: Empty, or this rank's island and then the ranks at its position in every island.
        inside_island: The island's own transport, if it has one.
        reason: Why the ranks do not use symmetric memory.
    """

    can_be_captured = False  # It compares calls on the host.

    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        watchdog: Watchdog,
        world: BackendSubgroup,
        islands: Sequence[Subgroup],
        inside_island: Transport | None,
        reason: str,
    ) -> None:
        self._rendezvous, self._device, self._watchdog, self._reason = rendezvous, device, watchdog, reason
        self._world, self._islands, self.loader = world, islands, None
        self._parts: list[Watchdog | Transport] = [watchdog, inside_island] if inside_island else [watchdog]

    def bind_collective(
        self, plan: LaunchDescriptor, op: str, aligned: Sequence[bool], signature: Signature, targets: Sequence[int]
    ) -> BoundCollective:
        subgroups = self._islands if plan.algorithm is HIERARCHICAL else [self._world]
        pipeline = _Pipeline(
            plan, subgroups, self._rendezvous.rank, self._rendezvous.size if op == "avg" else None, targets
        )
        with self.compiling():
            pipeline.prepare(self._device, aligned)
        barrier = self.bind_barrier(signature, pipeline.timeout_s)

        def run(source: torch.Tensor, target: torch.Tensor) -> None:
            barrier()
            with torch.inference_mode():  # In it, any tensor can be written.
                pipeline.run(source, target)

        return run

    def bind_all_to_all(
        self, plan: LaunchDescriptor, row_length: int, aligned: Sequence[bool], signature: Signature
    ) -> BoundAllToAll:
        pipeline = _PartsPipeline(plan, self._world, self._rendezvous.rank, signature)
        with self.compiling():
            pipeline.prepare(self._device, aligned, row_length)
        barrier = self.bind_barrier(signature, pipeline.timeout_s)

        def run(splits: Splits, source: torch.Tensor, target: torch.Tensor) -> None:
            barrier()
            with torch.inference_mode():
                pipeline.run(splits, source.view(-1), target.view(-1))

        return run

    def bind_barrier(self, signature: Signature, timeout_s: float) -> Callable[[], None]:
        """Ranks compare their calls on the host before any data moves, since a backend cannot survive a mismatch."""
        self.wait_for_transfers()  # A copy to the device waits for the stream, with no deadline.
        words = torch.tensor([signature], device=self._device)

        def compare() -> None:
            received = words.new_empty(self._world.size, len(signature))
            self._world.exchange(words, received, None, timeout_s)()
            published = received.tolist()
            if any(other != published[0] for other in published):
                raise CallMismatchError(describe_mismatch(dict(enumerate(published)), 0))

        return compare

    def bind_kernel(
        self, kernel: Specialization, signature: Signature, programs: int, timeout_s: float, cluster_size: int = 1
    ) -> BoundKernel:
        raise ValueError(f"a kernel can signal only over symmetric memory, and the transport is {self._reason}")

    def compiling(self) -> AbstractContextManager[None]:
        self.wait_for_transfers()  # Loading a kernel waits for those that run, with no deadline.
        return heartbeat(self._watchdog.beat)

    def wait_for_transfers(self) -> None:
        try:
            for subgroup in (self._world, *self._islands):
                subgroup.wait_for_transfers()
        except CommError:
            self.cancel()
        except KeyboardInterrupt as error:
            self.abort(aborted_by(self._rendezvous.rank, error))
            raise

    @property
    def failed(self) -> bool:
        return any(part.failed for part in self._parts)

    def raise_if_failed(self) -> None:
        for part in self._parts:
            part.raise_if_failed()

    def abort(self, cause: CommError) -> None:
        for part in self._parts:
            part.abort(cause)
        if isinstance(cause, CommAbortedError):
            for subgroup in (self._world, *self._islands):
                subgroup.interrupt()

    def flag_abort(self) -> None:
        self.abort(aborted_by(self._rendezvous.rank))

    def cancel(self) -> None:
        # Concurrently, because aborting one NCCL communicator can wait for the kernels of another.
        wait([in_background(each.cancel) for each in (self._world, *self._islands)], CANCEL_TIMEOUT_S)

    def say_goodbye(self, signature: Signature, timeout_s: float) -> None:
        self.bind_barrier(signature, timeout_s)()
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        # Closing a connection can discard what the peer has not read yet.
        self._rendezvous.gather(None, timeout_s)

    def release(self) -> None:
        for subgroup in (self._world, *self._islands):
            subgroup.release()


class _Pipeline:
    def __init__(
        self,
        plan: LaunchDescriptor,
        subgroups: Sequence[Subgroup],
        rank: int,
        divisor: int | None,
        targets: Sequence[int],
    ) -> None:
        assert plan.config.timeout_s
        self._plan, self._wire, self._collective = plan, plan.wire, plan.collective
        self.timeout_s = plan.config.timeout_s
        self._subgroups, self._rank, self._divisor, self._targets = subgroups, rank, divisor, targets
        self._ranks = math.prod(subgroup.size for subgroup in subgroups)

    def prepare(self, device: torch.device, aligned: Sequence[bool]) -> None:
        """Loads every kernel that `run` will launch, by launching it on no tiles."""
        wire, collective = self._wire, self._collective

        def rows(has_shards: bool, is_aligned: bool) -> torch.Tensor:
            """As aligned as the real ones, at the start and from row to row."""
            values = torch.empty(33, dtype=wire.dtype, device=device)[0 if is_aligned else 1 :]
            return values.as_strided((2 if has_shards else 1, 1), (self._plan.numel % 16, 1))

        packets = quantize_rows(rows(collective.scatters, aligned[0]), 0, wire)
        self._write_output(packets, rows(collective.gathers, aligned[1]), 0)
        for subgroup in self._subgroups:
            subgroup.prepare(wire)
            subgroup.prepare(wire.gather)
        if len(self._subgroups) > 1:
            reduce_to_packets(packets, None, wire, in_island=True)

    def run(self, source: torch.Tensor, target: torch.Tensor) -> None:
        plan, ranks = self._plan, self._ranks
        length = plan.piece_tiles * self._wire.TILE * (ranks if plan.algorithm.sharded else 1)
        sources = source.view(ranks if self._collective.scatters else 1, plan.numel)
        targets = target.view(ranks if self._collective.gathers else 1, plan.numel)
        if plan.algorithm.sharded:
            steps = self._sharded_all_reduce
        else:
            steps = self._one_hop_as_is if self._wire.codec is NONE and self._collective.is_one_hop else self._one_hop
        parts = (slice(start, start + length) for start in range(0, plan.numel, length))
        _interleave(steps(sources[:, part], targets[:, part], part.start) for part in parts)

    def _sharded_all_reduce(self, source: torch.Tensor, target: torch.Tensor, start: int) -> _Steps:
        wire, origin, rank, phase = self._wire, start, self._rank, None
        tiles = cdiv(source.shape[1], wire.TILE * self._ranks) * self._ranks
        packets = quantize_rows(source, tiles, located(wire, start))[0]
        for subgroup in self._subgroups:
            sent = packets.view(subgroup.size, -1, wire.PACKET_BYTES)
            yield from self._exchange(subgroup, sent, received := torch.empty_like(sent), wire)
            (rank, member), is_last = divmod(rank, subgroup.size), subgroup is self._subgroups[-1]
            origin += member * sent.shape[1] * wire.TILE
            arrived, phase = located(wire, origin, rank * subgroup.size, phase), ISLAND_PHASE.value
            packets = reduce_to_packets(received, self._divisor if is_last else None, arrived, in_island=not is_last)
        for subgroup in reversed(self._subgroups):
            received = packets.new_empty(subgroup.size, *packets.shape)
            yield from self._exchange(subgroup, packets[None], received, wire.gather)
            packets = received.flatten(0, 1)
        dequantize_into(packets[None], target, located(wire.gather, start))

    def _one_hop(self, source: torch.Tensor, target: torch.Tensor, start: int) -> _Steps:
        origin = start + self._rank * self._plan.numel if self._collective.gathers else start
        wire = located(self._wire, origin, self._targets[self._rank] if self._targets else None)
        sent = quantize_rows(source, cdiv(source.shape[1], wire.TILE), wire)
        received = sent.new_empty(1 if self._collective.point_to_point else self._ranks, *sent.shape[1:])
        yield from self._exchange(self._subgroups[0], sent, received, wire)
        self._write_output(received, target, start)

    def _one_hop_as_is(self, source: torch.Tensor, target: torch.Tensor, start: int) -> _Steps:
        """Values that need no encoding travel from and to the caller's tensors. On a CPU, copies would slow a GEMM."""
        if not self._collective.reduces:
            yield from self._exchange(self._subgroups[0], source, target, self._wire)
            return
        length = source.shape[1]
        tiles = source.new_empty(self._ranks, cdiv(length, self._wire.TILE), self._wire.TILE)
        yield from self._exchange(self._subgroups[0], source, tiles.flatten(1)[:, :length], self._wire)
        self._write_output(tiles.view(torch.uint8), target, start)

    def _exchange(self, subgroup: Subgroup, sent: torch.Tensor, received: torch.Tensor, wire: AnyWire) -> _Steps:
        return _in_flight(subgroup.exchange(sent, received, wire, self.timeout_s, self._targets))

    def _write_output(self, received: torch.Tensor, target: torch.Tensor, start: int) -> None:
        wire = self._wire
        if not self._collective.reduces:
            dequantize_into(received, target, located(wire, start))
        elif self._collective.is_one_hop:
            reduce_into(received, self._divisor, target, located(wire, start + self._rank * self._plan.numel, 0))
        else:
            # A one-shot quantizes the sum again, which gives it the two-shot's bits.
            packets = reduce_to_packets(received, self._divisor, located(wire, start, 0))
            dequantize_into(packets[None], target, located(wire.gather, start))


class _PartsPipeline:
    """An all-to-all. Every rank makes as many exchanges as the longest part of any rank has pieces."""

    def __init__(self, plan: LaunchDescriptor, world: BackendSubgroup, rank: int, signature: Signature) -> None:
        assert plan.config.timeout_s
        self._wire, self._piece_tiles, self.timeout_s = plan.wire, plan.piece_tiles, plan.config.timeout_s
        self._world, self._signature = world, signature
        # For a codec's context, each pair of ranks counts as a sender of its own.
        pairs = range(world.size**2)
        self._outgoing, self._incoming = pairs[rank * world.size :][: world.size], pairs[rank :: world.size]

    def prepare(self, device: torch.device, aligned: Sequence[bool], row_length: int) -> None:
        """Loads every kernel that `run` may launch, by launching it on no tiles."""
        if self._wire.codec is NONE:
            return
        bounds = torch.empty(2, self._world.size + 1, dtype=torch.int64, device=device)
        packets = torch.empty(1, 0, dtype=torch.uint8, device=device)
        for side, is_aligned in itertools.product((0, 1), possible_alignments(row_length)):
            values = torch.empty(2, dtype=self._wire.dtype, device=device)[0 if aligned[side] else 1 :]
            convert_parts(
                values, bounds[side], 0, packets, self._outgoing, self._wire, is_aligned=is_aligned, encodes=not side
            )

    def run(self, splits: Splits, source: torch.Tensor, target: torch.Tensor) -> None:
        # The comparison of the calls has just emptied the stream, so this copy does not wait.
        bounds = torch.tensor(splits, device=source.device)
        tiles = cdiv(self._longest_part(bounds), self._wire.TILE)
        firsts = range(0, tiles, self._piece_tiles)
        if self._wire.codec is NONE:
            _interleave(self._chunk_as_is(splits, source, target, first) for first in firsts)
        else:
            _interleave(self._chunk(splits, bounds, source, target, first) for first in firsts)

    def _longest_part(self, bounds: torch.Tensor) -> int:
        """Every rank checks every pair, so that all raise, before a backend gets a length that it cannot survive."""
        published = bounds.new_empty(self._world.size, bounds.numel())
        self._world.exchange(bounds.view(1, -1), published, None, self.timeout_s)()
        lengths = published.cpu().view(-1, *bounds.shape).diff()
        if problem := describe_splits(lengths, self._signature):
            raise CallMismatchError(problem)
        return int(lengths.max())

    def _chunk(
        self, splits: Splits, bounds: torch.Tensor, source: torch.Tensor, target: torch.Tensor, first: int
    ) -> _Steps:
        wire, is_aligned = self._wire, splits.is_aligned
        (outgoing, sent), (incoming, received) = (self._packets(each, first, source.device) for each in splits)
        convert_parts(source, bounds[0], first, outgoing, self._outgoing, wire, is_aligned=is_aligned, encodes=True)
        yield from _in_flight(self._world.exchange_parts(sent, received, self.timeout_s))
        convert_parts(target, bounds[1], first, incoming, self._incoming, wire, is_aligned=is_aligned, encodes=False)

    def _chunk_as_is(self, splits: Splits, source: torch.Tensor, target: torch.Tensor, first: int) -> _Steps:
        sent, received = (
            [tensor[piece] for piece in self._pieces(bounds, first)]
            for tensor, bounds in zip((source, target), splits, strict=True)
        )
        yield from _in_flight(self._world.exchange_parts(sent, received, self.timeout_s))

    def _packets(
        self, bounds: Sequence[int], first: int, device: torch.device
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """A row for each rank's piece, and the start of each row that the piece fills."""
        tiles = [cdiv(piece.stop - piece.start, self._wire.TILE) for piece in self._pieces(bounds, first)]
        packets = torch.empty(len(tiles), max(tiles), self._wire.PACKET_BYTES, dtype=torch.uint8, device=device)
        return packets, [row[:count] for row, count in zip(packets, tiles, strict=True)]

    def _pieces(self, bounds: Sequence[int], first: int) -> list[slice]:
        begin, end = first * self._wire.TILE, (first + self._piece_tiles) * self._wire.TILE
        return [slice(min(start + begin, stop), min(start + end, stop)) for start, stop in itertools.pairwise(bounds)]


def _in_flight(finish: Pending) -> _Steps:
    yield from range(_ROUNDS_IN_FLIGHT)
    finish()


def _interleave(chunks: Iterable[_Steps]) -> None:
    """Starts one chunk per round, and moves each older one a step on. Every rank thus issues the same order."""
    under_way: list[_Steps] = []
    waiting = iter(chunks)
    while under_way := [*itertools.islice(waiting, 1), *under_way]:
        under_way = [steps for steps in under_way if next(steps, None) is not None]
