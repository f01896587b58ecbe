"""The process_group transport: stage kernels around exchanges of packets, with the same bits as the fused kernels.

A chunk's work is a generator that pauses after starting each exchange. Several chunks are under way at once, so the
codec works on one while the others travel.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from ..kernels.float_codecs import NONE
from ..kernels.hierarchical import HIERARCHICAL
from ..kernels.plan import Plan
from ..kernels.stage_kernels import dequantize_into, quantize_rows, reduce_into, reduce_to_packets
from .errors import CallMismatchError, CommError
from .group_levels import GlooLevel, GroupLevel
from .heartbeat import heartbeat
from .levels import IslandLevel, Level
from .signature import describe_mismatch
from .teams import Team
from .watch import Watch

_Steps = Iterator[int]
# An exchange gets this many rounds before its result is needed, so that the link has a backlog while the codec works.
_ROUNDS_IN_FLIGHT = 6


class StagedTransport:
    def __init__(
        self, team: Team, device: torch.device, watch: Watch, world: GroupLevel, islands: Sequence[Level]
    ) -> None:
        """`islands` is empty, or holds this rank's island and then the ranks at its position in every island."""
        self._team, self._device, self._watch, self._world, self._islands = team, device, watch, world, islands
        self._links = [level.link for level in islands if isinstance(level, IslandLevel)]

    @property
    def failed(self) -> bool:
        return self._watch.failed or any(link.failed for link in self._links)

    def raise_if_failed(self) -> None:
        self._watch.raise_if_failed()
        for link in self._links:
            link.raise_if_failed()

    def flag_abort(self) -> None:
        self.abort()

    def abort(self, cause: CommError | None = None) -> None:
        self._watch.abort(cause)
        for link in self._links:
            link.abort(cause)

    def release(self) -> None:
        for level in (self._world, *self._islands):
            level.release()

    def compiling(self) -> AbstractContextManager[None]:
        return heartbeat(self._watch.beat)

    def bind_meeting(self, signature: tuple[int, ...], timeout_s: float) -> Callable[[], None]:
        """Ranks compare their calls on the host before any data moves, since a backend cannot survive a mismatch."""
        words = torch.tensor(signature, device=self._device)

        def meet() -> None:
            with self._aborting_on_error():
                published = self._world.all_gather(words, None, timeout_s, on_host=True)().tolist()
                if any(other != published[0] for other in published):
                    raise CallMismatchError(describe_mismatch(dict(enumerate(published)), 0))

        return meet

    def say_goodbye(self, signature: tuple[int, ...], timeout_s: float) -> None:
        self.bind_meeting(signature, timeout_s)()
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        # Closing a connection can discard what the peer has not read yet.
        self._team.gather(None, timeout_s)

    def bind_collective(
        self, plan: Plan, op: str, aligned: Sequence[bool], signature: tuple[int, ...], targets: Sequence[int] = ()
    ) -> Callable[[torch.Tensor, torch.Tensor], None]:
        levels = self._islands if plan._algorithm is HIERARCHICAL else [self._world]
        pipeline = _Pipeline(plan, levels, self._team.size if op == "avg" else None, targets)
        with self.compiling():
            pipeline.prepare(self._device, aligned)
        meet = self.bind_meeting(signature, pipeline.timeout_s)

        def run(source: torch.Tensor, target: torch.Tensor) -> None:
            source, target = source.detach().view(-1), target.detach().view(-1)
            try:
                meet()
                with self._aborting_on_error():
                    pipeline.run(source, target)
            except CommError:
                target.fill_(torch.nan)
                raise

        return run

    @contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError("the process_group transport compares calls on the host, so a graph cannot capture it")
        try:
            yield
        except BaseException as error:
            self.abort(error if isinstance(error, CommError) else None)
            for level in (self._world, *self._islands):
                if isinstance(level, GroupLevel):
                    level.cancel()
            raise


class _Pipeline:
    def __init__(self, plan: Plan, levels: Sequence[Level], divisor: int | None, targets: Sequence[int]) -> None:
        assert plan.config.timeout_s
        self._targets = targets
        self._plan, self._wire, self._levels, self._divisor = plan, plan._wire, levels, divisor
        self.timeout_s = plan.config.timeout_s
        self._ranks = math.prod(level.size for level in levels)

    def prepare(self, device: torch.device, aligned: Sequence[bool]) -> None:
        """Loads every kernel that `run` will launch, by launching it on no tiles."""
        plan, wire = self._plan, self._wire

        def rows(sharded: bool, is_aligned: bool) -> torch.Tensor:
            """As aligned as the real ones, at the start and from row to row."""
            values = torch.empty(33, dtype=wire.dtype, device=device)[0 if is_aligned else 1 :]
            return values.as_strided((2 if sharded else 1, 1), (plan._numel % 16, 1))

        packets = quantize_rows(rows(plan._collective == "reduce_scatter", aligned[0]), 0, wire)
        target = rows(plan._collective == "all_gather", aligned[1])
        if plan._collective == "reduce_scatter":
            reduce_into(packets, self._divisor, target, wire)
        else:
            dequantize_into(packets, target, wire)
        for level in self._levels:
            level.prepare(wire)
            if plan._collective == "all_reduce":
                reduce_to_packets(packets, self._divisor if level is self._levels[-1] else None, wire)

    def run(self, source: torch.Tensor, target: torch.Tensor) -> None:
        plan, ranks = self._plan, self._ranks
        length = plan._piece_tiles * self._wire.TILE * (ranks if plan._algorithm.sharded else 1)
        sources = source.view(ranks if plan._collective == "reduce_scatter" else 1, plan._numel)
        targets = target.view(ranks if plan._collective == "all_gather" else 1, plan._numel)
        steps = self._sharded_all_reduce if plan._algorithm.sharded else self._one_hop
        if self._wire.codec is NONE and plan._collective != "all_reduce" and isinstance(self._levels[0], GlooLevel):
            steps = self._one_hop_as_is
        parts = (slice(start, start + length) for start in range(0, plan._numel, length))
        _interleave(steps(sources[:, part], targets[:, part]) for part in parts)

    def _sharded_all_reduce(self, source: torch.Tensor, target: torch.Tensor) -> _Steps:
        wire = self._wire
        packets = quantize_rows(source, -(-source.shape[1] // (wire.TILE * self._ranks)) * self._ranks, wire)[0]
        for level in self._levels:
            arrived = level.all_to_all(packets.view(level.size, -1, wire.PACKET_BYTES), wire, self.timeout_s)
            yield from range(_ROUNDS_IN_FLIGHT)
            packets = reduce_to_packets(arrived(), self._divisor if level is self._levels[-1] else None, wire)
        for level in reversed(self._levels):
            arrived = level.all_gather(packets, wire, self.timeout_s)
            yield from range(_ROUNDS_IN_FLIGHT)
            packets = arrived().flatten(0, 1)
        dequantize_into(packets[None], target, wire)

    def _one_hop(self, source: torch.Tensor, target: torch.Tensor) -> _Steps:
        wire, (level,), collective = self._wire, self._levels, self._plan._collective
        packets = quantize_rows(source, -(-source.shape[1] // wire.TILE), wire)
        if collective == "reduce_scatter":
            arrived = level.all_to_all(packets, wire, self.timeout_s)
        elif collective == "permute":
            assert isinstance(level, GroupLevel)
            arrived = level.permute(packets, self._targets, self.timeout_s)
        else:
            arrived = level.all_gather(packets[0], wire, self.timeout_s)
        yield from range(_ROUNDS_IN_FLIGHT)
        if collective == "reduce_scatter":
            reduce_into(arrived(), self._divisor, target, wire)
        elif collective in ("all_gather", "permute"):
            dequantize_into(arrived(), target, wire)
        else:
            dequantize_into(reduce_to_packets(arrived(), self._divisor, wire)[None], target, wire)

    def _one_hop_as_is(self, source: torch.Tensor, target: torch.Tensor) -> _Steps:
        """Values that need no encoding travel from and to the caller's tensors. On a CPU, copies would slow a GEMM."""
        wire, (level,), collective, length = self._wire, self._levels, self._plan._collective, source.shape[1]
        assert isinstance(level, GlooLevel)
        if collective == "permute":
            arrived = level.permute(source, self._targets, self.timeout_s, target)
        elif collective == "all_gather":
            sent = dict.fromkeys(range(level.size), source[0])
            arrived = level.exchange(sent, dict(enumerate(target)), target, self.timeout_s)
        else:
            tiles = source.new_empty(level.size, -(-length // wire.TILE), wire.TILE)
            received = dict(enumerate(tiles.flatten(1)[:, :length]))
            arrived = level.exchange(dict(enumerate(source)), received, tiles, self.timeout_s)
        yield from range(_ROUNDS_IN_FLIGHT)
        values = arrived()
        if collective == "reduce_scatter":
            reduce_into(values.view(torch.uint8), self._divisor, target, wire)


def _interleave(chunks: Iterable[_Steps]) -> None:
    """Starts one chunk per round, and moves each older one a step on. Every rank thus issues the same order."""
    under_way: list[_Steps] = []
    waiting = iter(chunks)
    while under_way := [*itertools.islice(waiting, 1), *under_way]:
        under_way = [steps for steps in under_way if next(steps, None) is not None]
