"""Threads that take the core from a GEMM as soon as they wake: the CPU's counterpart of a high-priority stream."""

import ctypes
import os
import platform
import struct
from concurrent.futures import ThreadPoolExecutor

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # The C library has no wrapper for it.
_SHORTEST_SLICE_NS = 100_000


def urgent_worker(name: str) -> ThreadPoolExecutor:
    """One thread. Those that it starts are urgent too."""
    return ThreadPoolExecutor(1, name, initializer=_ask_for_short_slices)


def _ask_for_short_slices() -> None:
    """From Linux 6.12 on, these preempt longer ones. It needs no privilege, and gives no larger share of the core."""
    number = _SCHED_SETATTR.get(platform.machine())
    if number and os.sched_getscheduler(0) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        # The fields are size, policy, flags, nice, priority, runtime, deadline and period. A refusal costs only speed.
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, _SHORTEST_SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(0), attributes, ctypes.c_long(0))
