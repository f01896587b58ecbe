"""Words that carry their own tag, as in NCCL's LL protocol. They need no fence and no separate signal.

A 64-bit store arrives whole, so a word whose upper half has the expected tag also has its payload in the lower half.
It vouches for nothing else. Each rank has an inbox of `comm.tagged_words` words for each sender.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..toolchain.intrinsics import store_tagged
from .signalling import Comm, address_of, poll
from .trace import RECEIVE, SEND, mark
from .workspace_layout import TAG_CALL_BITS, TAG_COUNT_BITS, TAGGED, TAGGED_HALF


class Outbox(NamedTuple):
    """This rank's inboxes on some peers."""

    peers: Any
    inbox_ptrs: Any


@triton.jit
def send_tagged(comm: Comm, peer: tl.tensor, offsets: tl.tensor, values: tl.tensor, count: tl.tensor) -> None:
    """Writes 32-bit `values` to `offsets` in this rank's inbox on `peer`, tagged with the call and `count`.

    A word may be sent again once `peer` has received it, with a count that differs modulo 4096.
    `peer` may be a tuple of ranks, and `offsets` and `values` may be tuples of tensors.
    """
    send_through(comm, outbox_to(comm, peer), offsets, values, count)


@triton.jit
def outbox_to(comm: Comm, peer: tl.tensor) -> Outbox:
    """The first half of `send_tagged`. It loads addresses, so a kernel can save a trip by asking before its input."""
    return Outbox(_as_tuple(peer), [_inbox(comm, each, comm.rank) for each in _as_tuple(peer)])


@triton.jit
def send_through(comm: Comm, outbox: Outbox, offsets: tl.tensor, values: tl.tensor, count: tl.tensor) -> None:
    """The second half of `send_tagged`."""
    parts, tag = _as_tuple(values), _tag(comm, count).to(tl.int64) << 32
    tl.static_assert(len(parts) == len(_as_tuple(offsets)), "offsets and values must have the same number of parts")
    for index in tl.static_range(len(outbox.inbox_ptrs)):
        for part in tl.static_range(len(parts)):
            tl.static_assert(parts[part].dtype.primitive_bitwidth == 32, "a tagged word holds a 32-bit value")
            word = tag | parts[part].to(tl.uint32, bitcast=True).to(tl.int64)
            store_tagged(outbox.inbox_ptrs[index] + _as_tuple(offsets)[part], word, 1)
    mark(comm.call, SEND, count, _as_bits(outbox.peers))


@triton.jit
def receive_tagged(comm: Comm, sender: tl.tensor, offsets: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Waits for the words that `sender` has sent to `offsets` with `count`. It returns `ok`, and their int32 values.

    It fails as `wait` does, and the values are then undefined. `sender` may be a tuple of ranks, and `offsets` a tuple
    of tensors of one shape. All are then polled together, and the values are indexed by sender and then by part.
    """
    senders, parts = _as_tuple(sender), _as_tuple(offsets)
    word_ptrs: tl.tuple = ()
    for index in tl.static_range(len(senders)):
        for part in tl.static_range(len(parts)):
            word_ptrs += (_inbox(comm, comm.rank, senders[index]) + parts[part],)
    mark(comm.call, RECEIVE, count, _as_bits(senders))
    ok, words = poll(comm, 0, 0, 0, 0, word_ptrs, senders, _tag(comm, count))
    values: tl.tuple = ()
    for index in tl.static_range(len(senders)):
        own: tl.tuple = ()
        for part in tl.static_range(len(parts)):
            own += (words[index * len(parts) + part].to(tl.int32),)
        values += (own if isinstance(offsets, tl.tuple) else own[0],)
    return ok, values if isinstance(sender, tl.tuple) else values[0]


@triton.jit
def _inbox(comm: Comm, host: tl.tensor, sender: tl.tensor) -> tl.tensor:
    start = TAGGED + (comm.number & 1) * TAGGED_HALF + sender * comm.tagged_words
    return address_of(comm.call, host).to(tl.pointer_type(tl.int64)) + start


@triton.jit
def _tag(comm: Comm, count: tl.tensor) -> tl.tensor:
    call = comm.number.to(tl.int32) & ((1 << TAG_CALL_BITS) - 1)
    return -(2**31) | (call << TAG_COUNT_BITS) | (tl.cast(count, tl.int32) & ((1 << TAG_COUNT_BITS) - 1))


@triton.jit
def _as_bits(ranks: tl.tuple) -> tl.tensor:
    """A rank may also be a tensor of ranks."""
    bits = 0
    for index in tl.static_range(len(ranks)):
        own = 1 << tl.cast(ranks[index], tl.int32)
        bits |= tl.reduce_or(tl.ravel(own), 0) if len(own.shape) > 0 else own
    return bits


@triton.jit
def _as_tuple(value: tl.tensor) -> tl.tuple:
    return value if isinstance(value, tl.tuple) else (value,)
