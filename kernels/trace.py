"""Marks in a program's time, for a timeline. Unless a call is traced, they generate no code.

On hardware, thread 0 appends the time and the mark's name to its program's log. For the model, a mark is a note to the
emulator, which also says what is signalled or waited for.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..toolchain.intrinsics import clock_ns, note, thread_ids

NAME_WORDS = tl.constexpr(3)
MARK_WORDS = tl.constexpr(1 + NAME_WORDS.value)

# The marks that the protocol makes by itself. A user's name cannot start as they do.
START, END, RESUME = tl.constexpr(":start"), tl.constexpr(":end"), tl.constexpr(":resume")
ARRIVE = tl.constexpr(":arrive")  # The call's signature is on its way.
SIGNAL, WAIT = tl.constexpr(":signal"), tl.constexpr(":wait")
SEND, RECEIVE = tl.constexpr(":send"), tl.constexpr(":receive")
EVERY_PROGRAM = tl.constexpr(-1)  # In place of the one that a wait is for.


class Log(NamedTuple):
    """`Call.trace` on hardware. Each program has a count of its marks, and then room for `capacity` of them."""

    words_ptr: Any
    capacity: Any


class Notes(NamedTuple):
    """`Call.trace` on the emulator."""

    unused: Any


@triton.jit
def span(comm: tl.tuple, NAME: tl.constexpr) -> None:
    """Names what this program does from here until its next span, signal or wait. The name has at most 24 bytes."""
    tl.static_assert(_is_name(NAME), "a span's name must be a string of 1 to 24 bytes that does not start with a colon")
    mark(comm.call, NAME)


@triton.jit
def mark(call: tl.tuple, NAME: tl.constexpr, count: tl.tensor = 0, peers: tl.tensor = 0, flag: tl.tensor = 0) -> None:
    if len(call.trace) == 1:
        note(NAME, count, peers, flag)
    elif len(call.trace) == 2:
        log, lane = call.trace, thread_ids()
        # Every thread has an address of its own, so that none is left with a stale copy of the count.
        count_ptr = log.words_ptr + tl.program_id(0).to(tl.int64) * (1 + MARK_WORDS * log.capacity) + lane
        marks = tl.load(count_ptr, lane == 0, other=0)
        mark_ptr, fits = count_ptr + 1 + MARK_WORDS * marks, (lane == 0) & (marks < log.capacity)
        tl.store(mark_ptr, clock_ns(), fits)
        for index in tl.static_range(NAME_WORDS):
            tl.store(mark_ptr + 1 + index, tl.full(lane.shape, _name_word(NAME, index), tl.int64), fits)
        tl.store(count_ptr, marks + 1, lane == 0)


@triton.constexpr_function
def _is_name(name: Any) -> bool:
    return isinstance(name, str) and 0 < len(name.encode()) <= 24 and name[0] != ":"


@triton.constexpr_function
def _name_word(name: str, index: int) -> int:
    return int.from_bytes(name.encode()[8 * index : 8 * index + 8].ljust(8, b"\0"), "little", signed=True)
