"""Where things are in a rank's workspace. Offsets count 64-bit words, and no config can move them.

| counters | mailboxes | flags | data of even calls | data of odd calls |

Kernels import these by name: Triton's cache key covers a global constant, but not an attribute of a module.
"""

import triton.language as tl

MAX_RANKS = tl.constexpr(16)
MAX_PROGRAMS = tl.constexpr(256)
CHANNELS = tl.constexpr(8)

# [program]: how many calls this rank has launched. Local only.
COUNTERS = tl.constexpr(0)

# [writer][word]: what each rank tells this one about itself.
MAILBOXES = COUNTERS + MAX_PROGRAMS
MAILBOX_WORDS = tl.constexpr(16)
SIGNATURE_WORDS = tl.constexpr(4)  # First in a mailbox, once for even calls and once for odd ones.
NOTICE = 2 * SIGNATURE_WORDS  # Zero until the writer fails, and then why.
HEARTBEAT = NOTICE + 1  # Keeps changing while the writer compiles.

# [program][channel][writer]: the call's number, above the count that the writer last signalled in it.
FLAGS = MAILBOXES + MAX_RANKS * MAILBOX_WORDS
COUNT_BITS = tl.constexpr(24)

DATA = FLAGS + MAX_PROGRAMS * CHANNELS * MAX_RANKS
CONTROL_BYTES: int = 8 * DATA.value

# A signature word holds the low bits of its call's number under its content.
TAG_BITS = tl.constexpr(16)

# The status words live in host memory, where Python can reach them without synchronizing.
STATUS_NOTICE = tl.constexpr(0)  # A copy of the notice that stopped this rank.
STATUS_ABORT = tl.constexpr(1)  # Set by the host.

# A notice, from the low bits up: the ranks waited for, its author, the call's parity, the cause.
AUTHOR_SHIFT = tl.constexpr(16)
PARITY_SHIFT = tl.constexpr(24)
CAUSE_SHIFT = tl.constexpr(32)
# Of several notices the largest is reported, so the causes that say most come last.
ABORTED = tl.constexpr(1)
TIMED_OUT = tl.constexpr(2)
MISMATCHED = tl.constexpr(3)
