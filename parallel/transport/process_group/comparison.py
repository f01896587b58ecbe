"""How the hosts of a process group compare their calls, while the first chunk is being quantized.

No rank sends packets until it has seen that all signatures agree, because neither Gloo nor NCCL survives transfers of
different lengths. That adds no round trip: the receives for a call's signatures were posted during the call before, so
a signature makes one trip, along with the announcements that Gloo needs before any packet can leave.
"""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ....kernels.launch.splits import Splits
from ...errors import CallMismatchError
from ..signature import Signature, describe_mismatch, describe_splits, make_signature
from .gloo import SIGNATURE_TAG, SPLITS_TAG, GlooSubgroup
from .subgroups import Pending, Subgroup

_RADIX = 4  # Up to so many ranks all tell each other directly. More pass on what they know, as in Bruck's all-gather.
_SIGNATURE_WORDS = len(make_signature("barrier", 0))
# After its signature, each rank publishes these of an all-to-all.
_LONGEST_PART, _CHECKSUM = _SIGNATURE_WORDS, _SIGNATURE_WORDS + 1
_CHECKSUM_MODULUS = 2**63


def comparison_rounds(ranks: int) -> list[list[tuple[int, int]]]:
    """For each message of each round, how far away its peer is, and how many ranks' signatures it carries."""
    spans = itertools.takewhile(lambda span: span < ranks, (_RADIX**power for power in itertools.count()))
    return [[(far, min(span, ranks - far)) for far in range(span, min(_RADIX * span, ranks), span)] for span in spans]


class _Table:
    """Row i is for the rank that comes i after this one."""

    def __init__(self, rank: int, ranks: int) -> None:
        tensor = torch.zeros(ranks, _CHECKSUM + 1, dtype=torch.int64, device="cpu")
        rounds = comparison_rounds(ranks) or [[]]
        self.rows = tensor.numpy()
        self.incoming = [{(rank + far) % ranks: tensor[far : far + count] for far, count in each} for each in rounds]
        self.outgoing = [{(rank - far) % ranks: tensor[:count] for far, count in each} for each in rounds]
        self.works: list[list[Any]] = []  # Of each round.


class _Published(NamedTuple):
    table: _Table
    first_round: Pending


class SignatureChannel:
    """An all-gather of a few words, whose receives are posted one call ahead. `subgroups` carry the packets."""

    def __init__(self, host: GlooSubgroup, subgroups: Sequence[Subgroup]) -> None:
        self.host, self._subgroups = host, subgroups
        self._tables = [_Table(host.rank, host.size) for _ in range(2)]

    def publish(self, words: Sequence[int], timeout_s: float) -> _Published:
        table, following = self._tables
        self._tables.reverse()
        # Before anything is sent, because a peer that has all it needs may close its connections.
        for each in (table, following):
            for incoming in each.incoming[len(each.works) :]:
                each.works.append([])
                self.host.post_receives(incoming, SIGNATURE_TAG, each.works[-1])
        table.rows[0] = words
        return _Published(table, self.host.send(table.outgoing[0], SIGNATURE_TAG, table.works[0], timeout_s))

    def collect(self, published: _Published, timeout_s: float) -> list[list[int]]:
        """Every rank's words, in rank order."""
        table, first_round = published
        first_round()
        for outgoing, works in zip(table.outgoing[1:], table.works[1:], strict=True):
            self.host.send(outgoing, SIGNATURE_TAG, works, timeout_s)()
        table.works = []
        rows, rank_0 = table.rows.tolist(), -self.host.rank
        return rows[rank_0:] + rows[:rank_0]

    def settle(self) -> None:
        """After a mismatch, leaves nothing for the failure to cancel. Earlier calls agreed, and deserve their sums."""
        self.host.drop_receives()
        for subgroup in self._subgroups:
            subgroup.wait_for_transfers()

    def release(self) -> None:
        self._tables.clear()  # A posted receive keeps its connections open.


class Comparison:
    """Of one call. Each step happens once, however often it is asked for.

    Attributes:
        longest_part: Of any rank's all-to-all, once the comparison has finished.
    """

    def __init__(
        self, channel: SignatureChannel, signature: Signature, timeout_s: float, splits: Splits | None = None
    ) -> None:
        self._channel, self._signature, self._timeout_s = channel, signature, timeout_s
        self._lengths = [[stop - start for start, stop in itertools.pairwise(bounds)] for bounds in splits or ()]
        self._published: _Published | None = None
        self._has_agreed = False
        self.longest_part = 0

    def start(self) -> _Published:
        if not self._published:
            parts = (max(self._lengths[0]), self._checksum()) if self._lengths else (0, 0)
            self._published = self._channel.publish((*self._signature, *parts), self._timeout_s)
        return self._published

    def finish(self) -> None:
        """Every rank sees the same words, so either all raise or none does."""
        if self._has_agreed:
            return
        rows = self._channel.collect(self.start(), self._timeout_s)
        if problem := self._difference(rows):
            self._channel.settle()
            raise CallMismatchError(problem)
        self._has_agreed, self.longest_part = True, max(row[_LONGEST_PART] for row in rows)

    def _difference(self, rows: list[list[int]]) -> str | None:
        signatures = [row[:_SIGNATURE_WORDS] for row in rows]
        if signatures.count(signatures[0]) < len(signatures):
            return describe_mismatch(dict(enumerate(signatures)), 0)
        if sum(row[_CHECKSUM] for row in rows) % _CHECKSUM_MODULUS:
            return describe_splits(self._gather_lengths(), self._signature)
        return None

    def _checksum(self) -> int:
        """A part counts for its sender and against its receiver, so the ranks' checksums cancel if all parts fit."""
        rank, (sent, expected) = self._channel.host.rank, self._lengths
        total = sum(_digest(rank, peer, length) for peer, length in enumerate(sent))
        return (total - sum(_digest(peer, rank, length) for peer, length in enumerate(expected))) % _CHECKSUM_MODULUS

    def _gather_lengths(self) -> torch.Tensor:
        """They grow with the square of the ranks, so they travel only for the error's message."""
        host = self._channel.host
        lengths = torch.tensor(self._lengths, device="cpu").repeat(host.size, 1, 1)
        works = host.post_receives(dict(enumerate(lengths)), SPLITS_TAG, [])
        host.send(dict.fromkeys(host.peers, lengths[host.rank]), SPLITS_TAG, works, self._timeout_s)()
        return lengths


def _digest(sender: int, receiver: int, length: int) -> int:
    return int.from_bytes(hashlib.blake2b(b"%d %d %d" % (sender, receiver, length), digest_size=8).digest(), "little")
